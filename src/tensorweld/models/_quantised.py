"""A checkpoint's quantised matrices. They are made once, and then mapped from the user's cache."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

import tensorweld as tw
from tensorweld import nn
from tensorweld._files import atomic_output, cache_folder, make_cache_folder, open_replaceable
from tensorweld.nn._storage import holding

Matrices: TypeAlias = dict[str, nn.BlockMatrix]

KINDS = ("int8", "int4")
_FORMAT = 1
_MOST_BYTES = 32 << 30  # of other models' matrices
_LINE = 64  # safetensors would not align arrays so, and vectors would straddle cache lines


def rounded(matrix: tw.Tensor, kind: str) -> Any:
    layer = nn.Linear(1, 1, bias=False, init=tw.init.Zeros())
    layer.weight = matrix
    return nn.quantise(layer, kind).weight


def kept(sources: Sequence[Path], recipe: str, make: Callable[[], Matrices]) -> Matrices:
    """What `make` gives, which follows from those files and the `recipe`."""
    path = _path(sources, recipe)
    with contextlib.suppress(OSError, KeyError, TypeError, ValueError):  # it is absent or damaged
        return _loaded(path)
    if matrices := make():
        try:
            _save(matrices, path)
        except OSError as error:
            warnings.warn(f"the quantised weights cannot be kept: {error}", stacklevel=2)
    return matrices


def _path(sources: Sequence[Path], recipe: str) -> Path:
    """Named by where the weights lie, and then by the state that they are in."""
    place = [recipe, *(source.resolve() for source in sources)]
    state = [_FORMAT, *((x.st_size, x.st_mtime_ns, x.st_ctime_ns) for x in map(Path.stat, sources))]
    digests = (hashlib.sha256(repr(key).encode()).hexdigest()[:32] for key in (place, state))
    return cache_folder() / "models" / f"{'-'.join(digests)}.matrices"


def _save(matrices: Matrices, path: Path) -> None:
    make_cache_folder(path.parent)
    size = 0
    for other in sorted(path.parent.glob("*-*.matrices"), key=lambda x: -x.stat().st_mtime):
        size += other.stat().st_size
        if size > _MOST_BYTES or other.name.startswith(path.name.partition("-")[0]):
            other.unlink(missing_ok=True)
    arrays = {name: np.asarray(x, copy=False) for name, x in nn.named_tensors(matrices).items()}
    with atomic_output(path) as file:
        places = {}
        for name, array in arrays.items():
            places[name] = array.shape, array.dtype.name, file.tell()
            file.write(array.view(np.uint8).data)
            file.write(bytes(-file.tell() % _LINE))
        settings = {name: matrix._settings() for name, matrix in matrices.items()}
        index = json.dumps([_FORMAT, settings, places]).encode()
        file.write(index + len(index).to_bytes(8))


def _loaded(path: Path) -> Matrices:
    """The arrays come first, then their index, and last its length."""
    with open_replaceable(path) as file:
        whole = np.asarray(np.memmap(file, np.uint8, "r"))
    length = int.from_bytes(whole[-8:].tobytes())
    if length > len(whole):
        raise ValueError("it is cut short")
    _, settings, places = json.loads(whole[-8 - length : -8].tobytes())
    stored = {
        name: holding(np.ndarray(shape, getattr(tw, dtype), whole.data, start))
        for name, (shape, dtype, start) in places.items()
    }
    with contextlib.suppress(OSError):
        os.utime(path)  # marks it as recently used
    return {name: nn.BlockMatrix._restored(x, stored, name) for name, x in settings.items()}
