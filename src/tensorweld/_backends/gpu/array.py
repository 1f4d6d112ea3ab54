"""An array in a GPU's memory."""

from __future__ import annotations

import math
from types import EllipsisType
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorweld._core.dtypes import Array, DType

if TYPE_CHECKING:
    from tensorweld._backends.gpu.device import Block, Gpu


def room(shape: tuple[int, ...], dtype: DType) -> int:
    """Bytes to set aside, in whole vectors. A clamped index may reach into an empty table."""
    return -(-math.prod(max(size, 1) for size in shape) * dtype.itemsize // 16) * 16


def bytes_of(array: Any) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class DeviceArray:
    """It starts uninitialised. `np.asarray` and `copy` download it, and `[...] =` uploads."""

    block: Block

    def __init__(self, gpu: Gpu, shape: tuple[int, ...], dtype: DType) -> None:
        self.gpu, self.shape, self.dtype = gpu, shape, dtype
        self.ndim, self.size = len(shape), math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        with gpu.turn():
            self.block = gpu.allocate(room(shape, dtype))

    @staticmethod
    def holding(gpu: Gpu, values: Any) -> DeviceArray:
        array = DeviceArray(gpu, values.shape, values.dtype)
        array[...] = values
        return array

    def __del__(self) -> None:
        if hasattr(self, "block"):  # allocating may have failed
            self.gpu.release(self.block)

    def __setitem__(self, key: EllipsisType, values: Any) -> None:
        if not self.size:
            return
        form = (self.gpu, self.shape, self.dtype)
        if isinstance(values, DeviceArray) and (values.gpu, values.shape, values.dtype) == form:
            with self.gpu.turn():
                self.gpu.copy(values.block, self.block, self.nbytes)
            return
        data = bytes_of(np.broadcast_to(np.asarray(values, self.dtype), self.shape))
        with self.gpu.turn():
            self.gpu.write(self.block, data)

    def copy(self) -> Array:
        """The values, on the host."""
        if not self.size:
            return np.empty(self.shape, self.dtype)
        with self.gpu.turn():
            return self.gpu.read(self.block, self.nbytes).view(self.dtype).reshape(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.copy(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(f"an array on {self.gpu.name} cannot be pickled; copy it to the host")

    def __deepcopy__(self, memo: object) -> DeviceArray:
        return DeviceArray.holding(self.gpu, self)
