"""Comparison with an oracle, and the strategies that the array tests share."""

import array_api_strict as strict
import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tensorweld as tw

strict.set_array_api_strict_flags(api_version="2024.12")

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float32", "float64"]
NUMBERS = INTEGERS + FLOATS
STANDARD = ["bool", *NUMBERS]


def examples(count):
    return settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def host(x):
    return (
        np.asarray(x) if isinstance(x, tw.Tensor | np.ndarray | np.generic) else np.from_dlpack(x)
    )


def assert_same(got, want, rtol=0.0, atol=0.0, signed_zeros=True, note=""):
    """Strict on structure, dtype, shape, NaN and, without a tolerance, the sign of zero."""
    if isinstance(want, tuple | list):
        assert getattr(got, "_fields", None) == getattr(want, "_fields", None)
        for mine, theirs in zip(got, want, strict=True):
            assert_same(mine, theirs, rtol, atol, signed_zeros, note)
        return
    got, want = host(got), host(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape), note
    if want.dtype.kind not in "fV":
        np.testing.assert_array_equal(got, want, note)
        return
    got, want = got.astype(np.float64), want.astype(np.float64)
    np.testing.assert_allclose(got, want, rtol, atol, err_msg=note)
    if signed_zeros:
        zero = (want == 0) & (got == 0)
        np.testing.assert_array_equal(np.signbit(got[zero]), np.signbit(want[zero]), note)


def converted(value, convert):
    """`value` with every NumPy array in it converted."""
    if isinstance(value, list | tuple):
        return type(value)(converted(item, convert) for item in value)
    return convert(value) if isinstance(value, np.ndarray) else value


def call(namespace, function, args, kwargs, **placement):
    def convert(array):
        return namespace.asarray(array.copy(), **placement)

    options = {name: converted(value, convert) for name, value in kwargs.items()}
    if options.get("dtype"):
        options["dtype"] = getattr(namespace, options["dtype"])
    with np.errstate(all="ignore"):
        return getattr(namespace, function)(*converted(args, convert), **options)


def shapes(low=0, high=3, smallest=0):
    return hnp.array_shapes(min_dims=low, max_dims=high, min_side=smallest, max_side=4)


def arrays(names=STANDARD, shape=None, tame=False):
    """Arrays of any values, or `tame` ones whose sums and products are exact in any order."""
    shape = shapes() if shape is None else shape
    if not tame:
        return hnp.arrays(st.sampled_from(names), shape)
    whole = hnp.arrays("int8", shape, elements=st.integers(-2, 3), fill=st.nothing())
    return st.builds(np.ndarray.astype, whole, st.sampled_from(names))


def special_values(name):
    """Every value that the standard's special cases mention, and the dtype's edges."""
    dtype = np.dtype(name)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        values = [info.min, info.min + 1, -7, -1, 0, 1, 2, 5, info.bits, info.max - 1, info.max]
        return np.array([value for value in values if value >= info.min], dtype)
    info = tw.finfo(dtype)
    tiny = info.smallest_normal
    values = [0, tiny * info.eps, tiny, 1e-3, 0.5, 1, 1.5, 2, 2.5, 3, 50, info.max, np.inf]
    return np.array([np.nan, *values, *(-float(value) for value in values)]).astype(dtype)
