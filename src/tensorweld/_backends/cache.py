"""Compiled code on disk. Whatever goes wrong here costs a recompile and nothing more."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

from tensorweld._files import atomic_path, cache_folder, make_cache_folder, sweep

_FORMAT = b"tensorweld code 1\n"
_MOST_BYTES = 256 << 20
_TRIM_EVERY = 64  # writes; listing the folder each time would cost more than compiling
_COMPILER = ("_core", "_graph", "_ops", "_control", "_stages", "_schedule", "_loops", "_backends")
_writes = itertools.count()


@cache
def _compiler_digest() -> bytes:
    """Any change to the compiler's source retires the code that it made."""
    digest, package = hashlib.sha256(), Path(__file__).parents[1]
    for path in sorted(path for name in _COMPILER for path in (package / name).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()


def cached(key: object, make: Callable[[], bytes]) -> bytes:
    """What `make` gives. The `repr` of `key` must cover all that it depends on."""
    path = _path(key)
    if (code := _read(path)) is None:
        code = make()
        with contextlib.suppress(OSError):
            _write(path, _header(path, code) + code)
    return code


def stored(key: object) -> bytes | None:
    """What `cached` would give without making it."""
    return _read(_path(key))


def _path(key: object) -> Path:
    digest = hashlib.sha256(_compiler_digest() + repr(key).encode()).hexdigest()
    return cache_folder() / f"{digest}.code"


def _header(path: Path, code: bytes) -> bytes:
    return _FORMAT + hashlib.sha256(path.stem.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        code = content[len(_header(path, b"")) :]
        if content.startswith(_header(path, code)):
            with contextlib.suppress(OSError):
                os.utime(path)  # marks it as recently used
            return code
    return None


def _write(path: Path, content: bytes) -> None:
    make_cache_folder(path.parent)
    with atomic_path(path, durable=False) as draft:  # the header's digest catches a power cut
        draft.touch(0o600)
        draft.write_bytes(content)
    if next(_writes) % _TRIM_EVERY == 0:
        _trim(path.parent)


def _trim(place: Path) -> None:
    """Remove the least recently used entries, and nothing that somebody else put there."""
    sweep(place)
    entries = []
    for path in (*place.glob("[0-9a-f]" * 64 + ".code"), *place.glob("tensorweld-*.draft")):
        with contextlib.suppress(OSError):
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    kept = 0
    for _, size, path in sorted(entries, reverse=True):
        kept += size
        if kept > _MOST_BYTES:
            path.unlink(missing_ok=True)
