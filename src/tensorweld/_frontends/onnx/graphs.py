"""A model's graph in our own terms, and running it on tensors."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import tensorweld as tw
from tensorweld import Tensor
from tensorweld._frontends import values
from tensorweld._frontends.sizes import Dim

# The values that are still needed, in each graph that is being run, from the outermost in.
_ALIVE: ContextVar[tuple[Mapping[str, Any], ...]] = ContextVar("alive", default=())


class Step(NamedTuple):
    """A node. An absent input or output is named "". It also reads what its graphs `capture`."""

    title: str
    function: Callable[..., Any]
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Any]
    captured: Sequence[str] = ()

    @property
    def read(self) -> list[str]:
        return [name for name in (*self.inputs, *self.captured) if name]


@dataclass(frozen=True)
class Graph:
    inputs: Sequence[str]
    outputs: Sequence[str]
    constants: Mapping[str, Tensor]
    steps: Sequence[Step]  # each after those that it reads

    @property
    def captured(self) -> list[str]:
        """What it reads of the graphs around it."""
        own = {*self.inputs, *self.constants, *(name for x in self.steps for name in x.outputs)}
        read = [*(name for step in self.steps for name in step.read), *self.outputs]
        return [name for name in dict.fromkeys(read) if name not in own]

    def run(self, given: Mapping[str, Any], outputs: Sequence[str] | None = None) -> list[Any]:
        outputs = self.outputs if outputs is None else outputs
        uses, steps = Counter(outputs), []
        for step in reversed(self.steps):
            if any(uses[name] for name in step.outputs if name):
                steps.append(step)
                uses.update(step.read)
        made: dict[str, Any] = {}
        scope = ChainMap(made, dict(given), dict(self.constants))
        token = _ALIVE.set((*_ALIVE.get(), made))
        try:
            for step in reversed(steps):
                results = zip(step.outputs, _applied(step, scope), strict=False)
                made.update((name, x) for name, x in results if uses[name])
                uses.subtract(step.read)
                for name in (name for name in step.read if not uses[name]):
                    made.pop(name, None)
        finally:
            _ALIVE.reset(token)
        return [scope[name] for name in outputs]


@dataclass(frozen=True)
class Body:
    """A node's own graph, with what it has captured."""

    graph: Graph
    around: Mapping[str, Any]

    def __call__(self, *inputs: Any) -> list[Any]:
        if len(inputs) != len(self.graph.inputs):
            raise tw.GraphError(
                f"its graph takes {len(self.graph.inputs)} inputs, not {len(inputs)}"
            )
        return self.graph.run({**self.around, **dict(zip(self.graph.inputs, inputs, strict=True))})


def _applied(step: Step, scope: MutableMapping[str, Any]) -> Sequence[Any]:
    """An operator gives one value, or a tuple of them. A list is a sequence, and so one value."""
    attributes = {
        name: Body(x, {each: scope[each] for each in x.captured}) if isinstance(x, Graph) else x
        for name, x in step.attributes.items()
    }
    try:
        result = step.function(
            *(scope[name] if name else None for name in step.inputs), **attributes
        )
    except tw.TensorweldError as error:
        error.args = (f"{step.title}: {error}",)
        raise
    results = result if isinstance(result, tuple) else (result,)
    if any(step.outputs[len(results) :]):
        raise tw.GraphError(f"{step.title} has {len(results)} outputs, not {len(step.outputs)}")
    return results


def _needed(x: Tensor) -> np.ndarray:
    if (array := values.at_hand(x)) is not None:
        return array
    if not values.is_traced(x):  # all at once, or what they share would be computed for each
        alive = tw.tree.leaves([*_ALIVE.get()])
        tw.eval(x, *(y for y in alive if not values.is_traced(y) and values.at_hand(y) is None))
    return values.computed(x)


def value(x: Tensor | Any) -> np.ndarray:
    """What an operator must know while it is translated. Older ones have it as an attribute."""
    return values.numbers(_needed(x), x.dtype) if isinstance(x, Tensor) else np.asarray(x)


def integers(x: Tensor | Sequence[int] | int) -> list[int]:
    return [int(each) for each in value(x).flat]


def dimensions(x: Tensor | Sequence[int] | int) -> list[Dim]:
    """`integers` that may be run-time sizes."""
    found: list[Dim] = (_needed(x) if isinstance(x, Tensor) else np.asarray(x)).ravel().tolist()
    return found
