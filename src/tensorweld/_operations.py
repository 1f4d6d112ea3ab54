"""A graph's operations as plain data, for the applications that translate or store one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from tensorweld import _ops as ops
from tensorweld._core.dtypes import Array, DType
from tensorweld._core.index import Dim
from tensorweld._graph.node import Node
from tensorweld._graph.walk import ordered
from tensorweld._tensor.operands import node_of
from tensorweld._tensor.tensor import Tensor

BATCH = -1  # stands for any size that is known only at run time
_CLASSES = {x.name: x for x in map(vars(ops).get, ops.__all__) if x and "name" in vars(x)}


@dataclass(frozen=True)
class Operation:
    """Equal expressions are equal operations."""

    _node: Node

    @staticmethod
    def of(x: Tensor) -> Operation:
        return Operation(node_of(x))

    @property
    def tensor(self) -> Tensor:
        return Tensor(self._node)

    @property
    def name(self) -> str:
        return str(self._node.op.name)

    @property
    def inputs(self) -> list[Operation]:
        return [*map(Operation, self._node.inputs)]

    @property
    def dtype(self) -> DType:
        return self._node.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(_plain, self._node.shape))

    @property
    def settings(self) -> dict[str, Any]:
        """Those of a parameter are its `title`. A stored array has none."""
        op, hidden = self._node.op, ("type", "device", "array", "bits", "held")
        return {x.name: _plain(getattr(op, x.name)) for x in fields(op) if x.name not in hidden}

    @property
    def array(self) -> Array | None:
        """The value of a constant or of a stored array."""
        op = self._node.op
        return np.asarray(op.array) if isinstance(op, ops.Constant | ops.Data) else None

    def history(self, known: Sequence[Operation] = ()) -> list[Operation]:
        """All that it is computed from, in order and with itself. It stops at those `known`."""
        return [*map(Operation, ordered([self._node], {x._node for x in known}))]


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    if isinstance(value, np.dtype):
        return value.name
    return value if isinstance(value, int | float | str | None) else BATCH


def applied(name: str, settings: Mapping[str, Any], inputs: Sequence[Tensor], batch: Dim) -> Tensor:
    """The operation that has this `name` and these `settings`."""
    own = dict(settings)
    if "shape" in own:
        own["shape"] = [batch if size == BATCH else size for size in own["shape"]]
    if "dtype" in own:
        own["dtype"] = np.dtype(own["dtype"])
    op = _CLASSES[name](**{key: tuple(x) if isinstance(x, list) else x for key, x in own.items()})
    return Tensor(op(*map(node_of, inputs)))
