"""All that can be chosen about a schedule, as frozen values that can be printed and stored.

Axes, sums and buffers are named by their positions in the stage or group that a choice is about.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from types import MappingProxyType

from tensorweld._core.errors import InputError

FORMAT = 1
WHOLE_CHUNK = 1024  # the unit of `Tiles.cuts`


@dataclass(frozen=True)
class Part:
    def __str__(self) -> str:
        """Like a call, without the settings that have their default."""

        def text(value: object) -> str:
            return f"[{', '.join(map(text, value))}]" if isinstance(value, tuple) else str(value)

        given = [x.name for x in fields(self) if getattr(self, x.name) != x.default]
        settings = ", ".join(f"{name}={text(getattr(self, name))}" for name in given)
        return f"{type(self).__name__}({settings})"


@dataclass(frozen=True)
class Choice(Part):
    """The answer to one `Question`."""


@dataclass(frozen=True)
class Columns(Choice):
    """The tables whose users take a slab of columns at a time, with all the rows of the batch."""

    tables: tuple[int, ...] = ()


@dataclass(frozen=True)
class Slabs(Choice):
    """What a region that goes by columns keeps a slab of, with its rows together."""

    copied: tuple[int, ...] = ()  # buffers
    trimmed: tuple[int, ...] = ()  # buffers, of which only the rows that are looked up are made
    staged: tuple[int, ...] = ()  # scatters, whose rows are then worked out once for all their ids


@dataclass(frozen=True)
class Rows(Choice):
    """The axis of a stage that is cut into tiles and shared among threads."""

    axis: int | None = None
    total: int | None = None  # the reduction whose axis it is; tiles then add to its result
    apart: bool = False  # wait for all the rows of the stages before, and not just for a tile


@dataclass(frozen=True)
class Recompute(Choice):
    """The buffers that are made again by each later region that reads them, and not kept."""

    buffers: tuple[int, ...] = ()


@dataclass(frozen=True)
class Owners(Part):
    """How tasks divide one copy of a sum among themselves, so that none needs a lock."""

    axis: int | None = None
    pieces: int = 1  # of that axis
    granule: int = 1  # pieces start at its multiples
    classes: int = 1  # of a looked-up row, by its remainder


@dataclass(frozen=True)
class Sum(Part):
    """One sum over rows. Each task has a copy, unless it is `deferred` to the end of a round."""

    deferred: tuple[Owners, ...] = ()  # for each stage that adds to it
    copies: int = 1  # if it is deferred
    slab: int | None = None  # copies are stored so many columns at a time
    inline: bool = False  # its readers add up the copies, and no stage of its own does


@dataclass(frozen=True)
class Sharing(Choice):
    """How the threads of a region share its sums over rows."""

    sums: tuple[Sum, ...]
    tasks: int = 1  # if some sum is not deferred
    round_rows: int = 1  # if some sum is


@dataclass(frozen=True)
class Tiles(Choice):
    """How a region's rows are dealt to tasks, and how many a task takes at a time."""

    rows: int  # in a tile
    tasks: int = 1
    granule: int = 1  # tiles start at its multiples
    least: int = 1  # granules in a task
    ample: int = 1  # and before any thread gets a second task
    cuts: tuple[int, ...] = (0,)  # where a thread's chunk is cut into tasks of unequal length
    streams: bool = False  # take a tile's rows from far apart
    shelved: bool = False  # lists and packs are made beforehand, once for the owners of all pieces


@dataclass(frozen=True)
class Pitch(Choice):
    """Unused elements after each row of a tile's buffer."""

    padding: int = 0


@dataclass(frozen=True)
class Strips(Choice):
    """Ids that are the same for all tiles are listed beforehand, for so many rows at a time."""

    rows: int | None = None


@dataclass(frozen=True)
class Sort(Choice):
    """The id by which a tile's entries are sorted."""

    pick: int | None = None
    ahead: int = 0  # groups between a prefetch and its use


@dataclass(frozen=True)
class Slots(Choice):
    """For each loop over ids: None, or list its used slots and prefetch so many entries ahead."""

    ahead: tuple[int | None, ...]


@dataclass(frozen=True)
class Spelling(Choice):
    """The reductions that are replaced by their terms."""

    totals: tuple[int, ...] = ()


@dataclass(frozen=True)
class Dotted(Part):
    """A sum of products whose neighbouring terms along one of its axes go into words."""

    total: int
    axis: int
    kind: str  # of instruction
    swapped: bool = False  # the second factor is its left operand


@dataclass(frozen=True)
class Dots(Choice):
    products: tuple[Dotted, ...] = ()


@dataclass(frozen=True)
class Block(Part):
    """One loop. An iteration covers `copies` vectors of `lanes` elements."""

    axis: int
    lanes: int = 1
    copies: int = 1
    spread: bool = False  # take the copies from far apart
    merged: bool = False  # make one loop of this and the one around it, so that copies run on


@dataclass(frozen=True)
class Blocks(Choice):
    """A kernel's loops, outermost first. Vectors run along one of them, or along the sums."""

    loops: tuple[Block, ...] = ()
    orders: tuple[tuple[int, ...], ...] = ()  # of each reduction's axes
    sum_lanes: int = 1
    sum_copies: int = 1
    joins: bool = False  # a block's sums become one vector for what follows them
    unrolled: int = 1  # steps of a sum's loop
    written_out: int = 0  # a sum's innermost axis has no loop if it is no longer than this
    spills: bool = False  # finished sums wait in memory for the later ones


