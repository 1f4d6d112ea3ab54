"""A schedule is data: the steps below, in order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tensorweld._core.index import LARGEST, Dim, Symbol, Var
from tensorweld._stages.expression import Buffer, Load
from tensorweld._stages.stage import Stage

CACHE_LINE = 64


@dataclass(frozen=True)
class Target:
    """What the scheduler knows of the machine. Sizes are in bytes, and caches are a core's own."""

    vector_bytes: int
    registers: int
    first_cache: int
    second_cache: int
    threads: int
    tile_factor: float = 1  # tuning scales the model's rows in a tile
    task_factor: int = 1  # and its tasks for a thread

    @property
    def slab_bytes(self) -> int:
        """The width of a table that is gathered or scattered at once: eight registers."""
        return 8 * self.vector_bytes


class Loop(NamedTuple):
    """One iteration covers `copies` vectors of `lanes` elements."""

    axis: Var
    lanes: int = 1
    copies: int = 1

    @property
    def block(self) -> int:
        return self.lanes * self.copies


@dataclass(frozen=True, eq=False)
class Nest:
    """A stage with its loops in order, outermost first.

    Vectors run either along one of the loops, or along the last axis of each reduction.
    """

    stage: Stage
    loops: tuple[Loop, ...]
    origin: Stage  # the stage before lists hid its trip counts
    sum_lanes: int = 1
    sum_copies: int = 1
    joins_copies: bool = False  # whether a block's sums become one vector for what follows them
    prefetches: tuple[Load, ...] = ()  # each follows one loop, and may lie outside its buffer

    @property
    def buffers(self) -> list[Buffer]:
        return self.stage.buffers


class Sorting(NamedTuple):
    """Groups entries by their first column. Only the `keys` that occur get a group."""

    keys: Buffer
    key_count: Buffer
    cursors: Buffer  # one for each possible key
    unsorted: tuple[Buffer, ...]  # the keys, and then each column
    possible: int  # keys lie below this


@dataclass(frozen=True, eq=False)
class Listing:
    """Lists in groups the iterations of `stage` in which its guard holds.

    Each store of the stage is a column of the list. Without `sorting`, a group is one run of the
    last axis.
    """

    stage: Stage
    starts: Buffer
    lengths: Buffer
    sorting: Sorting | None

    @property
    def origin(self) -> Stage:
        return self.stage

    @property
    def buffers(self) -> list[Buffer]:
        extra = [*self.sorting[:3], *self.sorting.unsorted] if self.sorting else []
        return [*self.stage.buffers, self.starts, self.lengths, *extra]


Kernel: TypeAlias = Nest | Listing


WHOLE_CHUNK = 1024


class Tiling(NamedTuple):
    """Threads claim `tasks` runs of rows, and take each at most a `tile` at a time.

    A task is a whole `chunk` of rows, or a piece that starts at one of the `cuts` through it.
    """

    rows: Dim
    tasks: Dim
    chunk: Dim
    tile: int
    granule: int  # divides `chunk` and `tile`
    length: Dim  # the rows of the current tile, as kernels see it
    cuts: tuple[int, ...] = (0,)  # in parts of WHOLE_CHUNK


@dataclass(frozen=True, eq=False)
class Region:
    """Kernels that all run on one tile of rows before any sees the next, so data stays in cache."""

    tiling: Tiling
    setup: tuple[Kernel, ...]  # once for each task
    body: tuple[Kernel, ...]


@dataclass(frozen=True, eq=False)
class Rounds:
    """Runs `regions` on `length` rows at a time, so that what they pass on stays small."""

    rows: Dim
    length: Symbol
    first: Region | None  # runs once, before the rounds
    regions: tuple[Region, ...]


@dataclass(frozen=True, eq=False)
class Verify:
    """Ends the run if index check `number` has failed."""

    number: int
    buffer: Buffer


Step: TypeAlias = Region | Rounds | Verify

# The odd bound keeps these apart from any size that a user gives the same name.
TASK = Symbol("task", LARGEST - 1)
TILE_START = Symbol("start", LARGEST - 1)  # in granules
ROUND_START = Symbol("round", LARGEST - 1)


def regions_of(steps: Iterable[Step]) -> Iterator[Region]:
    for step in steps:
        if isinstance(step, Rounds):
            yield from filter(None, (step.first, *step.regions))
        elif isinstance(step, Region):
            yield step


def kernels_of(steps: Iterable[Step]) -> Iterator[Kernel]:
    for region in regions_of(steps):
        yield from (*region.setup, *region.body)
