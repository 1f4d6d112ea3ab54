"""Sliding windows, from which any convolution or pooling can be composed."""

from __future__ import annotations

from tensorweld import _ops as ops
from tensorweld._core.errors import ShapeError
from tensorweld._tensor.operands import Operand, node_of
from tensorweld._tensor.tensor import Tensor
from tensorweld.nn._convolution import Sizes
from tensorweld.nn._parameters import per_axis


def windows(x: Operand, size: Sizes, stride: Sizes = 1, dilation: Sizes = 1) -> Tensor:
    """A view of every window of the last axes, as many as `size` has.

    Those axes come to count windows, and the axes within a window follow them.
    """
    node, count = node_of(x), len(size) if isinstance(size, list | tuple) else 1
    if node.rank < count:
        raise ShapeError(f"windows: a size of {size} needs {count} or more axes, not {node.type}")
    settings = {"size": size, "stride": stride, "dilation": dilation}
    sizes, strides, dilations = (per_axis("windows", *x, count) for x in settings.items())
    axes = tuple(range(node.rank - count, node.rank))
    return Tensor(ops.Windows(axes, sizes, strides, dilations)(node))
