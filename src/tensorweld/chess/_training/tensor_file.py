"""A safetensors file, written a piece and read a tensor at a time.

The library reports no progress, and holds a whole file in memory while it reads.
"""

from __future__ import annotations

import hashlib
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import tensorweld as tw

from .._data.records import Array

_CODES = {"float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64"}
_PIECE = 1 << 20  # elements
_UNFLUSHED_BYTES = 128 << 20  # so that progress follows the disk, and not the system's cache

Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class StoredTensor:
    """`np.asarray` reads it."""

    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        kind, count = getattr(tw, self.dtype), math.prod(self.shape)
        return np.fromfile(self.path, kind, count, offset=self.offset).reshape(self.shape)


def pieces(array: Array) -> Iterator[Array]:
    """Flat views of a contiguous array, small enough that their temporaries cost nothing."""
    flat = array.reshape(-1)
    return (flat[start : start + _PIECE] for start in range(0, flat.size, _PIECE))


def write_tensors(path: Path, tensors: Mapping[str, Array], progress: Progress | None) -> str:
    """Returns the file's SHA-256. `progress` gets the bytes written and their total."""
    header, total = {}, 0
    for name in sorted(tensors, key=lambda name: (-tensors[name].itemsize, name)):  # to align them
        array = tensors[name]
        span = total, total + array.nbytes
        header[name] = {"dtype": _CODES[array.dtype.name], "shape": array.shape}
        header[name]["data_offsets"], total = span, span[1]
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    start = len(text).to_bytes(8, "little") + text
    digest, done, flushed = hashlib.sha256(start), 0, 0
    with path.open("xb") as file:
        file.write(start)
        for piece in (x.view(np.uint8).data for name in header for x in pieces(tensors[name])):
            digest.update(piece)
            done += file.write(piece)
            if done - flushed >= _UNFLUSHED_BYTES:
                os.fsync(file.fileno())
                flushed = done
            if progress:
                progress(done, total)
    return digest.hexdigest()


def stored_tensors(path: Path) -> dict[str, StoredTensor]:
    """The contents of a file whose checksum has been found right."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    dtypes = {code: name for name, code in _CODES.items()}
    return {
        name: StoredTensor(
            path, 8 + length + entry["data_offsets"][0], dtypes[entry["dtype"]], (*entry["shape"],)
        )
        for name, entry in sorted(header.items())
    }
