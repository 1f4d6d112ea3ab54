"""The kernel IR for one thread of a workgroup. Registers have one lane.

It has these further opcodes:

    thread group        this thread's number in its workgroup, and the workgroup's in the launch
    barrier             waits for the workgroup, and for its stores to workgroup memory
    atomic              combines a value into an element
    watch swap          an atomic load, and a compare-and-swap that says whether it happened
    mma                 a warp's 16×8×8 product on tensor cores, added to four cells of each thread

An access whose dtype is not its buffer's counts in words of that dtype.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from tensorweld._core import dtypes
from tensorweld._core.dtypes import DType, uint32
from tensorweld._core.errors import DTypeError
from tensorweld._loops.arithmetic import compute
from tensorweld._loops.gpu import maths
from tensorweld._loops.ir import Builder, Function, Register
from tensorweld._schedule.target import GpuTarget
from tensorweld._stages.expression import Buffer


@dataclass(eq=False)
class Shader(Function):
    """A function that every thread of a launch runs. Its arguments have the dtype `index`."""

    index: DType = dtypes.int32
    shared: list[Buffer] = field(default_factory=list)  # in workgroup memory
    written: set[Buffer] = field(default_factory=set)
    atomic: dict[Buffer, DType] = field(default_factory=dict)


class ThreadBuilder(Builder):
    function: Shader

    def __init__(self, target: GpuTarget, index: DType) -> None:
        super().__init__()
        self.target, self.index = target, index
        self.function = Shader(body=self.function.body, index=index)
        self.thread, self.group = (self.emit(name, index, 1) for name in ("thread", "group"))

    def emit(
        self, opcode: str, dtype: DType, lanes: int, *operands: Register, detail: Any = None
    ) -> Register:
        require(self.target, dtype)
        if opcode == "modulo" and dtypes.is_float(dtype) and not self.target.maths_library:
            return maths.modulo(*operands)
        return super().emit(opcode, dtype, lanes, *operands, detail=detail)

    def argument(self, key: Hashable) -> Register:
        return self.function.arguments.setdefault(key, Register(self, self.index, 1))

    def _index(self, value: Register | int) -> Register:
        if isinstance(value, Register):
            return value.to(self.index)
        return self.constant(value, self.index)

    def split(self, x: Register, divisor: Register | int) -> tuple[Register, Register]:
        """Quotient and remainder of an index that is not negative."""
        unsigned = dtypes.unsigned_like(self.index)
        pair = x.bits_as(unsigned), self._index(divisor).bits_as(unsigned)
        quotient, rest = (self.apply(name, *pair) for name in ("quotient", "modulo"))
        return quotient.bits_as(self.index), rest.bits_as(self.index)

    def shared(self, name: str, dtype: DType, size: int) -> Buffer:
        """Workgroup memory. Asking again gives the same."""
        for buffer in self.function.shared:
            if (buffer.name, buffer.dtype, buffer.size) == (name, dtype, size):
                return buffer
        self.function.shared.append(Buffer(name, dtype, (size,), "workspace"))
        return self.function.shared[-1]

    def barrier(self) -> None:
        self.effect("barrier")

    def use(self, buffer: Buffer) -> Buffer:
        return buffer if buffer in self.function.shared else super().use(buffer)

    def _is_packed(self, buffer: Buffer) -> bool:
        narrow = buffer.dtype.itemsize < 4 and not self.target.addresses_bytes
        return narrow and buffer not in self.function.shared

    def load(self, buffer: Buffer, offset: Register | int, lanes: int = 1) -> Register:
        if not self._is_packed(buffer):
            return super().load(buffer, offset)
        place, shift = self._word_of(buffer, offset)
        word = self.emit("load", uint32, 1, place, detail=self.use(buffer))
        return _cut(word, shift, buffer.dtype)

    def store(self, buffer: Buffer, offset: Register | int, value: Register) -> None:
        self.function.written.add(buffer)
        if not self._is_packed(buffer):
            super().store(buffer, offset, value)
            return
        # Other threads own the rest of the word, so only this element's bits are flipped.
        place, shift = self._word_of(buffer, offset)
        word = self.emit("watch", uint32, 1, place, detail=self._atomically(buffer, uint32))
        self.effect("atomic", place, word ^ _pasted(word, shift, value), detail=(buffer, "xor"))

    def accumulate(self, buffer: Buffer, offset: Register, value: Register, combine: str) -> None:
        """Combine `value` into an element that other threads may be combining into."""
        dtype = buffer.dtype
        if (combine, dtype) in self.target.atomics:
            self.effect("atomic", offset, value, detail=(self._atomically(buffer, dtype), combine))
            return
        if dtype.itemsize == 8 and not self.target.wide_atomics:
            raise DTypeError(
                f"{self.target.name} has no 64-bit atomics, so it cannot scatter {dtype}; "
                "use a 32-bit dtype"
            )
        word = dtypes.uint64 if dtype.itemsize == 8 else uint32
        place, shift = self._word_of(buffer, offset)
        with self.loop(0, 2**31 - 1):
            old = self.emit("watch", word, 1, place, detail=self._atomically(buffer, word))
            new = _pasted(old, shift, compute(combine, dtype, value, _cut(old, shift, dtype)))
            with self.when(new.equals(old)):
                self.effect("leave")
            with self.when(self.emit("swap", dtypes.bool_, 1, place, old, new, detail=buffer)):
                self.effect("leave")

    def _atomically(self, buffer: Buffer, dtype: DType) -> Buffer:
        self.function.atomic[buffer] = dtype
        self.function.written.add(buffer)
        return self.use(buffer)

    def _word_of(self, buffer: Buffer, offset: Register | int) -> tuple[Register, Register]:
        """The word that holds an element, and the bit at which the element starts."""
        size = buffer.dtype.itemsize
        place, rest = self.split(self._index(offset), max(4 // size, 1))
        return place, rest.to(uint32) * (8 * size)


def require(target: GpuTarget, dtype: DType) -> None:
    if dtype in target.lacking:
        raise DTypeError(
            f"{target.name} has no {dtype}; convert the tensors to {dtype.name[:-2]}32 "
            "before they reach it"
        )


def _cut(word: Register, shift: Register, dtype: DType) -> Register:
    if dtype.itemsize >= 4:
        return word.bits_as(dtype)
    bits = (word >> shift).to(dtypes.unsigned_like(dtype))
    return bits.differs(0) if dtype == dtypes.bool_ else bits.bits_as(dtype)


def _pasted(word: Register, shift: Register, value: Register) -> Register:
    dtype = value.dtype
    if dtype.itemsize >= 4:
        return value.bits_as(word.dtype)
    bits = value if dtype == dtypes.bool_ else value.bits_as(dtypes.unsigned_like(dtype))
    mask = word.builder.constant(256**dtype.itemsize - 1, uint32) << shift
    return word & ~mask | bits.to(uint32) << shift
