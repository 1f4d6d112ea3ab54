"""Run a program that has callbacks, on any device that compiles.

The program is cut at each callback, and at each loop or branch that holds one. Python follows
those. What lies between them is compiled as usual, with all the loops that need no Python.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from tensorweld import _ops as ops
from tensorweld._control.callbacks import Callback, callbacks_in
from tensorweld._control.calls import Loop
from tensorweld._core.caching import cached_property
from tensorweld._core.dtypes import Array
from tensorweld._core.index import known
from tensorweld._core.overwrites import on_copies
from tensorweld._graph import walk
from tensorweld._graph.body import Body, Call, Result, bodies_of, type_text
from tensorweld._graph.node import Node, Sizes
from tensorweld._graph.program import Kernel, Program, Report, Runner
from tensorweld._runtime import memory
from tensorweld._schedule.choices import Choices
from tensorweld._stages.stretches import stretches


@dataclass(eq=False)
class _Step:
    """A `program` to compile, or a call that Python makes."""

    work: Program | Call
    reads: Sequence[Node]
    stores: Sequence[Node]
    node: Node | None = None  # of a call


Perform: TypeAlias = Callable[[_Step, list[Array]], list[Array]]


def _straight(reads: Sequence[Node], stores: Sequence[Node]) -> _Step:
    parameters = {x: ops.parameter("a stored value", x.type) for x in reads}
    program = Program(tuple(parameters.values()), tuple(walk.replace(stores, parameters)))
    return _Step(program, list(parameters), stores)


class _Block:
    """The steps of a program. Only the last one overwrites what is donated."""

    def __init__(self, program: Program) -> None:
        self.inputs, self.outputs, self.steps = program.inputs, program.outputs, list[_Step]()
        self.donating: _Step | None = None
        parts = stretches(
            self.outputs, set(self.inputs), lambda x: bool(callbacks_in([x])), lambda x: x
        )
        for part in parts:
            if not part.barrier and program.donations:
                self.donating = self._donating(program, part.reads, part.stores)
            elif part.stores:
                self.steps.append(_straight(part.reads, list(part.stores)))
            if call := part.barrier:
                assert isinstance(call.op, Call)
                results = [Result(n, x)(call) for n, x in enumerate(call.op.results)]
                self.steps.append(_Step(call.op, call.inputs, results, call))
        self._last_use = {x: step for step in self.steps for x in (*step.stores, *step.reads)}
        for x in self.donating.reads if self.donating else self.outputs:
            self._last_use.pop(x, None)

    def _donating(
        self, program: Program, reads: Sequence[Node], computed: Mapping[Node, None]
    ) -> _Step:
        old = [self.inputs[n] for _, n in program.donations]
        copied = [x for x in self.outputs if x not in computed]
        step = _straight([*old, *reads, *copied], self.outputs)
        assert isinstance(step.work, Program)
        donations = tuple((output, n) for n, (output, _) in enumerate(program.donations))
        step.work = replace(step.work, donations=donations, expendable=program.expendable)
        return step

    def values(self, arrays: Sequence[Array], perform: Perform) -> dict[Node, Array]:
        """What the outputs, or the step that donates, need."""
        values = dict(zip(self.inputs, arrays, strict=True))
        for step in self.steps:
            given = [values[x] for x in step.reads]
            values.update(zip(step.stores, perform(step, given), strict=True))
            for x in (*step.reads, *step.stores):
                if self._last_use.get(x) is step:
                    values.pop(x, None)
        return values

    def results(self, arrays: Sequence[Array], perform: Perform) -> list[Array]:
        values = self.values(arrays, perform)
        return _unshared([values[x] for x in self.outputs], arrays)


def _unshared(results: Sequence[Array], others: Sequence[Array]) -> list[Array]:
    """Each result in memory of its own, since any of them may be overwritten later."""
    seen, found = set(map(id, others)), []
    for x in results:
        found.append(memory.duplicate(x) if id(x) in seen else x)
        seen.add(id(x))
    return found


def _few_on_host(arrays: Sequence[Array]) -> list[Array]:
    """Python reads single numbers, such as a loop's condition."""
    return [np.asarray(x) if x.size == 1 else x for x in arrays]


