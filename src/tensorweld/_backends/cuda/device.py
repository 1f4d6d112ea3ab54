"""Launch on an NVIDIA GPU. Kernels go through one stream, and uploads through another."""

from __future__ import annotations

import ctypes
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorweld._backends.cuda import render
from tensorweld._backends.cuda.calls import Compiler, Library
from tensorweld._backends.gpu.device import Block, Dispatch, Gpu, Recording
from tensorweld._core import dtypes
from tensorweld._core.dtypes import Array
from tensorweld._core.errors import DeviceError
from tensorweld._loops.gpu.builder import Shader
from tensorweld._schedule.target import THREADS, GpuTarget

_INTEGERS = (dtypes.int32, dtypes.uint32, dtypes.int64, dtypes.uint64)
_ATOMICS = {(combine, x) for combine in ("add", "maximum", "minimum") for x in _INTEGERS}
_ATOMICS |= {("add", dtypes.float32), ("add", dtypes.float64)}
_MOST_BUFFERS = 400  # a kernel's parameters may take 4 KiB
_SHARED_BYTES = 48 << 10  # that a kernel may declare
_FIRST_WITH_TF32 = 80  # and with bfloat16
_FIRST_WITH_VECTOR_ATOMICS = 90


def open_device(name: str) -> Gpu:
    compiler = Compiler()
    from cuda.bindings import driver

    return Cuda(name, driver, compiler)


def target_of(name: str, architecture: int) -> GpuTarget:
    return GpuTarget(
        name,
        lacking=frozenset(),
        atomics=frozenset(_ATOMICS),
        wide_atomics=True,
        addresses_bytes=True,
        maths_library=True,
        most_buffers=_MOST_BUFFERS,
        workgroup_bytes=_SHARED_BYTES,
        shuffles=True,
        vector_atomics=architecture >= _FIRST_WITH_VECTOR_ATOMICS,
        bfloat16_cores=architecture >= _FIRST_WITH_TF32,
    )


def _find(cuda: Library, name: str, compiler: Compiler) -> Any:
    try:
        cuda.cuInit(0)
    except (RuntimeError, DeviceError) as error:
        cause = error if isinstance(error, DeviceError) else "its library was not found"
        raise DeviceError(f"device {name!r} needs an NVIDIA GPU and its driver; {cause}") from None
    if (version := cuda.cuDriverGetVersion() // 1000) < compiler.version[0]:
        raise DeviceError(
            f"NVRTC is for CUDA {compiler.version[0]} and the NVIDIA driver for CUDA {version}; "
            "install a newer driver"
        )
    number, count = int(name.partition(":")[2] or 0), cuda.cuDeviceGetCount()
    if number >= count:
        raise DeviceError(f"there is no device {name!r}; the NVIDIA GPUs number {count}")
    return cuda.cuDeviceGet(number)


class _Pinned:
    """Host memory that the GPU can copy without the host's help. It grows on demand."""

    def __init__(self, cuda: Library) -> None:
        self._cuda, self.address, self.bytes = cuda, 0, np.empty(0, np.uint8)

    def fit(self, size: int) -> None:
        if size <= self.bytes.size:
            return
        old, self.address, self.bytes = self.address, 0, np.empty(0, np.uint8)
        if old:
            self._cuda.cuMemFreeHost(old)
        size = max(size + size // 4, 4096)
        self.address = int(self._cuda.cuMemHostAlloc(size, 0))
        self.bytes = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self.address))


class _Lane:
    """One of the two ways in: the GPU reads one batch while the next is being copied."""

    def __init__(self, cuda: Library, untimed: int) -> None:
        self.pinned, self.block = _Pinned(cuda), Block(0, 0)
        self.copied, self.consumed = cuda.cuEventCreate(untimed), cuda.cuEventCreate(untimed)


@dataclass(eq=False)
class _Module:
    """Loaded code. It lives as long as a program or a recording has one of its kernels."""

    handle: Any


class _Kernel(NamedTuple):
    function: Any
    module: _Module


