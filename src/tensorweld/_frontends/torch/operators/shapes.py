"""Views, copies and joins."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorweld as tw
from tensorweld import Tensor, nn
from tensorweld._frontends.arrays import clamped_run, cut, padded, pieces, transposed, widened
from tensorweld._frontends.sizes import Dim, at_least, fixed, greatest, least, same
from tensorweld._frontends.torch.operators.elementwise import typed
from tensorweld._frontends.torch.operators.table import LackingError, operator


@operator("alias clone detach lift_fresh lift_fresh_copy _to_copy")
@operator("convert_element_type", "prims")
def itself(x: Tensor, *cast: Any) -> Tensor:
    return x


@operator("copy")
def copy(x: Tensor, source: Any, non_blocking: bool) -> Tensor:
    return tw.broadcast_to(typed(source, x.dtype), x.shape)


@operator("view _unsafe_view view_copy")
def view(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    return x.reshape(tuple(shape))


@operator("view.dtype")
def reinterpreted(x: Tensor, theirs: Any, *, dtype: Any) -> Tensor:
    if dtype.itemsize != x.itemsize:
        raise LackingError("as a dtype of another size")
    return tw.bitcast(x, dtype)


@operator("permute")
def permute(x: Tensor, axes: Sequence[int]) -> Tensor:
    return tw.permute_dims(x, tuple(axes))


@operator("t transpose.int")
def transpose(x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    return x.swapaxes(first, second) if x.ndim else x


@operator("expand")
def expand(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    sizes = (x.shape[n - len(shape)] if size == -1 else size for n, size in enumerate(shape))
    return tw.broadcast_to(x, tuple(sizes))


@operator("broadcast_in_dim", "prims")
def broadcast(x: Tensor, shape: Sequence[Dim], axes: Sequence[int]) -> Tensor:
    kept = dict(zip(axes, x.shape, strict=True))
    return tw.broadcast_to(x.reshape([kept.get(n, 1) for n in range(len(shape))]), tuple(shape))


@operator("squeeze squeeze.dim squeeze.dims")
def squeeze(x: Tensor, axes: int | Sequence[int] | None = None) -> Tensor:
    given = range(x.ndim) if axes is None else [axes] if isinstance(axes, int) else axes
    return x.squeeze(tuple(axis for axis in given if x.ndim and same(x.shape[axis], 1)))


@operator("unsqueeze")
def unsqueeze(x: Tensor, axis: int) -> Tensor:
    return tw.expand_dims(x, axis=axis)


@operator("flip")
def flip(x: Tensor, axes: Sequence[int]) -> Tensor:
    return tw.flip(x, axis=tuple(axes)) if x.ndim else x


@operator("repeat")
def repeat(x: Tensor, counts: Sequence[Dim]) -> Tensor:
    shape = [*[1] * (len(counts) - x.ndim), *x.shape]
    spread = x.reshape([part for size in shape for part in (1, size)])
    pairs = [*zip(counts, shape, strict=True)]
    spread = tw.broadcast_to(spread, tuple(part for pair in pairs for part in pair))
    return spread.reshape([count * size for count, size in pairs])


def _run(size: Dim, start: Dim | None, stop: Dim | None, step: Dim) -> tuple[Dim, Dim, int]:
    is_open = stop is None or (isinstance(stop, int) and stop >= 2**62)
    stop = size if stop is None or is_open else stop
    return *clamped_run(size, 0 if start is None else start, stop, fixed(step)), fixed(step)


@operator("slice.Tensor")
def sliced(x: Tensor, axis: int, start: Dim | None, stop: Dim | None, step: Dim) -> Tensor:
    return cut(x, axis, *_run(x.shape[axis], start, stop, step))


@operator("select.int")
def select(x: Tensor, axis: int, place: Dim) -> Tensor:
    return cut(x, axis, place if at_least(place, 0) else place + x.shape[axis], 1).squeeze(axis)


@operator("slice_backward")
def slice_gradient(y: Tensor, shape: Sequence[Dim], *run: Any) -> Tensor:
    return transposed(lambda x: sliced(x, *run), shape, y)


@operator("select_backward")
def select_gradient(y: Tensor, shape: Sequence[Dim], axis: int, place: Dim) -> Tensor:
    return transposed(lambda x: select(x, axis, place), shape, y)


@operator("slice_scatter")
def with_slice(
    x: Tensor, part: Tensor, axis: int, start: Dim | None, stop: Dim | None, step: Dim
) -> Tensor:
    size, part = x.shape[axis], part.astype(x.dtype)
    first, count, stride = _run(size, start, stop, step)
    if stride == 1:
        after = cut(x, axis, first + count, size - first - count)
        return tw.concat([cut(x, axis, 0, first), part, after], axis=axis)
    result = x.copy()
    result[(slice(None),) * (axis % x.ndim) + (slice(first, first + count * stride, stride),)] = (
        part
    )
    return result


@operator("select_scatter")
def with_element(x: Tensor, part: Tensor, axis: int, place: Dim) -> Tensor:
    place = place if at_least(place, 0) else place + x.shape[axis]
    return with_slice(x, tw.expand_dims(part, axis=axis % x.ndim), axis, place, place + 1, 1)


@operator("split_with_sizes unsafe_split_with_sizes")
def split(x: Tensor, counts: Sequence[Dim], axis: int) -> list[Tensor]:
    return pieces(x, axis, counts)


@operator("cat")
def concat(parts: Sequence[Tensor], axis: int, *, dtype: Any) -> Tensor:
    """torch passes over empty vectors, whatever the rank of the rest."""
    kept = [x.astype(dtype) for x in parts if x.shape != (0,)]
    return tw.concat(kept, axis=axis) if kept else parts[0]


@operator("constant_pad_nd")
def pad(x: Tensor, widths: Sequence[Dim], value: Any) -> Tensor:
    filler = typed(value, x.dtype)
    return padded(x, _margins(widths), value=filler)


def _margins(widths: Sequence[Dim]) -> list[tuple[Dim, Dim]]:
    return [*zip(widths[::2], widths[1::2], strict=True)][::-1]


def _pads(name: str, mode: str) -> None:
    def extended(x: Tensor, widths: Sequence[Dim]) -> Tensor:
        """torch cuts off after it has padded."""
        x = padded(x, _margins([greatest(width, 0) for width in widths]), mode)
        return padded(x, _margins([least(width, 0) for width in widths]))

    for count in (1, 2, 3):
        operator(f"{name}{count}d")(extended)
        operator(f"{name}{count}d_backward")(
            lambda y, x, widths: transposed(lambda x: extended(x, widths), x.shape, widened(y))
        )


_pads("reflection_pad", "reflect")
_pads("replication_pad", "edge")


@operator("unfold")
def unfold(x: Tensor, axis: int, size: Dim, step: Dim) -> Tensor:
    if not x.ndim:
        return cut(x[None], 0, 0, size)
    windows = nn.windows(tw.moveaxis(x, axis, -1), fixed(size), fixed(step))
    return tw.moveaxis(windows, -2, axis % x.ndim)


def _diagonal_places(x: Tensor, offset: int) -> tuple[Any, ...]:
    down, across = max(-offset, 0), max(offset, 0)
    steps = tw.arange(greatest(least(x.shape[-2] - down, x.shape[-1] - across), 0))
    return ..., steps + down, steps + across


@operator("diagonal")
def diagonal(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    x = tw.moveaxis(x, (first, second), (-2, -1))
    return x[_diagonal_places(x, offset)]


@operator("diagonal_scatter")
def with_diagonal(x: Tensor, line: Tensor, offset: int, first: int, second: int) -> Tensor:
    result = tw.moveaxis(x, (first, second), (-2, -1)).copy()
    result[_diagonal_places(result, offset)] = line.astype(x.dtype)
    return tw.moveaxis(result, (-2, -1), (first, second))
