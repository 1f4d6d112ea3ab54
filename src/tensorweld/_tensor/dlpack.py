"""Exchanging arrays with other libraries through DLPack. NumPy makes and reads the capsules."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from tensorweld._core import dtypes
from tensorweld._core.dtypes import Array
from tensorweld._runtime import devices

_CPU, _CUDA, _WEBGPU = 1, 2, 15  # DLDeviceType
_HOST = (_CPU, 0)


def place(device: str) -> tuple[int, int]:
    """DLPack's type and number of a device. On `metal` too, memory belongs to WebGPU."""
    if not devices.is_gpu(device):
        return _HOST
    kind, _, number = device.partition(":")
    return (_CUDA, int(number or 0)) if kind == "cuda" else (_WEBGPU, 0)


def exported(
    tensor: Any,
    stream: Any,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> Any:
    """A capsule of host memory. Only a GPU's own queue may touch its blocks."""
    if dtypes.is_bfloat16(tensor.dtype):
        raise BufferError("bfloat16 cannot be exported; use astype, or bitcast it to int16")
    if dl_device is not None and tuple(dl_device) != _HOST:
        raise BufferError(f"a tensor is exported to the CPU only, not to DLPack device {dl_device}")
    if devices.is_gpu(tensor.device):
        if copy is False:
            raise BufferError(f"a tensor on {tensor.device} cannot be exported without a copy")
        stream = None  # the download has finished before any stream can read it
    view = tensor.__array__(copy=False)
    # NumPy sets the flag that says "copied" only for a copy of its own.
    return view.__dlpack__(stream=stream, max_version=max_version, copy=copy is not False)


def imported(producer: Any) -> Array:
    """The values of another library's array, on the host. They may share its memory."""
    torch = sys.modules.get("torch")
    if torch and isinstance(producer, torch.Tensor):
        # torch exports nothing that needs a gradient, and drops the sign of a negated view.
        producer = producer.detach().resolve_neg()
        if producer.dtype == torch.bfloat16:  # which NumPy's DLPack lacks
            return imported(producer.view(torch.int16)).view(dtypes.bfloat16)
    try:
        # Producers before the 2023 standard take no `dl_device`, so it is passed only if needed.
        kind, _ = getattr(producer, "__dlpack_device__", lambda: _HOST)()
        return np.from_dlpack(producer, device=None if kind == _CPU else "cpu")
    except (BufferError, RuntimeError, TypeError, ValueError):
        if not hasattr(producer, "__array__"):
            raise
    return np.asarray(producer)  # what a capsule cannot carry, such as JAX's bfloat16 or shards
