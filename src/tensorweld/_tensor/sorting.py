"""Sorting, searching and sets."""

from __future__ import annotations

from typing import Literal, NamedTuple

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.errors import ShapeError, TraceError
from tensorweld._core.index import Dim
from tensorweld._flags import check_flags
from tensorweld._graph.node import Node
from tensorweld._tensor.creation import full, zeros_like
from tensorweld._tensor.evaluation import materialise
from tensorweld._tensor.indexing import take
from tensorweld._tensor.manipulation import concat, moveaxis, reshape
from tensorweld._tensor.masks import depends_on_data, true_positions
from tensorweld._tensor.operands import Operand, as_axis, as_dim, node_of, promoted
from tensorweld._tensor.statistics import cumulative_sum, diff
from tensorweld._tensor.tensor import Tensor


def _read(lines: Tensor, places: Tensor) -> Tensor:
    """Elements along the last axis. A place outside it reads some element and does not raise."""
    return Tensor(ops.Gather(lines.ndim - 1)(lines._node, places._node))


def _moved(lines: Tensor, places: Tensor) -> Tensor:
    """Each element put at its place along the last axis."""
    return Tensor(
        ops.ScatterSet(lines.ndim - 1)(zeros_like(lines)._node, places._node, lines._node)
    )


def _lines(name: str, x: Operand, axis: int) -> Node:
    node = node_of(x)
    return ops.move_axis(node, as_axis(name, axis, node.rank), node.rank - 1)


def argsort(
    x: Operand, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Tensor:
    """The positions that sort `x`. Equal elements always keep their order; NaN is the largest."""
    check_flags("argsort", descending=descending, stable=stable)
    lines = _lines("argsort", x, axis)
    order = ops.Order(bool(descending), lines.shape[-1])(lines)
    return moveaxis(ops.cast(order, dtypes.int64), -1, axis)


def sort(x: Operand, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """The elements in the order of `argsort`."""
    check_flags("sort", descending=descending, stable=stable)
    return moveaxis(ops.Sort(bool(descending))(_lines("sort", x, axis)), -1, axis)


class TopKResult(NamedTuple):
    values: Tensor
    indices: Tensor


def top_k(x: Operand, /, k: Dim, *, axis: int = -1) -> TopKResult:
    """The `k` largest elements along `axis`, from the largest down, and their positions.

    They are the first `k` of a descending `sort` and `argsort`, without the work for the rest.
    """
    lines = _lines("top_k", x, axis)
    order = Tensor(ops.Order(True, as_dim(k))(lines))
    found = _read(Tensor(lines), order), order.astype(dtypes.int64)
    return TopKResult(*(moveaxis(part, -1, axis) for part in found))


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
    table, queries = map(Tensor, promoted(x1, x2))
    if table.ndim != 1 or (sorter is not None and node_of(sorter).shape != table.shape):
        raise ShapeError(f"searchsorted takes a vector and a sorter as long, not {table.shape}")
    table = table if sorter is None else take(table, sorter)
    return Tensor(ops.Search(side == "right")(table._node, queries._node))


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
