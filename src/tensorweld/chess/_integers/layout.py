"""Where a save list puts each element of each weight, found by sending their numbers through it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from .._data.records import Array
from .._errors import ChessError
from .._networks.export import TYPES, SaveEntry, SaveList
from .description import FORMAT, VERSION, Description, Run, Stored, packed

Shape = tuple[int, ...]
_MOST_LISTED = 1 << 23


class _Placed(NamedTuple):
    entry: SaveEntry
    offset: int
    numbers: Array | None  # from 1, of the elements in the file's order; 0 is padding
    factor: float = 1  # by which its transform multiplies


def layout_of(name: str, save_list: SaveList, shapes: Mapping[str, Shape]) -> Description:
    """A description without steps."""
    offset, fixed, runs = 0, [], []
    pieces: dict[str, list[_Placed]] = defaultdict(list)
    for entry in save_list:
        if isinstance(entry, bytes):
            fixed += [(offset, entry.hex())] if entry else []
            offset += len(entry)
            continue
        if entry.name not in shapes:
            raise ChessError(f"the save list names {entry.name!r}, which is no weight")
        pieces[entry.name].append(piece := _placed(entry, offset, shapes[entry.name]))
        count = math.prod(shapes[entry.name]) if piece.numbers is None else piece.numbers.size
        runs += [Run(offset, count, entry.dtype)] if entry.compress else []
        offset += count * itemsize(entry.dtype)
    tensors = tuple(_stored(own, shapes) for own in pieces.values())
    return Description(
        FORMAT, VERSION, name, offset, fixed=tuple(fixed), compressed=tuple(runs), tensors=tensors
    )


def itemsize(type: str) -> int:
    return np.dtype(TYPES[type]).itemsize


def _placed(entry: SaveEntry, offset: int, shape: Shape) -> _Placed:
    if entry.transform is None:
        return _Placed(entry, offset, None)

    def sent(values: Array) -> Array:
        found = np.asarray(entry.transform(values) if entry.transform else values, np.float64)
        return (found.T if entry.transpose else found).ravel()

    ones = sent(np.ones(shape))
    factor = float(ones.max(initial=0))
    found = sent(np.arange(1.0, math.prod(shape) + 1).reshape(shape)) / (factor or 1)
    numbers = np.rint(found)
    alike = factor > 0 and np.array_equal(ones, factor * (numbers > 0))
    if not (alike and np.abs(found - numbers).max() < 1e-3 and numbers.max() <= math.prod(shape)):
        raise ChessError(
            f"the transform of {entry.name} does more than reorder, pad with zeros and scale"
        )
    return _Placed(entry, offset, numbers.astype(np.int64), factor)


def _stored(pieces: list[_Placed], shapes: Mapping[str, Shape]) -> Stored:
    entry, offset, numbers, factor = pieces[0]
    size, shape = itemsize(entry.dtype), shapes[entry.name]
    if len({(x.entry.dtype, x.entry.scale * x.factor, x.entry.factoriser) for x in pieces}) > 1:
        raise ChessError(f"the save list has {entry.name} in several types or scales")
    places, dims = "", shape
    if len(pieces) == 1 and numbers is None:
        strides = tuple(size * math.prod(shape[n + 1 :]) for n in range(len(shape)))
        strides = (size, size * shape[0]) if entry.transpose else strides
    else:
        found = _offsets(pieces, shape)
        if regular := _strided(found):
            offset, (dims, strides) = int(found[0]), regular
        elif found.size > _MOST_LISTED:
            raise ChessError(
                f"the order of {entry.name} follows no pattern, and only {_MOST_LISTED:,} "
                "elements can be listed one by one"
            )
        else:
            offset, dims, strides = int(found.min()), (), ()
            places = packed(found - offset)
    factors = "" if entry.factors is None else packed(np.array(entry.factors, np.int32))
    scale = entry.scale * factor
    layout = entry.name, offset, entry.dtype, shape, scale, dims, strides, places
    shared = shapes.get(entry.factoriser or "", ())
    return Stored(*layout, entry.round, entry.factoriser, shared, factors)


def _offsets(pieces: list[_Placed], shape: Shape) -> Array:
    """Of each element, in C order."""
    found, name = np.full(math.prod(shape), -1), pieces[0].entry.name
    count = 0
    for entry, offset, numbers, _ in pieces:
        if numbers is None:
            whole = np.arange(1, found.size + 1).reshape(shape)
            numbers = (whole.T if entry.transpose else whole).ravel()
        used = np.flatnonzero(numbers)
        found[numbers[used] - 1] = offset + itemsize(entry.dtype) * used
        count += len(used)
    if count != found.size or found.min() < 0:
        raise ChessError(f"the save list does not have each element of {name} exactly once")
    return found


def _strided(offsets: Array) -> tuple[Shape, Shape] | None:
    """The sizes and strides of nested loops that visit `offsets` in order, if there are any."""
    dims: list[int] = []
    strides: list[int] = []
    while len(offsets) > 1:
        steps = np.diff(offsets)
        length = math.gcd(len(offsets), *(np.flatnonzero(steps != steps[0]) + 1).tolist())
        if length == 1:
            return None
        dims, strides = [length, *dims], [int(steps[0]), *strides]
        offsets = offsets[::length]
    return tuple(dims), tuple(strides)
