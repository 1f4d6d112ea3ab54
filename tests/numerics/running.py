"""Run graphs on the CPU, with code made for this processor or for a plainer one."""

import platform
from unittest import mock

import numpy as np

from tensorweld import _ops as ops
from tensorweld._backends.cpu import host
from tensorweld._graph.node import Type
from tensorweld._runtime.executable import Executable, Options

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")


def parameters_for(arrays):
    return [ops.parameter(f"x{n}", Type(x.dtype, x.shape)) for n, x in enumerate(arrays)]


def compiled(build, arrays, device="cpu", threads=1):
    """`build` takes a node for each array, and gives a list of nodes."""
    parameters = parameters_for(arrays)
    return Executable(parameters, build(*parameters), Options(device, threads))


def run(build, *arrays, device="cpu", threads=1):
    return compiled(build, arrays, device, threads)(arrays, {})


def run_reference(build, *arrays):
    return run(build, *arrays, device="reference")


def run_on_sse2(build, *arrays):
    """The oldest x86-64 has no fused multiply-add, and no instructions that round."""
    plain = host.Processor(host.processor().triple, "x86-64", "")
    with mock.patch.object(host, "processor", lambda: plain):
        return run(build, *arrays)


def assert_same_bits(found, expected, *operands):
    """Any NaN stands for any other."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    unsigned = f"u{found.dtype.itemsize}"
    with np.errstate(invalid="ignore"):
        both_nan = (found != found) & (expected != expected)
    wrong = (found.view(unsigned) != expected.view(unsigned)) & ~both_nan
    assert not wrong.any(), (
        f"{wrong.sum()} differ: {[x[wrong][:4] for x in operands]} gave "
        f"{found[wrong][:4]} ({found.dtype}), not {expected[wrong][:4]}"
    )
