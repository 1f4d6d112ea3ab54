"""A pause in Python's collection of cycles, for work that makes many objects and few cycles.

The collector would walk a large graph again and again, for a fifth of the time that it takes to
compile.
"""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_paused = False


def _resume() -> None:
    global _paused
    if _paused:
        _paused = False
        gc.enable()


@contextmanager
def collector_paused() -> Iterator[None]:
    global _paused
    if not gc.isenabled():  # by the user, or for an outer block
        yield
        return
    _paused = True
    try:
        gc.disable()
        yield
    finally:
        _resume()


if hasattr(os, "register_at_fork"):  # a child lacks the thread that would end the pause
    os.register_at_fork(after_in_child=_resume)