class _Launches(Recording):
    """Launched one by one the first time. What comes back is captured, and replayed as a graph."""

    def __init__(self, cuda: Library, stream: Any, dispatches: Sequence[Dispatch]) -> None:
        self._cuda, self._stream, self._dispatches = cuda, stream, dispatches
        self._graph: Any = None
        self._recurs = False

    def submit(self) -> None:
        if self._graph is None and self._recurs and len(self._dispatches) > 1:
            self._graph = self._capture()
        self._recurs = True
        if self._graph is None:
            self._launch()
        else:
            self._cuda.cuGraphLaunch(self._graph, self._stream)

    def _launch(self) -> None:
        for kernel, groups, places, arguments in self._dispatches:
            values = np.array([*(x.block.handle + x.offset for x in places), *arguments], np.uint64)
            pointers = np.arange(len(values), dtype=np.uintp) * 8 + values.ctypes.data
            grid, block = (groups, 1, 1), (THREADS, 1, 1)
            self._cuda.cuLaunchKernel(
                kernel.function, *grid, *block, 0, self._stream, pointers.ctypes.data, 0
            )

    def _capture(self) -> Any:
        cuda = self._cuda
        mode = cuda.bindings.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        cuda.cuStreamBeginCapture(self._stream, mode)
        try:
            self._launch()
        finally:
            graph = cuda.cuStreamEndCapture(self._stream)
        try:
            return cuda.cuGraphInstantiate(graph, 0)
        except MemoryError:  # half of a step may be queued already, and the launches need none
            return None
        finally:
            cuda.cuGraphDestroy(graph)

    def close(self) -> None:
        graph, self._graph = self._graph, None
        if graph is not None:  # the driver lets a running graph finish
            self._cuda.cuGraphExecDestroy(graph)


