"""Warnings and errors as a command's user should see them."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from tensorweld import TensorweldError


def is_users_error(error: BaseException) -> bool:
    """Whether bad input or the machine is the cause. Anything else is a bug and keeps its trace."""
    from_the_system = isinstance(error, OSError) and error.errno is not None
    return from_the_system or isinstance(error, TensorweldError | MemoryError)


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
