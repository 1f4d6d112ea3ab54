"""The family of elementwise primitives, and those of them that compare, choose and convert."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tensorweld._core import dtypes
from tensorweld._core.dtypes import Array, DType
from tensorweld._core.errors import DTypeError, ShapeError
from tensorweld._graph.node import Node, Op, Sizes, Tangents, Type
from tensorweld._ops.base import check_same_dtype
from tensorweld._ops.broadcasting import all_mapped, full_like

_KINDS = {"b": "bool", "i": "signed integers", "u": "unsigned integers", "f": "floats"}


@dataclass(frozen=True)
class Elementwise(Op):
    """All inputs have the result's shape: broadcasting is a view that stands before them."""

    function: ClassVar[Callable[..., Any]]
    kinds: ClassVar[str] = "biuf"
    cost: ClassVar[int] = 1  # roughly, in vector instructions; fusion will repeat cheap work

    def infer(self, *inputs: Type) -> Type:
        if any(x.shape != inputs[0].shape for x in inputs):
            raise ShapeError(f"{self.name}: the operands must have one shape, not {list(inputs)}")
        return Type(self.result_dtype(*inputs), inputs[0].shape)

    def result_dtype(self, *inputs: Type) -> DType:
        check_same_dtype(self.name, inputs)
        if dtypes.kind(inputs[0].dtype) not in self.kinds:
            accepted = " or ".join(_KINDS[kind] for kind in self.kinds)
            raise DTypeError(f"{self.name} takes {accepted}, not {inputs[0]}; convert with astype")
        return inputs[0].dtype

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        wide = [x.astype(np.float32) if dtypes.is_half(x.dtype) else x for x in inputs]
        return np.asarray(type(self).function(*wide)).astype(node.dtype, copy=False)

    def batch(self, node: Node, inputs: Sequence[Node], mapped: Sequence[bool]) -> Node:
        return self(*all_mapped(inputs, mapped))


@dataclass(frozen=True)
class Comparison(Elementwise):
    def result_dtype(self, *inputs: Type) -> DType:
        super().result_dtype(*inputs)
        return dtypes.bool_


class Less(Comparison):
    name, function = "less", np.less


class LessEqual(Comparison):
    name, function = "less_equal", np.less_equal


class Equal(Comparison):
    name, function, commutative = "equal", np.equal, True


class NotEqual(Comparison):
    name, function, commutative = "not_equal", np.not_equal, True


class And(Elementwise):
    name, function, kinds, commutative = "and", np.bitwise_and, "biu", True


class Or(Elementwise):
    name, function, kinds, commutative = "or", np.bitwise_or, "biu", True


class Xor(Elementwise):
    name, function, kinds, commutative = "xor", np.bitwise_xor, "biu", True


class Not(Elementwise):
    name, function, kinds = "not", np.invert, "biu"


class ShiftLeft(Elementwise):
    name, function, kinds = "shift_left", np.left_shift, "iu"


class ShiftRight(Elementwise):
    name, function, kinds = "shift_right", np.right_shift, "iu"


class CountBits(Elementwise):
    """How many bits are set, in two's complement."""

    name, kinds, cost = "count_bits", "iu", 6

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        bits = inputs[0].view(dtypes.unsigned_like(node.dtype))
        return np.asarray(np.bitwise_count(bits), node.dtype)


class DotBytes(Elementwise):
    """The four bytes of one uint32 times those of another, which are signed, added up in int32."""

    name, kinds = "dot_bytes", "u"

    def result_dtype(self, *inputs: Type) -> DType:
        if super().result_dtype(*inputs) != dtypes.uint32:
            raise DTypeError(f"{self.name} takes uint32, not {inputs[0]}")
        return dtypes.int32

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        left, right = (np.array(x, order="C")[..., None] for x in inputs)
        products = left.view(np.uint8).astype(np.int32) * right.view(np.int8)
        return np.asarray(products.sum(-1), np.int32)


class Where(Elementwise):
    name = "where"

    def result_dtype(self, *inputs: Type) -> DType:
        if inputs[0].dtype != dtypes.bool_:
            raise DTypeError(f"where: the condition must be bool, not {inputs[0]}")
        return super().result_dtype(*inputs[1:])

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        return np.where(inputs[0], inputs[1], inputs[2])

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        return self(node.inputs[0], *(t or full_like(node, 0) for t in tangents[1:]))

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        condition, zero = node.inputs[0], full_like(node, 0)
        return None, self(condition, cotangent, zero), self(condition, zero, cotangent)


@dataclass(frozen=True)
class Cast(Elementwise):
    name = "cast"
    dtype: DType

    def result_dtype(self, *inputs: Type) -> DType:
        return self.dtype

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        return dtypes.convert(inputs[0], self.dtype)

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        return tangents[0] and self(tangents[0])

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        return (cast(cotangent, node.inputs[0].dtype),)


@dataclass(frozen=True)
class Bitcast(Elementwise):
    """The same bits read as another dtype of the same size."""

    name, cost = "bitcast", 0
    dtype: DType

    def result_dtype(self, *inputs: Type) -> DType:
        source = inputs[0].dtype
        if source.itemsize != self.dtype.itemsize or dtypes.bool_ in (source, self.dtype):
            raise DTypeError(f"bitcast: the bits of {source} cannot be read as {self.dtype}")
        return self.dtype

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        return inputs[0].view(self.dtype)

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        return None


@dataclass(frozen=True)
class Identity(Elementwise):
    """Passes its first input on. It is there for what it tells a transform or the runtime."""

    cost = 0

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        return inputs[0]

    def decompose(self, node: Node) -> Node | None:
        return node.inputs[0]


class StopGradient(Identity):
    name = "stop_gradient"

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        return None


@dataclass(frozen=True)
class ToDevice(Identity):
    name = "to_device"
    device: str

    def place(self, *devices: str | None) -> str | None:
        return self.device

    def jvp(self, node: Node, tangents: Tangents) -> Node | None:
        return tangents[0] and self(tangents[0])

    def transpose(self, node: Node, cotangent: Node, linear: Sequence[bool]) -> Tangents:
        return (ToDevice(node.inputs[0].device or self.device)(cotangent),)


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else Cast(dtype)(x)


def widened(x: Node) -> Node:
    """`x` in the dtype that its intermediate results are kept in."""
    return cast(x, dtypes.working_dtype(x.dtype))


less, less_equal, equal, not_equal, where = Less(), LessEqual(), Equal(), NotEqual(), Where()
