"""Build CUDA source against `shim.h`, and launch its kernels on the CPU."""

import ctypes
import functools
import re
import subprocess
import tempfile
import threading
from dataclasses import astuple, dataclass, fields
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
KERNEL = re.compile(r"__launch_bounds__\([\d, ]+\) (\w+)\(\s*([^)]*)\) \{(.*?)\n\}", re.DOTALL)
SECTOR = 32

# Without C++'s headers and libraries, g++ takes a fraction of the time.
_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-fno-plt", "-pipe", "-nostdinc++", "-fno-exceptions"]
_FLAGS += ["-ffp-contract=off", "-fno-strict-aliasing", "-fcf-protection=none"]
_RUNTIME_FLAGS = ["-O2", "-fno-semantic-interposition", "-Wl,--no-as-needed"]
# -Og neither copies nor merges accesses. With -nostdlib, the hooks are not libtsan's but ours.
_KERNEL_FLAGS = ["-Og", "-w", "-nostdlib", "-fsanitize=thread", "-fno-stack-protector"]
_KERNEL_FLAGS += [
    "--param=tsan-distinguish-volatile=1",
    "--param=tsan-instrument-func-entry-exit=0",
]
_one_launch = threading.Lock()  # the runtime's state is global


class LaunchError(AssertionError):
    """A kernel did something that is wrong, or undefined, on a GPU."""


@dataclass(frozen=True)
class Counts:
    """What launches did. Sectors are 32 bytes of global memory, and counts can be added."""

    requests: int = 0  # of global memory, each by one warp
    load_sectors: int = 0
    store_sectors: int = 0
    atomic_sectors: int = 0
    atomics: int = 0  # on global memory, each by one thread
    distinct_read: int = 0  # an atomic both reads and writes
    distinct_written: int = 0
    bank_conflicts: int = 0  # further passes over shared memory

    def __add__(self, other):
        return Counts(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def traffic(self):
        """Bytes that the requests move."""
        return SECTOR * (self.load_sectors + self.store_sectors + self.atomic_sectors)

    @property
    def distinct_traffic(self):
        """Bytes that would reach DRAM if a cache held everything within a launch."""
        return SECTOR * (self.distinct_read + self.distinct_written)


@functools.cache
def folder():
    return tempfile.TemporaryDirectory()


def _compile(*arguments):
    done = subprocess.run(["g++", *_FLAGS, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:3000]


@functools.cache
def _runtime():
    path = Path(folder().name, "runtime.so")
    _compile(*_RUNTIME_FLAGS, HERE / "shim_runtime.cc", "-o", path, "-lm")
    runtime = ctypes.CDLL(str(path))
    runtime.shim_allow.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_bool, ctypes.c_uint
    runtime.shim_count_into.argtypes = (ctypes.c_void_p,)
    runtime.shim_failures.restype = ctypes.c_char_p
    return runtime


def _types(parameters):
    return [re.sub(r"\w+\s*$", "", x).strip() for x in parameters.split(",") if x.strip()]


def build(source, path):
    launchers = []
    for name, parameters, _ in KERNEL.findall(source):
        arguments = [f"*({kind}*)given[{n}]" for n, kind in enumerate(_types(parameters))]
        launchers.append(f"LAUNCHER({name}, {', '.join(arguments)})")
    text = path.with_suffix(".cc")
    text.write_text("\n".join([f'#include "{path.stem}.cu"', *launchers]))
    path.with_suffix(".cu").write_text(source)
    libraries = _runtime()._name, "-lgcc"
    _compile(*_KERNEL_FLAGS, "-include", HERE / "shim.h", text, "-o", path, *libraries)


def load(path):
    """The kernels that `build` put there, by name."""
    library, source = ctypes.CDLL(str(path)), path.with_suffix(".cu").read_text()
    return {found[1]: Kernel(library, source, found) for found in KERNEL.finditer(source)}


class Kernel:
    def __init__(self, library, module, found):
        self.name, parameters, self.body = found.groups()
        self.module, self.types = module, _types(parameters)
        self._launch = library[f"launch_{self.name}"]

    def launch(self, blocks, threads, values, allocation_of, counting=False):
        """`allocation_of` gives the array of bytes around an address, or None."""
        runtime, values = _runtime(), np.array(values, np.uint64)
        pointers = np.arange(len(values), dtype=np.uintp) * 8 + values.ctypes.data
        totals = np.zeros(len(fields(Counts)), np.uint64)
        allowed = self._allowed(values.tolist(), allocation_of)
        with _one_launch:
            for region in allowed:
                runtime.shim_allow(*region)
            runtime.shim_count_into(totals.ctypes.data if counting else None)
            if self._launch(ctypes.c_void_p(pointers.ctypes.data), blocks, threads):
                raise LaunchError(f"{self.name}: {runtime.shim_failures().decode().strip()}")
        return Counts(*totals.tolist()) if counting else None

    def _allowed(self, values, allocation_of):
        """Each allocation's start and size, whether it may be written, and a parameter in it."""
        regions = {}
        for n, (kind, value) in enumerate(zip(self.types, values, strict=True)):
            if "*" in kind and (block := allocation_of(value)) is not None:
                start = block.ctypes.data
                region = regions.setdefault(start, [start, block.size, False, n])
                region[2] |= not kind.startswith("const ")
        return list(regions.values())