class Cuda(Gpu):
    def __init__(self, name: str, bindings: Any, compiler: Compiler) -> None:
        self._cuda = cuda = Library(bindings)
        self._compiler, self._device = compiler, _find(cuda, name, compiler)
        self.architecture = 10 * self._attribute("COMPUTE_CAPABILITY_MAJOR")
        self.architecture += self._attribute("COMPUTE_CAPABILITY_MINOR")
        title = cuda.cuDeviceGetName(256, self._device).split(b"\0")[0].decode().strip()
        if self.architecture not in compiler.architectures:
            raise DeviceError(
                f"{title} is sm_{self.architecture}, but the installed NVRTC compiles for "
                f"sm_{min(compiler.architectures)} to sm_{max(compiler.architectures)}; "
                "use 'webgpu', or another version of nvidia-cuda-nvrtc"
            )
        self.largest_buffer = cuda.cuDeviceTotalMem(self._device) // 256 * 256
        self.has_tensor_cores = self.architecture >= _FIRST_WITH_TF32
        size = f"{self.largest_buffer / 2**30:.0f} GiB"
        super().__init__(
            target_of(name, self.architecture), f"{title}, sm_{self.architecture}, {size}"
        )
        self._modules = weakref.WeakValueDictionary[str, _Module]()
        self._unused: deque[Any] = deque()  # finalisers add handles, and cannot take a turn
        self._context: Any = None  # made on first use, since it takes much of the GPU's memory

    def _attribute(self, name: str) -> int:
        key = getattr(self._cuda.bindings.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self._cuda.cuDeviceGetAttribute(key, self._device))

    @property
    def bandwidth(self) -> float:
        """The most bytes a second that its memory can move."""
        clock, width = map(self._attribute, ("MEMORY_CLOCK_RATE", "GLOBAL_MEMORY_BUS_WIDTH"))
        return 2 * clock * 1e3 * width / 8

    @contextmanager
    def _current(self) -> Iterator[None]:
        cuda, fresh = self._cuda, self._context is None
        context = cuda.cuDevicePrimaryCtxRetain(self._device) if fresh else self._context
        cuda.cuCtxPushCurrent(context)  # and popped, which leaves other libraries' as it was
        try:
            if fresh:
                self._start()
                self._context = context
            yield
        finally:
            cuda.cuCtxPopCurrent()

    def _start(self) -> None:
        cuda, bindings = self._cuda, self._cuda.bindings
        apart = int(bindings.CUstream_flags.CU_STREAM_NON_BLOCKING)
        untimed = int(bindings.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        self._stream, self._uploads = cuda.cuStreamCreate(apart), cuda.cuStreamCreate(apart)
        self._lanes = [_Lane(cuda, untimed), _Lane(cuda, untimed)]
        self._filled: _Lane | None = None
        self._landing, self._landed = _Pinned(cuda), cuda.cuEventCreate(untimed)
        self._clocks = cuda.cuEventCreate(0), cuda.cuEventCreate(0)

    def _create(self, size: int) -> int:
        return int(self._cuda.cuMemAlloc(size))

    def _destroy(self, handle: int) -> None:
        self._cuda.cuMemFree(handle)

    def write(self, block: Block, data: Array) -> None:
        self._cuda.cuMemcpyHtoDAsync(block.handle, data.ctypes.data, data.size, self._stream)
        self.wait()

    def read(self, block: Block, size: int) -> Array:
        data = np.empty(size, np.uint8)
        self._cuda.cuMemcpyDtoHAsync(data.ctypes.data, block.handle, size, self._stream)
        self.wait()
        return data

    def copy(self, source: Block, destination: Block, size: int) -> None:
        self._cuda.cuMemcpyDtoDAsync(destination.handle, source.handle, size, self._stream)

    def upload(self, pieces: Sequence[tuple[int, Array]], size: int) -> Block:
        cuda = self._cuda
        self._lanes.reverse()
        lane = self._lanes[0]
        cuda.cuEventSynchronize(lane.copied)
        cuda.cuEventSynchronize(lane.consumed)
        block = self.reserved(lane, size)
        if block is not lane.block:  # kernels that are still queued may have been lent it
            self.wait()
            lane.block = block
        lane.pinned.fit(size)
        for start, data in pieces:
            lane.pinned.bytes[start : start + data.size] = data
        cuda.cuMemcpyHtoDAsync(block.handle, lane.pinned.address, size, self._uploads)
        cuda.cuEventRecord(lane.copied, self._uploads)
        cuda.cuStreamWaitEvent(self._stream, lane.copied, 0)
        self._filled = lane
        return block

    def source(self, shader: Shader) -> str:
        return render.render(shader)

    def load(self, shaders: Sequence[Shader]) -> list[Any]:
        if not shaders:
            return []
        source, names = render.module(shaders)
        if (module := self._modules.get(source)) is None:
            code = np.frombuffer(self._compiler.cubin(source, self.architecture), np.uint8).copy()
            self._unload_unused()
            module = self._modules[source] = _Module(self._cuda.cuModuleLoadData(code.ctypes.data))
            weakref.finalize(module, self._unused.append, module.handle)
        function = self._cuda.cuModuleGetFunction
        return [_Kernel(function(module.handle, name.encode()), module) for name in names]

    def _unload_unused(self) -> None:
        if self._unused:
            self.wait()  # their last launches may still be queued
        while self._unused:
            self._cuda.cuModuleUnload(self._unused.popleft())

    def _free_spare(self) -> None:
        super()._free_spare()
        self._unload_unused()

    def record(self, dispatches: Sequence[Dispatch]) -> Recording:
        return _Launches(self._cuda, self._stream, dispatches)

    def run(self, head: Recording, tail: Recording, results: Block, size: int) -> Array:
        cuda, stream, landing = self._cuda, self._stream, self._landing
        if size > landing.bytes.size:
            self.wait()  # an interrupted call may have left a copy on its way there
            landing.fit(size)
        lane, self._filled = self._filled, None
        try:
            head.submit()
            if size:
                cuda.cuMemcpyDtoHAsync(landing.address, results.handle, size, stream)
                cuda.cuEventRecord(self._landed, stream)
            tail.submit()
        finally:
            if lane:
                cuda.cuEventRecord(lane.consumed, stream)
        if size:
            cuda.cuEventSynchronize(self._landed)
        return landing.bytes[:size].copy()

    def wait(self) -> None:
        self._cuda.cuStreamSynchronize(self._stream)

    def seconds(self, recording: Recording) -> float:
        cuda, (start, end) = self._cuda, self._clocks
        cuda.cuEventRecord(start, self._stream)
        recording.submit()
        cuda.cuEventRecord(end, self._stream)
        cuda.cuEventSynchronize(end)
        return float(cuda.cuEventElapsedTime(start, end)) / 1e3
