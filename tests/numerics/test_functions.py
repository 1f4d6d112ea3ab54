"""The error bounds and special values of docs/numerics.md."""

import itertools

import numpy as np
import pytest
from numerics.accuracy import (
    BOUNDS,
    RANGES,
    arguments,
    bound_of,
    errors,
    exact,
    has_oracle,
    op_of,
    special_values,
)
from numerics.running import IS_X86, assert_same_bits, compiled, run, run_on_sse2

import tensorweld as tw
from tensorweld import _ops as ops
from tensorweld._core.dtypes import bfloat16, float16, float32, float64

OURS = [
    (name, dtype)
    for name, bounds in BOUNDS.items()
    for dtype, bound in zip((float32, float64), bounds, strict=True)
    if bound
]


def apply(name, *operands, runner=run):
    return runner(lambda *x: [op_of(name)(*x)], *operands)[0]


def check_bound(name, dtype, runner):
    if not has_oracle(dtype):
        pytest.skip("long double is no wider than float64 here")
    operands = arguments(name, dtype, 500 if (name, dtype) == ("erf", float64) else 8000)
    found = apply(name, *operands, runner=runner)
    distances = errors(found, exact(name, *operands))
    worst = distances.argmax()
    assert distances[worst] <= bound_of(name, dtype), ([x[worst] for x in operands], found[worst])


def test_every_function_is_measured():
    assert {op.name for op in ops.Smooth.__subclasses__()} <= set(RANGES)


def test_the_measure_sees_each_kind_of_fault():
    found = np.array([1 + 2.0**-22, 2.0**-149, 0.0, np.nan, 1, np.inf, 3e38, 1e-45], float32)
    wanted = np.array([1, 2.0**-147, -0.0, 1, np.nan, 2.0**127, np.inf, 0])
    assert errors(found, wanted).tolist() == [2, 3, np.inf, np.inf, np.inf, 2**23, np.inf, np.inf]


@pytest.mark.parametrize("dtype", [float32, float64, float16, bfloat16], ids=str)
@pytest.mark.parametrize("name", RANGES)
def test_error_is_within_its_bound(name, dtype):
    check_bound(name, dtype, run)


@pytest.mark.skipif(not IS_X86, reason="needs an x86-64 processor")
@pytest.mark.parametrize(("name", "dtype"), OURS, ids=str)
def test_bound_holds_without_fused_multiply_add(name, dtype):
    check_bound(name, dtype, run_on_sse2)


@pytest.mark.parametrize(("name", "dtype"), OURS, ids=str)
@pytest.mark.thorough(every=2)
def test_bits_do_not_depend_on_the_lane_count(name, dtype):
    operands = arguments(name, dtype, 40)
    order = np.random.default_rng(0).permutation(len(operands[0]))  # changes the neighbours too
    whole = apply(name, *operands)[order]
    operands = [x[order] for x in operands]
    lengths = [1, 2, 3, 4, 7]
    sizes = [n for n in lengths for _ in operands]

    def build(*x):
        return [op_of(name)(*x[n : n + len(operands)]) for n in range(0, len(x), len(operands))]

    pieces = compiled(build, [np.zeros(n, dtype) for n in sizes])
    for start in range(len(whole) - max(lengths)):
        given = [x[start : start + n] for n in lengths for x in operands]
        for found in pieces(given, {}):
            assert_same_bits(found, whole[start : start + len(found)])


@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
@pytest.mark.parametrize(
    ("name", "x", "expected"),
    [
        ("exp", [0, -0.0, -np.inf, -1e30, -2000], [1, 1, 0, 0, 0]),
        ("expm1", [-np.inf, -50, -0.0], [-1, -1, -0.0]),
        ("sigmoid", [0, 40, np.inf, -np.inf], [0.5, 1, 1, 0]),
        ("tanh", [20, np.inf, -20, -np.inf], [1, 1, -1, -1]),
        ("erf", [6, np.inf, -6, -np.inf], [1, 1, -1, -1]),
        ("cosh", [0, -0.0], [1, 1]),
        ("cos", [0, -0.0], [1, 1]),
        ("log2", 2.0 ** np.arange(-149, 128), np.arange(-149, 128)),
        ("log10", 10.0 ** np.arange(11), np.arange(11)),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_exact_values(name, x, expected, dtype):
    assert_same_bits(apply(name, np.array(x, dtype)), np.array(expected, dtype))


@pytest.mark.parametrize(("name", "low"), [("tanh", -1), ("erf", -1), ("sigmoid", 0), ("sin", -1)])
def test_bounded_functions_stay_in_range(name, low):
    found = apply(name, np.linspace(-25, 25, 1_000_001, dtype=float32))
    assert low <= found.min() <= found.max() == 1


def test_whole_powers_are_rounded_from_the_exact_integer():
    pairs = [(x, y) for x in range(-300, 301) for y in range(16) if abs(x) ** y < 2**53]
    pairs += [(x, 2) for x in range(4090, 6000)]  # half of these lie between two floats
    x, y = np.array(pairs, float32).T.copy()
    expected = np.array([float(x**y) for x, y in pairs]).astype(float32)
    assert_same_bits(apply("power", x, y), expected, x, y)


def test_power_has_the_special_cases_of_c():
    x, y = np.array(list(itertools.product(special_values(float32), repeat=2))).T.copy()
    with np.errstate(all="ignore"):
        expected = np.power(x.astype(float64), y.astype(float64)).astype(float32)
    special = ~np.isfinite(expected) | (expected == 0) | (abs(expected) == 1)
    assert_same_bits(apply("power", x, y)[special], expected[special], x[special], y[special])


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, -1, -2, 0.5, -0.5, 2.5])
def test_a_constant_exponent_keeps_the_bound(exponent):
    x = arguments("log", float32, 2000)[0]
    found = run(lambda x: [ops.Power()(x, ops.full_like(x, exponent))], x)[0]
    assert errors(found, exact("power", x, np.full_like(x, exponent))).max() <= 0.501
    if exponent == 0.5:  # `**` is then `sqrt`, as in NumPy, which differs at -0 and -inf
        x = abs(x)
    written = np.asarray(tw.asarray(x) ** exponent)
    bound = 2 if exponent in (3, 4) else 0.501  # those two become multiplications
    assert errors(written, exact("power", x, np.full_like(x, exponent))).max() <= bound
