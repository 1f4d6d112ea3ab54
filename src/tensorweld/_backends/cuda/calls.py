"""Calls into NVIDIA's libraries, none of whose statuses goes unread."""

from __future__ import annotations

from typing import Any

from tensorweld._backends.cache import cached
from tensorweld._core.errors import DeviceError

INSTALL = "pip install 'tensorweld[cuda]'"
# Elementwise arithmetic keeps NumPy's bits. Sums ask for their fused multiply-adds themselves.
# The log is read only after a failure, when warnings about unused values would bury the errors.
_OPTIONS = ("--fmad=false", "--std=c++17", "--disable-warnings")


class Library:
    """The bindings return a status and then any results. Calls through this return the result."""

    def __init__(self, bindings: Any) -> None:
        self.bindings = bindings

    def __getattr__(self, name: str) -> Any:
        function = getattr(self.bindings, name)

        def call(*arguments: Any) -> Any:
            status, *results = function(*arguments)
            if int(status):
                kind = MemoryError if status.name.endswith("OUT_OF_MEMORY") else DeviceError
                raise kind(f"{name} failed with {status.name}")
            return results[0] if len(results) == 1 else tuple(results)

        setattr(self, name, call)
        return call


class Compiler:
    """NVRTC, which needs neither a GPU nor a driver."""

    def __init__(self) -> None:
        try:
            from cuda.bindings import nvrtc

            self._nvrtc = Library(nvrtc)
            self.version: tuple[int, int] = self._nvrtc.nvrtcVersion()
        except (ImportError, RuntimeError):  # the bindings are missing, or the library is
            raise DeviceError(f"device 'cuda' needs NVRTC and its bindings: {INSTALL}") from None
        self.architectures: list[int] = list(self._nvrtc.nvrtcGetSupportedArchs())

    def cubin(self, source: str, architecture: int) -> bytes:
        key = (source, architecture, self.version)
        return cached(key, lambda: self.compile(source, architecture))

    def compile(self, source: str, architecture: int) -> bytes:
        nvrtc = self._nvrtc
        options = [x.encode() for x in (f"--gpu-architecture=sm_{architecture}", *_OPTIONS)]
        program = nvrtc.nvrtcCreateProgram(source.encode(), b"tensorweld.cu", 0, [], [])
        try:
            try:
                nvrtc.nvrtcCompileProgram(program, len(options), options)
            except DeviceError as error:
                log = bytearray(nvrtc.nvrtcGetProgramLogSize(program))
                nvrtc.nvrtcGetProgramLog(program, log)
                text = log.rstrip(b"\0").decode(errors="replace").strip()
                raise DeviceError(f"{error}:\n{text}") from None
            code = bytearray(nvrtc.nvrtcGetCUBINSize(program))
            nvrtc.nvrtcGetCUBIN(program, code)
            return bytes(code)
        finally:
            nvrtc.nvrtcDestroyProgram(program)
