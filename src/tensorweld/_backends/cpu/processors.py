"""The processors that code can be exported for, by name."""

from __future__ import annotations

from tensorweld._backends.cpu import host
from tensorweld._backends.cpu.host import Processor
from tensorweld._core.errors import DeviceError

# LLVM's names for the architecture and the processor, and the features that scheduling asks about.
_AVX2 = "+avx,+avx2,+fma,+f16c"
_KINDS = {
    "x86-64": ("x86_64", "x86-64", ""),
    "x86-64-v2": ("x86_64", "x86-64-v2", ""),
    "x86-64-v3": ("x86_64", "x86-64-v3", _AVX2),
    "x86-64-v4": ("x86_64", "x86-64-v4", f"{_AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"),
    "aarch64": ("aarch64", "generic", "+neon"),
    "aarch64-dotprod": ("aarch64", "generic", "+neon,+dotprod"),
}
_SYSTEMS = {"linux": "unknown-linux-gnu", "macos": "apple-macosx11", "windows": "pc-windows-msvc"}


def named(target: str | None) -> Processor:
    """A kind of processor, and after it a system if that is not this machine's."""
    if target in (None, "native"):
        return host.processor()
    kind, _, system = str(target).rpartition("-")
    if system in _SYSTEMS:
        system = _SYSTEMS[system]
    else:
        kind, system = str(target), host.processor().triple.partition("-")[2]
    if kind not in _KINDS:
        raise DeviceError(
            f"there is no target {target!r}; choose from native, {', '.join(_KINDS)}, and for "
            f"another system add one of {', '.join(f'-{name}' for name in _SYSTEMS)}"
        )
    architecture, name, features = _KINDS[kind]
    return Processor(f"{architecture}-{system}", name, features)
