"""Handing a tensor's memory to compiled code, without harm to anything that shares it.

Tensors, lazy results, compiled closures and exported views all hold ordinary references to a
node or to its array. So reference counts tell whether a donated tensor was the only owner.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from sys import getrefcount
from typing import Any, NoReturn, TypeVar

import numpy as np

from tensorweld._core.dtypes import Array
from tensorweld._core.errors import InputError, TensorweldError
from tensorweld._core.overwrites import BEGUN, begun_since
from tensorweld._graph.node import Node
from tensorweld._ops import Data, data
from tensorweld._ops.leaves import Resident, stored_as
from tensorweld._runtime.memory import duplicate, placed
from tensorweld._tensor.tensor import Tensor

_T = TypeVar("_T")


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


def _references(
    taken: Mapping[int, tuple[Any, Any, Node]], arrays: Sequence[Array], position: int
) -> tuple[int, ...]:
    """It fetches what it counts. An argument's count is higher under torch's hook on frames."""
    node, array = taken[position][2], arrays[position]
    op = node.op
    if type(op) is Resident and op.held is array:
        return getrefcount(node), getrefcount(op), getrefcount(array)
    if type(op) is not Data or op.array is not array or not array.flags.writeable:
        return ()
    counts, base = (getrefcount(node), getrefcount(op), getrefcount(array)), array.base
    if base is None:
        return counts
    # NumPy points a view at the array that holds the memory, not at the one that it was cut from.
    is_root = type(base) is np.ndarray and not isinstance(base.base, np.ndarray)
    return (*counts, getrefcount(base)) if is_root else ()


def _unshared(make: Callable[[], Array]) -> tuple[int, ...]:
    """The counts of a sole owner, held as in `run_donating`. They differ among Pythons."""
    arrays = [make()]
    taken = {0: (None, None, data(arrays[0]))}
    return _references(taken, arrays, 0)


_UNSHARED = {_unshared(lambda: np.empty(2)), _unshared(lambda: np.empty(2)[1:])}


def run_donating(
    run: Callable[[list[Array]], _T],
    leaves: Sequence[Any],
    arrays: list[Array],
    donated: Sequence[int],
    overwritten: Sequence[int],
    recipient: str,
    updated: Container[int],
) -> _T:
    """Call `run`, which writes over some of `arrays`. A refused call takes nothing away.

    Nor does an interrupted one, whose results are lost. If it came too late to stop `run`, the
    tensors that were `updated` hold their next values, and other overwritten ones stay donated.
    """
    taken: dict[int, tuple[Any, type, Node]] = {}
    begun = BEGUN[0]
    try:
        for i in donated:
            leaf = leaves[i]
            # A weak tensor stands for a Python number, and a tensor given twice is already Donated.
            if isinstance(leaf, Tensor) and type(leaf) is not Donated and not leaf._weak:
                taken[i] = leaf, type(leaf), leaf._node
                del leaf._node
                leaf._recipient, leaf.__class__ = recipient, Donated  # type: ignore[attr-defined]
        for i in overwritten:
            if i not in taken or _references(taken, arrays, i) not in _UNSHARED:
                arrays[i] = duplicate(arrays[i])
        return run(arrays)
    except BaseException as error:
        # Our own errors come before anything is written.
        late = begun_since(begun) and not isinstance(error, TensorweldError)
        changed = set(overwritten) if late else set()
        for i, (tensor, kind, node) in taken.items():
            if i in changed:
                node = stored_as(node.type, node.device, placed(arrays[i], node.device))
            if i not in changed or i in updated:
                tensor.__class__ = kind
                tensor._node = node
        raise
