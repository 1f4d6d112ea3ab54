"""Cut a graph at its calls and sequential primitives, which nothing is fused across."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from tensorweld import _ops as ops
from tensorweld._graph.body import Call, Result
from tensorweld._graph.node import Node
from tensorweld._graph.walk import ordered


def is_barrier(node: Node) -> bool:
    return isinstance(node.op, Call | ops.Sequential)


def unshaped(node: Node) -> Node:
    """A row-major buffer is its own reshape."""
    while isinstance(node.op, ops.Reshape):
        (node,) = node.inputs
    return node


@dataclass(eq=False)
class Stretch:
    """It `reads` some stored values and `stores` others. A `barrier` follows all but the last."""

    barrier: Node | None
    reads: list[Node] = field(default_factory=list)
    stores: dict[Node, None] = field(default_factory=dict)


def is_passed_on(node: Node) -> bool:
    """The rest cost next to nothing, and may be far larger than what they are made from."""
    kinds = ops.View | ops.Piecewise | ops.Gather | ops.Identity | ops.Bitcast | ops.Comparison
    return bool(node.inputs) and not isinstance(node.op, kinds)


def _values(node: Node) -> list[Node]:
    """A call that is no barrier makes all its results at once."""
    if isinstance(node.op, Call):
        return [Result(position, x)(node) for position, x in enumerate(node.op.results)]
    return [node]


class _Stored:
    """The nodes that a stretch may read, and so need not compute."""

    def __init__(self, given: Collection[Node], barriers: Collection[Node]) -> None:
        self.given, self.barriers, self.makers = given, barriers, dict[Node, Stretch]()

    def __contains__(self, node: object) -> bool:
        assert isinstance(node, Node)
        is_made = (node.inputs[0] if isinstance(node.op, Result) else node) in self.barriers
        return is_made or node in self.given or node in self.makers


def stretches(
    outputs: Sequence[Node],
    given: Collection[Node],
    cuts: Callable[[Node], bool] = is_barrier,
    holder: Callable[[Node], Node] = unshaped,
) -> list[Stretch]:
    """Each node is computed as late as possible. The last stretch is left to store the outputs.

    `cuts` picks the barriers, and `holder` gives the node whose memory holds another's value.
    """
    barriers = dict.fromkeys(filter(cuts, ordered(outputs)))
    stored, found = _Stored(given, barriers), [*map(Stretch, barriers), Stretch(None)]
    for stretch in found:
        roots = list(map(holder, stretch.barrier.inputs if stretch.barrier else outputs))
        computed = [x for x in roots if x not in stored]
        order = ordered(computed, stop=stored)
        stretch.reads = [x for x in order if x in stored]
        for node in (x for x in (*stretch.reads, *roots) if x in stored.makers):
            stored.makers[node].stores[node] = None
        stretch.stores = dict.fromkeys(computed)
        made = [y for x in order if x not in stored for y in _values(x) if is_passed_on(y)]
        stored.makers |= dict.fromkeys(made, stretch)
    return found
