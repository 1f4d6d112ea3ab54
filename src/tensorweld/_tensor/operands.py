"""From what a caller passes (tensors, arrays, scalars, axes, shapes) to what the graph takes."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce
from typing import Any, TypeAlias

import numpy as np

from tensorweld import _ops as ops
from tensorweld._backends.cpu.memory import aligned_copy
from tensorweld._core import dtypes
from tensorweld._core.callers import calling_line
from tensorweld._core.dtypes import Array, DType
from tensorweld._core.errors import DTypeError, ExtentError, ShapeError
from tensorweld._core.index import Dim, Index, Shape, bounds
from tensorweld._graph.node import Node, Op
from tensorweld._graph.promotions import noted
from tensorweld._ops.elementwise import widened as widened
from tensorweld._runtime import devices, memory


class Lazy:
    """The state of a tensor: the node that it stands for now.

    A weak tensor is a float64 or int64 scalar that takes the other operand's dtype, as a Python
    number does.
    """

    def __init__(self, node: Node, weak: bool = False) -> None:
        self._node, self._weak = node, weak


Operand: TypeAlias = "Lazy | Node | Array | np.generic | Index | Sequence[Any] | float"
Axes: TypeAlias = "int | Sequence[int] | None"
ShapeLike: TypeAlias = "Dim | Sequence[Dim]"
DTypeLike: TypeAlias = Any

_DEFAULTS = {"b": dtypes.bool_, "i": dtypes.int64, "f": dtypes.float64}


def scalar_kind(x: object) -> str | None:
    """The kind of an operand that has no dtype of its own, and None for any other."""
    if isinstance(x, Lazy):
        return dtypes.kind(x._node.dtype) if x._weak else None
    if isinstance(x, np.generic):
        return None
    if isinstance(x, int | Index):
        return "b" if isinstance(x, bool) else "i"
    return "f" if isinstance(x, float) else None


def stored(value: Any, dtype: DType | None = None, device: str | None = None) -> Node:
    """A node that holds a copy of host data."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ShapeError(f"this {type(value).__name__} is not an array: {error}") from None
    # Given a dtype at once, NumPy would read None as NaN and parse strings.
    huge = array.dtype.kind == "O" and all(isinstance(item, int | float) for item in array.flat)
    if array.dtype.kind in "OSU" and not (huge and dtype is not None):
        raise DTypeError(f"expected a tensor, an array or numbers of 64 bits, not {value!r:.60}")
    if dtype is not None and (huge or (dtypes.is_integer(dtype) and not hasattr(value, "dtype"))):
        array = np.asarray(value, dtype)  # exact, and an integer that does not fit raises
    array = aligned_copy(array, dtypes.as_dtype(array.dtype))
    if array.dtype == dtypes.bool_:  # a view of other bytes may hold more than 0 and 1
        np.not_equal(array.view(np.uint8), 0, out=array)
    if dtype is not None and dtype != array.dtype:
        array = aligned_copy(np.asarray(dtypes.convert(array, dtype)), dtype)
    return ops.data(memory.placed(array, device), device)


def node_of(x: Operand, dtype: DType | None = None) -> Node:
    """The node for any operand, converted to `dtype` if one is given."""
    if isinstance(x, Lazy):
        node = x._node
    elif isinstance(x, Node):
        node = x
    elif isinstance(x, Index):
        node = ops.Size(x)()
    elif isinstance(x, np.generic):
        node = ops.constant(x, dtypes.as_dtype(x.dtype))
    elif isinstance(x, int | float):
        node = _scalar(x, dtype)
    elif _holds_tensors(x):
        rows = aligned(promoted(*x), broadcast=False)
        node = ops.Concat(0)(*(ops.reshape(row, (1, *row.shape)) for row in rows))
    else:
        node = stored(x, dtype)
    return node if dtype is None else ops.cast(node, dtype)


def _holds_tensors(x: object) -> bool:
    if not isinstance(x, list | tuple) or set(map(type, x)) <= {float, int, bool}:
        return False
    return any(isinstance(item, Lazy | Index) or _holds_tensors(item) for item in x)


def _scalar(value: float, dtype: DType | None) -> Node:
    if dtype is None or (isinstance(value, float) and dtypes.is_integer(dtype)):
        dtype = _DEFAULTS[scalar_kind(value) or "f"]
    if dtypes.is_integer(dtype) and not fits(value, dtype):
        raise OverflowError(f"the Python integer {value} does not fit into {dtype}")
    return ops.constant(float(value) if dtypes.is_float(dtype) else value, dtype)


def fits(value: float, dtype: DType) -> bool:
    low, high = dtypes.extremes(dtype)
    return low <= value <= high


def join_dtypes(strong: Iterable[DType], kinds: Iterable[str]) -> DType:
    """Promote dtypes together with scalars, which count only if they are of a higher kind."""
    # Floats first: int8 with uint8 is int16, which a float16 would then widen without need.
    ranked = sorted(strong, key=lambda dtype: not dtypes.is_float(dtype))
    dtype = reduce(dtypes.promote, ranked) if ranked else dtypes.bool_
    for kind in kinds:
        if dtype == dtypes.bool_ or (kind == "f" and not dtypes.is_float(dtype)):
            dtype = _DEFAULTS[kind]
    return dtype


