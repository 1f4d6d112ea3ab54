"""One GPU: its queue and its memory. A back end fills in the calls to its driver.

All work goes through one queue in order. So a block can be handed out again as soon as the host
lets go of it, and every program can use the same scratch memory.
"""

from __future__ import annotations

import os
import threading
from abc import ABC, abstractmethod
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorweld._core.dtypes import Array
from tensorweld._core.errors import DeviceError
from tensorweld._loops.gpu.builder import Shader
from tensorweld._schedule.target import GpuTarget
from tensorweld._stages.expression import Buffer

ALIGNMENT = 256  # the most that WebGPU may ask of a binding's offset
_ALWAYS_KEPT = 256 << 20
_MOST_RECORDINGS = 128


@dataclass(eq=False)
class Block:
    handle: Any
    size: int


class Place(NamedTuple):
    block: Block
    offset: int
    size: int


def bound_places(shader: Shader, places: Mapping[Buffer, Place]) -> list[Place]:
    """One for each of the shader's buffers, which may be pieces of larger ones."""
    own = {}
    for whole, pieces in shader.pieces.items():
        (block, offset, size), length = places[whole], int(pieces[0].bytes)
        for n, piece in enumerate(pieces):
            own[piece] = Place(block, offset + n * length, min(length, size - n * length))
    return [own.get(buffer) or places[buffer] for buffer in shader.buffers]


class Dispatch(NamedTuple):
    kernel: Any
    groups: int
    places: list[Place]
    arguments: list[int]


class Recording(ABC):
    """Dispatches that are ready to be queued any number of times."""

    @abstractmethod
    def submit(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class Gpu(ABC):
    """Every method but `release` must be called during a `turn`."""

    largest_buffer: int  # in bytes
    has_tensor_cores = False

    def __init__(self, target: GpuTarget, description: str) -> None:
        self.name, self.target, self.description = target.name, target, description
        self._lock, self._process, self._depth = threading.RLock(), os.getpid(), 0
        self._released: deque[Block] = deque()  # finalisers add to it, and cannot take a lock
        # Without these references, a block in a dead cycle would be finalised and then reused.
        self._blocks: set[Block] = set()
        self._spare: dict[int, list[Block]] = defaultdict(list)
        self._spare_bytes = self._used_bytes = self._most_used = 0
        self._reserved: dict[Hashable, Block] = {}
        self._claimed: set[Hashable] = set()
        self._recordings: OrderedDict[Hashable, list[Recording]] = OrderedDict()

    @contextmanager
    def turn(self) -> Iterator[None]:
        if os.getpid() != self._process:
            raise DeviceError(
                f"{self.name} was opened before this process forked, and a driver does not "
                "survive that; start processes with the 'spawn' method"
            )
        with self._lock, nullcontext() if self._depth else self._current():
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1
                if not self._depth:
                    self._claimed.clear()

    def allocate(self, size: int) -> Block:
        if size > self.largest_buffer:
            raise MemoryError(
                f"a tensor of {size / 2**20:,.0f} MiB is more than the "
                f"{self.largest_buffer / 2**20:,.0f} MiB that {self.name} allows for one"
            )
        grain = max(ALIGNMENT, 1 << max(size.bit_length() - 4, 0))  # so that blocks fit again
        size = min(-(-max(size, 1) // grain) * grain, self.largest_buffer)
        self._collect()
        if self._spare[size]:
            block = self._spare[size].pop()
            self._spare_bytes -= size
        else:
            block = Block(self._create_reclaiming(size), size)
            self._blocks.add(block)
        self._used_bytes += size
        self._most_used = max(self._most_used, self._used_bytes)
        return block

    def release(self, block: Block) -> None:
        self._released.append(block)

    def reserved(self, purpose: Hashable, size: int) -> Block:
        """A block that calls share. Its contents last until the end of the turn."""
        self._claimed.add(purpose)
        if purpose in self._reserved and self._reserved[purpose].size < size:
            self.release(self._reserved.pop(purpose))
        if purpose not in self._reserved:
            self._reserved[purpose] = self.allocate(size)
        return self._reserved[purpose]

    def recorded(self, key: Hashable, make: Callable[[], list[Recording]]) -> list[Recording]:
        """`key` must name every block that the recordings use."""
        if key not in self._recordings:
            self._recordings[key] = make()
            if len(self._recordings) > _MOST_RECORDINGS:
                self._forget_oldest()
        self._recordings.move_to_end(key)
        return self._recordings[key]

    def _forget_oldest(self) -> None:
        for recording in self._recordings.popitem(last=False)[1]:
            recording.close()

    def _collect(self) -> None:
        while self._released:
            block = self._released.popleft()
            self._spare[block.size].append(block)
            self._spare_bytes += block.size
            self._used_bytes -= block.size

    def _create_reclaiming(self, size: int) -> Any:
        if self._spare_bytes > max(self._most_used, _ALWAYS_KEPT):
            self._free_spare()
        try:
            return self._create(size)
        except MemoryError:
            for purpose in set(self._reserved) - self._claimed:
                self.release(self._reserved.pop(purpose))
            self._free_spare()
        try:
            return self._create(size)
        except MemoryError:
            raise MemoryError(
                f"{self.name} has no room for {size / 2**20:,.1f} MiB more, with "
                f"{self._used_bytes / 2**20:,.1f} MiB in use; try a smaller batch"
            ) from None

    def _free_spare(self) -> None:
        self._collect()
        self.wait()
        while self._recordings:
            self._forget_oldest()
        spare, self._spare, self._spare_bytes = self._spare, defaultdict(list), 0
        for blocks in spare.values():
            for block in blocks:
                self._blocks.remove(block)
                self._destroy(block.handle)

    def _current(self) -> AbstractContextManager[None]:
        """Make this the calling thread's device, if the driver has such a notion."""
        return nullcontext()

    @abstractmethod
    def _create(self, size: int) -> Any: ...

    @abstractmethod
    def _destroy(self, handle: Any) -> None: ...

    @abstractmethod
    def write(self, block: Block, data: Array) -> None:
        """`data` is bytes, and may be changed as soon as this returns."""

    @abstractmethod
    def read(self, block: Block, size: int) -> Array:
        """The first `size` bytes, once all that is queued has run."""

    @abstractmethod
    def copy(self, source: Block, destination: Block, size: int) -> None: ...

    @abstractmethod
    def upload(self, pieces: Sequence[tuple[int, Array]], size: int) -> Block:
        """A block of `size` bytes for the next `run`, with each piece of bytes at its offset."""

    @abstractmethod
    def source(self, shader: Shader) -> str: ...

    @abstractmethod
    def load(self, shaders: Sequence[Shader]) -> list[Any]:
        """The kernel of each shader."""

    @abstractmethod
    def record(self, dispatches: Sequence[Dispatch]) -> Recording: ...

    @abstractmethod
    def run(self, head: Recording, tail: Recording, results: Block, size: int) -> Array:
        """Queue both, and give the `size` bytes of `results` as soon as `head` has run."""

    @abstractmethod
    def wait(self) -> None:
        """Return once all that is queued has run."""

    @abstractmethod
    def seconds(self, recording: Recording) -> float:
        """Run it, and say how long it took."""
