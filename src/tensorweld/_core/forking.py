"""Keep a forked child from inheriting a lock that only another thread could release.

Python locks a module while it imports it. Back ends, optional packages and parts of NumPy are
imported on first use, from any thread, so a fork waits for every import that tensorweld has begun.
"""

from __future__ import annotations

# Handlers run in reverse order. That of `logging` takes a lock which imports need, so it has to be
# registered before ours.
import logging  # noqa: F401
import os
import sys
import threading
import time
import traceback
from contextlib import AbstractContextManager, ExitStack
from types import FrameType
from typing import Any

# An import that lasts this many seconds may itself be waiting for the thread that forks.
_PATIENCE = 60

_locks: list[AbstractContextManager[Any]] = []
_forker = threading.local()


def hold_during_forks(*locks: AbstractContextManager[Any]) -> None:
    """Have every fork take these locks, in this order, and release them on both sides.

    A module cannot register handlers of its own for that: a fork that was waiting for the
    module's import would run only their second halves.
    """
    _locks.extend(locks)


def _is_importing(frame: FrameType) -> bool:
    """Whether a thread is in an import that some call of tensorweld's has led to."""
    importing = False
    for caller, _ in traceback.walk_stack(frame):
        importing = importing or caller.f_code.co_name == "_find_and_load"
        if importing and str(caller.f_globals.get("__name__")).partition(".")[0] == "tensorweld":
            return True
    return False


def _before() -> None:
    held = _forker.held = ExitStack()
    deadline, me = time.monotonic() + _PATIENCE, threading.get_ident()
    while True:
        for lock in _locks:
            held.enter_context(lock)
        others = (frame for thread, frame in sys._current_frames().items() if thread != me)
        if not any(map(_is_importing, others)) or time.monotonic() > deadline:
            return
        held.close()
        time.sleep(0.005)


def _after() -> None:
    if held := vars(_forker).pop("held", None):
        held.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_after)
