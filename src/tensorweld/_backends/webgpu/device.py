"""Find an adapter, and launch on it."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from tensorweld._backends.gpu.device import Block, Dispatch, Gpu, Recording
from tensorweld._backends.webgpu.render import ZEROS, render
from tensorweld._core import dtypes
from tensorweld._core.dtypes import Array
from tensorweld._core.errors import DeviceError
from tensorweld._loops.gpu.builder import Shader
from tensorweld._schedule.target import MOST_TRIPS, GpuTarget

_FEATURES = ("shader-int64", "shader-f64", "shader-float32-atomic", "shader-int64-atomic-all-ops")
_BACKENDS = ("Metal", "Vulkan", "D3D12")
_KINDS = ("DiscreteGPU", "IntegratedGPU", "VirtualGPU", "Unknown", "CPU")
_LONGEST_ROW = 65_535  # of workgroups
_MOST_BUFFERS = 28  # Metal has 31 slots, of which the sizes and wgpu itself take some
_BUFFERS, _BINDING = "max-storage-buffers-per-shader-stage", "max-storage-buffer-binding-size"


def open_device(name: str) -> Gpu:
    """The fastest adapter; for "metal", the fastest that Metal drives."""
    try:
        adapters = _adapters()
    except ImportError:
        raise DeviceError(f"device {name!r} needs wgpu: pip install 'tensorweld[webgpu]'") from None
    if name == "metal":
        adapters = [x for x in adapters if x.info["backend_type"] == "Metal"]
        if not adapters:
            raise DeviceError("device 'metal' needs a Mac; elsewhere use 'webgpu' or 'cuda'")
    if not adapters:
        raise DeviceError(
            "device 'webgpu' found no Metal, Vulkan or DirectX 12 adapter; install your GPU's "
            "driver (on Debian and Ubuntu, mesa-vulkan-drivers)"
        )
    return WebGpu(name, adapters[0])


@cache
def _adapters() -> list[Any]:
    import wgpu

    found = [x for x in wgpu.gpu.enumerate_adapters_sync() if x.info["backend_type"] in _BACKENDS]
    ranks = {kind: n for n, kind in enumerate(_KINDS)}
    return sorted(
        found,
        key=lambda x: (
            ranks.get(x.info["adapter_type"], 3),
            _BACKENDS.index(x.info["backend_type"]),
        ),
    )


def _target(name: str, features: Collection[str], limits: Mapping[str, int]) -> GpuTarget:
    integers, doubles, float_atomics, wide_atomics = (x in features for x in _FEATURES)
    lacking = [] if integers else [dtypes.int64, dtypes.uint64]
    lacking += [] if integers and doubles else [dtypes.float64]
    whole = [dtypes.int32, dtypes.uint32, *([dtypes.int64, dtypes.uint64] if wide_atomics else [])]
    atomics = {(combine, x) for combine in ("add", "maximum", "minimum") for x in whole}
    return GpuTarget(
        name,
        lacking=frozenset(lacking),
        atomics=frozenset(atomics | ({("add", dtypes.float32)} if float_atomics else set())),
        wide_atomics=wide_atomics,
        addresses_bytes=False,
        maths_library=False,
        most_buffers=limits[_BUFFERS],
        workgroup_bytes=limits["max-compute-workgroup-storage-size"],
        most_trips=MOST_TRIPS,
        binding_bytes=1 << limits[_BINDING].bit_length() - 1,
    )


class _Kernel(NamedTuple):
    pipeline: Any
    layout: Any


class _Commands(Recording):
    def __init__(self, device: Any, steps: list[tuple[Any, Any, int]]) -> None:
        self._device, self.steps = device, steps

    def encode(self, encoder: Any) -> None:
        compute = encoder.begin_compute_pass()
        for pipeline, bindings, groups in self.steps:
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, bindings)
            rows = -(-groups // _LONGEST_ROW)
            compute.dispatch_workgroups(-(-groups // rows), rows)
        compute.end()

    def submit(self) -> None:
        if self.steps:
            encoder = self._device.create_command_encoder()
            self.encode(encoder)
            self._device.queue.submit([encoder.finish()])

    def close(self) -> None:
        self.steps = []


class WebGpu(Gpu):
    """`features`, `most_buffers` and `binding_bytes` can hold it below what the adapter has."""

    def __init__(
        self,
        name: str,
        adapter: Any,
        features: Collection[str] = _FEATURES,
        most_buffers: int = _MOST_BUFFERS,
        binding_bytes: int = 2**31,
    ) -> None:
        granted = [x for x in features if x in adapter.features]
        self._device = adapter.request_device_sync(required_features=granted)
        limits, info = dict(self._device.limits), adapter.info
        limits[_BUFFERS] = min(limits[_BUFFERS], most_buffers)
        limits[_BINDING] = min(limits[_BINDING], binding_bytes)
        software = ", in software" * (info["adapter_type"] == "CPU")
        description = f"{info['device']} through {info['backend_type']}{software}"
        super().__init__(_target(name, granted, limits), description)
        self.largest_buffer = limits["max-buffer-size"] // 256 * 256
        self._largest_binding = limits[_BINDING]
        self._queue, self._landing = self._device.queue, self._buffer(4096, "MAP_READ|COPY_DST")
        self._kernel = lru_cache(maxsize=1024)(self._compile)

    def _buffer(self, size: int, usage: str) -> Any:
        return self._device.create_buffer(size=size, usage=usage)

    def _create(self, size: int) -> Any:
        import wgpu

        try:
            return self._buffer(size, "STORAGE|COPY_SRC|COPY_DST")
        except wgpu.GPUError as error:  # its own class for this is not always the one raised
            if "memory" not in str(error).lower():
                raise
            raise MemoryError(str(error)) from None

    def _destroy(self, handle: Any) -> None:
        handle.destroy()

    def write(self, block: Block, data: Array) -> None:
        padded = np.pad(data, (0, -data.size % 4)) if data.size % 4 else data
        self._queue.write_buffer(block.handle, 0, padded)

    def read(self, block: Block, size: int) -> Array:
        return np.frombuffer(self._queue.read_buffer(block.handle, 0, _words(size)), np.uint8, size)

    def copy(self, source: Block, destination: Block, size: int) -> None:
        encoder = self._device.create_command_encoder()
        encoder.copy_buffer_to_buffer(source.handle, 0, destination.handle, 0, _words(size))
        self._queue.submit([encoder.finish()])

    def upload(self, pieces: Sequence[tuple[int, Array]], size: int) -> Block:
        block, packed = self.reserved("uploads", size), np.empty(size, np.uint8)
        for start, data in pieces:
            packed[start : start + data.size] = data
        self.write(block, packed)
        return block

    def source(self, shader: Shader) -> str:
        return render(shader)

    def load(self, shaders: Sequence[Shader]) -> list[Any]:
        return [self._kernel(render(shader), len(shader.buffers)) for shader in shaders]

    def _compile(self, source: str, buffers: int) -> _Kernel:
        device, kinds = self._device, ["storage"] * buffers + ["uniform"]
        layout = device.create_bind_group_layout(
            entries=[
                {"binding": n, "visibility": "COMPUTE", "buffer": {"type": kind}}
                for n, kind in enumerate(kinds)
            ]
        )
        pipeline = device.create_compute_pipeline(
            layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": device.create_shader_module(code=source), "entry_point": "main"},
        )
        return _Kernel(pipeline, layout)

    def record(self, dispatches: Sequence[Dispatch]) -> Recording:
        device, steps = self._device, []
        uniforms: dict[tuple[int, ...], Any] = {}
        for kernel, groups, places, arguments in dispatches:
            numbers = (*[0] * len(ZEROS), *arguments)
            numbers += (0,) * (-len(numbers) % 4)
            if numbers not in uniforms:
                data = np.array(numbers, np.int32)
                uniforms[numbers] = device.create_buffer_with_data(data=data, usage="UNIFORM")
            if (size := max((x.size for x in places), default=0)) > self._largest_binding:
                raise MemoryError(
                    f"a tensor of {size / 2**20:,.0f} MiB has a run-time size, for which "
                    f"{self.name} allows {self._largest_binding / 2**20:,.0f} MiB; "
                    "try a smaller batch"
                )
            parts = [(x.block.handle, x.offset, x.size) for x in places]
            parts.append((uniforms[numbers], 0, 4 * len(numbers)))
            entries = [
                {"binding": n, "resource": {"buffer": buffer, "offset": offset, "size": size}}
                for n, (buffer, offset, size) in enumerate(parts)
            ]
            bindings = device.create_bind_group(layout=kernel.layout, entries=entries)
            steps.append((kernel.pipeline, bindings, groups))
        return _Commands(device, steps)

    def run(self, head: Recording, tail: Recording, results: Block, size: int) -> Array:
        assert isinstance(head, _Commands)
        if not size:
            tail.submit()
            return np.empty(0, np.uint8)
        # It is put back only once it is unmapped, so an interrupt cannot leave a mapped one.
        landing, self._landing = self._landing, None
        if landing is None or landing.size < size:
            landing = self._buffer(size, "MAP_READ|COPY_DST")
        encoder = self._device.create_command_encoder()
        head.encode(encoder)
        encoder.copy_buffer_to_buffer(results.handle, 0, landing, 0, size)
        self._queue.submit([encoder.finish()])
        tail.submit()
        landing.map_sync("READ", 0, size)
        found = np.frombuffer(landing.read_mapped(0, size), np.uint8)
        landing.unmap()
        self._landing = landing
        return found

    def wait(self) -> None:
        marker = self._buffer(4, "COPY_SRC")
        self._queue.read_buffer(marker)

    def seconds(self, recording: Recording) -> float:
        self.wait()
        start = time.perf_counter()
        recording.submit()
        self.wait()
        return time.perf_counter() - start


def _words(size: int) -> int:
    return -(-size // 4) * 4
