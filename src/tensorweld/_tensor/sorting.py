"""Sorting, searching and sets. A sort ranks short blocks by counting, then merges them by ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.errors import ShapeError, TraceError
from tensorweld._core.index import Dim, Index, ceiling_divide
from tensorweld._flags import check_flags
from tensorweld._tensor.creation import arange, full, zeros_like
from tensorweld._tensor.elementwise import bitcast, isnan, stop_gradient, where
from tensorweld._tensor.evaluation import materialise
from tensorweld._tensor.indexing import take
from tensorweld._tensor.manipulation import broadcast_to, concat, flip, moveaxis, pad, reshape
from tensorweld._tensor.operands import Operand, as_axis, node_of, placed, promoted
from tensorweld._tensor.scans import depends_on_data, doublings, true_positions
from tensorweld._tensor.statistics import cumulative_sum, diff, sum
from tensorweld._tensor.tensor import Tensor

_BLOCK = 256  # up to this length, comparing all pairs in vectors is no slower than merging


def _keys(x: Tensor) -> Tensor:
    """Integers in the order of `x`, in which the zeros are equal and NaN comes last."""
    if not dtypes.is_float(x.dtype):
        return x.astype(dtypes.uint8) if x.dtype == dtypes.bool_ else x
    x = stop_gradient(x)
    bits = bitcast(x, f"i{x.dtype.itemsize}")
    top = int(dtypes.extremes(bits.dtype)[1])
    return where(isnan(x), top, where(bits < 0, -(bits & top), bits))


def _read(lines: Tensor, places: Tensor) -> Tensor:
    """Elements along the last axis. A place outside it reads some element and does not raise."""
    return Tensor(ops.Gather(lines.ndim - 1)(lines._node, places._node))


def _moved(lines: Tensor, places: Tensor) -> Tensor:
    """Each element put at its place along the last axis."""
    return Tensor(
        ops.ScatterSet(lines.ndim - 1)(zeros_like(lines)._node, places._node, lines._node)
    )


def _count_before(lines: Tensor, like: Tensor, before: Callable[[Tensor], Tensor]) -> Tensor:
    """By bisection, how many elements at the front of each line are `before` each query."""
    length = lines.shape[-1]
    count = zeros_like(like, dtype=_place_dtype(length))
    for step in reversed(doublings(length + 1)):
        ahead = count + step
        count = where((ahead <= length) & before(_read(lines, ahead - 1)), ahead, count)
    return count


def _place_dtype(length: Dim) -> dtypes.DType:
    return dtypes.int32 if isinstance(length, int) and length < 2**29 else dtypes.int64


def _order(keys: Tensor) -> Tensor:
    """The stable sorting permutation along the last axis."""
    *lead, length = keys.shape
    blocks = 1 if isinstance(length, Index) else 1 << (max(length - 1, 0) // _BLOCK).bit_length()
    width = ceiling_divide(length, blocks)
    # The padding is no smaller than any key and stands last, so that is where it ends up.
    spare = {-1: (0, blocks * width - length)}
    keys = pad(keys, spare, constant_values=dtypes.extremes(keys.dtype)[1])
    dtype = _place_dtype(length)
    sources = broadcast_to(arange(blocks * width, dtype=dtype), keys.shape)

    keys, places = reshape(keys, (*lead, blocks, width)), arange(width, dtype=dtype)
    mine, others = keys[..., :, None], keys[..., None, :]
    ahead = (others < mine) | ((others == mine) & (places < places[:, None]))
    ranks = sum(ahead, axis=-1, dtype=dtype)
    while True:
        keys, sources = (_moved(reshape(x, ranks.shape), ranks) for x in (keys, sources))
        if blocks == 1:
            return sources[..., 0, :length].astype(dtypes.int64)
        ranks = _merged_ranks(reshape(keys, (*lead, blocks // 2, 2, width)), dtype)
        blocks, width = blocks // 2, width * 2
        ranks = reshape(ranks, (*lead, blocks, width))


def _merged_ranks(pairs: Tensor, dtype: dtypes.DType) -> Tensor:
    """Where each key goes when two sorted runs merge. The first run wins ties."""
    second = (arange(2) == 1)[:, None]
    passed = _count_before(
        flip(pairs, axis=-2), pairs, lambda other: (other < pairs) | ((other == pairs) & second)
    )
    return arange(pairs.shape[-1], dtype=dtype) + passed.astype(dtype)


def _lines(name: str, x: Operand, axis: int, descending: bool) -> tuple[Tensor, Tensor]:
    node = node_of(x)
    lines = moveaxis(node, as_axis(name, axis, node.rank), -1)
    return lines, _order(~_keys(lines) if descending else _keys(lines))


def argsort(
    x: Operand, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Tensor:
    """The positions that sort `x`. Equal elements always keep their order; NaN is the largest."""
    check_flags("argsort", descending=descending, stable=stable)
    return moveaxis(_lines("argsort", x, axis, descending)[1], -1, axis)


def sort(x: Operand, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """The elements in the order of `argsort`."""
    check_flags("sort", descending=descending, stable=stable)
    return moveaxis(_read(*_lines("sort", x, axis, descending)), -1, axis)


def searchsorted(
    x1: Operand,
    x2: Operand,
    /,
    *,
    side: Literal["left", "right"] = "left",
    sorter: Operand | None = None,
) -> Tensor:
    """Where each of `x2` would go into the sorted vector `x1`: left or right of its equals."""
    if side not in ("left", "right"):
        raise ValueError(f"searchsorted: side is 'left' or 'right', not {side!r}")
    table, queries = (_keys(Tensor(node)) for node in promoted(x1, x2))
    if table.ndim != 1 or (sorter is not None and node_of(sorter).shape != table.shape):
        raise ShapeError(f"searchsorted takes a vector and a sorter as long, not {table.shape}")
    table = table if sorter is None else take(table, sorter)
    count = _count_before(table, queries, queries.__gt__ if side == "left" else queries.__ge__)
    return Tensor(placed(count.astype(dtypes.int64)._node, table._node.device))


def nonzero(x: Operand, /) -> tuple[Tensor, ...]:
    """For each axis, the positions of the elements that are not zero, in row-major order."""
    mask = node_of(x, dtypes.bool_)
    if not mask.rank:
        raise ShapeError("nonzero needs a tensor with an axis")
    offsets, positions = Tensor(true_positions("nonzero", mask)), []
    for size in reversed(mask.shape[1:]):
        positions.append(offsets % size)
        offsets = offsets // size
    return offsets, *reversed(positions)


class UniqueAllResult(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCountsResult(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverseResult(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def _unique(name: str, x: Operand) -> UniqueAllResult:
    node = node_of(x)
    flat = reshape(node, (node.type.size,))
    order = argsort(flat)
    try:
        materialise([order])  # all four results need it
    except TraceError as error:
        raise depends_on_data(name, error) from None
    ranked = _read(flat, order)
    fresh = concat([full(min(flat.size, 1), True), ranked[1:] != ranked[:-1]])
    starts = Tensor(true_positions(name, fresh._node))
    inverse = reshape(_moved(cumulative_sum(fresh) - 1, order), node.shape)
    counts = diff(starts, append=flat.size)
    return UniqueAllResult(_read(ranked, starts), _read(order, starts), inverse, counts)


def unique_all(x: Operand, /) -> UniqueAllResult:
    """The distinct values, sorted; where each first stands; each element's value; the counts.

    Every NaN is distinct. The shapes depend on the data, so `jit` cannot trace this.
    """
    return _unique("unique_all", x)


def unique_counts(x: Operand, /) -> UniqueCountsResult:
    """The `values` and `counts` of `unique_all`."""
    result = _unique("unique_counts", x)
    return UniqueCountsResult(result.values, result.counts)


def unique_inverse(x: Operand, /) -> UniqueInverseResult:
    """The `values` and `inverse_indices` of `unique_all`."""
    result = _unique("unique_inverse", x)
    return UniqueInverseResult(result.values, result.inverse_indices)


def unique_values(x: Operand, /) -> Tensor:
    """The `values` of `unique_all`."""
    return _unique("unique_values", x).values
