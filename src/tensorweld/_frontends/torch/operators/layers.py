"""Products and group normalisation."""

from __future__ import annotations

from typing import Any

import tensorweld as tw
from tensorweld import Tensor
from tensorweld._frontends.arrays import along, widened
from tensorweld._frontends.torch.operators.elementwise import promoted
from tensorweld._frontends.torch.operators.table import operator


@operator("mm bmm mv dot")
def product(x: Tensor, y: Tensor) -> Tensor:
    return x @ y


@operator("_int_mm")
def integer_product(x: Tensor, y: Tensor) -> Tensor:
    return tw.matmul(x, y, dtype=tw.int32)


@operator("addmm baddbmm")
def affine(bias: Tensor, x: Tensor, y: Tensor, *, beta: Any, alpha: Any) -> Tensor:
    result = tw.matmul(x, y, dtype=widened(x).dtype)
    result = result if alpha == 1 else result * promoted(alpha, x.dtype)
    if beta == 0:  # even a NaN in the bias is then ignored
        return result
    return result + (bias if beta == 1 else bias * promoted(beta, x.dtype))


@operator("native_group_norm")
def group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *settings: Any
) -> tuple[Tensor, ...]:
    """torch's decomposition goes by strides."""
    batch, channels, area, groups, epsilon = settings
    rows = widened(x).reshape(batch, groups, channels // groups * area)
    mean = rows.mean(-1, keepdims=True)
    inverse = tw.rsqrt(tw.square(rows - mean).mean(-1, keepdims=True) + epsilon)
    y = ((rows - mean) * inverse).reshape(x.shape)
    y = y if weight is None else y * along(weight, 1, x.ndim)
    return y if bias is None else y + along(bias, 1, x.ndim), mean[..., 0], inverse[..., 0]
