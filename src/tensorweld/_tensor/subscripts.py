"""What `x[key]` and `x[key] = value` mean, on nodes. The rules are NumPy's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tensorweld import _ops as ops
from tensorweld._backends.cpu.memory import aligned_copy
from tensorweld._core import dtypes
from tensorweld._core.errors import DTypeError, IndexRangeError, ShapeError, TraceError
from tensorweld._core.index import (
    Dim,
    Index,
    Shape,
    bounds,
    ceiling_divide,
    product,
)
from tensorweld._graph.node import Node
from tensorweld._tensor import operators, tracing
from tensorweld._tensor.evaluation import settle, value_of
from tensorweld._tensor.masks import true_positions
from tensorweld._tensor.moving import MovingSlice, resolved
from tensorweld._tensor.operands import Lazy, Operand, aligned, as_dim, node_of, stored

_FEW = 4  # at most one such part of a tensor
# A longer history is likely to grow with each assignment, and would be compiled again for each.
_SHORT_VALUE, _SHORT_TABLE = 40, 600


class Update(NamedTuple):
    """How new values join the old: element by element, and into rows that may be named twice."""

    merge: Callable[[Node, Node], Node]
    scatter: Callable[[Node, Node, Node], Node]


_REPLACE = Update(lambda old, new: new, ops.ScatterSet())


def checked_indices(subject: str, ids: Node, size: Dim) -> Node:
    """A user's indices, counted from the front. One out of range raises when it is computed."""
    if not dtypes.is_integer(ids.dtype):
        raise DTypeError(f"{subject}: indices must be integers, not {ids.type}")
    if size == 0 and bounds(ids.type.size)[0] > 0:
        raise IndexRangeError(f"{subject}: every index is out of range; the axis is empty")
    if ids.dtype.kind == "u":
        return ops.CheckIndex(0, size, subject)(ids)
    if bounds(size)[1] > dtypes.extremes(ids.dtype)[1]:
        ids = ops.cast(ids, dtypes.int64)
    ids = ops.CheckIndex(-size, size, subject)(ids)
    return operators.where(operators.less(ids, 0), operators.add(ids, size), ids)


def index_node(ids: Operand) -> Node:
    """Like `node_of`, but an empty list holds integers."""
    node = node_of(ids)
    return ops.cast(node, dtypes.int64) if isinstance(ids, list) and not node.type.size else node


def _from_front(position: Dim, size: Dim) -> Dim:
    low, high = bounds(position)
    if low < 0 and high == 0:
        raise TraceError(
            f"the position `{position}` counts from the end unless it is 0, which is only known "
            f"at run time; write `{position + size}`"
        )
    return position + size if high < 0 else position


def _slice(axis: int, key: slice, size: Dim) -> ops.Slice:
    start, stop = (None if end is None else as_dim(end) for end in (key.start, key.stop))
    step = 1 if key.step is None else int(as_dim(key.step))
    if step == 0:
        raise ValueError("a slice's step cannot be zero")
    if not any(isinstance(value, Index) for value in (start, stop, size)):
        run = range(size)[start:stop:step]
        return ops.Slice(axis, run.start if run else 0, len(run), step if len(run) > 1 else 1)
    # Clamping would make `x[1:]` and `x[:-1]` differ in shape, so the ends are checked instead.
    first, last = (0, size) if step > 0 else (size - 1, -1)
    start = first if start is None else _from_front(start, size)
    stop = last if stop is None else _from_front(stop, size)
    count = ceiling_divide(stop - start if step > 0 else start - stop, abs(step))
    return ops.Slice(axis, start, count, step) if bounds(count)[1] > 0 else ops.Slice(axis, 0, 0)


def _element(axis: int, position: Dim, size: Dim) -> ops.Slice:
    if isinstance(position, int) and isinstance(size, int) and not -size <= position < size:
        raise IndexRangeError(f"index {position} is out of range for axis {axis} of size {size}")
    return ops.Slice(axis, _from_front(position, size), 1)


