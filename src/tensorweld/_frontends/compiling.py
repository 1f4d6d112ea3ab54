"""Compile a translation, and call it on arrays that stay their owner's.

`jit` does not serve: it copies results on their way out, and its sizes are names, not expressions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tensorweld import Plan, Tensor
from tensorweld._core.dtypes import Array, DType
from tensorweld._core.index import known
from tensorweld._frontends.sizes import Dim, Sizes, assuming
from tensorweld._functional.staging import Argument, stage
from tensorweld._graph.node import Type
from tensorweld._graph.program import Bound as Bound
from tensorweld._ops import parameter
from tensorweld._runtime import memory
from tensorweld._runtime.executable import Options as Options
from tensorweld._tensor.tracing import Trace


class Input(NamedTuple):
    title: str
    dtype: DType
    shape: tuple[Dim, ...]
    weak: bool = False  # it stands for a Python number

    def at(self, sizes: Sizes) -> Input:
        return self._replace(shape=tuple(known(size, sizes) for size in self.shape))


def placeholder(dtype: DType, shape: tuple[Dim, ...], weak: bool = False) -> Tensor:
    """A tensor without a value, to try a translation on."""
    return Tensor(parameter("an input", Type(dtype, shape), None), weak)


class Compiled:
    """`translate` of the `inputs`, for the `sizes` at hand and for all others that it `serves`."""

    def __init__(
        self,
        translate: Callable[[list[Tensor]], Any],
        inputs: Sequence[Input],
        sizes: Sizes,
        options: Options,
    ) -> None:
        self.inputs = inputs
        arguments = [
            Argument(x.title, Type(x.dtype, x.shape), x.weak, False, x.title) for x in inputs
        ]
        with assuming(sizes) as self._assumed:
            staged = stage(
                Trace("jit", "model"), translate, arguments, options, options.device, True
            )
        assert staged, "a model closes over no traced tensor"
        self._staged, self._executable = staged, staged.executable
        self._executable.require(sizes)

    def serves(self, sizes: Sizes) -> bool:
        margins = (known(x.margin, sizes) for x in self._executable.requirements)
        return self._assumed.hold_for(sizes) and all(margin >= 0 for margin in margins)

    def bound(self, sizes: Sizes) -> Bound:
        """A function from C-ordered, aligned arrays of just the right types to new ones."""
        run, results = self._executable.bound(sizes), [None] * len(self._staged.weak)
        return memory.crossing(run, self._executable.options.device, (), (), results)

    def plan(self, sizes: Sizes, arrays: list[Array]) -> Plan:
        return Plan(self._executable, sizes, arrays.copy, self._staged.titles, self._staged.rules)