@dataclass(frozen=True)
class Pack(Part):
    """A copy of one operand, in which an axis is contiguous."""

    load: int
    axis: int  # among the stage's axes, followed by those of `total`
    total: int | None = None  # the reduction whose terms follow each other in the copy
    block: int | None = None  # so many columns at a time, or else all of them
    padding: int = 1  # whole rows are padded to its multiples
    shared: bool = False  # made once for all threads, and not for each tile
    widened: bool = False  # half floats become float32
    by_blocks: bool = False  # the copying has a loop over blocks


@dataclass(frozen=True)
class Packs(Choice):
    packs: tuple[Pack, ...] = ()


@dataclass(frozen=True)
class Prefetch(Choice):
    """The operands of which a kernel fetches later rows: ids to be listed, or its own."""

    loads: tuple[int, ...] = ()
    rows: int = 1  # ahead, for a loop that takes its own operand's rows in order; or lines


@dataclass(frozen=True)
class Lines(Choice):
    """How threads share a running total or a sort."""

    tasks: int = 1
    least: int = 1  # elements in a task
    columns: int = 1  # neighbouring lines that a running total goes down together
    halvings: int = 0  # a sort cuts each line in two so many times, for threads to take the pieces


@dataclass(frozen=True)
class Transposes(Choice):
    """Looked-up operands that a GPU copies first: a load, and its index that becomes contiguous."""

    loads: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class Ends(Choice):
    """The loops over ids that stop at the last used slot, which a stage finds beforehand."""

    loops: tuple[int, ...] = ()


@dataclass(frozen=True)
class Link(Choice):
    """How many of a stage's first axes count its rows, if it may join a GPU's chain."""

    axes: int = 0


@dataclass(frozen=True)
class Grouping(Choice):
    """The id by which a chain's rows are put in order, within windows of so many."""

    pick: int | None = None
    window: int = 1


@dataclass(frozen=True)
class Waiting(Choice):
    """Whether a chain that the host waits for takes in stages that the host does not need."""

    longer: bool = False


@dataclass(frozen=True)
class Holding(Choice):
    """The rows of a chain's workgroup, and the buffers of which it keeps them in its own memory."""

    rows: int = 1
    buffers: tuple[int, ...] = ()


@dataclass(frozen=True)
class Bundles(Choice):
    """How independent stages share a GPU's launches. Each is put off until it is needed."""

    most: int = 1  # in a launch
    reach: int = 0  # launches that a stage may be put off, if it keeps large buffers alive


@dataclass(frozen=True)
class Buckets(Choice):
    """Whether a GPU gives each row of a scatter's table threads that sum what belongs there."""

    summed: bool = False


@dataclass(frozen=True)
class Chunks(Choice):
    """The terms of a sum that a GPU adds in registers before it combines them into memory."""

    terms: int


@dataclass(frozen=True)
class Workgroups(Choice):
    """How a stage is laid over a GPU's threads."""

    lanes: int = 1  # threads that share each reduction
    serial: int | None = None  # an axis that a thread walks itself
    copies: int = 1  # columns for a thread
    tile: tuple[int, int, int] | None = None  # height, width and depth of a product's tile
    tensor_cores: bool = False
    adjacent: bool = False  # a thread's columns lie together, and move as one vector
    unrolled: int = 1  # neighbouring terms of a sum that a thread takes at a time


KINDS = {kind.__name__: kind for kind in Choice.__subclasses__()}


@dataclass(frozen=True, eq=False)
class Choices:
    """A whole schedule. A site names a question by its content, so like stages have one choice."""

    target: str
    by_site: Mapping[str, Choice]
    searched: bool = False  # by timing; otherwise they are the cost model's

    def __post_init__(self) -> None:
        object.__setattr__(self, "by_site", MappingProxyType(dict(self.by_site)))

    def __str__(self) -> str:
        return "\n".join([self.target, *(f"{site}  {x}" for site, x in self.by_site.items())])

    def changed(self, changes: Mapping[str, Choice]) -> Choices:
        return Choices(self.target, {**self.by_site, **changes})

    def to_json(self) -> str:
        found = {site: [type(x).__name__, asdict(x)] for site, x in self.by_site.items()}
        whole = {"format": FORMAT, "target": self.target, "searched": self.searched}
        return json.dumps(whole | {"choices": found}, separators=(",", ":"), sort_keys=True)

    @staticmethod
    def from_json(text: str) -> Choices:
        """Another format is another target. Whether each choice is legal is asked on its use."""
        import msgspec  # only stored choices need it

        try:
            whole = msgspec.json.decode(text)
            if whole["format"] != FORMAT:
                return Choices(f"a compiler whose choices have format {whole['format']}", {})
            pairs = whole["choices"].items()
            found = {site: msgspec.convert(x, KINDS[kind]) for site, (kind, x) in pairs}
            return Choices(str(whole["target"]), found, whole["searched"] is True)
        except (msgspec.MsgspecError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"these are not a schedule's choices: {error}") from None