class CallbackRunner(Runner):
    """`compile` takes a program without callbacks, and its share of the `seconds` of a search."""

    def __init__(
        self,
        program: Program,
        device: str,
        compile: Callable[[Program, float], Runner],
        seconds: float,
    ) -> None:
        self._device, self._main, self._bodies = device, _Block(program), dict[Body, _Block]()
        self._steps = list(self._steps_of(self._main))
        programs = {x: x.work for x in self._steps if isinstance(x.work, Program)}
        self._runners = {x: compile(y, seconds / len(programs)) for x, y in programs.items()}

    def _steps_of(self, block: _Block) -> Iterator[_Step]:
        """Those that do work of their own."""
        for step in block.steps:
            if isinstance(step.work, Program | Callback):
                yield step
            for body in bodies_of(step.node) if step.node else ():
                if body not in self._bodies:
                    self._bodies[body] = _Block(Program(tuple(body.arguments), body.outputs))
                    yield from self._steps_of(self._bodies[body])
        if block.donating:
            yield block.donating

    def _performer(self, sizes: Sizes, watch: Callable[[_Step, Any], None] | None) -> Perform:
        """`watch` sees the arrays of each compiled step, and the seconds of each callback."""

        def apply(body: Body, arrays: Sequence[Array]) -> list[Array]:
            return _few_on_host(self._bodies[body].results(arrays, perform))

        def perform(step: _Step, arrays: list[Array]) -> list[Array]:
            if isinstance(op := step.work, Program):
                if watch:
                    watch(step, arrays)
                return self._runners[step](arrays, sizes)
            arrays, start = _few_on_host(arrays), time.perf_counter()
            if isinstance(op, Loop):
                stacks = slice(op.carries, op.carries + op.sequences)
                arrays[stacks] = [np.asarray(x) for x in arrays[stacks]]
            results = op.run(arrays, sizes, apply)
            if watch and isinstance(op, Callback):
                watch(step, time.perf_counter() - start)
            return _unshared(results, arrays)

        return perform

    def __call__(self, arrays: Sequence[Array], sizes: Sizes) -> list[Array]:
        block, perform = self._main, self._performer(sizes, None)
        if last := block.donating:
            with on_copies():
                values = block.values(arrays, perform)
            return perform(last, [values[x] for x in last.reads])
        results = block.results(arrays, perform)
        return [x if x.size == 1 else memory.placed(x, self._device) for x in results]

    def _rehearse(
        self, arrays: Sequence[Array], sizes: Sizes, watch: Callable[[_Step, Any], None]
    ) -> None:
        """Show every step to `watch`, and donate nothing."""
        values = self._main.values(arrays, self._performer(sizes, watch))
        if last := self._main.donating:
            watch(last, [values[x] for x in last.reads])

    def _reports(self, sizes: Sizes) -> dict[_Step, Report]:
        return {
            x: _callback_report(x, sizes) if x.node else self._runners[x].report(sizes)
            for x in self._steps
        }

    @cached_property
    def _passed(self) -> set[Node]:
        return {x for step in self._steps for x in step.stores} - set(self._main.outputs)

    def report(self, sizes: Sizes) -> Report:
        reports = self._reports(sizes).values()
        passed = sum(known(x.type.bytes, sizes) for x in self._passed)
        return Report(
            tuple(kernel for report in reports for kernel in report.kernels),
            max(x.scratch_bytes for x in reports) + passed,
            max(x.workspace_bytes for x in reports),
            choices=tuple(dict.fromkeys(line for report in reports for line in report.choices)),
        )

    def profile(self, arrays: Sequence[Array], sizes: Sizes) -> list[float]:
        seconds = {x: np.zeros(len(y.kernels)) for x, y in self._reports(sizes).items()}

        def watch(step: _Step, seen: Any) -> None:
            found = [seen] if step.node else self._runners[step].profile(seen, sizes)
            seconds[step] += found[: len(seconds[step])]

        self._rehearse(arrays, sizes, watch)
        return [float(x) for own in seconds.values() for x in own]

    def tune(self, arrays: Sequence[Array], sizes: Sizes, seconds: float) -> None:
        waiting = dict(self._runners)

        def watch(step: _Step, seen: Any) -> None:
            if runner := waiting.pop(step, None):
                runner.tune(seen, sizes, seconds / len(self._runners))

        self._rehearse(arrays, sizes, watch)

    def choices(self) -> str:
        """Those of all the compiled steps, with each step's number before its sites."""
        parts = [Choices.from_json(runner.choices()) for runner in self._runners.values()]
        sites = {f"{n}:{site}": x for n, y in enumerate(parts) for site, x in y.by_site.items()}
        target = parts[0].target if parts else self._device
        return Choices(target, sites, any(x.searched for x in parts)).to_json()

    def adopt(self, choices: str) -> bool:
        given, runners = Choices.from_json(choices), list(self._runners.values())
        before = [runner.choices() for runner in runners]

        def share(prefix: str) -> str:
            own = (x for x in given.by_site if x.startswith(prefix))
            sites = {site.removeprefix(prefix): given.by_site[site] for site in own}
            return replace(given, by_site=sites).to_json()

        fits = all(runner.adopt(share(f"{n}:")) for n, runner in enumerate(runners))
        if fits and self.choices() == given.to_json():
            return True
        for runner, earlier in zip(runners, before, strict=True):
            if runner.choices() != earlier:
                runner.adopt(earlier)
        return False


def _callback_report(step: _Step, sizes: Sizes) -> Report:
    assert step.node
    traffic = sum(known(x.type.bytes, sizes) for x in (*step.reads, *step.stores))
    formula = f"{type_text(step.node)} = {step.node.op.label()}"
    return Report((Kernel("callback", formula, "Python", "", 0, traffic),), 0, 0)
