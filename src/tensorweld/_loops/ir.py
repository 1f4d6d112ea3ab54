"""The kernel IR: structured loops over typed scalar and vector registers.

Arithmetic opcodes are the machine's own, with none of NumPy's special cases:

    add subtract multiply divide negative abs sqrt floor ceil trunc round fma
    quotient modulo         integers, cut towards zero; modulo also takes floats
    and or xor shift_left shift_right count_bits less less_equal equal not_equal where
    convert bitcast         half floats can only be moved, chosen and bitcast
    dot                     a total and two vectors of words, by one of the CPU's dot instructions
    dot_pairs               unsigned times signed bytes, with neighbours added up in 16 bits
    widen                   float16 to float32, on a CPU that has an instruction for it
    library                 a scalar call into the C maths library

The rest move data: constant, splat, assemble, extract, shuffle, mask (one bit for each
lane), load, store, prefetch, get, set. On a CPU, permute shuffles by a vector of positions, and row
reads a vector from a constant table. leave ends the innermost loop.
A back end may add opcodes of its own for the code that launches kernels.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorweld._core import dtypes
from tensorweld._core.dtypes import DType
from tensorweld._stages.expression import Buffer

_COMPARISONS = ("less", "less_equal", "equal", "not_equal")


@dataclass(eq=False, slots=True)
class Register:
    """A value that is assigned once. Operators on it emit instructions."""

    builder: Builder
    dtype: DType
    lanes: int

    def __add__(self, other: Operand) -> Register:
        return self.builder.apply("add", self, other)

    def __sub__(self, other: Operand) -> Register:
        return self.builder.apply("subtract", self, other)

    def __rsub__(self, other: Operand) -> Register:
        return self.builder.apply("subtract", other, self)

    def __mul__(self, other: Operand) -> Register:
        return self.builder.apply("multiply", self, other)

    def __truediv__(self, other: Operand) -> Register:
        return self.builder.apply("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Register:
        return self.builder.apply("divide", other, self)

    def __neg__(self) -> Register:
        return self.builder.apply("negative", self) if dtypes.is_float(self.dtype) else 0 - self

    def __abs__(self) -> Register:
        return self.builder.apply("abs", self)

    def __and__(self, other: Operand) -> Register:
        return self.builder.apply("and", self, other)

    def __or__(self, other: Operand) -> Register:
        return self.builder.apply("or", self, other)

    def __xor__(self, other: Operand) -> Register:
        return self.builder.apply("xor", self, other)

    def __invert__(self) -> Register:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Register:
        return self.builder.apply("shift_left", self, other)

    def __rshift__(self, other: Operand) -> Register:
        return self.builder.apply("shift_right", self, other)

    def __lt__(self, other: Operand) -> Register:
        return self.builder.apply("less", self, other)

    def __le__(self, other: Operand) -> Register:
        return self.builder.apply("less_equal", self, other)

    def __gt__(self, other: Operand) -> Register:
        return self.builder.apply("less", other, self)

    def __ge__(self, other: Operand) -> Register:
        return self.builder.apply("less_equal", other, self)

    __radd__, __rmul__ = __add__, __mul__

    def equals(self, other: Operand) -> Register:
        return self.builder.apply("equal", self, other)

    def differs(self, other: Operand) -> Register:
        return self.builder.apply("not_equal", self, other)

    def choose(self, first: Operand, second: Operand) -> Register:
        """`first` where this condition holds, and `second` elsewhere."""
        return self.builder.apply("where", self, first, second)

    def to(self, dtype: DType) -> Register:
        same = dtype == self.dtype
        return self if same else self.builder.pure("convert", dtype, self.lanes, self)

    def bits_as(self, dtype: DType) -> Register:
        same = dtype == self.dtype
        return self if same else self.builder.pure("bitcast", dtype, self.lanes, self)

    def lane(self, position: int) -> Register:
        scalar = self.lanes == 1
        return (
            self if scalar else self.builder.pure("extract", self.dtype, 1, self, detail=position)
        )

    def shuffled(self, positions: Sequence[int], other: Register | None = None) -> Register:
        """Positions beyond this vector's own are those of `other`, which is as long."""
        if len(positions) == 1 and other is None:
            return self.lane(positions[0])
        return self.builder.pure(
            "shuffle", self.dtype, len(positions), self, other or self, detail=tuple(positions)
        )

    def spread(self, lanes: int) -> Register:
        return self if lanes == self.lanes else self.builder.pure("splat", self.dtype, lanes, self)


Operand: TypeAlias = Register | int | float


@dataclass(eq=False)
class Cell:
    """A variable that loops can change."""

    builder: Builder
    dtype: DType
    lanes: int
    in_memory: bool = False  # kept out of the registers, which a loop in between needs

    def get(self) -> Register:
        return self.builder.emit("get", self.dtype, self.lanes, detail=self)

    def set(self, value: Register) -> None:
        self.builder.effect("set", value.spread(self.lanes), detail=self)


