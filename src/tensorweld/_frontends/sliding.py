"""Convolution and pooling over any number of axes, which follow a batch axis and channels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import tensorweld as tw
from tensorweld import Tensor, nn
from tensorweld._frontends.arrays import along, extreme, is_float, padded, transposed, widened
from tensorweld._frontends.sizes import Dim, at_least, greatest

_PLACES, _WITHIN = "abcdef", "uvwxyz"


class Sliding(NamedTuple):
    sizes: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    margins: Sequence[tuple[Dim, Dim]]

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * gap + 1 for size, gap in zip(self.sizes, self.dilations, strict=True)]

    @property
    def within(self) -> tuple[int, ...]:
        """The axes inside a window."""
        return tuple(range(-len(self.sizes), 0))

    def windows(self, x: Tensor, filler: float = 0) -> Tensor:
        x = padded(x, self.margins, value=filler)
        return nn.windows(x, tuple(self.sizes), tuple(self.strides), tuple(self.dilations))

    def rounded_up(self, shape: Sequence[Dim]) -> Sliding:
        """With room for a last window that sticks out, unless it would start in the padding."""
        margins = []
        for size, span, stride, (before, after) in zip(
            shape[-len(self.sizes) :], self.spans, self.strides, self.margins, strict=True
        ):
            last = (size + before + after - span + stride - 1) // stride * stride
            last = last - stride if at_least(last, size + before) else last
            margins.append((before, last + span - size - before))
        return self._replace(margins=margins)

    def folded(self, windows: Tensor, shape: Sequence[Dim]) -> Tensor:
        """The `windows` added up where they came from."""
        return transposed(self.windows, shape, windows)

    def columns(self, x: Tensor) -> Tensor:
        """`[batch, channels × window, windows]`."""
        windows, count = self.windows(x), len(self.sizes)
        windows = tw.moveaxis(windows, self.within, range(2, 2 + count))
        return windows.reshape(
            x.shape[0], x.shape[1] * math.prod(self.sizes), math.prod(windows.shape[-count:])
        )

    def folded_columns(self, columns: Tensor, image: Sequence[Dim]) -> Tensor:
        shape = columns.shape[0], columns.shape[1] // math.prod(self.sizes), *image
        return transposed(self.columns, shape, columns)


def convolved(x: Tensor, weight: Tensor, sliding: Sliding, groups: int) -> Tensor:
    """The weight is `[outputs, inputs / groups, *size]`."""
    (batch, channels, *image), count = x.shape, len(sliding.sizes)
    if (
        weight.ndim != x.ndim
        or channels != weight.shape[1] * groups
        or weight.shape[0] % groups != 0
    ):
        raise tw.ShapeError(
            f"a weight of shape {weight.shape} in {groups} groups does not fit an input {x.shape}"
        )
    places, within, group = _PLACES[:count], _WITHIN[:count], "g" * (groups > 1)
    if group:
        x = x.reshape(batch, groups, channels // groups, *image)
        weight = weight.reshape(groups, weight.shape[0] // groups, *weight.shape[1:])
    formula = f"n{group}i{places}{within},{group}oi{within}->n{group}o{places}"
    y = tw.einsum(formula, sliding.windows(x), weight)
    return y.reshape(batch, math.prod(y.shape[1:-count]), *y.shape[-count:])


def spread(
    y: Tensor, weight: Tensor, sliding: Sliding, groups: int, image: Sequence[Dim]
) -> Tensor:
    """The transpose of `convolved`, of inputs whose last axes are `image`."""
    # The image may have room for more windows than `y` has.
    margins = [
        (before, (count - 1) * stride + span - before - size)
        for count, stride, span, size, (before, _) in zip(
            y.shape[2:], sliding.strides, sliding.spans, image, sliding.margins, strict=True
        )
    ]
    exact, shape = sliding._replace(margins=margins), (y.shape[0], weight.shape[1] * groups, *image)
    return transposed(lambda x: convolved(x, weight, exact, groups), shape, y)


def with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + along(bias, 1, y.ndim)


def _places(image: Sequence[Dim], sliding: Sliding) -> Tensor:
    """Where in the image each element of each window stands."""
    count = math.prod(image)
    numbers = tw.arange(count, dtype=tw.int64 if at_least(count, 2**31 - 1) else tw.int32)
    return sliding.windows(numbers.reshape(image), extreme(numbers.dtype, lowest=False))


def max_pooled(x: Tensor, sliding: Sliding) -> tuple[Tensor, Tensor]:
    """The maxima, and where in its image the first of each stands."""
    windows, count = sliding.windows(x, extreme(x.dtype, lowest=True)), len(sliding.sizes)
    top = windows.max(sliding.within, keepdims=True)
    places = _places(x.shape[-count:], sliding)
    chosen = (windows == top) | tw.isnan(windows) if is_float(x.dtype) else windows == top
    first = tw.where(chosen, places, extreme(places.dtype, lowest=False)).min(sliding.within)
    return top.reshape(first.shape), first.astype(tw.int64)


def unpooled(y: Tensor, chosen: Tensor, sliding: Sliding, shape: Sequence[Dim]) -> Tensor:
    """Each element of `y` added where `max_pooled` has `chosen`."""
    count = len(sliding.sizes)
    places, inner = _places(shape[-count:], sliding), (..., *[None] * count)
    return sliding.folded(
        tw.where(places == chosen.astype(places.dtype)[inner], y[inner], 0), shape
    )


def mean_pooled(x: Tensor, sliding: Sliding, counted: Sequence[tuple[Dim, Dim]]) -> Tensor:
    """Of the padding, so much is `counted` among the terms."""
    wide, count = widened(x), len(sliding.sizes)
    terms = tw.asarray(1, dtype=wide.dtype)
    for axis, (before, after) in enumerate(counted):
        (head, tail), size = sliding.margins[axis], x.shape[axis - count]
        if at_least(before, head) and at_least(after, tail):
            terms = terms * sliding.sizes[axis]
        else:
            steps = [sliding.sizes[axis]], [sliding.strides[axis]], [sliding.dilations[axis]]
            line = Sliding(*steps, [(head - before, tail - after)])
            ones = tw.ones(greatest(size + before + after, 0), dtype=wide.dtype)
            terms = terms * along(line.windows(ones).sum(-1), axis, count)
    return (sliding.windows(wide).sum(sliding.within) / terms).astype(x.dtype)
