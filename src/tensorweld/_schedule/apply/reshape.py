"""Changes to a stage's loops that keep its meaning and make better code possible."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from tensorweld._core.index import Dim, Var, product, terms_of, variables
from tensorweld._stages.expression import (
    TRUE,
    Apply,
    Reduce,
    Rewriter,
    Value,
    apply,
    identity,
    reduce,
    walk,
)
from tensorweld._stages.stage import Stage, Store

_TINY = 4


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


def written_out(stage: Stage) -> Stage:
    """Replace the loops of tiny reductions, such as over a pooling window, by their terms."""

    def spelled(value: Value) -> Value:
        if not isinstance(value, Reduce) or not _is_tiny(value):
            return value
        result = identity(value.combine, value.dtype)
        for index in itertools.product(*(range(axis.high + 1) for axis in value.axes)):
            term = Rewriter(dict(zip(value.axes, index, strict=True))).value(value.body)
            result = apply(value.combine, value.dtype, term, result)
        return result

    tiny = any(map(_is_tiny, stage.reductions))
    return stage.rewritten(Rewriter({}, spelled)) if tiny else stage


def _is_tiny(total: Reduce) -> bool:
    count = product(axis.extent for axis in total.axes)
    # A product keeps its loop, and with it multiply-adds and blocks in two directions.
    multiplies = isinstance(total.body, Apply) and total.body.name == "multiply"
    return isinstance(count, int) and count <= _TINY and not multiplies


def collapsed(stage: Stage) -> Stage:
    """Join neighbouring axes that every address treats as one, so that short rows fill vectors."""
    dims = [dim for item in stage.items if isinstance(item, Value) for dim in item.dims]
    dims += [*(store.offset for store in stage.stores), *(axis.extent for axis in stage.axes)]
    axes, changes = _joined(stage.axes, dims)
    if changes or any(len(total.axes) > 1 for total in stage.reductions):
        return stage.rewritten(Rewriter(changes, _collapsed_sum), axes)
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
