"""A stand-in for NVIDIA's driver, which runs kernels on the shim.

It keeps the driver's rules about contexts, capture and memory. Streams run as late as their events
allow, so a launcher that forgets to wait reads stale data. With `hasty`, a stream of nothing but
copies runs as early as it can instead, so one that forgets to hold it back loses data.
"""

import contextlib
import ctypes
import functools
import hashlib
import inspect
import itertools
import re
from collections import Counter, deque
from pathlib import Path

from cuda.bindings import driver
from fuzz.guards import guarded_bytes
from gpu.resources import oldest_architecture
from gpu.shim import build, folder, load

STATUS = driver.CUresult
ATTRIBUTES = {"MEMORY_CLOCK_RATE": 10**6, "GLOBAL_MEMORY_BUS_WIDTH": 256}
NO_CONTEXT_NEEDED = re.compile(r"cu(Init|Driver|Device|CtxPush)")
WHILE_CAPTURING = ("cuLaunchKernel", "cuStreamEndCapture")


class ShimCompiler:
    """Compiles each module with NVRTC to see that it can, and with g++ to run it.

    NVRTC is slow, so unless `thorough`, the source's hash picks one of two architectures.
    """

    def __init__(self, nvrtc, thorough=False):
        self.nvrtc, self.thorough = nvrtc, thorough
        self.version, self.architectures = nvrtc.version, nvrtc.architectures

    def cubin(self, source, architecture):
        digest = hashlib.sha256(source.encode()).digest()
        path = Path(folder().name, digest.hex())
        if not path.exists():
            ends = min(oldest_architecture(source), architecture), architecture
            for each in set(ends) if self.thorough else [ends[digest[0] % 2]]:
                assert self.nvrtc.compile(source, each).startswith(b"\x7fELF")
            build(source, path)
        return bytes(path) + b"\0"


class Refused(Exception):
    pass


@functools.cache
def has_no_driver():
    try:
        driver.cuDriverGetVersion()
    except RuntimeError:
        return True
    return False


def check_against_bindings(name, arguments, results):
    real = getattr(driver, name)
    signature = real.__doc__.splitlines()[0]
    assert len(arguments) == signature.count(",") + ("()" not in signature), signature
    returns = inspect.getdoc(real).partition("Returns\n-------\n")[2].partition("\n\n")[0]
    assert len(re.findall(r"^\w+ : ", returns, re.MULTILINE)) == len(results), name
    if has_no_driver():  # the bindings convert every argument before they look for the library
        with contextlib.suppress(RuntimeError):
            real(*arguments)


