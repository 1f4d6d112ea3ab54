"""What the compiler is busy with, for a command line that wants to show long waits."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(eq=False)
class Work:
    title: str
    detail: str = ""
    began: float = field(default_factory=time.monotonic)


UNDER_WAY: list[Work] = []  # the outermost first


@contextmanager
def working(title: str, detail: str = "") -> Iterator[Work]:
    UNDER_WAY.append(work := Work(title, detail))
    try:
        yield work
    finally:
        UNDER_WAY.remove(work)
