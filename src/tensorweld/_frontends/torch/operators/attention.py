"""Attention, and the whole layers that torch fuses for inference."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import tensorweld as tw
from tensorweld import Tensor, nn
from tensorweld._frontends.arrays import widened
from tensorweld._frontends.sizes import fixed
from tensorweld._frontends.torch.operators.table import LackingError, operator


class _Attention:
    """Its tensors are `[batch, heads of keys, heads of queries for each, length, width]`."""

    def __init__(
        self, query: Tensor, key: Tensor, dropout: float, causal: bool, mask: Any, scale: Any
    ) -> None:
        if dropout:
            raise LackingError("with dropout")
        self._heads = key.shape[1]
        self.query, self.key = self.grouped(query), self.grouped(key)
        self.scale = 1 / math.sqrt(fixed(query.shape[-1])) if scale is None else scale
        scores = self.query @ self.key.mT * self.scale
        if mask is not None:
            scores = scores + self.grouped(tw.broadcast_to(mask, (*query.shape[:3], key.shape[2])))
        if causal:
            seen = tw.arange(query.shape[2])[:, None] >= tw.arange(key.shape[2])
            scores = tw.where(seen, scores, -math.inf)
        self.scores = scores

    def grouped(self, x: Tensor) -> Tensor:
        return widened(x).reshape(x.shape[0], self._heads, x.shape[1] // self._heads, *x.shape[2:])


@operator("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Tensor | None,
    scale: Any,
) -> tuple[Tensor, Tensor]:
    """With the logarithm of each row's total. A row that sees nothing gives zeros in both."""
    parts = _Attention(query, key, dropout, causal, attn_mask, scale)
    top = parts.scores.max(-1, keepdims=True)
    top = tw.where(top == -math.inf, 0, top)
    weights = tw.exp(parts.scores - top)
    total = weights.sum(-1, keepdims=True)
    total = tw.where(total == 0, 1, total)
    result = weights @ parts.grouped(value) / total
    logarithm = (top + tw.log(total)).reshape(query.shape[:3])
    return result.reshape(*query.shape[:3], value.shape[3]), logarithm


@operator("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_gradients(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    logarithm: Tensor,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Tensor | None,
    scale: Any,
) -> tuple[Tensor, ...]:
    parts = _Attention(query, key, dropout, causal, attn_mask, scale)
    gradient, weights = (
        parts.grouped(gradient),
        tw.exp(parts.scores - parts.grouped(logarithm)[..., None]),
    )
    expected = (gradient * parts.grouped(result)).sum(-1, keepdims=True)
    of_scores = weights * (gradient @ parts.grouped(value).mT - expected) * parts.scale
    return (
        (of_scores @ parts.key).reshape(query.shape),
        tw.einsum("bhgqk,bhgqw->bhkw", of_scores, parts.query),
        tw.einsum("bhgqk,bhgqw->bhkw", weights, gradient),
    )


@operator("_native_multi_head_attention")
def multi_head(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Any]:
    """Whatever is not 0 in the mask hides a key. A mask of kind 1 is `[batch, keys]`."""
    width, heads, weight, bias, last_weight, last_bias, mask, wanted, averaged, kind = rest
    query, key, value = (
        nn.linear(widened(x), weight[start : start + width], bias[start : start + width])
        .reshape(*x.shape[:2], heads, width // heads)
        .swapaxes(1, 2)
        for x, start in zip((query, key, value), range(0, 3 * width, width), strict=True)
    )
    scores = query @ key.mT / math.sqrt(width // heads)
    if mask is not None:
        hidden = mask[:, None, None] if kind == 1 else mask
        scores = tw.where(hidden.astype(tw.bool), -math.inf, scores)
    weights = nn.softmax(scores)
    mixed = (weights @ value).swapaxes(1, 2).reshape(query.shape[0], query.shape[2], width)
    shown = weights.mean(1) if averaged else weights
    return nn.linear(mixed, last_weight, last_bias), shown if wanted else None


@operator("_transformer_encoder_layer_fwd")
def encoder_layer(x: Tensor, *rest: Any) -> Tensor:
    *projections, smooth, norm_first, epsilon = rest[:9]
    norms, up, down, (mask, kind) = (rest[9:11], rest[11:13]), rest[13:15], rest[15:17], rest[17:]
    blocks: tuple[Callable[[Tensor], Tensor], ...] = (
        lambda x: multi_head(x, x, x, *projections, mask, False, False, kind)[0],
        lambda x: nn.linear((nn.gelu if smooth else nn.relu)(nn.linear(x, *up)), *down),
    )
    x = widened(x)
    for block, (weight, bias) in zip(blocks, norms, strict=True):
        if norm_first:
            x = x + block(nn.layer_norm(x, weight, bias, epsilon))
        else:
            x = nn.layer_norm(x + block(x), weight, bias, epsilon)
    return x
