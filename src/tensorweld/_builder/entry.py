"""A compiled function of a batch."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence

import numpy as np

from tensorweld._builder.inputs import BATCH, Batch, Input, read_batch
from tensorweld._core.dtypes import Array
from tensorweld._core.errors import ShapeError
from tensorweld._graph.node import Node
from tensorweld._graph.program import Runner
from tensorweld._graph.walk import ordered
from tensorweld._runtime.executable import Executable, Options
from tensorweld._runtime.plan import Plan

PLANNED_BATCH = 1024


class Entry:
    """`outputs` as a function of a batch and of the arrays in `held`.

    `updates` gives some held nodes their next values, which each call writes over the old ones.
    `rules` names the rewrites that have already been made. The rest is as for `Executable`.
    """

    def __init__(
        self,
        inputs: Mapping[str, Input],
        held: Mapping[Node, Array],
        outputs: Mapping[str, Node],
        options: Options,
        updates: Mapping[Node, Node] | None = None,
        rules: Sequence[str] = (),
        expendable: bool = False,
    ) -> None:
        updates = updates or {}
        roots = [*outputs.values(), *updates.values()]
        read = set(ordered(roots)) | set(updates)
        self._inputs, self._rules = inputs, tuple(rules)
        self._needed = [name for name, declared in inputs.items() if declared.node in read]
        self._held = [array for node, array in held.items() if node in read]
        parameters = [inputs[name].node for name in self._needed]
        parameters += [node for node in held if node in read]
        places = {node: place for place, node in enumerate(parameters)}
        donations = {len(outputs) + n: places[node] for n, node in enumerate(updates)}
        self._names = [*outputs, *(f"new {node.op.label().split(' ', 1)[1]}" for node in updates)]
        self._output_count = len(outputs)
        self._executable = Executable(parameters, roots, options, donations, expendable)

    def __call__(self, batch: Batch, allow_empty: bool = False) -> list[Array]:
        arrays, size = read_batch(batch, self._inputs, self._needed)
        if not (size or allow_empty):
            raise ShapeError("the batch is empty; a loss needs at least one sample")
        results = self._executable(arrays + self._held, {BATCH: size})
        return [np.asarray(result) for result in results[: self._output_count]]

    @property
    def runner(self) -> Runner:
        return self._executable.runner

    def tune(self, batch: Batch, seconds: float) -> None:
        arrays, size = read_batch(batch, self._inputs, self._needed)
        if not size:
            raise ShapeError("the batch is empty; a search needs samples to run on")
        self._executable.tune(arrays + self._held, {BATCH: size}, seconds)

    def plan(self, batch: Batch | int | None) -> Plan:
        given: list[Array] | None = None
        if isinstance(batch, Mapping):
            given, size = read_batch(batch, self._inputs, self._needed)
        else:
            size = PLANNED_BATCH if batch is None else operator.index(batch)
        if size < 1:
            raise ShapeError(f"a plan needs a batch size of 1 or more, not {size}")

        def arrays() -> list[Array]:
            random = np.random.default_rng(0)
            inputs = given or [self._inputs[name].made_up(size, random) for name in self._needed]
            return inputs + self._held

        return Plan(self._executable, {BATCH: size}, arrays, self._names, self._rules)
