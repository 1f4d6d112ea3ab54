"""Convolutions: contractions of sliding windows, and the transposes of those."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, TypeAlias

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.errors import InputError, ShapeError
from tensorweld._core.index import Dim, bounds
from tensorweld._flags import check_flags
from tensorweld._graph.node import Node
from tensorweld._tensor.operands import Operand, promoted, with_size
from tensorweld._tensor.tensor import Tensor
from tensorweld.init import Initialiser
from tensorweld.nn._dense import with_bias
from tensorweld.nn._module import Module
from tensorweld.nn._parameters import Seed, per_axis, weight_and_bias, whole

Sizes: TypeAlias = int | Sequence[int]
Padding: TypeAlias = Sizes | Literal["same", "valid"]


def conv1d(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Correlate `[..., inputs, length]` with a weight `[outputs, inputs / groups, size]`."""
    return _convolve(1, x, weight, bias, stride, padding, dilation, groups)


def conv2d(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Correlate `[..., inputs, height, width]` with a weight `[outputs, inputs / groups, *size]`.

    `padding` is the zeros on each side, `"valid"` for none, or `"same"` to keep the size.
    """
    return _convolve(2, x, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The transpose of `conv1d`. The weight is `[inputs, outputs / groups, size]`."""
    return _spread(1, x, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The transpose of `conv2d`. The weight is `[inputs, outputs / groups, *size]`.

    `padding` is cut from each side of the result, and `output_padding` is put back at the end.
    """
    return _spread(2, x, weight, bias, stride, padding, output_padding, groups, dilation)


class _Labels:
    """The axes of a convolution's three tensors, as labels of a contraction."""

    def __init__(self, lead: int, axes: int, groups: int) -> None:
        self.groups, self.channel = groups, lead
        batch, group = list(range(lead)), [-1] * (groups > 1)
        places = list(range(lead, lead + axes))
        within = list(range(lead + axes, lead + 2 * axes))
        self.windows = [*batch, *group, -2, *places, *within]
        self.weight = [*group, -3, -2, *within]
        self.features = [*batch, *group, -3, *places]

    def split(self, x: Node, axis: int) -> Node:
        if self.groups == 1:
            return x
        return ops.reshape(x, with_size(x.shape, axis, self.groups, x.shape[axis] // self.groups))

    def merged(self, x: Node) -> Node:
        if self.groups == 1:
            return x
        at = self.channel
        return ops.reshape(x, (*x.shape[:at], self.groups * x.shape[at + 1], *x.shape[at + 2 :]))


def _operands(
    name: str, axes: int, x: Operand, weight: Operand, groups: int, transposed: bool
) -> tuple[Node, Node, tuple[int, ...], _Labels]:
    image, kernel = promoted(x, weight)
    groups, lead = whole(name, "groups", groups), image.rank - axes - 1
    if kernel.rank != axes + 2 or lead < 0:
        raise ShapeError(
            f"{name} takes an input of {axes + 1} or more axes and a weight of {axes + 2}, "
            f"not {image.type} and {kernel.type}"
        )
    if kernel.shape[0] % groups != 0:
        raise ShapeError(f"{name}: the first axis of {kernel.type} is not {groups} equal groups")
    channels = kernel.shape[0] if transposed else kernel.shape[1] * groups
    if image.shape[lead] != channels:
        raise ShapeError(
            f"{name}: the weight {kernel.type} takes {channels} channels, but axis {lead} of the "
            f"input {image.type} has {image.shape[lead]}"
        )
    return image, kernel, tuple(map(int, kernel.shape[2:])), _Labels(lead, axes, groups)


def _margins(
    name: str, padding: Padding, spans: Sequence[int], strides: Sequence[int]
) -> list[tuple[int, int]]:
    if not isinstance(padding, str):
        return [(each, each) for each in per_axis(name, "padding", padding, len(spans), 0)]
    if padding == "valid":
        return [(0, 0)] * len(spans)
    if padding != "same":
        raise InputError(f"{name}: padding must be numbers, 'same' or 'valid', not {padding!r}")
    if max(strides) > 1:
        raise InputError(f"{name}: padding='same' needs a stride of 1, not {strides}")
    return [((span - 1) // 2, span // 2) for span in spans]


def _convolve(
    axes: int,
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    name = f"conv{axes}d"
    image, kernel, sizes, labels = _operands(name, axes, x, weight, groups, transposed=False)
    strides = per_axis(name, "stride", stride, axes)
    dilations = per_axis(name, "dilation", dilation, axes)
    spans = [(size - 1) * gap + 1 for size, gap in zip(sizes, dilations, strict=True)]
    image = labels.split(image, labels.channel)
    spatial = tuple(range(image.rank - axes, image.rank))
    for axis, (before, after) in zip(spatial, _margins(name, padding, spans, strides), strict=True):
        if before or after:
            image = ops.Pad(axis, before, before + image.shape[axis] + after)(image)
    windows = ops.Windows(spatial, sizes, strides, dilations)(image)
    kernel = labels.split(kernel, 0)
    features = ops.contract(windows, labels.windows, kernel, labels.weight, labels.features)
    return with_bias(name, Tensor(labels.merged(features)), bias, labels.channel)


def _spread(
    axes: int,
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> Tensor:
    name = f"conv_transpose{axes}d"
    features, kernel, sizes, labels = _operands(name, axes, x, weight, groups, transposed=True)
    strides = per_axis(name, "stride", stride, axes)
    dilations = per_axis(name, "dilation", dilation, axes)
    cuts = per_axis(name, "padding", padding, axes, 0)
    extras = per_axis(name, "output_padding", output_padding, axes, 0)
    features, kernel = labels.split(features, labels.channel), labels.split(kernel, 0)
    windows = ops.contract(features, labels.features, kernel, labels.weight, labels.windows)
    spatial = tuple(range(features.rank - axes, features.rank))
    covered: list[Dim] = [
        (features.shape[axis] - 1) * step + (size - 1) * gap + 1
        for axis, step, size, gap in zip(spatial, strides, sizes, dilations, strict=True)
    ]
    sliding = ops.Windows(spatial, sizes, strides, dilations)
    image = ops.Fold(sliding, (*windows.shape[: spatial[0]], *covered))(windows)
    for n, axis in enumerate(spatial):
        size = covered[n] + extras[n] - 2 * cuts[n]
        if extras[n] >= max(strides[n], dilations[n]):
            raise InputError(f"{name}: output_padding must be less than the stride or the dilation")
        if bounds(size)[1] < 1:
            raise ShapeError(f"{name}: a padding of {cuts[n]} leaves nothing of {covered[n]}")
        if extras[n] > cuts[n]:
            image = ops.Pad(axis, 0, covered[n] + extras[n])(image)
        image = ops.Slice(axis, cuts[n], size)(image)
    return with_bias(name, Tensor(labels.merged(image)), bias, labels.channel)


class _Convolution(Module):
    _axes: ClassVar[int]

    def _draw(
        self, first: int, second: int, size: Sizes, groups: int, biases: int | None, *how: Any
    ) -> None:
        name = type(self).__name__
        self.groups = whole(name, "groups", groups)
        if whole(name, "channels", first) % groups or whole(name, "channels", second) % groups:
            raise ShapeError(f"{name}: {groups} groups must divide both {first} and {second}")
        shape = (first, second // groups, *per_axis(name, "size", size, self._axes))
        self.weight, self.bias = weight_and_bias(name, shape, biases, *how)


class _Forward(_Convolution):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        init: Initialiser | None = None,
        seed: Seed = None,
        dtype: Any = dtypes.float32,
    ) -> None:
        check_flags(type(self).__name__, bias=bias)
        self._draw(outputs, inputs, size, groups, outputs if bias else None, init, seed, dtype)
        self.stride, self.padding, self.dilation = stride, padding, dilation

    def __call__(self, x: Operand) -> Tensor:
        settings = self.stride, self.padding, self.dilation, self.groups
        return _convolve(self._axes, x, self.weight, self.bias, *settings)


class _Transposed(_Convolution):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        *,
        init: Initialiser | None = None,
        seed: Seed = None,
        dtype: Any = dtypes.float32,
    ) -> None:
        check_flags(type(self).__name__, bias=bias)
        self._draw(inputs, outputs, size, groups, outputs if bias else None, init, seed, dtype)
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.output_padding = output_padding

    def __call__(self, x: Operand) -> Tensor:
        settings = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return _spread(self._axes, x, self.weight, self.bias, *settings)


class Conv1d(_Forward):
    """`conv1d` from `inputs` channels to `outputs`. See `Linear` for `init` and `seed`."""

    _axes = 1


class Conv2d(_Forward):
    """`conv2d` from `inputs` channels to `outputs`. See `Linear` for `init` and `seed`."""

    _axes = 2


class ConvTranspose1d(_Transposed):
    """`conv_transpose1d` from `inputs` channels to `outputs`."""

    _axes = 1


class ConvTranspose2d(_Transposed):
    """`conv_transpose2d` from `inputs` channels to `outputs`."""

    _axes = 2
