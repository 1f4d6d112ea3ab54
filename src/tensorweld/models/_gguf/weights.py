"""Bringing a GGUF file's tensors into memory."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

import tensorweld as tw
from tensorweld import nn
from tensorweld._files import open_replaceable
from tensorweld.models._checkpoint import CheckpointError
from tensorweld.models._gguf.blocks import QUANTISED, Unpacker
from tensorweld.models._gguf.header import Header, Stored

Array: TypeAlias = np.ndarray[Any, Any]

_FLOATS: Mapping[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": tw.bfloat16}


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
    matrix = Unpacker()(stored.kind, _mapped(stored).reshape(1, -1))
    return np.array(matrix.dense()).reshape(stored.shape)


def weight(stored: Stored, order: Array | None, unpack: Unpacker) -> tw.Tensor | nn.BlockMatrix:
    """A tensor, with its rows taken in `order` if one is given."""
    if len(stored.shape) != 2:
        return tw.asarray(numbers(stored) if order is None else numbers(stored)[order])
    rows = _mapped(stored).reshape(stored.shape[0], -1)
    if order is not None:
        rows = rows[order]
    if stored.kind in QUANTISED:
        return unpack(stored.kind, rows)
    return tw.asarray(rows.view(_FLOATS[stored.kind]))


def _mapped(stored: Stored) -> Array:
    """Each tensor has a mapping of its own, so that its pages go when it has been unpacked."""
    try:
        with open_replaceable(stored.path) as file:
            return np.asarray(np.memmap(file, np.uint8, "r", stored.offset, stored.size))
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{stored.path} cannot be read: {error}") from None
