"""Walks over a graph. None of them recurses, so depth is no limit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence

from tensorweld._graph.node import Node


def ordered(roots: Iterable[Node], stop: Container[Node] = ()) -> list[Node]:
    """Each node once, after its inputs. Nodes in `stop` are listed but not entered."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, finished = stack.pop()
        if finished:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if node not in stop:
                stack.extend((x, False) for x in reversed(node.inputs))
    return order


def use_counts(roots: Sequence[Node]) -> Counter[Node]:
    """How often each node is read. Being a root counts as a use."""
    counts = Counter(roots)
    counts.update(x for node in ordered(roots) for x in node.inputs)
    return counts


def rebuild(roots: Sequence[Node], change: Callable[[Node], Node]) -> list[Node]:
    """Apply `change` to every node from the leaves up. It sees inputs already changed."""
    new: dict[Node, Node] = {}
    for node in ordered(roots):
        new[node] = change(node.with_inputs([new[x] for x in node.inputs]))
    return [new[root] for root in roots]


def replace(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """Swap nodes for others, all at once: a replacement is not searched for more."""
    new = dict(replacements)
    for node in ordered(roots, stop=replacements):
        if node not in new:
            new[node] = node.with_inputs([new[x] for x in node.inputs])
    return [new[root] for root in roots]


def dependents(order: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """The `sources`, and the nodes of a topological `order` that are computed from them."""
    reached = set(sources)
    for node in order:
        if not reached.isdisjoint(node.inputs):
            reached.add(node)
    return reached
