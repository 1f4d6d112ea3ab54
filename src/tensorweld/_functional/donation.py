"""Handing a tensor's memory to compiled code, without harm to anything that shares it.

Tensors, lazy results, compiled closures and exported views all hold ordinary references to a
node or to its array. So reference counts tell whether a donated tensor was the only owner.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from tensorweld._core.dtypes import Array
from tensorweld._core.errors import InputError, TensorweldError
from tensorweld._graph.node import Node
from tensorweld._ops import Data, data
from tensorweld._tensor.tensor import Tensor


class Donated(Tensor):
    """What a tensor turns into when it is donated."""

    _recipient: str

    def _refuse(self, *_: object) -> NoReturn:
        raise InputError(
            f"this tensor was donated to {self._recipient}, which may have overwritten it; use "
            "that call's result instead, or donate tensor.copy()"
        )

    _node = property(_refuse, _refuse)

    def __repr__(self) -> str:
        return f"Tensor(donated to {self._recipient})"


def _references(nodes: list[Node], position: int) -> tuple[int, ...]:
    node = nodes[position]
    if not isinstance(node.op, Data) or not node.op.array.flags.writeable:
        return ()
    counts = sys.getrefcount(node), sys.getrefcount(node.op), sys.getrefcount(node.op.array)
    base = node.op.array.base
    if base is None:
        return counts
    # NumPy points a view at the array that holds the memory, not at the one that it was cut from.
    is_root = type(base) is np.ndarray and not isinstance(base.base, np.ndarray)
    return (*counts, sys.getrefcount(base)) if is_root else ()


def _unshared(make: Callable[[], Array]) -> tuple[int, ...]:
    """The counts of a sole owner. They are measured, because they differ among Pythons."""
    nodes = [data(make())]
    arrays = [nodes[0].op.array]  # type: ignore[attr-defined]  # as in a call's list of arrays
    counts = _references(nodes, 0)
    arrays.clear()
    return counts


_UNSHARED = {_unshared(lambda: np.empty(2)), _unshared(lambda: np.empty(2)[1:])}


def run_donating(
    run: Callable[[list[Array]], list[Array]],
    leaves: Sequence[Any],
    arrays: list[Array],
    donated: Sequence[int],
    overwritten: Sequence[int],
    recipient: str,
) -> list[Array]:
    """Call `run`, which writes over some of `arrays`. A refused call takes nothing away."""
    tensors: list[Tensor] = []
    nodes: list[Node] = []
    kinds: list[type[Tensor]] = []
    taken: dict[int, int] = {}
    for position in donated:
        leaf = leaves[position]
        # A weak tensor stands for a Python number, and a tensor given twice is already Donated.
        if isinstance(leaf, Tensor) and type(leaf) is not Donated and not leaf._weak:
            taken[position] = len(nodes)
            tensors.append(leaf)
            kinds.append(type(leaf))
            nodes.append(leaf._node)
            del leaf._node
            leaf._recipient, leaf.__class__ = recipient, Donated  # type: ignore[attr-defined]
    try:
        for position in overwritten:
            if position not in taken or not _owns(nodes, taken[position], arrays, position):
                arrays[position] = arrays[position].copy()
        return run(arrays)
    except (TensorweldError, MemoryError):  # both come before anything is written
        for tensor, node, kind in zip(tensors, nodes, kinds, strict=True):
            tensor.__class__ = kind
            tensor._node = node
        raise


def _owns(nodes: list[Node], index: int, arrays: list[Array], position: int) -> bool:
    same = getattr(nodes[index].op, "array", None) is arrays[position]
    return same and _references(nodes, index) in _UNSHARED
