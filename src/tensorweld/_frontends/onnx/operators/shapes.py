"""Making tensors, and rearranging their elements."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

import tensorweld as tw
from tensorweld import Tensor
from tensorweld._frontends import arrays, values
from tensorweld._frontends.onnx.graphs import dimensions, integers
from tensorweld._frontends.onnx.graphs import value as value_of
from tensorweld._frontends.onnx.operators.table import operator
from tensorweld._frontends.sizes import Dim, fixed, greatest, least, same


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise tw.ShapeError(f"a tensor with {rank} axes has no axis {axis}")
    return axis % rank


def _vector(sizes: Any) -> Tensor:
    is_plain = all(isinstance(size, int) for size in sizes)
    return values.constant(np.array(sizes, np.int64)) if is_plain else tw.asarray([*sizes])


@operator("Constant")
def constant(
    *,
    value: Tensor | None = None,
    sparse_value: Tensor | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
) -> Tensor:
    for tensor in (value, sparse_value):
        if tensor is not None:
            return tensor
    for given, dtype in [
        (value_int, "i8"),
        (value_ints, "i8"),
        (value_float, "f4"),
        (value_floats, "f4"),
    ]:
        if given is not None:
            return values.constant(np.array(given, dtype))
    raise tw.GraphError("it has no value")


@operator("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    filler = tw.zeros((), dtype=tw.float32) if value is None else value.reshape(())
    return tw.broadcast_to(filler, dimensions(shape))


@operator("Range")
def arange(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: Any = None) -> Tensor:
    if (step := value_of(delta).item()) == 0:
        raise tw.ShapeError("its step is 0")
    if arrays.is_float(start.dtype):
        count: Dim = math.ceil((value_of(limit).item() - value_of(start).item()) / step)
    else:
        (span,) = dimensions(limit - start if step > 0 else start - limit)
        count = (span + abs(step) - 1) // abs(step)
    first = arrays.widened(start).reshape(())
    offsets: Tensor = tw.arange(greatest(count, 0), dtype=first.dtype) * step
    return (offsets + first).astype(start.dtype)


@operator("EyeLike")
def eye_like(x: Tensor, *, k: int, dtype: Any = None) -> Tensor:
    return tw.eye(*x.shape, k=k, dtype=x.dtype if dtype is None else dtype)


@operator("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int) -> Tensor:
    diagonal = arrays.positions(x.shape[-2:], 1) - arrays.positions(x.shape[-2:], 0)
    edge = 0 if k is None else k.reshape(())
    return tw.where(diagonal >= edge if upper else diagonal <= edge, x, False)


@operator("Shape")
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return _vector(x.shape[start:end])


@operator("Size")
def size(x: Tensor) -> Tensor:
    return _vector([x.size]).reshape(())


@operator("Reshape")
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    sizes = [-1 if same(size, -1) else size for size in dimensions(shape)]
    kept = [] if allowzero else [axis for axis, size in enumerate(sizes) if same(size, 0)]
    for axis in kept:
        sizes[axis] = x.shape[axis_of(axis, x.ndim)]
    return x.reshape(sizes)


@operator("Flatten")
def flatten(x: Tensor, *, axis: int) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def squeeze(x: Tensor, axes: Any = None) -> Tensor:
    named = [] if axes is None else integers(axes)
    return tw.squeeze(x, named or [axis for axis, size in enumerate(x.shape) if same(size, 1)])


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: Any) -> Tensor:
    return tw.expand_dims(x, integers(axes))


@operator("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return tw.transpose(x, perm)


@operator("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return tw.broadcast_arrays(x, tw.zeros(dimensions(shape)))[0]


@operator("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    return tw.tile(x, dimensions(repeats))


@operator("Concat")
def concat(*inputs: Tensor, axis: int) -> Tensor:
    return tw.concat(
        [x for x in inputs if x.size != 0] if _has_stray(inputs) else inputs, axis=axis
    )


def _has_stray(inputs: tuple[Tensor, ...]) -> bool:
    """torch lets an empty vector be joined to anything, and exports that as it is."""
    return any(x.shape == (0,) for x in inputs) and any(x.size != 0 for x in inputs)


@operator("Split")
def split(
    x: Tensor, split: Any = None, *, axis: int, outputs: int, num_outputs: int = 0
) -> tuple[Tensor, ...]:
    total = x.shape[axis_of(axis, x.ndim)]
    each = (total + outputs - 1) // outputs
    counts = dimensions(split) if split is not None else []
    counts = counts or [least(each, greatest(total - n * each, 0)) for n in range(outputs)]
    return tuple(arrays.pieces(x, axis, counts))


@operator("Slice")
def cut(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Tensor | None = None) -> Tensor:
    firsts, lasts = dimensions(starts), dimensions(ends)
    named = [*range(len(firsts))] if axes is None else integers(axes)
    strides = [1] * len(firsts) if steps is None else integers(steps)
    if 0 in strides or {len(lasts), len(named), len(strides)} != {len(firsts)}:
        raise tw.ShapeError(f"it cannot go from {firsts} to {lasts} by {strides} along {named}")
    for axis, start, stop, step in zip(named, firsts, lasts, strides, strict=True):
        run = arrays.clamped_run(x.shape[axis_of(axis, x.ndim)], start, stop, step)
        x = arrays.cut(x, axis, *run, step)
    return x


@operator("Pad")
def pad(
    x: Tensor,
    pads: Any,
    value: Any = None,
    axes: Tensor | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"],
) -> Tensor:
    named, widths = range(x.ndim) if axes is None else integers(axes), dimensions(pads)
    if len(widths) != 2 * len(named):
        raise tw.ShapeError(f"{widths} are not two widths for each of {len(named)} axes")
    margins: list[tuple[Dim, Dim]] = [(0, 0)] * x.ndim
    for n, axis in enumerate(named):
        margins[axis_of(axis, x.ndim)] = widths[n], widths[len(named) + n]
    if isinstance(value, Tensor):
        value = value.reshape(()) if value.size == 1 else None
    return arrays.padded(x, margins, mode, 0 if value is None else value)


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    (batch, channels, height, width), side = x.shape, blocksize
    depth = channels // side**2
    if mode == "DCR":
        blocks = x.reshape(batch, side, side, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, depth, side, side, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, height * side, width * side)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    (batch, channels, height, width), side = x.shape, blocksize
    blocks = x.reshape(batch, channels, height // side, side, width // side, side)
    blocks = blocks.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return blocks.reshape(batch, channels * side**2, height // side, width // side)


@operator("SplitToSequence")
def split_to_sequence(
    x: Tensor, split: Tensor | None = None, *, axis: int, keepdims: int
) -> list[Tensor]:
    if split is not None and split.ndim:
        return arrays.pieces(x, axis, dimensions(split))
    total, (each,) = (
        fixed(x.shape[axis_of(axis, x.ndim)]),
        [1] if split is None else integers(split),
    )
    parts = arrays.pieces(x, axis, [min(each, total - start) for start in range(0, total, each)])
    return parts if keepdims or split is not None else [part.squeeze(axis) for part in parts]
