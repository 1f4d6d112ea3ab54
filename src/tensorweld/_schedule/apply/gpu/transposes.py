"""Copy looked-up operands so that neighbouring threads read neighbouring addresses."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator

from tensorweld._core.caching import cached_property
from tensorweld._core.index import Var, bounds, product, ravel
from tensorweld._schedule.access import indices, range_of
from tensorweld._schedule.choices import Transposes
from tensorweld._schedule.chooser import Chooser, StageQuestion
from tensorweld._stages.expression import Buffer, Load, Lookup, Rewriter, lookups
from tensorweld._stages.stage import Stage, Store, axes_over


class TransposesQuestion(StageQuestion[Transposes]):
    kind = Transposes

    @cached_property
    def options(self) -> dict[int, list[Var | Lookup]]:
        """The indices of each load whose copy would have a fixed size, and no larger a one."""
        found = {}
        for number, load in enumerate(self.stage.loads):
            if lookups(load.offset) and load.buffer not in self.stage.written:
                own = sorted(indices(load.offset), key=self._position)
                size = product(map(range_of, own))
                if isinstance(size, int) and 0 < size <= bounds(load.buffer.size)[0]:
                    found[number] = own
        return found

    def _position(self, index: Var | Lookup) -> int:
        summed = [axis for total in self.stage.reductions for axis in total.axes]
        return [*self.stage.items, *self.stage.axes, *summed].index(index)

    def allows(self, choice: Transposes) -> bool:
        named = dict(choice.loads)
        known = all(index in range(len(self.options.get(n, ()))) for n, index in named.items())
        return known and len(named) == len(choice.loads)


def transposed(stages: Iterable[Stage], chooser: Chooser) -> Iterator[Stage]:
    """Stages share a copy until its source is written again."""
    made: dict[Buffer, dict[Hashable, Buffer]] = {}
    for stage in stages:
        question, changes = TransposesQuestion(stage), {}
        for number, last in chooser.ask(question).loads if question.options else ():
            load, order = stage.loads[number], list(question.options[number])
            order.append(order.pop(last))
            shape = tuple(map(range_of, order))
            axes, index = axes_over(shape)
            source = Load(
                load.buffer, Rewriter(dict(zip(order, index, strict=True))).dim(load.offset)
            )
            copies = made.setdefault(load.buffer, {})
            if (source, shape) not in copies:
                copy = copies[source, shape] = Buffer("pack", load.dtype, shape, "workspace")
                yield Stage("pack", axes, (Store(copy, ravel(index, shape), source),))
            changes[load] = Load(copies[source, shape], ravel([x.index for x in order], shape))
        yield stage.rewritten(Rewriter(changes)) if changes else stage
        for buffer in stage.written:
            made.pop(buffer, None)
