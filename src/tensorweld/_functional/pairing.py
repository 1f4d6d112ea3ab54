"""Which donated argument each result overwrites, and whether it is that argument's next value."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorweld._graph.node import Node, Type
from tensorweld._graph.walk import ordered


class Leaf(NamedTuple):
    """Of a donated argument."""

    position: int  # among the leaves of all arguments
    node: Node
    argument: str
    path: str  # within that argument


class Pairing(NamedTuple):
    overwritten: dict[int, int]  # for a result's position, a leaf's
    updated: frozenset[int]  # the leaves whose result is their next value, beyond doubt


def pair(outputs: Sequence[Node], titles: Sequence[str], leaves: Sequence[Leaf]) -> Pairing:
    """State comes out in the tree that it went in as. What is left is paired by type and order."""
    unchanged = {leaf.node: leaf.position for leaf in leaves}
    pairs = {j: unchanged.pop(y) for j, y in enumerate(outputs) if y in unchanged}
    for j, leaf in (mirrored := dict(_mirrored(outputs, titles, leaves))).items():
        if j not in pairs and leaf.node in unchanged:
            pairs[j] = unchanged.pop(leaf.node)
    updated = frozenset(x.position for j, x in mirrored.items() if pairs.get(j) == x.position)
    spare: dict[Type, list[int]] = defaultdict(list)
    for x, i in reversed(unchanged.items()):
        spare[x.type].append(i)
    for j, y in enumerate(outputs):
        if j not in pairs and spare[y.type]:
            pairs[j] = spare[y.type].pop()
    return Pairing(pairs, updated)


def _mirrored(
    outputs: Sequence[Node], titles: Sequence[str], leaves: Sequence[Leaf]
) -> Iterator[tuple[int, Leaf]]:
    """The results that stand in a tree just like an argument's, as often as such arguments do."""
    alike: dict[tuple[tuple[str, Type], ...], list[list[Leaf]]] = defaultdict(list)
    for _, found in itertools.groupby(leaves, lambda leaf: leaf.argument):
        tree = list(found)
        alike[tuple((leaf.path, leaf.node.type) for leaf in tree)].append(tree)
    free = set(range(len(outputs)))

    def fits(start: int, shape: Sequence[tuple[str, Type]]) -> bool:
        root = titles[start].removesuffix(shape[0][0])
        return all(
            j in free and titles[j] == root + path and outputs[j].type == type_
            for j, (path, type_) in enumerate(shape, start)
        )

    for shape in sorted(alike, key=len, reverse=True):  # a large tree may hold one like a small one
        trees, starts = alike[shape], [j for j in sorted(free) if fits(j, shape)]
        if len(starts) != len(trees):
            continue
        pairs = [x for j, tree in zip(starts, trees, strict=True) for x in enumerate(tree, j)]
        # Nothing but their order tells like trees apart, and a bare tensor's tree tells nothing.
        if (len(trees) == 1 and shape[0][0]) or _are_nearest(outputs, pairs):
            free.difference_update(j for j, _ in pairs)
            yield from pairs


def _are_nearest(outputs: Sequence[Node], pairs: Sequence[tuple[int, Leaf]]) -> bool:
    """Whether each leaf is the nearest in its result's making, as in `weight - rate * momentum`."""
    nearest = {leaf.node: (0, leaf.position) for _, leaf in pairs}
    for node in ordered(outputs[j] for j, _ in pairs):
        if found := [nearest[x] for x in node.inputs if x in nearest and x.shape == node.shape]:
            nearest[node] = min(found)[0] + 1, min(found)[1]
    return all(nearest.get(outputs[j], (0, None))[1] == leaf.position for j, leaf in pairs)
