"""What the scheduler knows of a machine. These are facts; what to make of them is policy."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tensorweld._core import dtypes
from tensorweld._core.dtypes import DType
from tensorweld._core.index import LARGEST, Dim, ceiling_divide

CACHE_LINE = 64
THREADS = 256  # in a GPU's workgroup; WebGPU promises no more
WARP = 32
WORD = 4  # bytes that WebGPU gives even a narrower element of workgroup memory
VECTOR_BYTES = 16  # the most that a GPU's thread moves at once
MOST_TRIPS = 16384  # Mesa silently ends a thread's loops after 65,535 iterations in all


class Dot(NamedTuple):
    """An instruction that multiplies the numbers in two words of 32 bits, and adds up."""

    left: DType
    right: DType

    @property
    def terms(self) -> int:
        return self.result.itemsize // self.left.itemsize

    @property
    def result(self) -> DType:
        return dtypes.float32 if dtypes.is_float(self.left) else dtypes.int32


DOTS = {
    "dot_int16": Dot(dtypes.int16, dtypes.int16),
    "dot_int8": Dot(dtypes.int8, dtypes.int8),
    "dot_uint8_int8": Dot(dtypes.uint8, dtypes.int8),
    "dot_bfloat16": Dot(dtypes.bfloat16, dtypes.bfloat16),
}


@dataclass(frozen=True)
class CpuTarget:
    """Sizes are in bytes, and caches are a core's own."""

    vector_bytes: int
    registers: int
    first_cache: int
    second_cache: int
    threads: int
    dots: tuple[str, ...] = ()  # those of `DOTS` that it has, at every width of its vectors

    def __str__(self) -> str:
        """Choices that were made for one of these mean nothing on another."""
        return f"cpu, threads={self.threads}, vectors of {self.vector_bytes} bytes"


@dataclass(frozen=True)
class GpuTarget:
    name: str
    lacking: frozenset[DType]
    atomics: frozenset[tuple[str, DType]]  # the rest go through compare-and-swap
    wide_atomics: bool  # compare-and-swap on 64 bits
    addresses_bytes: bool  # otherwise narrow elements are cut out of 32-bit words
    maths_library: bool
    most_buffers: int  # that one kernel can reach
    workgroup_bytes: int = 16 << 10  # the memory that WebGPU promises a workgroup
    most_trips: int = LARGEST  # of a thread's loops
    binding_bytes: int = LARGEST  # a power of two; a larger buffer is bound in pieces
    shuffles: bool = False  # the threads of a warp can exchange registers
    vector_atomics: bool = False  # one instruction adds four float32
    bfloat16_cores: bool = False
    tensor_cores: bool = False  # products of float32 may round their operands to 11 bits
    deterministic: bool = False  # floats are never combined in an order that can vary

    def bindings(self, size: Dim) -> int:
        """How many a buffer of `size` bytes takes. One of a run-time size must fit into one."""
        return max(ceiling_divide(size, self.binding_bytes), 1) if isinstance(size, int) else 1

    def __str__(self) -> str:
        ending = ", deterministic" * self.deterministic
        return self.name.partition(":")[0] + ", tensor cores" * self.tensor_cores + ending
