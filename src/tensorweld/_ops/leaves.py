"""Nodes without inputs: parameters, stored arrays, constants, counters and run-time sizes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorweld._core import dtypes
from tensorweld._core.dtypes import Array, DType
from tensorweld._core.index import Dim, known
from tensorweld._graph.node import Node, Op, Sizes, Type


@dataclass(frozen=True, eq=False)
class Source(Op):
    """A value that comes from outside the graph. Two sources are never the same node."""

    type: Type
    device: str | None

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def infer(self, *inputs: Type) -> Type:
        return self.type

    def place(self, *devices: str | None) -> str | None:
        return self.device


@dataclass(frozen=True, eq=False)
class Parameter(Source):
    """An input or a weight: its value is given on each call."""

    name = "parameter"
    title: str

    def label(self) -> str:
        return f"parameter {self.title!r}"

    def caption(self) -> str:
        return self.title


@dataclass(frozen=True, eq=False)
class Data(Source):
    """A stored array. Compiled code takes it as an argument, so other values reuse the code."""

    name = "data"
    array: Array

    @property
    def held(self) -> Any:
        """The array in whichever memory it is."""
        return self.array

    def label(self) -> str:
        return "data"

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        return self.array


class Resident(Data):
    """A stored array in a GPU's memory. Each read of `array` downloads it."""

    held: Any = None

    @property
    def array(self) -> Array:
        return np.asarray(self.held)


@dataclass(frozen=True)
class Constant(Op):
    """A small array known by its bits, since to Python `0.0 == -0.0` and `1 == True`."""

    name = "constant"
    type: Type
    bits: bytes

    @property
    def array(self) -> Array:
        return np.frombuffer(self.bits, self.type.dtype).reshape(self.type.sized({}))

    def label(self) -> str:
        if self.type.rank:
            return f"constant {np.array2string(self.array.ravel(), threshold=6, separator=', ')}"
        return f"constant {self.array.item()!r}"

    def infer(self, *inputs: Type) -> Type:
        return self.type

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        return self.array


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, 2 and so on."""

    name = "iota"
    size: Dim
    dtype: DType

    def infer(self, *inputs: Type) -> Type:
        return Type(self.dtype, (self.size,))

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        return dtypes.convert(np.arange(known(self.size, sizes), dtype=np.int64), self.dtype)


@dataclass(frozen=True)
class Size(Op):
    """A run-time size as an int64 scalar."""

    name = "size"
    size: Dim

    def infer(self, *inputs: Type) -> Type:
        return Type(dtypes.int64, ())

    def evaluate(self, node: Node, inputs: Sequence[Array], sizes: Sizes) -> Array:
        return np.asarray(known(self.size, sizes), np.int64)


def parameter(title: str, type: Type, device: str | None = None) -> Node:
    return Parameter(type, device, title)()


def data(array: Array, device: str | None = None) -> Node:
    """A node that owns `array`, which must never be written again."""
    # Generated code trusts both.
    if isinstance(array, np.ndarray) and not (array.flags.c_contiguous and array.flags.aligned):
        array = np.array(array, order="C")
    return stored_as(Type(array.dtype, array.shape), device, array)


def stored_as(type: Type, device: str | None, array: Array) -> Node:
    """`data`, for a caller that vouches for the array's type, order and alignment.

    Every result of a `jit` call comes through here. A source equals no other node, so this skips
    the interning and the initialisers, which would take most of the time of a small call.
    """
    on_host = isinstance(array, np.ndarray)
    op = object.__new__(Data if on_host else Resident)
    settings = op.__dict__
    settings["type"], settings["device"] = type, device
    settings["array" if on_host else "held"] = array
    node = object.__new__(Node)
    node.op, node.inputs, node.requested = op, (), 0
    node.type, node.device = type, device
    return node


def constant(value: Any, dtype: DType) -> Node:
    with np.errstate(all="ignore"):
        array = np.asarray(value, dtype)
    return Constant(Type(dtype, array.shape), array.tobytes())()
