"""Round a module's weights to a few bits."""

from __future__ import annotations

from functools import partial
from typing import Any, TypeVar

from tensorweld._core import dtypes
from tensorweld._core.errors import InputError, ShapeError
from tensorweld._functional import trees
from tensorweld._functional.jit import jit
from tensorweld._tensor import elementwise, statistics
from tensorweld._tensor.tensor import Tensor
from tensorweld.nn._blocks import BlockMatrix, _in_blocks
from tensorweld.nn._dense import Linear, flatten
from tensorweld.nn._module import Module

_Tree = TypeVar("_Tree")

_BITS = {"int8": 8, "int4": 4}
_BLOCK = 32


def quantise(module: _Tree, kind: str) -> _Tree:
    """A copy of `module` in which each `Linear` has a `BlockMatrix` of "int8" or "int4".

    Each block of 32 weights gets a bfloat16 scale. Layers that are quantised already stay so.
    """
    if not isinstance(kind, str) or kind not in _BITS:
        raise InputError(f"quantise: the kind must be 'int8' or 'int4', not {kind!r}")
    leaves, layout = trees.flatten(module)
    copy: _Tree = trees.unflatten(layout, leaves)
    roots = trees.flatten(copy, lambda x: isinstance(x, Module))[0]
    parts = (part for root in roots if isinstance(root, Module) for part in root.modules())
    layers: list[Any] = [part for part in parts if isinstance(part, Linear)]
    if not layers:
        raise InputError(f"quantise: this {type(module).__name__} holds no nn.Linear")
    for layer in layers:
        if not isinstance(layer.weight, BlockMatrix):
            layer.weight = _rounded(layer.weight, _BITS[kind])
    return copy


@partial(jit, static_argnames="bits")
def _rounded(weight: Tensor, bits: int) -> BlockMatrix:
    """A block's largest weight becomes the lowest integer, which has no positive twin."""
    if weight.ndim != 2:
        raise ShapeError(
            f"quantise: a weight must be [outputs, inputs], not {list(weight.shape)}; for a stack "
            "of layers, use vmap"
        )
    blocks, zero = _in_blocks(weight.astype(dtypes.float32), _BLOCK), 1 << bits - 1
    high, low = statistics.max(blocks, axis=-1), statistics.min(blocks, axis=-1)
    scales = (elementwise.where(high > -low, high, low) / -zero).astype(dtypes.bfloat16)
    whole = elementwise.round(blocks / scales.astype(dtypes.float32)[..., None]) + zero
    integers = elementwise.minimum(whole, 2 * zero - 1).astype(dtypes.uint8)
    return BlockMatrix(flatten(integers)[:, : weight.shape[1]], scales, bits, zero)
