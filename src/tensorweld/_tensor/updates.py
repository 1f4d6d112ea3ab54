"""`x.at[key]`, which gives changed copies of a tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.errors import DTypeError
from tensorweld._core.index import bounds
from tensorweld._graph.node import Node
from tensorweld._tensor import operators
from tensorweld._tensor.operands import Operand, counter, floating, node_of, scalar_kind, widened
from tensorweld._tensor.subscripts import Update, get, index_node, put

Result = TypeVar("Result")

_LONGEST_SORT = 2**31
_WIDTHS = {"b": 0, "i": 1, "u": 1, "f": 2}  # a kind holds the values of those below it


def _scatter_product(table: Node, ids: Node, rows: Node) -> Node:
    """No scatter multiplies, so sort the ids and multiply along each run in doubling strides."""
    count, gather = ids.type.size, ops.Gather()
    ids = ops.reshape(ids, (count,))
    order = ops.Order(False, count)(ids)
    ids = gather(ids, order)
    products = gather(widened(ops.reshape(rows, (count, *table.shape[1:]))), order)
    places, stride = counter((count,), 0), 1
    while stride < min(bounds(count)[1], _LONGEST_SORT):
        earlier = operators.maximum(operators.subtract(places, stride), 0)
        same = ops.And()(ops.equal(gather(ids, earlier), ids), operators.less_equal(stride, places))
        same = ops.broadcast(same, products.shape, range(1, products.rank))
        products = ops.multiply(products, operators.where(same, gather(products, earlier), 1))
        stride *= 2
    products = ops.multiply(widened(gather(table, ids)), products)
    return ops.ScatterSet()(table, ids, ops.cast(products, table.dtype))  # a run's last one stays


_ADD = Update(operators.add, ops.ScatterAdd())
_MULTIPLY = Update(operators.multiply, _scatter_product)
_MAXIMUM = Update(operators.maximum, ops.ScatterMax())
_MINIMUM = Update(operators.minimum, ops.ScatterMin())


class At(Generic[Result]):
    """Index this as you would the tensor, and call a method of the result."""

    __iter__ = None  # Python would otherwise count upwards for ever

    def __init__(self, node: Node, wrap: Callable[[Node], Result]) -> None:
        self._node, self._wrap = node, wrap

    def __getitem__(self, key: Any) -> Place[Result]:
        return Place(self._node, key, self._wrap)


class Place(Generic[Result]):
    """A part of a tensor. Where an index is repeated, every value counts, except in `set`."""

    def __init__(self, node: Node, key: Any, wrap: Callable[[Node], Result]) -> None:
        self._node, self._key, self._wrap = node, key, wrap

    def get(self) -> Result:
        """The part itself."""
        return self._wrap(get(self._node, self._key))

    def set(self, values: Operand) -> Result:
        """The tensor with `values` in this part. Of those for one element, the last stays."""
        return self._wrap(put(self._node, self._key, values))

    def add(self, values: Operand) -> Result:
        """The tensor with `values` added to this part."""
        return self._updated(_ADD, _MAXIMUM, self._values("add", values))

    def subtract(self, values: Operand) -> Result:
        """The tensor with `values` taken from this part."""
        if self._node.dtype == dtypes.bool_:
            raise DTypeError(f"at[].subtract takes numbers, not {self._node.type}")
        return self.add(ops.negative(self._values("subtract", values)))

    def multiply(self, values: Operand) -> Result:
        """The tensor with this part multiplied by `values`."""
        return self._updated(_MULTIPLY, _MINIMUM, self._values("multiply", values))

    def divide(self, values: Operand) -> Result:
        """The tensor with this part divided by `values`. Integers become float64."""
        x = floating(self._node)
        wide = widened(x)
        divisors = put(ops.full_like(wide, 1), self._key, values, _MULTIPLY)
        return self._wrap(ops.cast(ops.divide(wide, divisors), x.dtype))

    def min(self, values: Operand) -> Result:
        """The tensor with this part lowered to `values` where those are smaller. NaN wins."""
        return self._updated(_MINIMUM, _MINIMUM, self._values("min", values))

    def max(self, values: Operand) -> Result:
        """The tensor with this part raised to `values` where those are larger. NaN wins."""
        return self._updated(_MAXIMUM, _MAXIMUM, self._values("max", values))

    def _values(self, name: str, values: Operand) -> Node:
        """`values` in the tensor's dtype. As in `+=`, a fraction is refused and not cut off."""
        x, kind = self._node, scalar_kind(values)
        if kind is None:
            values = index_node(values)
            kind = dtypes.kind(values.dtype)
        if _WIDTHS[kind] > _WIDTHS[dtypes.kind(x.dtype)]:
            given = "floats" if kind == "f" else "integers"
            raise DTypeError(f"at[].{name}: {x.type} cannot hold {given}; convert with astype")
        return node_of(values, x.dtype)

    def _updated(self, update: Update, for_bools: Update, values: Node) -> Result:
        x = self._node
        if x.dtype != dtypes.bool_:
            return self._wrap(put(x, self._key, values, update))
        numbers = put(ops.cast(x, dtypes.uint8), self._key, values, for_bools)
        return self._wrap(ops.cast(numbers, dtypes.bool_))
