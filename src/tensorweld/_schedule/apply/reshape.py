"""Changes to a stage's loops that keep its meaning and make better code possible."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensorweld._core.index import Dim, Var, product, ravel, terms_of, variables
from tensorweld._schedule.choices import Spelling
from tensorweld._schedule.chooser import Chooser, StageQuestion
from tensorweld._stages.expression import (
    TRUE,
    Apply,
    Buffer,
    Load,
    Reduce,
    Rewriter,
    Value,
    apply,
    identity,
    reduce,
    walk,
)
from tensorweld._stages.stage import Stage, Store

_MOST_SPELLED = 32  # terms; any sum this short is added one term after another in a loop too


def summed_in_registers(stage: Stage) -> Stage:
    """Make a reduction of the axes along which a store only adds to the same element."""
    store = stage.stores[0]
    if len(stage.stores) > 1 or store.combine is None or stage.reductions:
        return stage
    used = variables(store.offset).union(*(variables(axis.extent) for axis in stage.axes))
    summed = [axis for axis in stage.axes if axis not in used]
    if not summed or any(not variables(axis.extent).isdisjoint(summed) for axis in summed):
        return stage
    value, guard = store.value, store.guard
    if not guard.variables.isdisjoint(summed):
        value = apply("where", value.dtype, guard, value, identity(store.combine, value.dtype))
        guard = TRUE
    total = Store(
        store.buffer, store.offset, reduce(store.combine, summed, value), store.combine, guard
    )
    return replace(stage, axes=tuple(a for a in stage.axes if a in used), stores=(total,))


def accumulated(stage: Stage, total: Reduce) -> tuple[Stage, Stage, Stage]:
    """A stage that clears memory for `total`, one that adds its terms there, and the rest."""
    axes = tuple(axis for axis in stage.axes if axis in total.variables)
    room = room_for("total", total, axes)
    start = Store(room.buffer, room.offset, identity(total.combine, total.dtype))
    term = replace(start, value=total.body, combine=total.combine)
    adding = Stage(stage.name, (*axes, *total.axes), (term,))
    return Stage("fill", axes, (start,)), adding, stage.rewritten(Rewriter({total: room}))


def room_for(name: str, value: Value, axes: Sequence[Var]) -> Load:
    """An element of a new buffer for each setting of `axes`."""
    shape = tuple(axis.extent for axis in axes)
    offset = ravel([axis.index for axis in axes], shape)
    return Load(Buffer(name, value.dtype, shape, "scratch"), offset)


@dataclass(frozen=True, eq=False)
class SpellingQuestion(StageQuestion[Spelling]):
    kind = Spelling

    @property
    def options(self) -> dict[int, int]:
        """The terms of each reduction that can be written out. Products would lose their fusing."""
        found = {}
        for number, total in enumerate(self.stage.reductions):
            count = product(axis.extent for axis in total.axes)
            multiplies = isinstance(total.body, Apply) and total.body.name == "multiply"
            if isinstance(count, int) and count <= _MOST_SPELLED and not multiplies:
                found[number] = count
        return found

    def allows(self, choice: Spelling) -> bool:
        return set(choice.totals) <= set(self.options)


def written_out(stage: Stage, chooser: Chooser) -> Stage:
    """Replace the loops of tiny reductions, such as over a pooling window, by their terms."""
    question, changes = SpellingQuestion(stage), {}
    for number in chooser.ask(question).totals if question.options else ():
        total = stage.reductions[number]
        result = identity(total.combine, total.dtype)
        for index in itertools.product(*(range(axis.high + 1) for axis in total.axes)):
            term = Rewriter(dict(zip(total.axes, index, strict=True))).value(total.body)
            result = apply(total.combine, total.dtype, term, result)
        changes[total] = result
    return stage.rewritten(Rewriter(changes)) if changes else stage


def collapsed(stage: Stage) -> Stage:
    """Join neighbouring axes that every address treats as one, so that short rows fill vectors."""
    dims = [dim for item in stage.items if isinstance(item, Value) for dim in item.dims]
    dims += [*(store.offset for store in stage.stores), *(axis.extent for axis in stage.axes)]
    axes, changes = _joined(stage.axes, dims)
    # Whether a sum's axes join depends on the layout, and decides where it is cut into parts.
    joins_sums = not stage.in_order and any(len(total.axes) > 1 for total in stage.reductions)
    if changes or joins_sums:
        return stage.rewritten(Rewriter(changes, _collapsed_sum if joins_sums else None), axes)
    return stage


def _collapsed_sum(value: Value) -> Value:
    if not isinstance(value, Reduce):
        return value
    dims = [dim for item in walk([value.body]) if isinstance(item, Value) for dim in item.dims]
    axes, changes = _joined(value.axes, dims)
    return reduce(value.combine, axes, Rewriter(changes).value(value.body))


def _joined(axes: Sequence[Var], dims: Sequence[Dim]) -> tuple[list[Var], dict[Var, Dim]]:
    runs: list[list[Var]] = []
    for axis in axes:
        if runs and all(_contiguous(dim, runs[-1][-1], axis) for dim in dims):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    result: list[Var] = []
    changes: dict[Var, Dim] = {}
    for *outer, last in runs:
        result.append(Var(last.name, product(axis.extent for axis in (*outer, last))))
        if outer:
            changes |= {**dict.fromkeys(outer, 0), last: result[-1].index}
    return result, changes


def _contiguous(dim: Dim, outer: Var, inner: Var) -> bool:
    weights = dict(terms_of(dim))
    hidden = (atom for atom in weights if atom not in (outer, inner))
    # Simplification may have relied on either axis's range, but only inside such other atoms.
    if any(outer in atom.variables or inner in atom.variables for atom in hidden):
        return False
    return weights.get(outer, 0) == inner.extent * weights.get(inner, 0)
