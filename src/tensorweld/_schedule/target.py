"""What the scheduler knows of a machine. These are facts; what to make of them is policy."""

from __future__ import annotations

from dataclasses import dataclass

from tensorweld._core.dtypes import DType

CACHE_LINE = 64
THREADS = 256  # in a GPU's workgroup; WebGPU promises no more
WARP = 32
WORKGROUP_BYTES = 16 << 10  # the memory that WebGPU promises a workgroup
MOST_TRIPS = 16384  # Mesa silently ends a thread's loops after 65,535 iterations in all


@dataclass(frozen=True)
class CpuTarget:
    """Sizes are in bytes, and caches are a core's own."""

    vector_bytes: int
    registers: int
    first_cache: int
    second_cache: int
    threads: int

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
    tensor_cores: bool = False  # products of float32 may round their operands to 11 bits

    def __str__(self) -> str:
        return self.name.partition(":")[0] + ", tensor cores" * self.tensor_cores