def _item(item: Any) -> Any:
    """One entry of a key as None, an ellipsis, a fixed or moving slice, a `Dim` or a node."""
    if item is None or item is Ellipsis or isinstance(item, MovingSlice):
        return item
    if isinstance(item, slice):
        return resolved(item)
    if isinstance(item, int | np.integer | Index) and not isinstance(item, bool):
        return as_dim(item)
    try:
        node = index_node(list(item) if isinstance(item, tuple) else item)
        if not dtypes.is_float(node.dtype):
            return node
    except DTypeError:
        pass
    shown = getattr(item, "dtype", type(item).__name__)
    raise IndexError(f"an index is an integer, a slice, ..., None, or integers or bools: {shown}")


def _is_mask(item: Any) -> bool:
    return isinstance(item, Node) and item.dtype == dtypes.bool_


def _may_repeat(item: Any) -> bool:
    return isinstance(item, Node) and item.rank > 0 and not _is_mask(item)


def _axes_taken(item: Any) -> int:
    return 0 if item is None or item is Ellipsis else item.rank if _is_mask(item) else 1


@dataclass
class _Selection:
    """A key taken apart: `slices`, a reshape to `shape`, and then `ids` for some axes."""

    slices: list[ops.Slice] = field(default_factory=list)
    shape: list[Dim] = field(default_factory=list)
    ids: dict[int, Node] = field(default_factory=dict)
    place: int = 0  # where the axes of the ids stand in the result

    def order(self) -> list[int]:
        return [*self.ids, *(axis for axis in range(len(self.shape)) if axis not in self.ids)]

    def table(self, view: Node) -> Node:
        """The view with its indexed axes merged in front."""
        view, count = ops.transpose(view, self.order()), len(self.ids)
        return ops.reshape(view, (product(view.shape[:count]), *view.shape[count:]))

    def offsets(self) -> Node:
        try:
            first, *rest = aligned(list(self.ids.values()))
        except ShapeError as error:
            raise IndexError(f"the index arrays do not match: {error}") from None
        for axis, ids in zip(list(self.ids)[1:], rest, strict=True):
            scaled = operators.multiply(ops.cast(first, dtypes.int64), self.shape[axis])
            first = ops.add(scaled, ops.cast(ids, dtypes.int64))
        return first


