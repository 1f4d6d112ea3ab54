"""torch's tensors as arrays and back, without copies."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

import tensorweld as tw
from tensorweld._frontends.torch.symbols import hint

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64"
DTYPES = {getattr(torch, name): getattr(tw, name) for name in _NAMES.split()}


def obstacle(example: Any) -> str:
    """Why we cannot hold such a tensor, if we cannot."""
    if example.device.type != "cpu":
        return f"on {example.device.type}"
    if example.dtype not in DTYPES:
        return f"of {example.dtype}"
    return "" if example.layout == torch.strided else f"of {example.layout}"


def order_of(example: Any) -> list[int]:
    """The axes, from the outermost in memory. Those of one element keep their place."""
    order = [*range(example.dim())]
    long = [axis for axis in order if hint(example.shape[axis]) > 1]
    steps = [hint(step) or math.inf for step in example.stride()]
    for place, axis in zip(long, sorted(long, key=lambda axis: -steps[axis]), strict=True):
        order[place] = axis
    return order


def is_dense(example: Any) -> bool:
    shape = [*map(hint, example.shape)]
    pairs = zip(shape, map(hint, example.stride()), _strides(shape, order_of(example)), strict=True)
    return hint(example.storage_offset()) == 0 and all(n < 2 or a == b for n, a, b in pairs)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[n] for n in order[place + 1 :]) for place in inverse(order))


class Reader:
    """Of tensors of one shape, as C-ordered arrays with their axes in `order`.

    It goes by address, since `Tensor.numpy` stops its owner from ever resizing a tensor.
    """

    def __init__(self, dtype: Any, shape: Sequence[int], order: Sequence[int]) -> None:
        self._theirs, self._ours = dtype, DTYPES[dtype]
        self._shape, self._order = torch.Size(shape), order
        self._strides = _strides(shape, order)
        self._stored = tuple(shape[axis] for axis in order)
        self._bytes = ctypes.c_char * (math.prod(shape) * dtype.itemsize)

    def __call__(self, x: Any) -> np.ndarray:
        """The array is valid while `x` is alive."""
        if x.shape != self._shape or x.dtype is not self._theirs:
            raise tw.InputError(
                f"torch traced a tensor of {self._theirs} {[*self._shape]}, "
                f"and now gives one of {x.dtype} {[*x.shape]}"
            )
        address = x.data_ptr()
        lies_so = x.stride() == self._strides or x.permute(self._order).is_contiguous()
        if lies_so and address and not address % self._ours.itemsize and not x.is_neg():
            return np.ndarray(self._stored, self._ours, self._bytes.from_address(address))
        array = np.empty(self._stored, self._ours)
        tensor_of(array).copy_(x.detach().permute(self._order))
        return array


class Writer:
    """Of C-ordered arrays whose axes are in `order`, as tensors with just these `strides`."""

    def __init__(self, order: Sequence[int], strides: tuple[int, ...] | None) -> None:
        self._restoring, self._strides = inverse(order), strides

    def __call__(self, array: np.ndarray) -> Any:
        y, strides = tensor_of(array.transpose(self._restoring)), self._strides
        if not array.size:
            strides = strides or _strides([max(n, 1) for n in y.shape], inverse(self._restoring))
            return torch.empty_strided(y.shape, strides, dtype=y.dtype, device="cpu")
        if strides is None or y.stride() == strides:
            return y
        if all(n == 1 or a == b for n, a, b in zip(y.shape, y.stride(), strides, strict=True)):
            return y.as_strided_(y.shape, strides)  # such axes tell of a memory format
        if 0 in strides:
            return y
        return torch.empty_strided(y.shape, strides, dtype=y.dtype, device="cpu").copy_(y)


def tensor_of(array: np.ndarray) -> Any:
    if array.dtype == tw.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
