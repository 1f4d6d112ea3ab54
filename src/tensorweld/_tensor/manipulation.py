"""Functions that rearrange elements. Most are views, which copy nothing."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.errors import DTypeError, ShapeError, TraceError
from tensorweld._core.index import Dim, Index, divide, product
from tensorweld._flags import check_flags
from tensorweld._graph.node import Node
from tensorweld._tensor import operators
from tensorweld._tensor.masks import depends_on_data
from tensorweld._tensor.operands import (
    Axes,
    Operand,
    ShapeLike,
    aligned,
    as_axes,
    as_axis,
    as_dims,
    as_shape,
    counter,
    node_of,
    promoted,
    with_size,
)
from tensorweld._tensor.tensor import Tensor


def reshape(x: Operand, /, shape: ShapeLike, *, copy: bool | None = None) -> Tensor:
    """The same elements, in row-major order, in another shape. One size may be -1."""
    check_flags("reshape", copy=copy)
    node, sizes = node_of(x), as_dims(shape)
    if -1 in sizes:
        axis = sizes.index(-1)
        others = with_size(sizes, axis)
        rest = product(others)
        if rest == 0 or any(isinstance(size, int) and size < 0 for size in others):
            raise ShapeError(f"reshape: the -1 in {sizes} has no one value for {node.type}")
        size, left = divide(node.type.size, rest)
        if left != 0:
            raise ShapeError(f"reshape: {node.type} does not divide into shape {sizes}")
        sizes = with_size(sizes, axis, size)
    return Tensor(ops.reshape(node, sizes))


def permute_dims(x: Operand, /, axes: Sequence[int]) -> Tensor:
    """Axis `i` of the result is axis `axes[i]` of `x`."""
    node = node_of(x)
    order = as_axes("permute_dims", axes, node.rank)
    if len(order) != node.rank:
        raise ShapeError(f"permute_dims: {axes} does not name every axis of {node.type}")
    return Tensor(ops.transpose(node, order))


def transpose(x: Operand, /, axes: Sequence[int] | None = None) -> Tensor:
    """`permute_dims`, by default into reverse order."""
    node = node_of(x)
    return permute_dims(node, range(node.rank)[::-1] if axes is None else axes)


def matrix_transpose(x: Operand, /) -> Tensor:
    """The last two axes swapped."""
    return Tensor(node_of(x)).mT


def moveaxis(x: Operand, source: Axes, destination: Axes, /) -> Tensor:
    """The `source` axes moved to `destination`; the others keep their order."""
    node = node_of(x)
    sources, places = (as_axes("moveaxis", axes, node.rank) for axes in (source, destination))
    if len(sources) != len(places):
        raise ShapeError(f"moveaxis: {source} and {destination} differ in length")
    order = [axis for axis in range(node.rank) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return Tensor(ops.transpose(node, order))


def expand_dims(x: Operand, /, axis: int | Sequence[int] = 0) -> Tensor:
    """`x` with a new axis of size 1 at `axis`."""
    node, axes = node_of(x), as_dims(axis)
    rank, shape = node.rank + len(axes), list(node.shape)
    for place in sorted(as_axes("expand_dims", axis, rank)):
        shape.insert(place, 1)
    return Tensor(ops.reshape(node, shape))


def squeeze(x: Operand, /, axis: Axes = None) -> Tensor:
    """`x` without the named axes, which must have size 1; by default, without all such."""
    node = node_of(x)
    units = [place for place, size in enumerate(node.shape) if size == 1]
    axes = as_axes("squeeze", units if axis is None else axis, node.rank)
    if stray := [place for place in axes if place not in units]:
        raise ShapeError(f"squeeze: axis {stray[0]} of {node.type} does not have size 1")
    return Tensor(ops.reshape(node, [n for a, n in enumerate(node.shape) if a not in axes]))


def broadcast_to(x: Operand, /, shape: ShapeLike) -> Tensor:
    """`x` repeated along new leading axes and along those of size 1."""
    return Tensor(ops.broadcast_to(node_of(x), as_shape(shape)))


def broadcast_arrays(*arrays: Operand) -> list[Tensor]:
    """The operands in their common shape."""
    return [Tensor(node) for node in aligned([node_of(x) for x in arrays])]


def _several(name: str, arrays: Sequence[Operand]) -> list[Node]:
    if nodes := promoted(*arrays):
        return nodes
    raise ShapeError(f"{name} needs at least one tensor")


def concat(arrays: Sequence[Operand], /, *, axis: int | None = 0) -> Tensor:
    """The tensors one after another along `axis`; with None, flattened first."""
    nodes = _several("concat", arrays)
    if axis is None:
        nodes = [ops.reshape(node, (node.type.size,)) for node in nodes]
    along = as_axis("concat", axis or 0, nodes[0].rank)
    return Tensor(ops.Concat(along)(*nodes) if len(nodes) > 1 else nodes[0])


def stack(arrays: Sequence[Operand], /, *, axis: int = 0) -> Tensor:
    """The tensors side by side along a new axis."""
    nodes = aligned(_several("stack", arrays), broadcast=False)
    along = as_axis("stack", axis, nodes[0].rank + 1)
    return concat([expand_dims(node, axis=along) for node in nodes], axis=along)


def unstack(x: Operand, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """The tensors that `stack` would join into `x`."""
    rows = moveaxis(x, axis, 0)
    return tuple(rows[position] for position in range(len(rows)))


def split(x: Operand, /, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """`x` cut into a number of equal parts, or before each of a list of positions.

    This is NumPy's meaning. torch's takes the sizes of the parts.
    """
    whole = Tensor(node_of(x))
    along = as_axis("split", axis, whole.ndim)
    cuts, size = as_dims(indices_or_sections), whole.shape[along]
    if not isinstance(indices_or_sections, Sequence) and not node_of(indices_or_sections).rank:
        count = int(cuts[0])
        if count < 1:
            raise ShapeError(f"split: there must be at least one part, not {count}")
        each, left = divide(size, count)
        if left != 0:
            raise ShapeError(
                f"split: an axis of size {size} does not divide into {count} equal parts; "
                "list the positions of the cuts"
            )
        cuts = tuple(each * number for number in range(1, count))
    lead = (slice(None),) * along
    return [whole[*lead, start:stop] for start, stop in pairwise([None, *cuts, None])]


def flip(x: Operand, /, *, axis: Axes = None) -> Tensor:
    """The elements in reverse order along `axis`."""
    node = node_of(x)
    axes = as_axes("flip", axis, node.rank)
    return Tensor(node)[tuple(slice(None, None, -1 if a in axes else 1) for a in range(node.rank))]


def roll(x: Operand, /, shift: int | Sequence[int], *, axis: Axes = None) -> Tensor:
    """The elements moved `shift` places along `axis`; those that fall off come back in front."""
    node, shifts = node_of(x), as_dims(shift)
    if axis is None:
        return reshape(roll(reshape(node, (node.type.size,)), shift, axis=0), node.shape)
    axes = [as_axis("roll", place, node.rank) for place in as_dims(axis)]
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ShapeError(f"roll: shift {shift} and axis {axis} differ in length")
    for count in range(max(len(shifts), len(axes)) if shifts and axes else 0):
        along = axes[count % len(axes)]
        node = _rolled(node, along, shifts[count % len(shifts)])
    return Tensor(node)


def _rolled(x: Node, axis: int, shift: Dim) -> Node:
    size = x.shape[axis]
    if isinstance(size, Index) or isinstance(shift, Index):
        sources = operators.remainder(operators.subtract(counter((size,), 0), shift), size)
        return _picked(x, axis, sources)
    if size == 0 or (moved := shift % size) == 0:
        return x
    tail, head = ops.Slice(axis, size - moved, moved), ops.Slice(axis, 0, size - moved)
    return ops.Concat(axis)(tail(x), head(x))


def _picked(x: Node, axis: int, sources: Node) -> Node:
    """The elements along `axis` at positions that are known to be in range."""
    return ops.move_axis(ops.Gather()(ops.move_axis(x, axis, 0), sources), 0, axis)


def tile(x: Operand, repetitions: ShapeLike, /) -> Tensor:
    """The whole of `x` repeated along each axis."""
    node, counts = node_of(x), as_shape(repetitions)
    rank = max(node.rank, len(counts))
    sizes, counts = ((1,) * (rank - len(dims)) + dims for dims in (node.shape, counts))
    spread: list[Dim] = []
    new = []
    for count, size in zip(counts, sizes, strict=True):
        if count != 1:
            new.append(len(spread))
        spread += [size] if count == 1 else [count, size]
    repeated = ops.broadcast(ops.reshape(node, sizes), spread, new)
    return reshape(repeated, [count * size for count, size in zip(counts, sizes, strict=True)])


def repeat(x: Operand, repeats: Any, /, *, axis: int | None = None) -> Tensor:
    """Each element `repeats` times over. Counts in a tensor make the shape depend on data."""
    node = node_of(x)
    node = ops.reshape(node, (node.type.size,)) if axis is None else node
    along = as_axis("repeat", axis or 0, node.rank)
    size = node.shape[along]
    if not isinstance(repeats, Index) and (isinstance(repeats, Tensor) or node_of(repeats).rank):
        return Tensor(_picked(node, along, _repeated_positions(repeats, size)))
    (count,) = as_shape(repeats)
    spread = ops.broadcast(node, with_size(node.shape, along, size, count), [along + 1])
    return reshape(spread, with_size(node.shape, along, size * count))


def _repeated_positions(repeats: Operand, size: Dim) -> Node:
    counts = broadcast_to(repeats, (size,))
    if not dtypes.is_integer(counts.dtype):
        raise DTypeError(f"repeat: the counts must be integers, not {counts.dtype}")
    counts = counts.astype(dtypes.int64)
    try:
        total, negative = stack([counts.sum(), (counts < 0).sum()]).tolist()
    except TraceError as error:
        raise depends_on_data("repeat", error) from None
    if negative:
        raise ShapeError("repeat: the counts cannot be negative")
    # Each run's end bumps the position of the source for everything after it.
    ends = ops.RunningSum(0)(counts._node)
    bumps = ops.ScatterAdd()(ops.full((total + 1,), 0, ends.dtype), ends, ops.full_like(ends, 1))
    return ops.RunningSum(0)(ops.Slice(0, 0, total)(bumps))


_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def pad(
    array: Operand, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0
) -> Tensor:
    """NumPy's `pad`, in the modes constant, edge, reflect, symmetric and wrap.

    `pad_width` and `constant_values` are one value, a (before, after) pair, or a pair an axis.
    """
    node = node_of(array)
    if mode not in _MODES:
        raise ValueError(f"pad: there is no mode {mode!r}; choose from {', '.join(_MODES)}")
    if isinstance(pad_width, dict):
        named = {as_axis("pad", axis, node.rank): width for axis, width in pad_width.items()}
        pad_width = [_pairs("pad_width", named.get(axis, 0), 1)[0] for axis in range(node.rank)]
    widths = _pairs("pad_width", pad_width, node.rank)
    values = _pairs("constant_values", constant_values, node.rank)
    for axis in range(node.rank):
        before, after = as_shape(widths[axis])
        if (before, after) == (0, 0):
            continue
        if mode == "constant":
            node = _pad_with_values(node, axis, before, after, values[axis])
        else:
            node = _pad_from_inside(node, axis, before, after, mode)
    return Tensor(node)


def _listed(value: Any) -> list[Any]:
    several = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return list(value) if several else [value]


def _pairs(name: str, value: Any, rank: int) -> list[list[Any]]:
    rows = _listed(value)
    nested = any(_listed(row)[:1] and _listed(row)[0] is not row for row in rows)
    pairs = [_listed(row) for row in rows] if nested or not rows else [rows]
    if len(pairs) not in (1, rank) or any(len(pair) not in (1, 2) for pair in pairs):
        raise ShapeError(f"pad: {name} must be a value, a pair or {rank} pairs, not {value}")
    return [pair * (2 // len(pair)) for pair in pairs] * (rank if len(pairs) == 1 else 1)


def _pad_with_values(x: Node, axis: int, before: Dim, after: Dim, values: list[Any]) -> Node:
    first, last = (node_of(value, x.dtype) for value in values)
    if first is last is ops.constant(0, x.dtype):
        return ops.Pad(axis, before, before + x.shape[axis] + after)(x)
    head = ops.broadcast_to(first, with_size(x.shape, axis, before))
    tail = ops.broadcast_to(last, with_size(x.shape, axis, after))
    return ops.Concat(axis)(*(part for part in (head, x, tail) if part.shape[axis] != 0))


def _pad_from_inside(x: Node, axis: int, before: Dim, after: Dim, mode: str) -> Node:
    size = x.shape[axis]
    if size == 0:
        raise ShapeError(f"pad: axis {axis} of {x.type} is empty, so {mode!r} has nothing to copy")
    source = operators.subtract(counter((before + size + after,), 0), before)
    if mode == "edge":
        source = operators.minimum(operators.maximum(source, 0), size - 1)
    elif mode == "wrap":
        source = operators.remainder(source, size)
    else:
        mirror = 2 * size - (2 if mode == "reflect" else 1)
        source = operators.remainder(source, mirror if mode == "reflect" else mirror + 1)
        source = operators.minimum(source, operators.subtract(mirror, source))
    return _picked(x, axis, source)
