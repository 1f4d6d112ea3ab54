"""Only bfloat16 passes for bfloat16, though NumPy gives other dtypes its kind and its size."""

import ml_dtypes
import numpy as np
import pytest

import tensorweld as tw
from tensorweld._core import dtypes

STRANGERS = [
    np.dtype(spec)
    for spec in (
        "V2",
        [("bits", "u2")],
        [("value", ml_dtypes.bfloat16)],
        ml_dtypes.float8_e4m3fn,
        ml_dtypes.float8_e5m2,  # NumPy calls this one a float
        ml_dtypes.int4,
    )
]


@pytest.mark.parametrize("dtype", STRANGERS, ids=str)
def test_other_dtypes_are_neither_bfloat16_nor_floats(dtype):
    assert not (dtypes.is_bfloat16(dtype) or dtypes.is_float(dtype) or dtypes.is_half(dtype))
    assert dtypes.kind(dtype) == "?"
    assert dtypes.short_name(dtype) != "bf16"


@pytest.mark.parametrize("dtype", STRANGERS, ids=str)
def test_other_dtypes_are_refused_at_every_entrance(dtype):
    array, double = np.zeros(3, dtype), tw.jit(lambda x: x * 2)
    assert double(np.ones(3, tw.bfloat16)).tolist() == [2, 2, 2]  # a call that it could match
    for enter in (tw.asarray, double, tw.grad(tw.sum), lambda x: tw.zeros(1, dtype=x.dtype)):
        with pytest.raises(tw.DTypeError, match="unsupported dtype"):
            enter(array)


def test_bfloat16_is_a_half_float():
    assert dtypes.is_bfloat16(tw.bfloat16) and dtypes.is_half(tw.bfloat16)
    assert (dtypes.kind(tw.bfloat16), dtypes.short_name(tw.bfloat16)) == ("f", "bf16")


def test_numpy_cannot_cut_a_bfloat16_derivative_in_silence():
    with pytest.raises(tw.InputError, match="cannot carry a derivative"):
        tw.grad(lambda x: tw.sum(x * np.sort(x)))(np.ones(3, tw.bfloat16))
