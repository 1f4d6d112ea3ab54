"""Gather stages into groups that can run together, one tile of rows at a time."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tensorweld._core.index import Dim, Var
from tensorweld._schedule.access import row_dimension
from tensorweld._schedule.apply.reshape import accumulated
from tensorweld._schedule.choices import Rows
from tensorweld._schedule.chooser import Chooser, StageQuestion
from tensorweld._schedule.steps import Owning
from tensorweld._stages.canonical import form, signature, spelled
from tensorweld._stages.expression import Load
from tensorweld._stages.stage import Conflict, History, Stage, Store


class Member(NamedTuple):
    stage: Stage
    row: Var | None  # the axis that is cut into tiles and shared among threads

    def shared_sums(self) -> list[Store]:
        """The stores to which several tiles add."""
        return [s for s in self.stage.stores if self.row and not s.owned_along(self.row)]


@dataclass(eq=False)
class Group:
    """The makings of a region, or of several that run in rounds."""

    rows: Dim
    members: list[Member]
    tasks: int | None = None  # fixed, if each task keeps partial sums of its own
    owning: Owning = field(default_factory=Owning)
    setup: list[Stage] = field(default_factory=list)  # runs at the start of each task
    before: list[Stage] = field(default_factory=list)  # runs once
    deferred: list[Group] = field(default_factory=list)  # run after each round of the members
    # For each member of such a group, the arguments of `Stage.narrowed` that give an owner's piece.
    # They are applied last, since the algebra cannot see that a piece stays within its row.
    pieces: list[tuple[Var, Dim, Var] | None] = field(default_factory=list)
    round_rows: int = 1
    sites: tuple[str, ...] = ()
    by_columns: bool = False  # its rows are the columns of a table

    @property
    def all_members(self) -> list[Member]:
        return [member for part in (self, *self.deferred) for member in part.members]

    @property
    def stages(self) -> list[Stage]:
        return [member.stage for member in self.all_members]

    @property
    def key(self) -> Hashable:
        rows = tuple(row and stage.axes.index(row) for stage, row in self.members)
        return signature([x.stage for x in self.members]), rows, spelled(self.rows), self.by_columns

    @property
    def name(self) -> str:
        more = len(self.members) - 1
        return self.members[0].stage.name + f" and {more} more" * bool(more)


class Feed(NamedTuple):
    """A load of an earlier stage's result, and the rows that could take it a tile at a time."""

    load: int
    rows: tuple[Rows, ...]


@dataclass(frozen=True, eq=False)
class RowsQuestion(StageQuestion[Rows]):
    kind = Rows

    feeds: tuple[Feed, ...] = ()
    is_alone: bool = False  # then it is too late for it to have partial sums

    @property
    def key(self) -> Hashable:
        return form(self.stage), self.feeds, self.is_alone

    @property
    def options(self) -> dict[Rows, Var]:
        stage = self.stage
        found = {
            Rows(n): axis
            for n, axis in enumerate(stage.axes)
            if all((s.combine and not self.is_alone) or s.owned_along(axis) for s in stage.stores)
        }
        for number, total in enumerate([] if self.is_alone else stage.reductions):
            found |= {Rows(n, number): axis for n, axis in enumerate(total.axes)}
        return found

    def allows(self, choice: Rows) -> bool:
        plain = replace(choice, apart=False)
        return plain == Rows() or plain in self.options


def alone(stage: Stage, chooser: Chooser) -> Group:
    question = RowsQuestion(stage, is_alone=True)
    row = question.options.get(replace(chooser.ask(question), apart=False))
    return Group(row.extent if row else 1, [Member(stage, row)], sites=(chooser.trail[-1],))


