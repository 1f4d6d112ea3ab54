"""The GPUs that tests run on: those that are here, and two that stand in for others.

`shim` is the CUDA back end on the mock driver. `least` is the WebGPU adapter, held to what every
adapter has plus int64: no float64, no float or 64-bit atomics, and eight buffers to a kernel.
"""

import functools
import re
import shutil
import sys

import pytest

from tensorweld import DeviceError
from tensorweld._backends.cuda.calls import Compiler
from tensorweld._backends.cuda.device import Cuda
from tensorweld._backends.webgpu.device import WebGpu, _adapters
from tensorweld._runtime import devices

THOROUGH = False  # conftest sets it, since the workers of a parallel run see no command line
devices._GPU_NAME = re.compile(rf"{devices._GPU_NAME.pattern}|shim\d*|least\d*")


def usable(name):
    try:
        return devices.checked(name)
    except DeviceError as error:
        pytest.skip(str(error))


def mocked(name="cuda", **settings):
    """A CUDA device, and the driver under it."""
    if not shutil.which("g++") or sys.platform != "linux":
        pytest.skip("the CUDA shim needs g++ on Linux")
    try:
        nvrtc = Compiler()
    except DeviceError as error:
        pytest.skip(str(error))
    from gpu.mock_driver import MockDriver, ShimCompiler

    driver = MockDriver(**settings)
    return Cuda(name, driver, ShimCompiler(nvrtc, THOROUGH)), driver


def fresh_shim(**settings):
    name = f"shim{len(devices._opened)}"
    devices._opened[name], driver = mocked(name, **settings)
    return name, driver


def restricted(features):
    usable("webgpu")
    name = f"least{len(devices._opened)}"
    devices._opened[name] = WebGpu(name, _adapters()[0], features, most_buffers=8)
    return name


@functools.cache
def opened(kind):
    if kind == "shim":
        return fresh_shim()[0]
    return restricted(["shader-int64"]) if kind == "least" else usable(kind)
