"""Memory for arrays that live as long as a model does, and that compiled code updates in place."""

from __future__ import annotations

from tensorweld._backends.cpu.memory import allocate
from tensorweld._core.dtypes import Array, DType


def zeros(shape: tuple[int, ...], dtype: DType) -> Array:
    """An array of zeros. A large one is aligned, and on huge pages where there are any."""
    array = allocate(shape, dtype)
    array[...] = 0
    return array
