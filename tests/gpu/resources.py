"""What NVRTC can compile a kernel for, and what ptxas says that it then needs."""

import re
from typing import NamedTuple

from gpu.shim import KERNEL

from tensorweld._backends.cuda import calls

OLDEST, NEWEST = 75, 90
_FIRST_WITH = {"mma": 80, "mma_bfloat16": 80, "atomic_add4": 90}


class Resources(NamedTuple):
    registers: int  # of a thread
    spill_bytes: int  # stored and loaded
    shared_bytes: int  # of a block


def oldest_architecture(source):
    """The first that has every instruction that the kernels of `source` use."""
    bodies = "".join(body for _, _, body in KERNEL.findall(source))
    used = (first for name, first in _FIRST_WITH.items() if re.search(rf"\b{name}\(", bodies))
    return max(used, default=OLDEST)


def resources(source, architecture):
    """Those of each kernel, by name. Kernels that need a newer architecture are left out."""
    for kernel in re.findall(r'extern "C" __global__ .*?\n\}', source, re.DOTALL):
        if oldest_architecture(kernel) > architecture:
            source = source.replace(kernel, "")
    found = {}
    for entry in _log(source, architecture).split("Compiling entry function '")[1:]:
        found[entry.partition("'")[0]] = Resources(
            int(re.search(r"Used (\d+) registers", entry)[1]),
            sum(map(int, re.findall(r"(\d+) bytes spill", entry))),
            sum(map(int, re.findall(r"(\d+) bytes smem", entry))),
        )
    return found


def _log(source, architecture):
    nvrtc = calls.Compiler()._nvrtc
    options = [f"--gpu-architecture=sm_{architecture}", *calls._OPTIONS, "--ptxas-options=-v"]
    program = nvrtc.nvrtcCreateProgram(source.encode(), b"resources.cu", 0, [], [])
    try:
        nvrtc.nvrtcCompileProgram(program, len(options), [x.encode() for x in options])
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program))
        nvrtc.nvrtcGetProgramLog(program, log)
        return log.decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)
