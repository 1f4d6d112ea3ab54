"""`eval`, over the same nested containers that the transforms take."""

from __future__ import annotations

from typing import Any

from tensorweld._functional.trees import flatten
from tensorweld._ops import Data
from tensorweld._tensor.evaluation import settle
from tensorweld._tensor.tensor import Tensor


def eval(*tensors: Any) -> Any:
    """Compute tensors now, in one program, and free their history.

    They may be nested in lists, tuples, dicts, dataclasses and modules. Returns its argument, or
    a tuple of several.
    """
    if len(tensors) == 1 and type(tensors[0]) is Tensor:
        if type(tensors[0]._node.op) is not Data:
            settle(tensors)
        return tensors[0]
    settle([leaf for leaf in flatten(tensors)[0] if isinstance(leaf, Tensor)])
    return tensors[0] if len(tensors) == 1 else tensors