class Instruction(NamedTuple):
    result: Register | None
    opcode: str
    operands: tuple[Register, ...]
    detail: Any


class For(NamedTuple):
    counter: Register
    start: Register
    stop: Register
    body: list[Statement]
    unrolled: int = 1  # how many iterations are worth writing out together


class If(NamedTuple):
    condition: Register
    body: list[Statement]


Statement: TypeAlias = Instruction | For | If


@dataclass(eq=False)
class Function:
    """Takes a pointer for each buffer, and then an int64 for each argument."""

    buffers: list[Buffer] = field(default_factory=list)
    arguments: dict[Hashable, Register] = field(default_factory=dict)
    cells: list[Cell] = field(default_factory=list)
    body: list[Statement] = field(default_factory=list)


class Builder:
    """Writes one function. `known` holds what has been computed where the next statement goes."""

    def __init__(self) -> None:
        self.function = Function()
        self.known: dict[Any, Register] = {}
        self._body = self.function.body

    def emit(
        self, opcode: str, dtype: DType, lanes: int, *operands: Register, detail: Any = None
    ) -> Register:
        result = Register(self, dtype, lanes)
        self._body.append(Instruction(result, opcode, operands, detail))
        return result

    def effect(self, opcode: str, *operands: Register, detail: Any = None) -> None:
        self._body.append(Instruction(None, opcode, operands, detail))

    def pure(
        self, opcode: str, dtype: DType, lanes: int, *operands: Register, detail: Any = None
    ) -> Register:
        key = (opcode, dtype, lanes, operands, detail)
        if key not in self.known:
            self.known[key] = self.emit(opcode, dtype, lanes, *operands, detail=detail)
        return self.known[key]

    def constant(self, value: float, dtype: DType = dtypes.int64) -> Register:
        if dtypes.is_integer(dtype):  # wraps, so that -1 and 0x80000000 suit either signedness
            bits = (int(value) % 2 ** (8 * dtype.itemsize)).to_bytes(dtype.itemsize, sys.byteorder)
        else:
            bits = np.asarray(value, dtype).tobytes()
        return self.pure("constant", dtype, 1, detail=bits)

    def apply(self, opcode: str, *operands: Operand) -> Register:
        """An arithmetic opcode. Python numbers and scalars adapt to the other operands."""
        typed = operands[1:] if opcode == "where" else operands
        dtype = next(x.dtype for x in typed if isinstance(x, Register))
        registers = [x if isinstance(x, Register) else self.constant(x, dtype) for x in operands]
        lanes = max(x.lanes for x in registers)
        result = dtypes.bool_ if opcode in _COMPARISONS else dtype
        return self.pure(opcode, result, lanes, *(x.spread(lanes) for x in registers))

    def assemble(self, scalars: Sequence[Register]) -> Register:
        if len(scalars) == 1:
            return scalars[0]
        return self.pure("assemble", scalars[0].dtype, len(scalars), *scalars)

    def argument(self, key: Hashable) -> Register:
        return self.function.arguments.setdefault(key, Register(self, dtypes.int64, 1))

    def cell(self, first: Register, in_memory: bool = False) -> Cell:
        cell = Cell(self, first.dtype, first.lanes, in_memory)
        self.function.cells.append(cell)
        cell.set(first)
        return cell

    def use(self, buffer: Buffer) -> Buffer:
        if buffer not in self.function.buffers:
            self.function.buffers.append(buffer)
        return buffer

    def load(self, buffer: Buffer, offset: Register | int, lanes: int = 1) -> Register:
        return self.emit("load", buffer.dtype, lanes, self._index(offset), detail=self.use(buffer))

    def store(self, buffer: Buffer, offset: Register | int, value: Register) -> None:
        self.effect("store", self._index(offset), value, detail=self.use(buffer))

    def _index(self, value: Register | int) -> Register:
        return value.to(dtypes.int64) if isinstance(value, Register) else self.constant(value)

    @contextmanager
    def loop(
        self, start: Register | int, stop: Register | int, unrolled: int = 1
    ) -> Iterator[Register]:
        first, end = self._index(start), self._index(stop)
        counter = Register(self, first.dtype, 1)
        with self._inside(For(counter, first, end, [], unrolled)):
            yield counter

    @contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        with self._inside(If(condition, [])):
            yield

    @contextmanager
    def _inside(self, statement: For | If) -> Iterator[None]:
        self._body.append(statement)
        outer, count = self._body, len(self.known)
        self._body = statement.body
        yield
        self._body = outer
        while len(self.known) > count:
            self.known.popitem()
