"""Emit the reductions of one register block, side by side in one loop."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorweld._core import dtypes
from tensorweld._core.index import Dim, Var, bounds, ceiling_divide, minimum, variables
from tensorweld._loops.arithmetic import compute
from tensorweld._loops.cpu.blocks import each_block, runs
from tensorweld._loops.cpu.lanes import lanes_of
from tensorweld._loops.cpu.values import VectorEmitter
from tensorweld._loops.ir import Cell, Register
from tensorweld._schedule.steps import Summing
from tensorweld._stages.expression import Rewriter, Value, identity, lookups

# A float32 total takes this many terms before it is added to a float64 one, so that the error of
# a sum does not grow with its length. Products have more registers to empty, and do so less often.
_TERMS, _PRODUCT_TERMS = 128, 1024
_FEW_SUMS = 8  # in a block that is not a product's


@dataclass(frozen=True)
class Summer:
    emitter: VectorEmitter
    combine: str
    how: Summing
    in_order: bool  # then the block must not decide where the sum is cut into parts

    def totals(self, axes: Sequence[Var], terms: Sequence[Value]) -> list[Register]:
        few = self.in_order or len(terms) <= _FEW_SUMS
        most = (_TERMS if few else _PRODUCT_TERMS) * self.how.lanes * self.how.copies
        counts = [bounds(axis.extent)[1] for axis in axes]
        drifts = self.combine == "add" and terms[0].dtype == dtypes.float32
        if drifts and math.prod(counts) > 2 * most and not any(lookups(a.extent) for a in axes):
            return self._in_parts(axes, terms, max(most // math.prod(counts[1:]), 1))
        return self._at_once(axes, terms)

    def _in_parts(self, axes: Sequence[Var], terms: Sequence[Value], step: int) -> list[Register]:
        builder, first = self.emitter.builder, axes[0]
        zero = builder.constant(0, dtypes.float64)
        cells = [builder.cell(zero.spread(lanes_of(term.variables))) for term in terms]
        parts = runs(first.name + "+", ceiling_divide(first.extent, step), 1, 1)
        for (part,) in each_block(self.emitter, parts):
            even = first.extent % step == 0
            inner = Var(first.name, step if even else minimum(step, first.extent - part * step))
            shift = Rewriter({first: part * step + inner.index})
            rest = [axis for axis in (inner, *axes[1:]) if axis.extent != 1]
            for cell, total in zip(
                cells, self.totals(rest, [*map(shift.value, terms)]), strict=True
            ):
                cell.set(cell.get() + total.to(dtypes.float64))
        return [cell.get().to(dtypes.float32) for cell in cells]

    def _at_once(self, axes: Sequence[Var], terms: Sequence[Value]) -> list[Register]:
        emitter, how, last = self.emitter, self.how, axes[-1]
        inner = runs(last.name, last.extent, how.lanes, how.copies)
        fixed = len(axes) > 1 and how.lanes == 1 and isinstance(last.extent, int)
        short = fixed and last.high < how.written_out
        start = emitter.value(identity(self.combine, terms[0].dtype))
        kinds = dict.fromkeys(kind for run in inner for kind in _kinds(run.positions))
        cells: list[dict[tuple[int, int], Cell]] = [
            {k: emitter.builder.cell(start.spread(k[1] * lanes_of(term.variables))) for k in kinds}
            for term in terms
        ]

        def descend(depth: int, places: dict[Var, Dim]) -> None:
            axis = axes[depth]
            if axis is not last:
                for (position,) in each_block(emitter, runs(axis.name, axis.extent, 1, 1)):
                    descend(depth + 1, places | {axis: position})
                return
            written_out: Iterator[list[Dim]] = ([n] for n in range(last.high + 1))
            for positions in written_out if short else each_block(emitter, inner, how.unrolled):
                for kind, position in zip(_kinds(positions), positions, strict=True):
                    here = [*map(Rewriter(places | {axis: position}).value, terms)]
                    emitter.interleave(here)
                    for own, term in zip(cells, here, strict=True):
                        own[kind].set(emitter.combined(self.combine, own[kind].get(), term))

        descend(0, {})
        return [
            self._joined([cell.get() for cell in own.values()]) if own else start for own in cells
        ]

    def _joined(self, parts: list[Register]) -> Register:
        """Combine partial totals pairwise, and their lanes too if those run along the sum."""
        while len(parts) > 1 or (self.how.lanes > 1 and parts[0].lanes > 1):
            parts.sort(key=lambda part: -part.lanes)
            first = parts.pop(0)
            if parts and parts[0].lanes == first.lanes:
                parts.append(compute(self.combine, first.dtype, first, parts.pop(0)))
            else:
                half = 1 << (first.lanes - 1).bit_length() - 1
                parts += [first.shuffled(range(half)), first.shuffled(range(half, first.lanes))]
        return parts[0]


def _kinds(positions: Sequence[Dim]) -> list[tuple[int, int]]:
    """Which running total each position of a block adds to: its number and its width."""
    return [(n, lanes_of(variables(position))) for n, position in enumerate(positions)]
