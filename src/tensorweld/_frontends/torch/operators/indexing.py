"""Reading and writing at positions that are data.

Only `index` and `index_put` count a negative position from the end. To the rest it is an error.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorweld as tw
from tensorweld import Tensor, nn
from tensorweld._frontends.arrays import (
    checked,
    extreme,
    positions,
    scattered,
    scattered_along,
    transposed,
    widened,
    within,
)
from tensorweld._frontends.sizes import Dim, at_least, same
from tensorweld._frontends.torch.operators.elementwise import promoted, typed
from tensorweld._frontends.torch.operators.table import LackingError, operator

_COMBINATIONS = {"sum": "add", "add": "add", "amax": "max", "amin": "min"}


def _vector(x: Tensor) -> Tensor:
    return x if x.ndim else x[None]


@operator("embedding")
def embedding(table: Tensor, ids: Tensor, *for_gradient: Any) -> Tensor:
    return nn.embedding(ids, table)


@operator("embedding_dense_backward")
def embedding_gradient(y: Tensor, ids: Tensor, rows: Dim, padding: Dim, scaled: bool) -> Tensor:
    y = widened(y)
    if scaled:
        counts = tw.scatter_add(tw.zeros(rows, dtype=y.dtype), ids, 1)
        y = y / tw.take(counts, ids)[..., None]
    y = y if padding == -1 else tw.where((ids == padding)[..., None], 0, y)
    return transposed(lambda table: nn.embedding(ids, table), (rows, y.shape[-1]), y)


@operator("index_select")
def index_select(x: Tensor, axis: int, ids: Tensor) -> Tensor:
    ids = checked(_vector(ids), _vector(x).shape[axis], negative=False)
    y = tw.take(_vector(x), ids, axis=axis)
    return y if x.ndim else y.reshape(())


@operator("gather")
def gather(x: Tensor, axis: int, ids: Tensor) -> Tensor:
    if same(ids.size, 0):
        return tw.zeros(ids.shape, dtype=x.dtype)
    places = checked(_vector(ids), _vector(x).shape[axis], negative=False)
    y = tw.take_along_axis(within(_vector(x), places, axis), places, axis=axis)
    return y.reshape(ids.shape)


def _positions(indices: Sequence[Tensor | None]) -> list[Tensor]:
    given = [x for x in indices if x is not None]
    if any(x.dtype in (tw.bool, tw.uint8) for x in given):
        raise LackingError("with a mask")
    return given


@operator("index.Tensor _unsafe_index.Tensor")
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    _positions(indices)
    return x[tuple(slice(None) if each is None else each for each in indices)]


@operator("index_put _unsafe_index_put")
def index_put(x: Tensor, indices: Sequence[Tensor | None], rows: Tensor, add: bool) -> Tensor:
    axes = [axis for axis, each in enumerate(indices) if each is not None]
    mask, rows = indices[axes[0]], rows.astype(x.dtype)
    if len(axes) == 1 and mask is not None and mask.dtype == tw.bool and rows.size == 1:
        mask = mask.reshape(*mask.shape, *[1] * (x.ndim - axes[0] - mask.ndim))
        return tw.where(mask, x + rows.reshape(()) if add else rows.reshape(()), x)
    ids, shape = tw.broadcast_arrays(*_positions(indices)), index(x, indices).shape
    rows = tw.broadcast_to(rows.reshape(rows.shape[max(rows.ndim - len(shape), 0) :]), shape)
    if axes[-1] - axes[0] < len(axes):  # then the positions' axes stand where these stood
        rank = ids[0].ndim
        rows = tw.moveaxis(rows, range(axes[0], axes[0] + rank), range(rank))
    front = range(len(axes))
    result = scattered(tw.moveaxis(x, axes, front), ids, rows, "add" if add else "set")
    return tw.moveaxis(result, front, axes)


def _addresses(x: Tensor, shape: Sequence[Dim], steps: Sequence[Dim], start: Dim | None) -> Tensor:
    first = 0 if start is None else start
    last = first + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
    if not at_least(x.size - 1, last):
        raise tw.ShapeError("as_strided reaches beyond its argument")
    return sum((positions(shape, n) * step for n, step in enumerate(steps)), tw.asarray(first))


@operator("as_strided")
def strided(x: Tensor, *place: Any, order: Sequence[int]) -> Tensor:
    """Pooling uses it to mark a result as channels-last."""
    return tw.take(tw.permute_dims(x, tuple(order)).ravel(), _addresses(x, *place))


@operator("as_strided_scatter")
def with_strided(x: Tensor, source: Tensor, *place: Any, order: Sequence[int]) -> Tensor:
    lying = tw.permute_dims(x, tuple(order))
    return tw.moveaxis(put(lying, _addresses(x, *place), source, False), range(x.ndim), order)


@operator("take")
def take(x: Tensor, ids: Tensor) -> Tensor:
    return tw.take(x.ravel(), ids)


@operator("put")
def put(x: Tensor, ids: Tensor, source: Tensor, add: bool) -> Tensor:
    return index_put(x.ravel(), [ids.ravel()], source.ravel(), add).reshape(x.shape)


@operator("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = tw.broadcast_arrays(x, mask)
    # An element that is not replaced reads a spare one, so that the source may be empty.
    places = tw.where(mask.ravel(), tw.cumulative_sum(mask.ravel()), 0)
    return tw.where(mask, tw.take(tw.pad(source.ravel(), (1, 0)), places).reshape(x.shape), x)


@operator("index_add")
def index_add(x: Tensor, axis: int, ids: Tensor, rows: Tensor, *, alpha: Any) -> Tensor:
    table, rows = (tw.moveaxis(_vector(each), axis, 0) for each in (x, rows))
    rows = rows if alpha == 1 else (rows * promoted(alpha, x.dtype)).astype(x.dtype)
    result = scattered(table, [checked(_vector(ids), table.shape[0], negative=False)], rows, "add")
    return tw.moveaxis(result, 0, axis).reshape(x.shape)


def _scatter(x: Tensor, axis: int, ids: Tensor, source: Any, combine: str) -> Tensor:
    if same(ids.size, 0):
        return x
    ids, rows = (
        checked(_vector(ids), _vector(x).shape[axis], negative=False),
        typed(source, x.dtype),
    )
    if rows.ndim:
        rows = rows[tuple(slice(size) for size in ids.shape)]
    rows = tw.broadcast_to(rows, ids.shape)
    return scattered_along(_vector(x), axis, ids, rows, combine).reshape(x.shape)


@operator("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def scatter(x: Tensor, axis: int, ids: Tensor, source: Any, *, reduce: str = "") -> Tensor:
    if reduce == "multiply":
        raise LackingError("with reduce='multiply'")
    return _scatter(x, axis, ids, source, reduce or "set")


@operator("scatter_add")
def scatter_add(x: Tensor, axis: int, ids: Tensor, source: Tensor) -> Tensor:
    return _scatter(x, axis, ids, source, "add")


@operator("scatter_reduce.two")
def scatter_reduce(
    x: Tensor, axis: int, ids: Tensor, source: Tensor, reduce: str, *, include_self: bool
) -> Tensor:
    if reduce == "prod":
        raise LackingError("with reduce='prod'")
    combine = _COMBINATIONS.get(reduce, "add")
    if not include_self:
        neutral = 0 if combine == "add" else extreme(x.dtype, lowest=combine == "max")
        x = _scatter(x, axis, ids, neutral, "set")
    result = _scatter(x, axis, ids, source, combine)
    if reduce != "mean":
        return result
    counts = _scatter(tw.full(x.shape, int(include_self), dtype=tw.int64), axis, ids, 1, "add")
    counts = tw.maximum(counts, 1).astype(widened(x).dtype)
    return result / counts if tw.isdtype(x.dtype, "real floating") else result // counts


@operator("searchsorted.Tensor searchsorted.Scalar")
def searchsorted(
    line: Tensor, x: Any, *, out_int32: bool, right: bool, side: str | None, common: Any
) -> Tensor:
    if line.ndim != 1:
        raise LackingError("in several lines")
    where = "right" if right or side == "right" else "left"
    return tw.searchsorted(typed(line, common), typed(x, common), side=where)  # type: ignore[arg-type]


@operator("bucketize.Tensor bucketize.Scalar")
def bucketize(x: Any, line: Tensor, *, out_int32: bool, right: bool, common: Any) -> Tensor:
    return searchsorted(line, x, out_int32=out_int32, right=right, side=None, common=common)
