"""Which products of narrow numbers repay copying their operands into words."""

from __future__ import annotations

from tensorweld._core.index import Var
from tensorweld._schedule.apply.cpu.dots import DotsQuestion, is_shifted
from tensorweld._schedule.choices import Dots, Dotted
from tensorweld._schedule.policy.costs import footprint, iterations, usual
from tensorweld._schedule.policy.cpu.packing import MOST_GROWTH, Reuse
from tensorweld._schedule.target import DOTS, CpuTarget
from tensorweld._stages.expression import Load, Value, walk

_READS_TO_COPY = 6  # of each element; with fewer, the product waits for memory in any case
_LEAST_WORDS = 2  # along the sum


def choose_dots(question: DotsQuestion, target: CpuTarget) -> Dots:
    def rank(how: Dotted) -> tuple[int, bool, int]:
        total, dot = question.stage.reductions[how.total], DOTS[how.kind]
        shifts = is_shifted(question.operands(total, how.swapped)[0], dot.left)
        return dot.terms, not shifts, usual(total.axes[how.axis].extent)

    usable = (x for x in question.options if x.kind in target.dots and _pays(question, x))
    best: dict[int, Dotted] = {}
    for how in sorted(usable, key=rank, reverse=True):
        best.setdefault(how.total, how)
    return Dots(tuple(best.values()))


def _pays(question: DotsQuestion, how: Dotted) -> bool:
    stage = question.stage
    total, tiles = stage.reductions[how.total], Reuse(stage, question.setting).tiles
    if usual(total.axes[how.axis].extent) < _LEAST_WORDS * DOTS[how.kind].terms:
        return False

    def is_reused(value: Value) -> bool:
        size = iterations(x for x in value.variables if isinstance(x, Var))
        loads = (x for x in walk([value]) if isinstance(x, Load))
        source = max((footprint(x) // x.dtype.itemsize for x in loads), default=0)
        reads = iterations([*stage.axes, *total.axes]) * (
            tiles if question.is_settled(value) else 1
        )
        return size <= MOST_GROWTH * source and reads >= _READS_TO_COPY * size

    return all(map(is_reused, question.operands(total, how.swapped)))
