"""Bringing a GGUF file's tensors into memory."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeAlias

import numpy as np

import tensorweld as tw
from tensorweld import nn
from tensorweld._files import open_replaceable
from tensorweld.models._checkpoint import CheckpointError
from tensorweld.models._gguf.blocks import QUANTISED
from tensorweld.models._gguf.header import Header, Stored
from tensorweld.nn._storage import holding

Array: TypeAlias = np.ndarray[Any, Any]

_FLOATS: Mapping[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": tw.bfloat16}
_GROUP = 32  # the rows of a `BlockMatrix` that make one step along the first axis of its arrays
_SLICE_BYTES = 2 << 20  # unpacked at a time, since scratch memory is larger still and is kept


def check_tensors(header: Header) -> None:
    """Refuse a file unless each tensor has a known type, and bytes of its own."""
    path, tensors = header.metadata.name, header.tensors
    for name, stored in tensors.items():
        if stored.kind not in (known := [*_FLOATS, *QUANTISED]):
            raise CheckpointError(
                f"{path}: the type {stored.kind} of {name} is not supported; "
                f"supported: {', '.join(known)}"
            )
    names = sorted(tensors, key=lambda name: tensors[name].offset)
    ends = {name: stored.offset + stored.size for name, stored in tensors.items()}
    for name, following in itertools.pairwise(names):
        if ends[name] > tensors[following].offset:
            raise CheckpointError(f"{path} is damaged: {name} and {following} overlap")
    if names and (size := os.path.getsize(path)) < ends[names[-1]]:
        first = next(name for name in names if ends[name] > size)
        raise CheckpointError(
            f"{path} is cut short in {first}: it has {size:,} of {ends[names[-1]]:,} bytes"
        )


def numbers(stored: Stored) -> Array:
    """A small tensor as float32."""
    if stored.kind in _FLOATS:
        return np.array(_mapped(stored).view(_FLOATS[stored.kind]), "float32").reshape(stored.shape)
    matrix = unpacked(stored.kind, _mapped(stored).reshape(1, -1))
    return np.array(matrix.dense()).reshape(stored.shape)


def weight(stored: Stored, order: Array | None) -> tw.Tensor | nn.BlockMatrix:
    """A tensor, with its rows taken in `order` if one is given."""
    if len(stored.shape) != 2:
        return tw.asarray(numbers(stored) if order is None else numbers(stored)[order])
    rows = _mapped(stored).reshape(stored.shape[0], -1)
    if order is not None:
        rows = rows[order]
    if stored.kind in QUANTISED:
        return unpacked(stored.kind, rows)
    return holding(rows.view(_FLOATS[stored.kind]))


def unpacked(kind: str, rows: Array) -> nn.BlockMatrix:
    """The matrix whose rows have these bytes."""
    groups, step = -(-len(rows) // _GROUP), max(_SLICE_BYTES // (_GROUP * rows.shape[1]), 1)
    arrays: list[Array] = []
    for start in range(0, groups, step):
        some = rows[start * _GROUP : (start + step) * _GROUP]
        if lacking := -len(some) % _GROUP:
            some = np.pad(some, ((0, lacking), (0, 0)))
        pairs = some.view(np.uint16).reshape(len(some) // _GROUP, _GROUP, -1, QUANTISED[kind][0])
        leaves, structure = tw.tree.flatten(_unpacker(kind)(pairs))
        arrays = arrays or [_empty((groups, *x.shape[1:]), x.dtype) for x in leaves]
        for array, leaf in zip(arrays, leaves, strict=True):
            array[start : start + step] = np.asarray(leaf, copy=False)
    matrix: nn.BlockMatrix = tw.tree.unflatten(structure, [*map(holding, arrays)])
    matrix.shape = (len(rows), matrix.shape[1])  # it was traced with a symbol for the rows
    return matrix


@cache
def _unpacker(kind: str) -> Callable[[Array], Any]:
    def unpack(groups: tw.Tensor) -> nn.BlockMatrix:
        count, rows, *block = groups.shape
        return QUANTISED[kind][1](groups.reshape(count * rows, *block))

    return tw.jit(unpack, dynamic_axes={"groups": {0: "groups"}})


def _empty(shape: tuple[int, ...], dtype: Any) -> Array:
    """It starts at a cache line. The results of `jit` would be rounded up to huge pages."""
    owner = np.empty(math.prod(shape) * dtype.itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, owner, -owner.ctypes.data % 64)


def _mapped(stored: Stored) -> Array:
    """Each tensor has a mapping of its own, so that its pages go when it has been unpacked."""
    try:
        with open_replaceable(stored.path) as file:
            return np.asarray(np.memmap(file, np.uint8, "r", stored.offset, stored.size))
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{stored.path} cannot be read: {error}") from None
