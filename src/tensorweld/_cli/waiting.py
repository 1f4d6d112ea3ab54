"""Say what the compiler is doing, once that has taken long."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tensorweld._core.progress import UNDER_WAY

PATIENCE, INTERVAL = 2.0, 5.0  # seconds before the first line, and between the later ones
_LOOKS = 10  # in the time of that patience
_hushed = threading.Event()


def hush() -> None:
    """For a command that was asked to be quiet, or whose text would be broken into."""
    _hushed.set()


@contextmanager
def long_compiles_shown() -> Iterator[None]:
    """Whole lines on standard error, which suit a terminal and a log alike."""
    ended = threading.Event()
    _hushed.clear()

    def watch() -> None:
        began, due = None, PATIENCE
        while not ended.wait(PATIENCE / _LOOKS):
            if not (work := UNDER_WAY.copy()):
                began, due = None, PATIENCE
                continue
            began = began or work[0].began  # one piece of work may follow another at once
            if (seconds := time.monotonic() - began) >= due and not _hushed.is_set():
                doing = ": ".join(text for x in work for text in (x.title, x.detail) if text)
                print(f"{doing} ({seconds:.0f} s)", file=sys.stderr, flush=True)
                due = seconds + INTERVAL

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
