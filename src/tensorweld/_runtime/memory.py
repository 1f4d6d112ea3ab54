"""Arrays where a device can use them: NumPy's on the host, and `DeviceArray` on a GPU.

Either kind has `shape` and `dtype`, gives a host array for `copy()`, and takes `[...] = values`.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from tensorweld._backends.cpu.memory import aligned_copy, allocate
from tensorweld._backends.gpu.array import DeviceArray
from tensorweld._core.dtypes import Array, DType
from tensorweld._graph.program import Bound
from tensorweld._runtime import devices


def zeros(shape: tuple[int, ...], dtype: DType, device: str = devices.DEFAULT) -> Array:
    """An array of zeros. A large one is aligned, and on huge pages where there are any."""
    if devices.is_gpu(device):
        return placed(np.zeros(shape, dtype), device)
    array = allocate(shape, dtype)
    array[...] = 0
    return array


def placed(array: Any, device: str | None) -> Array:
    """`array` itself if it is in the memory of `device`, and otherwise a copy there."""
    if device is None or not devices.is_gpu(device):
        return np.asarray(array)
    gpu = devices.gpu(device)
    if not (isinstance(array, DeviceArray) and array.gpu is gpu):
        array = DeviceArray.holding(gpu, array)
    return array  # type: ignore[no-any-return]


def duplicate(array: Any) -> Array:
    """A copy in the same memory."""
    if isinstance(array, DeviceArray):
        return DeviceArray.holding(array.gpu, array)  # type: ignore[return-value]
    return aligned_copy(array, array.dtype)


def crossing(
    run: Bound,
    device: str,
    sources: Sequence[str | None],
    overwritten: Collection[int],
    destinations: Sequence[str | None],
) -> Bound:
    """`run`, which is on `device`, for arguments and results that belong on other devices."""
    if not any(map(devices.is_gpu, (device, *sources))):
        return run
    # A GPU uploads what it only reads by itself, all in one piece.
    moved = overwritten if devices.is_gpu(device) else range(len(sources))
    leaving = [n for n, destination in enumerate(destinations) if destination != device]

    def across(arrays: list[Array]) -> list[Array]:
        for n in moved:
            arrays[n] = placed(arrays[n], device)
        results = run(arrays)
        for n in leaving:
            results[n] = placed(results[n], destinations[n])
        return results

    return across
