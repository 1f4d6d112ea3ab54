"""What processor this is."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import llvmlite.binding as llvm

from tensorweld._loops.cpu.dots import Instructions
from tensorweld._schedule.target import CpuTarget

# The features that each dot product needs, by the bytes in a vector.
_X86_DOTS = {
    16: {"dot_int16": ""},
    32: {"dot_int16": "+avx2", "dot_uint8_int8": "+avxvnni"},
    64: {
        "dot_int16": "+avx512bw",
        "dot_uint8_int8": "+avx512vnni +avx512vl",
        "dot_bfloat16": "+avx512bf16 +avx512vl",
    },
}
_ARM_DOTS = {"dot_int8": "+dotprod"}


@dataclass(frozen=True)
class Processor:
    triple: str
    name: str
    features: str
    first_cache: int = 32 << 10
    second_cache: int = 512 << 10

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    def target(self, threads: int) -> CpuTarget:
        features = self.features.split(",")
        if "+avx512f" in features:
            width, registers = 64, 32
        elif "+avx" in features:
            width, registers = 32, 16
        else:
            width, registers = 16, 32 if self.is_arm else 16
        dots = tuple(self._dots(set(features), width))
        return CpuTarget(width, registers, self.first_cache, self.second_cache, threads, dots)

    def _dots(self, features: set[str], width: int) -> Iterator[str]:
        needs = _X86_DOTS[width] if self.is_x86 else _ARM_DOTS if self.is_arm else {}
        for kind, needed in needs.items():
            # Processors with matrix tiles run this one more slowly than float32.
            is_slow = kind == "dot_bfloat16" and "+amx-bf16" in features
            if features.issuperset(needed.split()) and not is_slow:
                yield kind

    @cached_property
    def instructions(self) -> Instructions:
        target = self.target(1)
        widths = [lanes for lanes in (4, 8, 16) if 4 * lanes <= target.vector_bytes]
        features = self.features.split(",")
        found = {(kind, lanes) for kind in target.dots for lanes in widths}
        if "+ssse3" in features and "dot_int16" in target.dots:
            found |= {("dot_pairs", lanes) for lanes in widths}
        if "+avx2" in features:
            found.add(("permute", 8))
        if self.is_arm or "+f16c" in features:
            found.add(("widen", 1))
        return frozenset(found)


@cache
def processor() -> Processor:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them everywhere; the name then implies them
        features = ""
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features, **_caches())


def _caches() -> dict[str, int]:
    """Linux tells the sizes. Elsewhere the defaults serve: few recent cores have less."""
    names, found = {"1": "first_cache", "2": "second_cache"}, {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with contextlib.suppress(OSError, ValueError, KeyError):
            level, kind, size = (
                (folder / x).read_text().strip() for x in ("level", "type", "size")
            )
            if kind != "Instruction" and size.endswith("K") and int(size[:-1]) >= 8:
                found[names[level]] = int(size[:-1]) << 10
    return found


def usable_cores() -> int:
    """The cores that this process may run on, less any beyond a container's quota."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    return min(len(os.sched_getaffinity(0)), _quota())


@cache
def _quota() -> int:
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):
        return sys.maxsize
    return max(1, -(-quota // period))
