"""What every transform does on the way into a function and out of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorweld._core.errors import DTypeError, ShapeError
from tensorweld._core.index import Index
from tensorweld._functional import trees
from tensorweld._graph.node import Node
from tensorweld._ops import Size, cast
from tensorweld._tensor.creation import asarray
from tensorweld._tensor.tensor import Tensor
from tensorweld._tensor.tracing import Trace


def is_array(leaf: Any) -> bool:
    kinds = Tensor | np.ndarray | np.generic | bool | int | float | Index
    return isinstance(leaf, kinds) or hasattr(leaf, "__dlpack__")


def as_tensor(leaf: Any, subject: str, advice: str = "") -> Tensor:
    """A leaf as a tensor. A Python number goes on taking the dtype of the tensors that it meets."""
    if isinstance(leaf, Tensor):
        return leaf
    if isinstance(leaf, Index):
        return Tensor(Size(leaf)(), weak=True)
    if not is_array(leaf):
        raise DTypeError(f"{subject} is a {type(leaf).__name__}, not a tensor or a number{advice}")
    weak = isinstance(leaf, int | float) and not isinstance(leaf, bool | np.generic)
    return Tensor(asarray(np.asarray(leaf) if weak else leaf)._node, weak)


class Flat(NamedTuple):
    """A tree of tensors, taken apart."""

    nodes: list[Node]
    weak: list[bool]
    layout: trees.Layout
    titles: list[str]

    @classmethod
    def of(cls, tree: Any, root: str, context: str, advice: str = "") -> Flat:
        leaves, layout = trees.flatten(tree)
        titles = trees.titles(layout, root)
        pairs = zip(leaves, titles, strict=True)
        tensors = [as_tensor(leaf, f"{context}: {title}", advice) for leaf, title in pairs]
        return cls([x._node for x in tensors], [x._weak for x in tensors], layout, titles)

    @classmethod
    def joined(cls, parts: Sequence[Flat]) -> Flat:
        """The tuple of these trees."""
        return cls(
            [node for part in parts for node in part.nodes],
            [weak for part in parts for weak in part.weak],
            (tuple, None, tuple(part.layout for part in parts)),
            [title for part in parts for title in part.titles],
        )

    def tree(self, nodes: Sequence[Node] | None = None) -> Any:
        """The tree again, or one like it that holds `nodes`."""
        pairs = zip(self.nodes if nodes is None else nodes, self.weak, strict=True)
        return trees.unflatten(self.layout, [Tensor(x, weak and not x.rank) for x, weak in pairs])

    def parameters(self, trace: Trace) -> list[Node]:
        """Fresh stand-ins for the leaves, whose values can still be read."""
        pairs = zip(self.nodes, self.titles, strict=True)
        return [trace.parameter(title, x.type, x.device, x) for x, title in pairs]

    def partners(self, tree: Any, subject: str) -> list[Node | None]:
        """The leaves of a tree of tangents or cotangents, each checked against its primal."""
        leaves = trees.matching(self.layout, tree, subject)
        return [
            None if leaf is None else partner(leaf, x, f"{subject} for {title}")
            for leaf, x, title in zip(leaves, self.nodes, self.titles, strict=True)
        ]


def partner(leaf: Any, primal: Node, subject: str) -> Node:
    tensor = as_tensor(leaf, subject)
    node = cast(tensor._node, primal.dtype) if tensor._weak else tensor._node
    if node.type != primal.type:
        error = ShapeError if node.shape != primal.shape else DTypeError
        raise error(f"{subject} must be {primal.type}, not {node.type}")
    return node
