"""Warnings and errors as a command's user should see them."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from tensorweld import TensorweldError

# What bad input or a lacking machine raises. Anything else is a bug and keeps its traceback.
USER_ERRORS = (TensorweldError, ValueError, OSError, ImportError, IndexError, MemoryError)


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Show each warning as one line, without the source that gave it."""

    def show(message: Warning | str, *_: object, **__: object) -> None:
        print(f"warning: {message}", file=sys.stderr, flush=True)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield


def describe(error: BaseException) -> str:
    """`error` on one line."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    message = "; ".join(line.strip() for line in str(error).splitlines() if line.strip())
    if isinstance(error, MemoryError):
        return f"out of memory: {message}" if message else "out of memory"
    return message or type(error).__name__
