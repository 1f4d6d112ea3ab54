"""Types, operations and nodes. A node is immutable and interned: equal expressions are one node."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import ClassVar, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

from tensorweld._core.dtypes import Array, DType, short_name
from tensorweld._core.errors import DeviceError, GraphError, ShapeError
from tensorweld._core.index import Dim, Shape, Symbol, known, product

Sizes: TypeAlias = Mapping[Symbol, int]
Tangents: TypeAlias = Sequence["Node | None"]  # None is a zero that takes no memory


class Type(NamedTuple):
    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def bytes(self) -> Dim:
        return self.size * self.dtype.itemsize

    def sized(self, sizes: Sizes) -> tuple[int, ...]:
        """The shape in one run."""
        return tuple(known(size, sizes) for size in self.shape)

    def __repr__(self) -> str:
        return f"{short_name(self.dtype)}[{', '.join(map(str, self.shape))}]"


class Requirement(NamedTuple):
    """`margin` must not be negative. It is checked on each call, once run-time sizes are known."""

    margin: Dim
    message: str
    error: type[Exception] = ShapeError


class Node:
    """An operation applied to other nodes. Make one by calling the operation."""

    __slots__ = ("__weakref__", "device", "inputs", "op", "requested", "type")

    requested: int
    """When it was last asked for, by `CLOCK`. This tells a function's work from its closure's."""

    def __init__(self, op: Op, inputs: tuple[Node, ...]) -> None:
        self.op, self.inputs = op, inputs
        self.device: str | None = op.place(*[x.device for x in inputs])
        self.type: Type = op.infer(*[x.type for x in inputs])

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    def with_inputs(self, inputs: Sequence[Node]) -> Node:
        return self if tuple(inputs) == self.inputs else self.op(*inputs)

    def __repr__(self) -> str:
        return f"<{self.op.label()}: {self.type}>"


CLOCK = itertools.count(1)
_NODES: WeakValueDictionary[Hashable, Node] = WeakValueDictionary()


@dataclass(frozen=True)
class Op:
    """A primitive. Its fields are its settings, and its methods are all of its rules."""

    name: ClassVar[str]
    commutative: ClassVar[bool] = False

    def __call__(self, *inputs: Node) -> Node:
        # A live node keeps its inputs alive, so their ids cannot be reused while the key counts.
        key = (self, *map(id, inputs))
        node = _NODES.get(key)
        if node is None:
            node = _NODES[key] = Node(self, inputs)
        node.requested = next(CLOCK)
        return node

    def label(self) -> str:
        """The name and every setting. Compiled code is cached under it, so it must be complete."""
        settings = ", ".join(f"{f.name}={getattr(self, f.name)}" for f in fields(self))
        return f"{self.name}<{settings}>" if settings else self.name

    def caption(self) -> str:
        """The label in a picture, which shows the result's type beside it."""
        return self.label()

    def infer(self, *inputs: Type) -> Type:
        """The result's type, or an error that says why the inputs do not fit."""
        raise NotImplementedError

    def place(self, *devices: str | None) -> str | None:
        """The result's device. None is a value that is tied to no device and follows others."""
        if not any(devices):
            return None
        named = sorted({device for device in devices if device})
        if len(named) > 1:
            raise DeviceError(
                f"{self.name}: the operands are on {' and '.join(named)}; move one with to_device"
            )
        return named[0] if named else None

    def requirements(self, *inputs: Type) -> Iterable[Requirement]:
        return ()

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        """What the operation means, in NumPy."""
        raise NotImplementedError

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        """The result's tangent. Asked only of floats, and only if some input has a tangent."""
        raise GraphError(f"{self.name} has no derivative")

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        """A cotangent for each input that is marked `linear`; the others are constants."""
        raise GraphError(f"{self.name} is not linear, so it cannot be part of a tangent")

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool]) -> Node:
        """`node` over a new leading axis, which the `mapped` inputs already have."""
        raise GraphError(f"{self.name} cannot be batched")

    def decompose(self, node: Node) -> Node | None:
        """The same value from simpler primitives, if back ends need not know this one."""
        return None
