"""Convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import tensorweld as tw
from tensorweld import Tensor
from tensorweld._frontends import sliding
from tensorweld._frontends.arrays import widened
from tensorweld._frontends.onnx.graphs import dimensions, integers
from tensorweld._frontends.onnx.operators.table import operator
from tensorweld._frontends.sizes import Dim, greatest
from tensorweld._frontends.sliding import Sliding

Automatic = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""]
Numbers = list[int] | None


def _halves(total: Dim, auto_pad: str) -> tuple[Dim, Dim]:
    less, more = total // 2, total - total // 2
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def _sliding(
    image: Sequence[Dim],
    sizes: Sequence[int],
    strides: Numbers,
    dilations: Numbers,
    pads: Numbers,
    auto_pad: str,
) -> Sliding:
    count = len(image)
    pads = pads if pads and auto_pad != "VALID" else [0] * 2 * count
    margins = [*zip(pads[:count], pads[count:], strict=False)]
    given = Sliding(sizes, strides or [1] * count, dilations or [1] * count, margins)
    if len(pads) != 2 * count or any(len(x) != count or min(x, default=0) < 1 for x in given[:3]):
        raise tw.ShapeError(f"{given} does not suit an image of shape {tuple(image)}")
    if not auto_pad.startswith("SAME"):
        return given
    totals = [
        greatest((size - 1) // stride * stride + span - size, 0)
        for size, stride, span in zip(image, given.strides, given.spans, strict=True)
    ]
    return given._replace(margins=[_halves(total, auto_pad) for total in totals])


@operator("Conv")
def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int,
    auto_pad: Automatic,
    pads: Numbers = None,
    strides: Numbers = None,
    dilations: Numbers = None,
    kernel_shape: Numbers = None,
) -> Tensor:
    windows = _sliding(x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad)
    return sliding.with_bias(sliding.convolved(x, weight, windows, group), bias)


@operator("ConvTranspose")
def spread(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int,
    auto_pad: Automatic,
    pads: Numbers = None,
    strides: Numbers = None,
    dilations: Numbers = None,
    kernel_shape: Numbers = None,
    output_padding: Numbers = None,
    output_shape: Numbers = None,
) -> Tensor:
    explicit = "VALID" if auto_pad == "VALID" else "NOTSET"
    windows = _sliding(x.shape[2:], weight.shape[2:], strides, dilations, pads, explicit)
    margins, image = [*windows.margins], []
    for n, (size, stride, span) in enumerate(
        zip(x.shape[2:], windows.strides, windows.spans, strict=True)
    ):
        covered = (size - 1) * stride + span + (output_padding[n] if output_padding else 0)
        if output_shape:
            wanted = output_shape[n - len(margins)]
            before, _ = _halves(greatest(covered - wanted, 0), auto_pad)
            margins[n] = before, covered - wanted - before
        elif auto_pad.startswith("SAME"):
            margins[n] = _halves(greatest(covered - size * stride, 0), auto_pad)
        image.append(covered - sum(margins[n]))
    y = sliding.spread(x, weight, windows._replace(margins=margins), group, image)
    return sliding.with_bias(y, bias)


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: Automatic,
    pads: Numbers = None,
    strides: Numbers = None,
    dilations: Numbers = None,
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> tuple[Tensor, Tensor]:
    windows = _sliding(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    top, places = sliding.max_pooled(x, windows.rounded_up(x.shape) if ceil_mode else windows)
    if storage_order:
        image = x.shape[2:]
        rows = [places // math.prod(image[n + 1 :]) % image[n] for n in range(len(image))]
        places = sum((row * math.prod(image[:n]) for n, row in enumerate(rows[1:], 1)), rows[0])
    images = tw.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(kernel_shape))
    return top, places + images * math.prod(x.shape[2:])


def _disputed(settings: Mapping[str, Any]) -> str:
    """The standard's tests count what sticks out of the padding here, and onnxruntime does not."""
    is_dilated = max(settings.get("dilations") or [1]) > 1
    is_disputed = is_dilated and settings.get("ceil_mode") and settings["count_include_pad"]
    return "dilations, ceil_mode and count_include_pad together" if is_disputed else ""


@operator("AveragePool", refusal=_disputed)
def average_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: Automatic,
    count_include_pad: int,
    pads: Numbers = None,
    strides: Numbers = None,
    dilations: Numbers = None,
    ceil_mode: int = 0,
) -> Tensor:
    windows = _sliding(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    counted = windows.margins if count_include_pad else [(0, 0)] * len(kernel_shape)
    return sliding.mean_pooled(x, windows.rounded_up(x.shape) if ceil_mode else windows, counted)


@operator("LpPool")
def norm_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: Automatic,
    p: int,
    pads: Numbers = None,
    strides: Numbers = None,
    dilations: Numbers = None,
    ceil_mode: int = 0,
) -> Tensor:
    windows = _sliding(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    windows = windows.rounded_up(x.shape) if ceil_mode else windows
    return (windows.windows(abs(widened(x)) ** p).sum(windows.within) ** (1 / p)).astype(x.dtype)


@operator("GlobalAveragePool")
def global_average(x: Tensor) -> Tensor:
    return x.mean(tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalMaxPool")
def global_max(x: Tensor) -> Tensor:
    return x.max(tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalLpPool")
def global_norm(x: Tensor, *, p: int) -> Tensor:
    total = (abs(widened(x)) ** p).sum(tuple(range(2, x.ndim)), keepdims=True)
    return (total ** (1 / p)).astype(x.dtype)


@operator("Col2Im")
def columns_to_image(
    x: Tensor,
    shape: Tensor,
    block: Tensor,
    *,
    pads: Numbers = None,
    strides: Numbers = None,
    dilations: Numbers = None,
) -> Tensor:
    image, sizes = dimensions(shape), integers(block)
    windows = _sliding(image, sizes, strides, dilations, pads, "NOTSET")
    return windows.folded_columns(x, image)
