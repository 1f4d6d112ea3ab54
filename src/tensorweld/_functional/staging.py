"""Tracing a function for `jit`: from argument types to an executable."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tensorweld._core.errors import DeviceError
from tensorweld._functional import trees
from tensorweld._functional.boundary import Flat
from tensorweld._functional.pairing import Leaf, pair
from tensorweld._graph import walk
from tensorweld._graph.body import Call
from tensorweld._graph.node import CLOCK, Node, Type
from tensorweld._ops import View, data
from tensorweld._runtime.executable import Executable, Options
from tensorweld._tensor.evaluation import settle
from tensorweld._tensor.operands import Lazy
from tensorweld._tensor.tensor import Tensor
from tensorweld._tensor.tracing import Trace, parameters, refuse_leaked


class Argument(NamedTuple):
    """All that compiled code depends on in one leaf of the arguments."""

    title: str
    type: Type
    weak: bool
    donated: bool
    root: str  # the title of the whole argument


@dataclass(frozen=True)
class Staged:
    executable: Executable
    layout: trees.Layout
    titles: list[str]
    weak: list[bool]
    devices: list[str | None]
    overwritten: tuple[int, ...]  # the leaves whose arrays receive results
    updated: frozenset[int]  # and those of them whose result is their next value
    rules: list[str]  # those that fired before differentiation


def stage(
    trace: Trace,
    fun: Callable[[list[Any]], Any],
    arguments: Sequence[Argument],
    options: Options,
    device: str | None,
    forced: bool,
) -> Staged | None:
    """Trace `fun` of the leaves. None means that it closes over somebody else's parameters.

    `device` is where the arguments are, or if `forced`, where the function runs regardless.
    """
    inputs = [trace.parameter(x.title, x.type, None if forced else device) for x in arguments]
    start = next(CLOCK)
    with trace:
        result = fun([Tensor(node, x.weak) for node, x in zip(inputs, arguments, strict=True)])
        outputs = Flat.of(result, "result", str(trace), "; compiled code can only return those")
        free = parameters(outputs.nodes)
        refuse_leaked(free)
    if not set(free) <= set(inputs):
        return None
    nodes = _with_closures_evaluated(outputs.nodes, start)
    devices = [device if forced else y.device or device for y in nodes]
    options = replace(options, device=device or next(filter(None, devices), options.device))
    leaves = [
        Leaf(i, inputs[i], x.root, x.title.removeprefix(x.root))
        for i, x in enumerate(arguments)
        if x.donated
    ]
    donations, updated = pair(nodes, outputs.titles, leaves)
    return Staged(
        Executable(inputs, nodes, options, donations),
        outputs.layout,
        outputs.titles,
        outputs.weak,
        devices,
        tuple(donations.values()),
        updated,
        trace.rules,
    )


def common_device(devices: Sequence[str | None], subject: str) -> str | None:
    named = sorted(set(filter(None, devices)))
    if len(named) > 1:
        raise DeviceError(
            f"{subject}: the arguments are on {' and '.join(named)}; move them with to_device, "
            "or give jit a device"
        )
    return named[0] if named else None


def _with_closures_evaluated(outputs: Sequence[Node], start: int) -> list[Node]:
    """Compute the lazy tensors that the function closed over now, and not on every call."""
    order = walk.ordered(outputs)
    old = {x for x in order if x.requested < start and x.inputs}
    old = {x for x in old if not isinstance(x.op, View | Call)}
    captured = [x for x in walk.ordered(outputs, stop=old) if x in old]
    arrays = settle([Lazy(x) for x in captured])
    stored = {x: data(array, x.device) for x, array in zip(captured, arrays, strict=True)}
    return walk.replace(outputs, stored)
