"""Whether an interrupted call left its donated arrays as they were before it, or after it.

Compiled code can be stopped until it begins to overwrite them, and from then on it finishes. The
interrupt is raised either way, anywhere in Python, so only a count can tell the two apart.
"""

from __future__ import annotations

import threading
from array import array
from collections.abc import Iterator
from contextlib import contextmanager

# Of the main thread's calls, since no other is ever interrupted. Generated code adds to it.
BEGUN = array("q", [0])


def begin() -> None:
    """For the back ends that overwrite from Python."""
    if threading.current_thread() is threading.main_thread():
        BEGUN[0] += 1


def begun_since(count: int) -> bool:
    """Whether a call of this thread has begun to overwrite since `BEGUN[0]` was `count`."""
    return BEGUN[0] != count and threading.current_thread() is threading.main_thread()


@contextmanager
def on_copies() -> Iterator[None]:
    """What the calls inside overwrite is nobody's, and does not count."""
    count = BEGUN[0]
    try:
        yield
    finally:
        if begun_since(count):
            BEGUN[0] = count
