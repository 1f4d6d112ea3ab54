"""Outputs that appear whole or not at all."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]


def partial_name(path: Path) -> Path:
    """A hidden neighbour of `path`: renaming is atomic only within one file system."""
    return path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.partial")


@contextmanager
def atomic_output(path: PathLike) -> Iterator[BinaryIO]:
    """A file to write, which takes the name `path` only if the block ends without an error."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise FileExistsError(f"{path} is a folder or a device; name a file to write")
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_name(target)
    try:
        with open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):
            error.filename = os.fspath(path)
        raise
    finally:
        partial.unlink(missing_ok=True)
