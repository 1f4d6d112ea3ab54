"""Put rows that pick the same weights side by side, so that a workgroup loads those once.

Rows are only reordered within a window, which takes one stage. The few workgroups whose rows still
differ take them one by one, so any order gives the right values.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from tensorweld._core.caching import cached_property
from tensorweld._core.index import Dim, Var, minimum
from tensorweld._schedule.access import loads_in
from tensorweld._schedule.apply.gpu.integers import both, computed, counts, integer, looked_up
from tensorweld._schedule.choices import Grouping
from tensorweld._schedule.chooser import StageQuestion
from tensorweld._schedule.launches import bindings
from tensorweld._schedule.target import MOST_TRIPS, GpuTarget
from tensorweld._stages.expression import (
    Load,
    Lookup,
    Reduce,
    Rewriter,
    Value,
    apply,
    holds,
    lookups,
    read_by,
    reduce,
    walk,
)
from tensorweld._stages.stage import Stage, Store


@dataclass(frozen=True, eq=False)
class GroupingQuestion(StageQuestion[Grouping]):
    """About a stage that goes by rows."""

    kind = Grouping

    target: GpuTarget

    @cached_property
    def picks(self) -> list[Lookup]:
        """The ids, one for each row, by which its sums look weights up."""
        row, found = self.stage.axes[0], []
        for pick in picks_of(self.stage, row):
            items = walk([pick])
            read = [x.buffer for x in items if isinstance(x, Load)]
            is_plain = isinstance(pick.size, int) and not any(isinstance(x, Reduce) for x in items)
            if is_plain and bindings(read, self.target) < self.target.most_buffers:
                found.append(pick)
        return found

    def allows(self, choice: Grouping) -> bool:
        is_known = choice.pick is None or choice.pick in range(len(self.picks))
        return is_known and 0 < choice.window <= MOST_TRIPS


def picks_of(stage: Stage, row: Var) -> list[Lookup]:
    loads = (load for total in stage.reductions for load in loads_in(total))
    picks = dict.fromkeys(pick for load in loads for pick in lookups(load.offset))
    inner = {*stage.axes, *(axis for total in stage.reductions for axis in total.axes)} - {row}
    return [x for x in picks if row in x.variables and x.variables.isdisjoint(inner)]


def ordering(row: Var, pick: Lookup, window: int) -> Stage:
    """It lists the rows in their new order. A row goes after all with a smaller or earlier id."""
    start = row.index // window * window
    other = Var("other", minimum(window, row.extent - start))
    theirs = Rewriter({row: start + other.index}).dim(pick.index)
    is_earlier = integer(holds(row.index - start - 1 - other.index))
    goes_first = computed("less", theirs, computed("add", pick.index, is_earlier))
    place = computed("add", start, reduce("add", [other], integer(goes_first)))
    store = Store(counts("order", row.extent), looked_up(place, row.extent), integer(row.index))
    return Stage("sort ids", (row,), (replace(store, distinct=True),))


def with_shared_picks(stage: Stage, member: Var, rows: int, own: Dim) -> Iterator[Stage]:
    """A link for a workgroup whose `rows` all pick alike, and one for any other.

    In the first, a thread takes all the rows. `own` is the row that `member` stands for.
    """
    picks = [pick for pick in picks_of(stage, member) if pick.index != own]
    read = {x for x in read_by(*picks) if not x.per_thread}
    if not picks or stage.stores[0].combine or not read.isdisjoint(stage.written):
        yield stage
        return
    # A short last group has fewer rows, of which the last then stands in for those that it lacks.
    present = [Rewriter({member: minimum(n, member.extent - 1)}) for n in range(rows)]
    alike = holds(member.extent - rows)
    for pick in picks:
        for copy in present[1:]:
            alike = both(alike, computed("equal", present[0].dim(pick.index), copy.dim(pick.index)))
    shared: dict[Hashable, Dim] = {x: Rewriter({member: 0}).dim(x.index) for x in picks}
    copies = [Rewriter({member: n} | shared) for n in range(rows)]
    stores = tuple(store.rewritten(copy) for copy in copies for store in stage.stores)
    yield _only_if(alike, replace(stage, axes=stage.axes[1:], stores=stores))
    yield _only_if(apply("not", alike.dtype, alike), stage)


def _only_if(condition: Value, stage: Stage) -> Stage:
    return replace(
        stage, stores=tuple(replace(x, guard=both(condition, x.guard)) for x in stage.stores)
    )