def promoted(*operands: Operand, floating: bool = False) -> list[Node]:
    """Nodes of one dtype. With `floating`, integers and bools become float64."""
    if (nodes := _alike(operands)) and (not floating or dtypes.is_float(nodes[0].type.dtype)):
        return nodes
    kinds = [scalar_kind(x) for x in operands]
    items = [x if kind else node_of(x) for x, kind in zip(operands, kinds, strict=True)]
    strong = [x.dtype for x in items if isinstance(x, Node)]
    dtype = join_dtypes(strong, filter(None, [*kinds, "f" if floating else None]))
    if dtype == dtypes.float64 and any(dtypes.is_float(x) and x != dtype for x in strong):
        items = _widened_unasked(items)
    return [node_of(x, dtype) for x in items]


def _alike(operands: Sequence[Operand]) -> list[Node] | None:
    """The usual case, in less time: tensors of one dtype, and for floats also Python's numbers."""
    found = [x._node if isinstance(x, Lazy) and not x._weak else x for x in operands]
    kinds = {x.type.dtype for x in found if type(x) is Node}
    if len(kinds) != 1:
        return None
    dtype, nodes = kinds.pop(), []
    for x in found:
        if type(x) is Node:
            nodes.append(x)
        elif type(x) in (float, int) and dtypes.is_float(dtype):
            nodes.append(_float_constant(float(x).hex(), dtype)())  # type: ignore[arg-type]
        else:
            return None
    return nodes


@lru_cache(maxsize=256)
def _float_constant(text: str, dtype: DType) -> Op:
    """By its text, since to Python `0.0 == -0.0`."""
    return ops.constant(float.fromhex(text), dtype).op


def _widened_unasked(items: Sequence[Operand]) -> list[Operand]:
    """Cast the narrower floats to float64, with a note of what made them and where."""
    nodes = [x for x in items if isinstance(x, Node)]
    narrow = [x for x in nodes if dtypes.is_float(x.dtype) and x.dtype != dtypes.float64]
    cause = next(x for x in nodes if x not in narrow and x.dtype.itemsize >= 4)
    what = "a NumPy scalar" if isinstance(cause.op, ops.Constant) else "a tensor"
    note = f"{narrow[0].type} became float64 on meeting {what} {cause.type}{calling_line()}"
    cast = noted(ops.Cast(dtypes.float64), note)
    return [cast(x) if isinstance(x, Node) and x in narrow else x for x in items]


def floating(x: Operand) -> Node:
    return promoted(x, floating=True)[0]


def common_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes), default=0)
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                listed = " and ".join(map(str, shapes))
                raise ShapeError(f"shapes {listed} cannot be broadcast together")
    return tuple(result)


def aligned(nodes: Sequence[Node], broadcast: bool = True) -> Sequence[Node]:
    """Nodes of one shape."""
    shapes = {x.type.shape for x in nodes}
    if len(shapes) < 2:
        return nodes
    if not broadcast:
        raise ShapeError(f"tensors to stack need one shape, but have {[x.shape for x in nodes]}")
    if len(shapes) == 2 and () in shapes:
        spread = ops.Broadcast(shape := max(shapes, key=len), tuple(range(len(shape))))
        return [x if x.type.shape else spread(x) for x in nodes]
    shape = common_shape(*(x.shape for x in nodes))
    return [ops.broadcast_to(x, shape) for x in nodes]


def placed(x: Node, device: str | None) -> Node:
    if device is None or (device := devices.checked(device)) == x.device:
        return x
    if isinstance(x.op, ops.Data) and devices.is_gpu(device):  # once, not for every use
        return ops.data(memory.placed(x.op.held, device), device)
    return ops.ToDevice(device)(x)


def as_dim(value: Any) -> Dim:
    if isinstance(value, Index):
        return value
    try:
        return int(operator.index(value))
    except TypeError:
        if isinstance(value, Lazy):
            raise
        raise DTypeError(f"a size or a position must be an integer, not {value!r}") from None


def as_dims(values: Any) -> Shape:
    several = isinstance(values, Iterable) and getattr(values, "ndim", 1) != 0
    return tuple(map(as_dim, values if several else [values]))


def as_shape(shape: ShapeLike) -> Shape:
    dims = as_dims(shape)
    if any(bounds(size)[1] < 0 for size in dims):
        raise ShapeError(f"sizes cannot be negative, but the shape is {dims}")
    return dims


def as_axis(name: str, axis: Any, rank: int) -> int:
    position = int(as_dim(axis))
    if not -rank <= position < rank:
        choices = f"choose from {-rank} to {rank - 1}" if rank else "there are no axes"
        raise ExtentError(f"{name}: axis {position} is out of range for rank {rank}; {choices}")
    return position % rank


def as_axes(name: str, axes: Axes, rank: int) -> tuple[int, ...]:
    """Non-negative axes in the order given. None is all of them."""
    if axes is None:
        return tuple(range(rank))
    result = tuple(as_axis(name, axis, rank) for axis in as_dims(axes))
    if len(set(result)) < len(result):
        raise ShapeError(f"{name}: axes {axes} name one axis twice")
    return result


def with_size(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    """`shape` with one axis replaced by any number of others."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def counter(shape: Shape, axis: int, dtype: DType = dtypes.int64) -> Node:
    """Each element's position along `axis`."""
    others = [other for other in range(len(shape)) if other != axis]
    return ops.broadcast(ops.Iota(shape[axis], dtype)(), shape, others)
