"""See a stage as rows, each of which one workgroup could do alone."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from tensorweld._core import dtypes
from tensorweld._core.index import Var, bounds, terms_of, unravel, variables
from tensorweld._schedule.apply.gpu.races import is_ragged
from tensorweld._schedule.choices import Link
from tensorweld._schedule.chooser import StageQuestion
from tensorweld._schedule.launches import count
from tensorweld._schedule.target import MOST_TRIPS, GpuTarget
from tensorweld._stages.canonical import form
from tensorweld._stages.expression import Load, Rewriter, lookups
from tensorweld._stages.stage import Stage, Store


@dataclass(frozen=True, eq=False)
class LinkQuestion(StageQuestion[Link]):
    kind = Link

    scattered: bool  # rows like its first axis are scattered by lists of ids somewhere
    target: GpuTarget

    @property
    def key(self) -> Hashable:
        return form(self.stage), self.scattered

    def allows(self, choice: Link) -> bool:
        stage, store = self.stage, self.stage.stores[0]
        if choice.axes not in range(1, len(stage.axes) + 1):
            return choice.axes == 0
        if is_ragged(stage.axes) or not isinstance(count(stage.axes[choice.axes :]), int):
            return False
        if any(bounds(count(total.axes))[1] > MOST_TRIPS for total in stage.reductions):
            return False
        dtype = store.buffer.dtype
        ordered = self.target.deterministic and dtypes.is_float(dtype)
        lacking = dtype.itemsize == 8 and not self.target.wide_atomics
        return not ((ordered or lacking) and needs_atomics(in_rows(stage, choice.axes)))


def in_rows(stage: Stage, axes: int) -> Stage:
    """The same stage, with so many of its first axes made one."""
    if axes == 1:
        return stage
    leading = stage.axes[:axes]
    row = Var(leading[0].name, count(leading))
    places = unravel(row.index, tuple(axis.extent for axis in leading))
    rewriter = Rewriter(dict(zip(leading, places, strict=True)))
    return stage.rewritten(rewriter, (row, *stage.axes[axes:]))


def pitch_of(access: Load | Store, row: Var) -> int | None:
    """The length of its buffer's rows, if an access stays within the current one."""
    pitch = dict(terms_of(access.offset)).get(row, 0)
    low, high = bounds(access.offset - row.index * pitch)
    return pitch if low >= 0 and high < pitch and access.buffer.size == row.extent * pitch else None


def needs_atomics(stage: Stage) -> bool:
    """In a chain, where other rows' workgroups and other links combine into memory too."""
    store = stage.stores[0]
    if store.combine is None:
        return False
    used = variables(store.offset)
    owned = all(store.owned_along(x) for x in stage.axes[1:] if x in used or stage.reductions)
    return not (owned and pitch_of(store, stage.axes[0]))


def scatters_lists(stage: Stage) -> bool:
    """Whether each row adds the same values for several ids."""
    store = stage.stores[0]
    picked = {x for pick in lookups(store.offset) for x in pick.variables}
    repeats = any(x in picked and x not in store.value.variables for x in stage.axes[1:])
    return store.combine is not None and repeats