def _items(x: Node, key: Any) -> list[Any]:
    items = [_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    ellipses = sum(item is Ellipsis for item in items)
    if ellipses > 1:
        raise IndexError("an index can have only one ellipsis")
    if (taken := sum(map(_axes_taken, items))) > x.rank:
        raise IndexError(f"too many indices: {x.type} has {x.rank} axes, but {taken} are indexed")
    return items if ellipses else [*items, Ellipsis]


def _select(x: Node, items: list[Any]) -> _Selection:
    selection, axis, spare = _Selection(), 0, x.rank - sum(map(_axes_taken, items))
    picks = [n for n, item in enumerate(items) if isinstance(item, Node | int | Index)]
    if any(isinstance(item, MovingSlice) for item in items):
        picks = []  # they are all single integers, and the slice's axis stays where it is
    for number, item in enumerate(items):
        if picks and number == picks[0] and picks[-1] - picks[0] < len(picks):
            selection.place = len(selection.shape)
        sizes = x.shape[axis : axis + (spare if item is Ellipsis else _axes_taken(item))]
        if item is Ellipsis:
            selection.shape += sizes
        elif isinstance(item, slice):
            selection.slices.append(_slice(axis, item, sizes[0]))
            selection.shape.append(selection.slices[-1].size)
        elif isinstance(item, MovingSlice):
            selection.place = len(selection.shape) - len(selection.ids)
            selection.ids[len(selection.shape)] = item.positions(axis, sizes[0])
            selection.shape += sizes
        elif isinstance(item, int | Index):
            selection.slices.append(_element(axis, item, sizes[0]))
        else:
            if item is not None:
                selection.ids[len(selection.shape)] = _ids(item, axis, sizes)
            selection.shape.append(product(sizes))
        axis += len(sizes)
    selection.slices = [s for s in selection.slices if s != ops.Slice(s.axis, 0, x.shape[s.axis])]
    return selection


def _ids(item: Node, axis: int, sizes: Shape) -> Node:
    if not _is_mask(item):
        return checked_indices(f"axis {axis}", item, sizes[0])
    if item.shape != sizes:
        raise IndexError(f"a mask of shape {item.shape} does not match axes of sizes {sizes}")
    return true_positions("a boolean mask", item)


def _sliced(x: Node, selection: _Selection) -> Node:
    for part in selection.slices:
        x = part(x)
    return x


def placement(picked: int, place: int, rank: int) -> list[int]:
    """The transposition that moves the first `picked` axes to stand at `place`."""
    return [*range(picked, picked + place), *range(picked), *range(picked + place, rank)]


def inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _in_two_steps(x: Node, items: list[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]] | None:
    """Keys for a moving slice and for the rest, if its positions would pair with other arrays."""
    moving = [number for number, item in enumerate(items) if isinstance(item, MovingSlice)]
    if not moving:
        return None
    if len(moving) == 1 and not any(isinstance(i, Node) and (i.rank or _is_mask(i)) for i in items):
        return None
    before, after = items[: moving[0]], items[moving[0] + 1 :]
    axis = sum(map(_axes_taken, before))
    if any(item is Ellipsis for item in before):
        axis += x.rank - sum(map(_axes_taken, items))
    return (*(slice(None),) * axis, items[moving[0]]), (*before, slice(None), *after)


def get(x: Node, key: Any) -> Node:
    if steps := _in_two_steps(x, items := _items(x, key)):
        return get(get(x, steps[0]), steps[1])
    selection = _select(x, items)
    if rows := _as_rows(x, items, selection) if selection.ids else None:
        return ops.Gather()(*rows)
    return _picked(x, selection)


def _picked(x: Node, selection: _Selection) -> Node:
    view = ops.reshape(_sliced(x, selection), selection.shape)
    if not selection.ids:
        return view
    ids = selection.offsets()
    rows = ops.Gather()(selection.table(view), ids)
    return ops.transpose(rows, placement(ids.rank, selection.place, rows.rank))


def _as_rows(x: Node, items: list[Any], selection: _Selection) -> tuple[Node, Node] | None:
    """Inside a loop, `x` as a table and the rows of it that a key picks, if those are few.

    Slices and transposes around a scatter would make each step copy all of `x` or of its gradient.
    """
    is_direct = not selection.slices and selection.order() == sorted(selection.order())
    if is_direct or not any(trace.repeats for trace in tracing.ACTIVE.get()):
        return None
    whole, spare = 0, x.rank - sum(map(_axes_taken, items))
    for item in reversed(items):
        if item is not Ellipsis and not (isinstance(item, slice) and item == slice(None)):
            break
        whole += spare if item is Ellipsis else 1
    lead = x.shape[: x.rank - whole]
    count = product(lead)
    numbers = ops.Iota(count, dtypes.int32 if bounds(count)[1] < 2**31 else dtypes.int64)()
    numbers = ops.reshape(numbers, lead + (1,) * whole)
    ids = _picked(numbers, _select(numbers, items))
    from tensorweld._schedule.policy.costs import usual  # the scheduler is slow to import

    if _FEW * usual(ids.type.size) > usual(count):
        return None
    table = ops.reshape(x, (count, *x.shape[len(lead) :]))
    return table, ops.reshape(ids, ids.shape[: ids.rank - whole])


def fitted(value: Node, shape: Shape) -> Node:
    """`value` broadcast for assignment, which also drops spare leading axes of size 1."""
    spare = max(value.rank - len(shape), 0)
    if all(size == 1 for size in value.shape[:spare]):
        value = ops.reshape(value, value.shape[spare:])
    return ops.broadcast_to(value, shape)


def put(x: Node, key: Any, operand: Operand, update: Update = _REPLACE) -> Node:
    """`x` with `operand` in the place of `x[key]`, or joined with it as `update` says."""
    items, value = _items(x, key), node_of(operand, x.dtype)
    if steps := _in_two_steps(x, items):
        return put(x, steps[0], put(get(x, steps[0]), steps[1], value, update))
    mask = items[0]
    if _is_mask(mask) and items[1:] == [Ellipsis] and mask.shape == x.shape[: mask.rank]:
        row = x.shape[mask.rank :]
        if value.rank <= len(row) or value.type.size == 1:  # no count is needed, so jit can do it
            stretched = ops.broadcast(mask, x.shape, range(mask.rank, x.rank))
            new = update.merge(x, ops.broadcast_to(fitted(value, row), x.shape))
            return ops.where(stretched, new, x)
    if update is not _REPLACE and not any(map(_may_repeat, items)):
        old = get(x, tuple(items))
        return put(x, tuple(items), update.merge(old, fitted(value, old.shape)))
    selection = _select(x, items)
    if rows := _as_rows(x, items, selection):
        table, ids = rows
        return ops.reshape(
            update.scatter(table, ids, fitted(value, ids.shape + table.shape[1:])), x.shape
        )
    if isinstance(x.op, ops.Data) and x.device in (None, "cpu") and not tracing.ACTIVE.get():
        # As data, the positions stay out of the code, so a loop that assigns compiles once.
        selection = _select(x, [stored(i) if isinstance(i, int) else i for i in items])
    old = _sliced(x, selection)
    if selection.ids:
        new = _scattered(ops.reshape(old, selection.shape), selection, value, update)
        if not selection.slices:
            return ops.reshape(new, x.shape)
    else:
        new = fitted(value, tuple(selection.shape))
    new, inside = ops.reshape(new, old.shape), ops.full(old.shape, True, dtypes.bool_)
    for part in selection.slices:
        new, inside = (_embedded(v, part, x.shape[part.axis]) for v in (new, inside))
    return ops.where(inside, new, x)


def can_put_now(x: Node, operand: Operand, result: Node) -> bool:
    if tracing.ACTIVE.get() or result.device not in (None, "cpu"):
        return False
    is_short = not isinstance(operand, Lazy) or _is_short(operand._node, x, _SHORT_VALUE)
    return is_short and _is_short(result, None, _SHORT_TABLE) and not tracing.parameters([result])


def _is_short(root: Node, end: Node | None, most: int) -> bool:
    seen, waiting = {root}, [root]
    while waiting and len(seen) <= most:
        if (node := waiting.pop()) is not end:
            waiting += [x for x in node.inputs if x not in seen]
            seen.update(node.inputs)
    return len(seen) <= most


def put_now(x: Node, key: Any, operand: Operand) -> Node:
    """`put`, computed at once. Code that is compiled for this does not depend on the positions."""
    if isinstance(operand, Lazy):
        settle([operand])  # or its history would be computed again for the next assignment
    items, value, device = _items(x, key), node_of(operand, x.dtype), x.device
    if any(isinstance(item, Node) for item in items):
        result = put(ops.data(value_of(x), device), key, value)
        return ops.data(value_of(result), result.device)
    array = aligned_copy(value_of(x), x.dtype)
    array[tuple(items)] = value_of(value)
    return ops.data(array, device or value.device)


def _scattered(view: Node, selection: _Selection, value: Node, update: Update) -> Node:
    table, ids = selection.table(view), selection.offsets()
    shape = ids.shape + table.shape[1:]
    order = placement(ids.rank, selection.place, len(shape))
    rows = ops.transpose(fitted(value, tuple(shape[axis] for axis in order)), inverse(order))
    table = update.scatter(table, ids, rows)
    unmerged = ops.reshape(table, [view.shape[axis] for axis in selection.order()])
    return ops.transpose(unmerged, inverse(selection.order()))


def _embedded(x: Node, part: ops.Slice, size: Dim) -> Node:
    """Zeros of which `part` is `x`."""
    start = part.start
    if part.step < 0:
        x = ops.Slice(part.axis, part.size - 1, part.size, -1)(x)
        start = start + (part.size - 1) * part.step
    return ops.Pad(part.axis, start, size, abs(part.step))(x)
