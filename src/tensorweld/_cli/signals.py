"""Leaving in good order when the system asks a command to stop."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def exit_on_termination() -> Iterator[None]:
    """Make SIGTERM and SIGHUP clean up as Ctrl-C does, unless they are ignored, as under nohup."""
    main = threading.current_thread() is threading.main_thread()
    numbers = [n for n in signal.Signals if main and n.name in ("SIGTERM", "SIGHUP")]
    numbers = [n for n in numbers if signal.getsignal(n) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
