"""Split loops where a concat or a pad changes piece, so that no piece needs a test or a mask."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tensorweld._core.index import Dim, Var, never_negative, variables
from tensorweld._stages.expression import (
    FALSE,
    Holds,
    Item,
    Reduce,
    Rewriter,
    Value,
    apply,
    identity,
    reduce,
    walk,
)
from tensorweld._stages.stage import Stage, axes_over, stride

_MOST_PIECES = 24


def split(stage: Stage) -> list[Stage]:
    (store,) = stage.stores
    if not any(isinstance(item, Holds) for item in stage.items):
        return [stage]
    # Splitting a scatter that overwrites would change which of two equal ids comes last.
    may_split = store.is_plain or store.combine is not None
    done: list[Stage] = []
    waiting = [stage]
    while waiting:
        piece = waiting.pop()
        cut = _cut(piece.items, piece.axes) if may_split else None
        if cut and len(done) + len(waiting) < _MOST_PIECES:
            waiting += [piece.narrowed(cut[0], *part) for part in reversed(_halves(*cut))]
        elif not _does_nothing(piece):
            done.append(_renamed(piece.rewritten(Rewriter({}, _split_sum))))
    return done


def _cut(items: Iterable[Item], axes: Sequence[Var]) -> tuple[Var, Dim] | None:
    """An axis, and a point inside it at which some condition flips."""
    for item in items:
        if not isinstance(item, Holds):
            continue
        (margin,) = item.dims
        used = [x for x in variables(margin) if isinstance(x, Var)]
        if len(used) == 1 and used[0] in axes and (step := stride(margin, used[0])):
            rest = margin - used[0].index * step
            point = -(rest // step) if step > 0 else rest // -step + 1
            inside = never_negative(point) and never_negative(used[0].extent - point)
            if inside and point not in (0, used[0].extent) and not item.children:
                return used[0], point
    return None


def _halves(axis: Var, point: Dim) -> list[tuple[Dim, Var]]:
    return [(0, Var(axis.name, point)), (point, Var(axis.name, axis.extent - point))]


def _split_sum(value: Value, allowed: int = 8) -> Value:
    if not isinstance(value, Reduce) or not allowed:
        return value
    if not (cut := _cut(walk([value.body]), value.axes)):
        return value
    parts = []
    for start, part in _halves(*cut):
        body = Rewriter({cut[0]: start + part.index}).value(value.body)
        axes = [part if axis is cut[0] else axis for axis in value.axes]
        parts.append(_split_sum(reduce(value.combine, axes, body), allowed - 1))
    return apply(value.combine, value.dtype, *parts)


def _does_nothing(stage: Stage) -> bool:
    (store,) = stage.stores
    neutral = store.combine is not None and store.value is identity(
        store.combine, store.value.dtype
    )
    return neutral or store.guard is FALSE


def _renamed(stage: Stage) -> Stage:
    axes, index = axes_over(axis.extent for axis in stage.axes)
    return stage.rewritten(Rewriter(dict(zip(stage.axes, index, strict=True))), axes)
