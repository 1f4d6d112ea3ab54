"""The kernel IR for one thread of a workgroup. Only what is loaded or stored has several lanes.

It has these further opcodes:

    thread group        this thread's number in its workgroup, and the workgroup's in the launch
    barrier             waits for the workgroup, and for its stores to its own memory or to any
    exchange            the value of the warp's thread whose number differs in one bit
    atomic              combines a value into an element
    watch swap          an atomic load, and a compare-and-swap that says whether it happened
    mma                 a warp's product of 16×8 by 8×8 words, added to four cells of each thread

An access whose dtype is not its buffer's counts in words of that dtype.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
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
    loaded: dict[Buffer, set[int]] = field(default_factory=lambda: defaultdict(set))  # lanes
    stored: dict[Buffer, set[int]] = field(default_factory=lambda: defaultdict(set))
    pieces: dict[Buffer, list[Buffer]] = field(default_factory=dict)  # bound in its place
    has_barriers: bool = False
    # Workgroups that must fit a multiprocessor's registers. Untold, ptxas spills to fit in more.
    resident: int = 1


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
        self.function.shared.append(Buffer(name, dtype, (size,), "workspace", per_thread=True))
        return self.function.shared[-1]

    def barrier(self, of_device: bool = False) -> None:
        self.function.has_barriers = True
        self.effect("barrier", detail=of_device)

    def use(self, buffer: Buffer) -> Buffer:
        if buffer.per_thread and buffer not in self.function.shared:
            self.function.shared.append(buffer)
        return buffer if buffer.per_thread else super().use(buffer)

    def has_words(self, buffer: Buffer) -> bool:
        """Whether its memory can be seen as words of 32 bits or more."""
        return buffer.dtype.itemsize >= 4 or self.target.addresses_bytes or not buffer.per_thread

    def _is_packed(self, buffer: Buffer) -> bool:
        narrow = buffer.dtype.itemsize < 4 and not self.target.addresses_bytes
        return narrow and not buffer.per_thread

    def load(self, buffer: Buffer, offset: Register | int, lanes: int = 1) -> Register:
        return self.load_run(buffer, self._index(offset), 1)[0]

    def store(self, buffer: Buffer, offset: Register | int, value: Register) -> None:
        self.store_run(buffer, self._index(offset), [value])

    def load_run(self, buffer: Buffer, offset: Register, count: int) -> list[Register]:
        """Neighbouring elements. Several must fill whole words, and be aligned to their size."""
        if self.target.bindings(buffer.bytes) == 1:
            return self._load_run(buffer, offset, count)
        cells = [self.cell(self.constant(0, buffer.dtype)) for _ in range(count)]

        def read(piece: Buffer, place: Register) -> None:
            for cell, value in zip(cells, self._load_run(piece, place, count), strict=True):
                cell.set(value)

        self._in_its_piece(buffer, offset, read)
        return [cell.get() for cell in cells]

    def store_run(self, buffer: Buffer, offset: Register, values: Sequence[Register]) -> None:
        self._in_its_piece(buffer, offset, partial(self._store_run, values=values))

    def accumulate(
        self, buffer: Buffer, offset: Register, values: Sequence[Register], combine: str
    ) -> None:
        """Combine into a run that other threads may be combining into."""
        self._in_its_piece(
            buffer, offset, partial(self._accumulate, values=values, combine=combine)
        )

    def _in_its_piece(
        self, buffer: Buffer, offset: Register, access: Callable[[Buffer, Register], None]
    ) -> None:
        count, length = self.target.bindings(buffer.bytes), self.target.binding_bytes
        if count == 1:
            access(buffer, offset)
            return
        length //= buffer.dtype.itemsize
        if buffer not in self.function.pieces:
            self.function.pieces[buffer] = [replace(buffer, shape=(length,)) for _ in range(count)]
        number, place = self.split(offset, length)
        for n, piece in enumerate(self.function.pieces[buffer]):
            with self.when(number.equals(n)):
                access(piece, place)

    def _load_run(self, buffer: Buffer, offset: Register, count: int) -> list[Register]:
        dtype, size = buffer.dtype, buffer.dtype.itemsize
        in_words = size < 4 and (count > 1 or self._is_packed(buffer))
        lanes = max(count * size // 4, 1) if in_words else count
        self.function.loaded[self.use(buffer)].add(lanes)
        if not in_words:
            vector = self.emit("load", dtype, lanes, offset, detail=buffer)
            return [vector.lane(n) for n in range(count)]
        place, shift = self._word_of(buffer, offset)
        words = self.emit("load", uint32, lanes, place, detail=buffer)
        if count == 1:
            return [_cut(words, shift, dtype)]
        starts = (divmod(8 * size * n, 32) for n in range(count))
        return [_cut(words.lane(n), self.constant(bit, uint32), dtype) for n, bit in starts]

    def _store_run(self, buffer: Buffer, offset: Register, values: Sequence[Register]) -> None:
        self.function.written.add(buffer)
        size = buffer.dtype.itemsize
        if len(values) == 1 and self._is_packed(buffer):
            # Other threads own the rest of the word, so only this element's bits are flipped.
            place, shift = self._word_of(buffer, offset)
            word = self.emit("watch", uint32, 1, place, detail=self._atomically(buffer, uint32))
            change = word ^ _pasted(word, shift, values[0])
            self.effect("atomic", place, change, detail=(buffer, "xor"))
            return
        if len(values) > 1 and size < 4:
            offset = self._word_of(buffer, offset)[0]
            values = [word_of(values[n : n + 4 // size]) for n in range(0, len(values), 4 // size)]
        self.function.stored[self.use(buffer)].add(len(values))
        self.effect("store", offset, *values, detail=buffer)

    def _accumulate(
        self, buffer: Buffer, offset: Register, values: Sequence[Register], combine: str
    ) -> None:
        dtype = buffer.dtype
        if (combine, dtype) in self.target.atomics:
            self.effect(
                "atomic", offset, *values, detail=(self._atomically(buffer, dtype), combine)
            )
            return
        if dtype.itemsize == 8 and not self.target.wide_atomics:
            raise DTypeError(
                f"{self.target.name} has no 64-bit atomics, so it cannot scatter {dtype}; "
                "use a 32-bit dtype"
            )
        (value,), word = values, dtypes.uint64 if dtype.itemsize == 8 else uint32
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
    mask = word.builder.constant(256**dtype.itemsize - 1, uint32) << shift
    return word & ~mask | _bits(value) << shift


def word_of(values: Sequence[Register]) -> Register:
    """Narrow elements, as they lie in a word of memory."""
    parts = [_bits(x) << 8 * x.dtype.itemsize * n for n, x in enumerate(values)]
    return reduce(Register.__or__, parts)


def _bits(x: Register) -> Register:
    return (x if x.dtype == dtypes.bool_ else x.bits_as(dtypes.unsigned_like(x.dtype))).to(uint32)
