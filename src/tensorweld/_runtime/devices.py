"""Device names, and the back end behind each. A back end is imported when it is first used."""

from __future__ import annotations

import importlib
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from tensorweld._core import forking  # noqa: F401  (a fork waits for the imports below)
from tensorweld._core.dtypes import DType, as_dtype
from tensorweld._core.errors import DeviceError, GraphError
from tensorweld._graph.program import Program, Runner

if TYPE_CHECKING:
    from tensorweld._backends.gpu.device import Gpu

DEFAULT = "cpu"
MOST_THREADS = 1024
_HOSTS = {"cpu": "cpu.device", "reference": "reference"}
_GPU_NAME = re.compile(r"webgpu|metal|cuda(:[1-9][0-9]{0,3})?")
_opened: dict[str, Gpu] = {}


class Status(NamedTuple):
    name: str
    usable: bool
    detail: str  # what it is, or why it cannot be used


def survey() -> Iterator[Status]:
    """Every device. This starts the GPUs' drivers."""
    yield Status("cpu", True, "generated native code")
    yield Status("reference", True, "NumPy, one operation at a time")
    yield (status := _status("cuda"))
    number = 1
    while status.usable and (status := _status(f"cuda:{number}")).usable:
        yield status
        number += 1
    yield from map(_status, ("webgpu", "metal"))


def _status(name: str) -> Status:
    try:
        return Status(name, True, gpu(name).description)
    except DeviceError as error:
        return Status(name, False, str(error))


def names() -> list[str]:
    return [status.name for status in survey() if status.usable]


def checked(device: object) -> str:
    """The usual name of a device that can be used."""
    if isinstance(device, str):
        if device in _HOSTS:
            return device
        if device == "cuda:0" or _GPU_NAME.fullmatch(device):
            return gpu(device).name
    raise DeviceError(
        f"there is no device {device!r}; choose from cpu, reference, cuda, cuda:N, webgpu and metal"
    )


def check_threads(threads: object) -> None:
    if threads is not None and (type(threads) is not int or not 1 <= threads <= MOST_THREADS):
        raise GraphError(
            f"threads must be a whole number from 1 up to {MOST_THREADS:,}, not {threads!r}"
        )


def is_gpu(device: str | None) -> bool:
    return device is not None and device not in _HOSTS


def gpu(name: str) -> Gpu:
    name = name.removesuffix(":0")
    if name not in _opened:
        backend = "cuda" if name.startswith("cuda") else "webgpu"
        module = importlib.import_module(f"tensorweld._backends.{backend}.device")
        _opened.setdefault(name, module.open_device(name))
    return _opened[name]


def lacking(device: str | None) -> frozenset[DType]:
    """The dtypes that a device cannot compute with."""
    return gpu(checked(device)).target.lacking if is_gpu(device) else frozenset()


def default_dtype(usual: DType, device: str | None) -> DType:
    """The dtype that Python's numbers get there: 32 bits wide where 64 are lacking."""
    return as_dtype(f"{usual.kind}4") if usual in lacking(device) else usual


def has_narrow_products(device: str) -> bool:
    """Whether it has an instruction that multiplies bfloat16 faster than float32."""
    if device != "cpu":
        return is_gpu(device) and gpu(device).has_tensor_cores
    from tensorweld._backends.cpu import host

    return "dot_bfloat16" in host.processor().target(1).dots


def compiled(
    program: Program,
    device: str,
    threads: int | None,
    fast_math: bool,
    seconds: float = 0,
    deterministic: bool = False,
) -> Runner:
    if is_gpu(device):
        from tensorweld._backends.gpu.tuning import TunableGpuRunner

        return TunableGpuRunner(program, gpu(device), fast_math, deterministic, seconds)
    module = importlib.import_module(f"tensorweld._backends.{_HOSTS[device]}")
    return module.compile_program(program, threads, seconds)  # type: ignore[no-any-return]