class MockDriver:
    def __init__(
        self, capacity=1 << 30, hasty=False, architecture=90, count=1, version=13000, failing=None
    ):
        self.capacity, self.hasty, self.count, self.version = capacity, hasty, count, version
        self.attributes = ATTRIBUTES | {
            "COMPUTE_CAPABILITY_MAJOR": architecture // 10,
            "COMPUTE_CAPABILITY_MINOR": architecture % 10,
        }
        self.calls, self.failing, self.checked = Counter(), failing, set()
        self.memory, self.pinned, self.objects, self.streams = {}, {}, {}, {}
        self.serials, self.computing = itertools.count(1), set()
        self.contexts, self.captured = 0, None
        self.counted = None  # a list here is given each kernel that runs, with its counts

    def __getattr__(self, name):
        if not name.startswith("cu"):
            return getattr(driver, name)
        method = getattr(self, f"_{name[2:]}")

        def call(*arguments):
            self.calls[name] += 1
            assert self.contexts or NO_CONTEXT_NEEDED.match(name), f"{name} without a context"
            assert self.captured is None or name in WHILE_CAPTURING, f"{name} during a capture"
            if name == self.failing:
                self.captured = None if name == "cuStreamEndCapture" else self.captured
                return STATUS.CUDA_ERROR_UNKNOWN, None
            try:
                result = method(*arguments)
            except Refused as refusal:
                return refusal.args[0], None
            results = () if result is None else (result,)
            if (form := (name, *map(type, arguments))) not in self.checked:
                check_against_bindings(name, arguments, results)
                self.checked.add(form)
            return STATUS.CUDA_SUCCESS, *results

        return call

    @property
    def queued(self):
        return sum(map(len, self.streams.values()))

    def _new(self, kind, value):
        serial = next(self.serials)
        self.objects[kind, serial] = value
        return kind(serial)

    def _get(self, kind, handle):
        assert type(handle) is kind
        return self.objects[kind, int(handle)]

    def _queue(self, stream, work):
        queue = self._get(driver.CUstream, stream)
        queue.append(work)
        if self.hasty and int(stream) not in self.computing:
            self._drain(queue)

    def _drain(self, queue, until=None):
        while queue and (until is None or until in queue):
            queue.popleft()()

    def _inside(self, blocks, address, size):
        return any(start <= address <= start + x.size - size for start, x in blocks.items())

    def _allocation_of(self, address):
        if address in self.memory:
            return self.memory[address]
        around = (x for start, x in self.memory.items() if start <= address < start + x.size)
        return next(around, None)

    def _Init(self, flags):
        assert flags == 0
        if not self.count:
            raise Refused(STATUS.CUDA_ERROR_NO_DEVICE)

    def _DriverGetVersion(self):
        return self.version

    def _DeviceGetCount(self):
        return self.count

    def _DeviceGet(self, ordinal):
        return driver.CUdevice(ordinal)

    def _DeviceGetName(self, length, device):
        return b"Mock GPU\0".ljust(length)

    def _DeviceGetAttribute(self, attribute, device):
        return self.attributes[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def _DeviceTotalMem(self, device):
        return self.capacity

    def _DevicePrimaryCtxRetain(self, device):
        return driver.CUcontext(1)

    def _CtxPushCurrent(self, context):
        self.contexts += 1

    def _CtxPopCurrent(self):
        self.contexts -= 1
        return driver.CUcontext(1)

    def _MemAlloc(self, size):
        assert size > 0
        if size + sum(x.size for x in self.memory.values()) > self.capacity:
            raise Refused(STATUS.CUDA_ERROR_OUT_OF_MEMORY)
        block = guarded_bytes(size, True, 256)
        self.memory[block.ctypes.data] = block
        return driver.CUdeviceptr(block.ctypes.data)

    def _MemFree(self, address):
        assert not any(self.streams[n] for n in self.computing), "kernels may still need it"
        del self.memory[int(address)]

    def _MemHostAlloc(self, size, flags):
        block = guarded_bytes(size, True, 8)
        self.pinned[block.ctypes.data] = block
        return block.ctypes.data

    def _MemFreeHost(self, address):
        del self.pinned[address]

    def _copy(self, destination, source, size, stream, *on_device):
        assert all(self._inside(self.memory, address, size) for address in on_device)
        self._queue(stream, lambda: ctypes.memmove(destination, source, size))

    def _MemcpyHtoDAsync(self, destination, source, size, stream):
        self.calls["pageable uploads"] += not self._inside(self.pinned, source, size)
        self._copy(destination, source, size, stream, destination)

    def _MemcpyDtoHAsync(self, destination, source, size, stream):
        self._copy(destination, source, size, stream, source)

    def _MemcpyDtoDAsync(self, destination, source, size, stream):
        self._copy(destination, source, size, stream, destination, source)

    def _StreamCreate(self, flags):
        stream = self._new(driver.CUstream, deque())
        self.streams[int(stream)] = self._get(driver.CUstream, stream)
        return stream

    def _StreamSynchronize(self, stream):
        self._drain(self._get(driver.CUstream, stream))

    def _EventCreate(self, flags):
        return self._new(driver.CUevent, {"wait": lambda: None, "timed": not flags & 2})

    def _EventRecord(self, event, stream):
        queue, mark = self._get(driver.CUstream, stream), lambda: None
        self._get(driver.CUevent, event)["wait"] = lambda: self._drain(queue, mark)
        self._queue(stream, mark)

    def _EventSynchronize(self, event):
        self._get(driver.CUevent, event)["wait"]()

    def _StreamWaitEvent(self, stream, event, flags):
        self._queue(stream, self._get(driver.CUevent, event)["wait"])

    def _EventElapsedTime(self, start, end):
        assert all(self._get(driver.CUevent, event)["timed"] for event in (start, end))
        return 1.0

    def _ModuleLoadData(self, image):
        return self._new(driver.CUmodule, load(Path(ctypes.string_at(image).decode())))

    def _ModuleGetFunction(self, module, name):
        kernel = self._get(driver.CUmodule, module)[name.decode()]
        return self._new(driver.CUfunction, (kernel, module))

    def _ModuleUnload(self, module):
        del self.objects[driver.CUmodule, int(module)]

    def _LaunchKernel(self, function, blocks, y, z, threads, ty, tz, shared, stream, given, extra):
        assert 0 < blocks < 2**31 and 0 < threads <= 1024 and (y, z, ty, tz) == (1, 1, 1, 1)
        kernel, module = self._get(driver.CUfunction, function)
        places = (ctypes.POINTER(ctypes.c_uint64) * len(kernel.types)).from_address(given)
        values = [place[0] for place in places]  # copied now, as the driver does

        def run():
            assert (driver.CUmodule, int(module)) in self.objects, "its code has been unloaded"
            counting = self.counted is not None
            counts = kernel.launch(blocks, threads, values, self._allocation_of, counting)
            if counting:
                self.counted.append((kernel, counts))

        self.computing.add(int(stream))
        if self.captured is None:
            self._queue(stream, run)
        else:
            self.captured.append(run)

    def _StreamBeginCapture(self, stream, mode):
        self.captured = []

    def _StreamEndCapture(self, stream):
        captured, self.captured = self.captured, None
        return self._new(driver.CUgraph, captured)

    def _GraphInstantiate(self, graph, flags):
        return self._new(driver.CUgraphExec, self._get(driver.CUgraph, graph))

    def _GraphLaunch(self, graph, stream):
        for run in self._get(driver.CUgraphExec, graph):
            self._queue(stream, run)

    def _GraphDestroy(self, graph):
        del self.objects[driver.CUgraph, int(graph)]

    def _GraphExecDestroy(self, graph):
        del self.objects[driver.CUgraphExec, int(graph)]
