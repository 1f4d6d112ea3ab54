"""What runs on a CPU: the steps below, in order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tensorweld._core.index import LARGEST, Dim, Symbol, Var
from tensorweld._graph.node import Op
from tensorweld._stages.expression import Buffer, Load
from tensorweld._stages.flow import Choose, Point, Repeat, Swap, flattened
from tensorweld._stages.stage import Stage

LIST_SLACK = 64  # lets prefetches and whole vectors run past a list's end
# A sorting thread sets aside so many keys, and has so many ranges waiting, each of so many numbers.
SORT_ROOM, SORT_STACK, RANGE_FIELDS = 256, 112, 5


class Local(Symbol):
    """A number that the driver sets, and not the caller."""


class Place(Local):
    """Says which part of the work is at hand."""


class Length(Local):
    """Says how many rows that part has."""


TASK = Place("task", LARGEST)
TILE_START = Place("start", LARGEST)  # in granules
ROUND_START = Place("round", LARGEST)
# A long kernel lets signals be handled, by the function at HEED with the other two as arguments.
HEED, FRAME, THREAD = (Local(name, LARGEST) for name in ("heed", "frame", "thread"))


class Owning(NamedTuple):
    """The tasks that share one copy of a sum. Each has a piece of columns and a class of rows."""

    pieces: int = 1
    classes: int = 1

    @property
    def owners(self) -> int:
        return self.pieces * self.classes

    @property
    def piece(self) -> Place:
        return Place("piece", self.pieces - 1)

    @property
    def row_class(self) -> Place:
        return Place("class", self.classes - 1)


class Loop(NamedTuple):
    """One iteration covers `copies` vectors of `lanes` elements."""

    axis: Var
    lanes: int = 1
    copies: int = 1

    @property
    def block(self) -> int:
        return self.lanes * self.copies


class Summing(NamedTuple):
    """How the loops of a nest's reductions are written. `Blocks` explains each setting."""

    lanes: int = 1
    copies: int = 1
    joins: bool = False
    unrolled: int = 1
    written_out: int = 0
    spills: bool = False


@dataclass(frozen=True, eq=False)
class Nest:
    """A stage with its loops in order, outermost first.

    Vectors run either along one of the loops, or along the last axis of each reduction.
    """

    stage: Stage
    loops: tuple[Loop, ...]
    origin: Stage  # the stage before lists hid its trip counts
    summing: Summing
    # They may lie outside their buffers. A fixed offset is a distance from the buffer's loads.
    prefetches: tuple[Load, ...] = ()
    sites: tuple[str, ...] = ()  # of the choices that shaped it, or the kernel that it serves

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys([*self.stage.buffers, *(x.buffer for x in self.prefetches)]))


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
    sites: tuple[str, ...] = ()

    @property
    def origin(self) -> Stage:
        return self.stage

    @property
    def results(self) -> list[Buffer]:
        """The buffers that other kernels may read."""
        columns = [store.buffer for store in self.stage.stores[bool(self.sorting) :]]
        return [*columns, self.starts, self.lengths, *(self.sorting[:2] if self.sorting else ())]

    @property
    def buffers(self) -> list[Buffer]:
        extra = [*self.sorting[:3], *self.sorting.unsorted] if self.sorting else []
        return list(dict.fromkeys([*self.stage.buffers, self.starts, self.lengths, *extra]))


@dataclass(frozen=True, eq=False)
class Routine:
    """A sequential primitive, whose lines run along the middle of `shape`.

    Its `stage` only tells people what it reads and writes. Of a running total, a row is a strip of
    `columns` lines. Of a sort it is a piece of a line, which has been halved `level` times, and is
    halved again if that is below `levels`.
    """

    stage: Stage
    op: Op
    shape: tuple[Dim, Dim, Dim]
    operands: Sequence[Buffer]
    rows: Dim = 1  # in the tile at hand
    columns: int = 1
    level: int = 0
    levels: int = 0
    sites: tuple[str, ...] = ()

    @property
    def origin(self) -> Stage:
        return self.stage

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(self.operands))


Kernel: TypeAlias = Nest | Listing | Routine


class Tiling(NamedTuple):
    """Threads claim `tasks` runs of rows, and take each at most a `tile` at a time.

    A task is a whole `chunk` of rows, or a piece that starts at one of the `cuts` through it. Each
    is claimed once by each owner.
    """

    rows: Dim
    tasks: Dim
    chunk: Dim
    tile: int
    granule: int  # divides `chunk` and `tile`
    length: Dim  # the rows of the current tile, as kernels see it
    cuts: tuple[int, ...] = (0,)  # in parts of WHOLE_CHUNK
    owning: Owning = Owning()

    @property
    def claims(self) -> Dim:
        return self.tasks * self.owning.owners


@dataclass(frozen=True, eq=False)
class Region:
    """Kernels that all run on one tile of rows before any sees the next, so data stays in cache.

    A thread's buffer that is among the `shelves` lies in the one given there, which has a row for
    each tile and class, and through which it passes to another region.
    """

    tiling: Tiling
    setup: tuple[Kernel, ...]  # once for each task
    body: tuple[Kernel, ...]
    sites: tuple[str, ...] = ()
    shelves: Mapping[Buffer, Buffer] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Rounds:
    """Runs `regions` on `length` rows at a time, so that what they pass on stays small."""

    rows: Dim
    length: Length
    first: Region | None  # runs once, before the rounds
    regions: tuple[Region, ...]


@dataclass(frozen=True, eq=False)
class Verify:
    """Ends the run if index check `number` has failed."""

    number: int
    buffer: Buffer


Step: TypeAlias = "Region | Rounds | Verify | Point | Swap | Repeat[Step] | Choose[Step]"


def regions_of(steps: Iterable[Step]) -> Iterator[Region]:
    for step in flattened(steps):
        if isinstance(step, Rounds):
            yield from filter(None, (step.first, *step.regions))
        elif isinstance(step, Region):
            yield step


def kernels_of(steps: Iterable[Step]) -> Iterator[Kernel]:
    for region in regions_of(steps):
        yield from (*region.setup, *region.body)
