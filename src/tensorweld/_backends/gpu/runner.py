"""Call a program on a GPU.

Arguments may be on the host or on the device. Results stay on the device, except for single
numbers: those come back with the index checks, while the rest of the program is still running.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from tensorweld._backends.gpu.array import DeviceArray, bytes_of, room
from tensorweld._backends.gpu.compile import Compilation, Layout
from tensorweld._backends.gpu.device import ALIGNMENT, Dispatch, Gpu, Place, Recording, bound_places
from tensorweld._backends.gpu.on_host import without_host_part
from tensorweld._backends.reference import evaluate
from tensorweld._core import overwrites
from tensorweld._core.caching import cached_property
from tensorweld._core.dtypes import DType
from tensorweld._core.errors import DeviceError
from tensorweld._core.index import known
from tensorweld._core.progress import working
from tensorweld._graph.node import Sizes
from tensorweld._graph.program import Program, Report
from tensorweld._graph.walk import ordered
from tensorweld._loops.gpu.builder import Shader
from tensorweld._schedule.apply.gpu import integers
from tensorweld._schedule.choices import Choices
from tensorweld._schedule.policy.gpu.model import model
from tensorweld._schedule.policy.parts import Parts, Traffic, parts_of_launches
from tensorweld._schedule.report import describe_choices, describe_launch
from tensorweld._schedule.target import GpuTarget
from tensorweld._stages.expression import Buffer
from tensorweld._stages.normalise import normalise

_PACKED_BYTES = 64 << 20  # host arguments beyond this are uploaded one by one


class GpuRunner:
    """One schedule of a straight program. What `given` leaves open is chosen by the cost model."""

    def __init__(
        self, program: Program, gpu: Gpu, target: GpuTarget, given: Choices | None = None
    ) -> None:
        program, self._on_host = without_host_part(program, target.lacking)
        self.program, self._gpu, self.target, self._given = normalise(program), gpu, target, given
        read = set(ordered(self._on_host))
        self._host_inputs = {n: x for n, x in enumerate(program.inputs) if x in read}
        self._donated = {given for _, given in program.donations}
        self._layouts: dict[tuple[int, ...], Layout] = {}
        self._shaders: dict[DType, list[Shader]] = {}
        self._kernels: dict[DType, list[Any]] = {}
        self._name = object()  # in the keys of recordings, which must not keep this alive

    @cached_property
    def compilation(self) -> Compilation:
        return Compilation(self.program, self.target, self._given)

    @cached_property
    def _tables(self) -> list[DeviceArray]:
        tables = self.program.tables
        return [DeviceArray.holding(self._gpu, x.op.evaluate(x, [], {})) for x in tables]

    def __call__(self, arrays: Sequence[Any], sizes: Sizes) -> list[Any]:
        gpu, compilation = self._gpu, self.compilation
        with gpu.turn():
            key, layout = self._layout(sizes)
            places, values = self._bind(arrays, sizes, layout)

            def record() -> list[Recording]:
                dispatches, cut = self._dispatches(layout, places, sizes), compilation.head_count
                parts = dispatches[:cut], dispatches[cut:]
                return [gpu.record([x for x in part if x.groups]) for part in parts]

            head, tail = gpu.recorded((self._name, key, *places.values()), record)
            size = ALIGNMENT * len(compilation.awaited)
            if self._donated:
                overwrites.begin()
            returned = gpu.run(head, tail, gpu.reserved("results", size), size)
        for n, buffer in enumerate(compilation.awaited):
            found = returned[ALIGNMENT * n :][: buffer.dtype.itemsize]
            values[buffer] = found.view(buffer.dtype).copy()
        for check, buffer in compilation.lowered.checks:
            distance = int(values[buffer][0])
            if distance >= known(check.span, sizes) and known(check.total, sizes):
                raise check.error(distance, sizes)
        return self._results(arrays, values, sizes)

    def _results(self, arrays: Sequence[Any], values: dict[Buffer, Any], sizes: Sizes) -> list[Any]:
        lowered = self.compilation.lowered
        for given in self._donated:
            if values[lowered.inputs[given]] is not arrays[given]:
                arrays[given][...] = values[lowered.inputs[given]]
                values[lowered.inputs[given]] = arrays[given]
        results = []
        for node, buffer in zip(self.program.outputs, lowered.outputs, strict=True):
            value = values[buffer]
            if buffer.size == 1 and buffer not in lowered.inputs:
                value = value.reshape(node.type.sized(sizes))
            results.append(value)
        return results

    def _layout(self, sizes: Sizes) -> tuple[tuple[int, ...], Layout]:
        key = tuple([sizes[symbol] for symbol in self.program.symbols])
        if key not in self._layouts:
            if len(self._layouts) > 256:
                self._layouts.clear()
            layout = self.compilation.layout(sizes)
            for buffer in (x for x in layout.rooms if isinstance(x, integers.Counts)):
                if known(buffer.size, sizes) > integers.MOST:
                    raise DeviceError(
                        "with deterministic=True, a scatter may have up to 2**31 entries and "
                        "2**30 rows; use smaller tensors"
                    )
            self._layouts[key] = layout
        return key, self._layouts[key]

    def _bind(
        self, arrays: Sequence[Any], sizes: Sizes, layout: Layout
    ) -> tuple[dict[Buffer, Place], dict[Buffer, Any]]:
        """A place for every buffer, and the arrays that own some of those places."""
        gpu, compilation = self._gpu, self.compilation
        lowered, rooms = compilation.lowered, layout.rooms
        if self._on_host:
            given = {x: np.asarray(arrays[n]) for n, x in self._host_inputs.items()}
            arrays = [*arrays, *evaluate(self._on_host, given, sizes)]
        values: dict[Buffer, Any] = {}
        packed: dict[Buffer, tuple[int, Any]] = {}
        end = 0
        for n, (buffer, x) in enumerate(zip(lowered.inputs, [*arrays, *self._tables], strict=True)):
            if type(x) is DeviceArray and x.gpu is gpu:
                values[buffer] = x
            elif n in self._donated or end + rooms.get(buffer, 0) > _PACKED_BYTES:
                values[buffer] = DeviceArray.holding(gpu, x)
            elif buffer in rooms:
                packed[buffer] = (end, bytes_of(x))
                end += -(-rooms[buffer] // ALIGNMENT) * ALIGNMENT
        for node, buffer in zip(self.program.outputs, lowered.outputs, strict=True):
            if buffer not in values and buffer.size != 1:
                values[buffer] = DeviceArray(gpu, node.type.sized(sizes), node.dtype)
        places = {x: Place(y.block, 0, room(y.shape, y.dtype)) for x, y in values.items()}
        results = gpu.reserved("results", ALIGNMENT * len(compilation.awaited))
        places |= {x: Place(results, ALIGNMENT * n, 8) for n, x in enumerate(compilation.awaited)}
        ranked = zip(layout.ranks, layout.memory.slots, strict=True)
        slots = [gpu.reserved(rank, int(slot.bytes)) for rank, slot in ranked]
        places |= {x: Place(slots[n], 0, rooms[x]) for x, n in layout.memory.slot_of.items()}
        if packed:
            block = gpu.upload(list(packed.values()), end)
            places |= {x: Place(block, start, rooms[x]) for x, (start, _) in packed.items()}
        return places, values

    def _shaders_for(self, index: DType) -> list[Shader]:
        if index.itemsize == 8 and not self.target.addresses_bytes:
            raise DeviceError(f"{self._gpu.name} cannot count to 2**31; use smaller tensors")
        if index not in self._shaders:
            self._shaders[index] = self.compilation.shaders(index)
        return self._shaders[index]

    def _dispatches(
        self, layout: Layout, places: dict[Buffer, Place], sizes: Sizes
    ) -> list[Dispatch]:
        with working("compiling"):
            shaders = self._shaders_for(layout.index_dtype)
            if layout.index_dtype not in self._kernels:
                self._kernels[layout.index_dtype] = self._gpu.load(shaders)
        given: Any = sizes
        return [
            Dispatch(kernel, n, bound_places(code, places), [given[x] for x in code.arguments])
            for kernel, code, n in zip(
                self._kernels[layout.index_dtype], shaders, layout.groups, strict=True
            )
        ]

    def report(self, sizes: Sizes) -> Report:
        compilation, layout = self.compilation, self._layout(sizes)[1]
        pairs = zip(compilation.launches, self._shaders_for(layout.index_dtype), strict=True)
        kernels = [
            describe_launch(x, self._gpu.source(y), compilation.checks, sizes) for x, y in pairs
        ]
        held = (layout.memory.held(role, sizes) for role in ("scratch", "workspace"))
        usual = model(self.target) if self._given and self._given.searched else None
        return Report(tuple(kernels), *held, choices=describe_choices(compilation.chooser, usual))

    def parts(self, sizes: Sizes, prefix: str) -> Parts:
        compilation, shaders = (
            self.compilation,
            self._shaders_for(self._layout(sizes)[1].index_dtype),
        )
        results = {buffer for stage in compilation.lowered.stages for buffer in stage.written}
        launches = [Traffic(list(x.buffers), x.written) for x in shaders]
        return parts_of_launches(launches, results, compilation.chooser, prefix)

    def held(self, sizes: Sizes) -> int:
        """The bytes that a call takes, besides its arguments and results."""
        return sum(int(slot.bytes) for slot in self._layout(sizes)[1].memory.slots)

    def profile(self, arrays: Sequence[Any], sizes: Sizes) -> list[float]:
        with self._gpu.turn():
            return self.timed(on_device(self._gpu, arrays, self._donated), sizes, True)[1]

    def timed(
        self, arrays: Sequence[Any], sizes: Sizes, with_clocks: bool
    ) -> tuple[float, list[float]]:
        """The seconds of a call's launches together, and of each. `arrays` are `on_device`."""
        gpu = self._gpu
        with gpu.turn():
            key, layout = self._layout(sizes)
            places, _owners = self._bind(arrays, sizes, layout)

            def record() -> list[Recording]:
                every = self._dispatches(layout, places, sizes)
                parts = [every, *([x] for x in every if with_clocks)]
                return [gpu.record([x for x in part if x.groups]) for part in parts]

            recordings = gpu.recorded((self._name, with_clocks, key, *places.values()), record)
            whole, *clocks = map(gpu.seconds, recordings)
        return whole, clocks


def on_device(gpu: Gpu, arrays: Sequence[Any], copied: Collection[int]) -> list[Any]:
    """`arrays` in the GPU's memory. Those at the positions `copied` may then be overwritten."""
    return [
        x
        if type(x) is DeviceArray and x.gpu is gpu and n not in copied
        else DeviceArray.holding(gpu, x)
        for n, x in enumerate(arrays)
    ]