def form_groups(
    stages: Sequence[Stage], columns: Mapping[Stage, Var], chooser: Chooser
) -> list[Group]:
    """Stages on one level need nothing from each other but rows of the same tile.

    Those among `columns` have their axis already, and offer their tiles to no other stage.
    """
    rows: dict[Stage, Var | None] = {}
    sites: dict[Stage, str] = {}
    gaps: dict[Stage, dict[Stage, int]] = {}
    history, waiting = History(), deque(stages)

    def place(stage: Stage, ties: Sequence[Conflict], row: Var | None, apart: bool) -> None:
        rows[stage], sites[stage], gaps[stage] = row, chooser.trail[-1], {}
        for tie in ties:
            gap = 1 if apart or stage.last or not _same_tile(tie, rows[tie.stage], row) else 0
            gaps[stage][tie.stage] = max(gap, gaps[stage].get(tie.stage, 0))
        history.add(stage)

    while waiting:
        stage = waiting.popleft()
        ties = history.conflicts(stage)
        if stage in columns:
            place(stage, ties, columns[stage], False)
            continue
        options = RowsQuestion(stage).options
        offered = [tie for tie in ties if tie.stage not in columns]
        choice = chooser.ask(RowsQuestion(stage, _feeds(stage, offered, rows, options)))
        row = options.get(replace(choice, apart=False))
        if choice.total is not None:
            fill, adding, rest = accumulated(stage, stage.reductions[choice.total])
            place(fill, [], next(iter(fill.axes), None), False)
            place(adding, history.conflicts(adding), row, choice.apart)
            waiting.appendleft(rest)
        else:
            place(stage, ties, row, choice.apart)
    level = _levels(gaps, columns)
    groups: dict[tuple[int, Dim], list[Member]] = defaultdict(list)
    for stage in sorted(gaps, key=level.__getitem__):
        row = rows[stage]
        groups[level[stage], row.extent if row else 1].append(Member(stage, row))
    return [
        Group(
            size,
            members,
            sites=tuple(sites[x.stage] for x in members if x.stage not in columns),
            by_columns=any(x.stage in columns for x in members),
        )
        for (_, size), members in groups.items()
    ]


def _levels(gaps: dict[Stage, dict[Stage, int]], columns: Collection[Stage]) -> dict[Stage, int]:
    """`gaps` tells for each stage how many levels must lie between it and earlier ones."""
    level = dict.fromkeys(gaps, 0)

    def make_way() -> None:
        for stage in reversed(gaps):  # as late as possible, which is next to the readers
            for earlier, gap in gaps[stage].items():
                level[earlier] = min(level[earlier], level[stage] - gap)

    make_way()
    if columns:  # a slab that outlived its region would take the memory of a whole table
        for stage in (x for x in gaps if x in columns):
            before = (level[x] for x, gap in gaps[stage].items() if x in columns and not gap)
            level[stage] = min([level[stage], *before])
        make_way()
    for stage in gaps:  # but a stage that can take its rows from a tile should do so
        if any(not gap and earlier.loads for earlier, gap in gaps[stage].items()):
            # A fill waits for nothing, so it makes way.
            fills = {x: gap for x, gap in gaps[stage].items() if not (x.loads or gaps[x])}
            level[stage] = max(level[x] + gap for x, gap in gaps[stage].items() if x not in fills)
            for fill, gap in fills.items():
                level[fill] = min(level[fill], level[stage] - gap)
    return level


def _feeds(
    stage: Stage, ties: Sequence[Conflict], rows: dict[Stage, Var | None], options: dict[Rows, Var]
) -> tuple[Feed, ...]:
    found = {}
    for tie in ties:
        if isinstance(tie.later, Load) and tie.later not in found:
            fitting = (x for x, axis in options.items() if _same_tile(tie, rows[tie.stage], axis))
            found[tie.later] = Feed(stage.loads.index(tie.later), tuple(fitting))
    return tuple(found.values())


def _same_tile(tie: Conflict, first: Var | None, second: Var | None) -> bool:
    """Whether the later access can run as soon as the earlier has done the same tile."""
    _, earlier, later = tie
    if later is None or isinstance(earlier, Load):
        return False
    if first is None or second is None:
        return first is second
    if first.extent != second.extent:
        return False
    shared = [
        isinstance(x, Store) and not x.owned_along(row)
        for x, row in ((earlier, first), (later, second))
    ]
    if all(shared):  # both add to the task's own copy, which can be of one kind of sum only
        return len({x.combine for x in (earlier, later) if isinstance(x, Store)}) == 1
    dimension = row_dimension(earlier, first)
    return dimension is not None and dimension == row_dimension(later, second)
