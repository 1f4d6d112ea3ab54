"""Operations that promise NumPy's bits."""

import math

import numpy as np
import pytest
from numerics.accuracy import random_bits, special_values
from numerics.running import IS_X86, assert_same_bits, run, run_on_sse2, run_reference

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.dtypes import bfloat16, float16, float32, float64

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
PROCESSORS = [run, run_on_sse2] if IS_X86 else [run]
INTEGERS = (*dtypes.SIGNED, *dtypes.UNSIGNED)

COMMON = {
    ops.add: np.add,
    ops.subtract: np.subtract,
    ops.multiply: np.multiply,
    ops.FloorDivide(): np.floor_divide,
    ops.Remainder(): np.remainder,
    ops.negative: np.negative,
    ops.Abs(): np.abs,
    ops.less: np.less,
    ops.less_equal: np.less_equal,
    ops.equal: np.equal,
    ops.not_equal: np.not_equal,
}
FOR_FLOATS = {
    ops.divide: np.divide,
    ops.Sqrt(): np.sqrt,
    ops.Floor(): np.floor,
    ops.Ceil(): np.ceil,
    ops.Trunc(): np.trunc,
    ops.Round(): np.rint,
}
FOR_INTEGERS = {
    ops.ShiftLeft(): np.left_shift,
    ops.ShiftRight(): np.right_shift,
    ops.And(): np.bitwise_and,
    ops.Or(): np.bitwise_or,
    ops.Xor(): np.bitwise_xor,
    ops.Not(): np.invert,
    ops.Maximum(): np.maximum,
    ops.Minimum(): np.minimum,
}


def corners(dtype):
    if dtypes.is_float(dtype):
        return special_values(dtype)
    limits, width = np.iinfo(dtype), 8 * dtype.itemsize
    values = [*range(-3, 4), 7, -7, width - 1, width, width + 1, limits.min, limits.min + 1]
    return np.array([x for x in (*values, limits.max - 1, limits.max) if x >= limits.min], dtype)


def pairs(dtype):
    generator, special = np.random.default_rng(1), corners(dtype)
    drawn = [
        [random_bits(generator, dtype, 5001), generator.normal(0, 20, 5000).astype(dtype)]
        for _ in range(2)
    ]
    drawn[0].append(random_bits(generator, dtype, 2000))
    drawn[1].append(generator.integers(0, 70, 2000).astype(dtype))
    return (
        np.concatenate([np.repeat(special, len(special)), *drawn[0]]),
        np.concatenate([np.tile(special, len(special)), *drawn[1]]),
    )


def by_numpy(function, *operands):
    dtype = operands[0].dtype
    if dtype != bfloat16:  # which NumPy does not have: it is float32, rounded
        return function(*operands)
    result = function(*(x.astype(float32) for x in operands))
    return result if result.dtype == bool else result.astype(dtype)


@pytest.mark.parametrize("runner", PROCESSORS)
@pytest.mark.parametrize("dtype", [*INTEGERS, *dtypes.FLOATS], ids=str)
def test_arithmetic(dtype, runner):
    table = COMMON | (FOR_FLOATS if dtypes.is_float(dtype) else FOR_INTEGERS)
    operands = pairs(dtype)
    results = runner(lambda *x: [op(*x[: table[op].nin]) for op in table], *operands)
    for found, function in zip(results, table.values(), strict=True):
        expected = by_numpy(function, *operands[: function.nin])
        assert_same_bits(found, expected, np.full(len(found), function.__name__), *operands)


@pytest.mark.parametrize("dtype", [dtypes.int32, dtypes.uint8, float16, float32], ids=str)
def test_arithmetic_with_a_constant(dtype):
    """A constant lets the rewriter and LLVM replace an operation by a cheaper one."""
    table = COMMON | (FOR_FLOATS if dtypes.is_float(dtype) else FOR_INTEGERS)
    x = pairs(dtype)[1][:2048]
    values = [0, -0.0, 1, -1, 2, 3, np.inf] if dtypes.is_float(dtype) else [0, 1, -1, 2, 7, 32]
    constants = np.array(values).astype(dtype)
    for op, function in table.items():
        if function.nin == 1:
            continue

        def build(x, op=op):
            filled = [ops.full_like(x, value) for value in constants]
            return [result for y in filled for result in (op(x, y), op(y, x))]

        filled = [np.full_like(x, value) for value in constants]
        cases = [case for y in filled for case in ((x, y), (y, x))]
        for found, case in zip(run(build, x), cases, strict=True):
            assert_same_bits(found, function(*case), np.full(len(x), function.__name__), *case)


@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=str)
def test_a_fused_chain_rounds_every_step(dtype):
    x, y = pairs(dtype)
    z = np.roll(x, 1)

    def build(x, y, z):
        inner = ops.subtract(ops.add(ops.multiply(x, y), z), ops.multiply(z, z))
        chain = ops.divide(ops.Sqrt()(ops.Abs()(inner)), ops.subtract(ops.add(x, y), y))
        return [ops.divide(chain, ops.full_like(x, 3))]

    expected = np.sqrt(np.abs(x * y + z - z * z)) / (x + y - y) / np.array(3, dtype)
    assert_same_bits(run(build, x, y, z)[0], expected, x, y, z)


def cast_inputs(dtype):
    generator = np.random.default_rng(2)
    if dtype == dtypes.bool_:
        return generator.random(99) < 0.5
    if dtype.itemsize <= 2:
        return np.arange(256**dtype.itemsize, dtype=dtypes.unsigned_like(dtype)).view(dtype)
    if dtypes.is_integer(dtype):
        # Whole numbers beside the middle of two floats, where rounding twice goes wrong.
        middles = [2**n + 2 ** (n - m) for n in range(63) for m in (8, 11, 24, 53) if n >= m]
        points = np.array([*middles, *(2**n for n in range(63)), 65520]).astype(dtype)
        shifts = generator.integers(0, 8 * dtype.itemsize, 3000).astype(dtype)
        drawn = random_bits(generator, dtype, 3000) >> shifts
        return np.concatenate(
            [corners(dtype), points - 1, points, points + 1, -points, ~points, drawn]
        )
    halves = [np.arange(2**15, dtype=np.uint16).view(x).astype(dtype) for x in (float16, bfloat16)]
    middles = [x[:-1] / 2 + x[1:] / 2 for x in halves]
    limits = 2.0 ** np.arange(65)
    points = np.concatenate([*middles, limits, limits - 1, limits - 0.5, [65520]]).astype(dtype)
    near = [points, np.nextafter(points, 0), np.nextafter(points, np.inf)]
    drawn = [random_bits(generator, dtype, 3000), generator.normal(0, 99, 3000).astype(dtype)]
    return np.concatenate([corners(dtype), *near, *(-x for x in near), *drawn])


def nearest_bfloat16(x):
    """By exact comparison with the points between bfloat16s. Some ml_dtypes round twice."""
    sizes = np.arange(0x7F81, dtype=np.uint16).view(bfloat16).astype(float64)
    sizes[-1] = 2.0**128  # stands for infinity
    middles, size = sizes[:-1] / 2 + sizes[1:] / 2, np.abs(x)
    if dtypes.is_integer(x.dtype):
        middles, size = middles.astype(object), np.abs(x.astype(object))
    low, high = (np.searchsorted(middles, size, side) for side in ("left", "right"))
    bits = np.where(low % 2 == 0, low, high) | np.signbit(x) << 15
    return np.where(x == x, bits, 0x7FC0).astype(np.uint16).view(bfloat16)


def expected_cast(x, dtype):
    if dtype == bfloat16 and x.dtype.itemsize >= 4:
        return nearest_bfloat16(x)
    if not (dtypes.is_float(x.dtype) and dtypes.is_integer(dtype)):
        return x.astype(dtype)
    limits, whole = np.iinfo(dtype), np.trunc(x.astype(float64))
    fits = (whole >= float(limits.min)) & (whole < float(limits.max + 1))
    result = np.zeros(x.shape, dtype)
    result[whole < 0], result[whole > 0] = limits.min, limits.max
    result[fits] = x[fits].astype(dtype)
    return result


@pytest.mark.parametrize("runner", [*PROCESSORS, run_reference])
@pytest.mark.parametrize("source", dtypes.ALL, ids=str)
def test_every_cast(source, runner):
    x = cast_inputs(source)
    results = runner(lambda x: [ops.cast(x, dtype) for dtype in dtypes.ALL], x)
    for found, dtype in zip(results, dtypes.ALL, strict=True):
        assert_same_bits(found, expected_cast(x, dtype), x)


@pytest.mark.parametrize("source", [dtypes.int64, float16, float32, float64], ids=str)
def test_a_cast_there_and_back_is_not_skipped(source):
    x = cast_inputs(source)
    results = run(lambda x: [ops.cast(ops.cast(x, dtype), source) for dtype in dtypes.ALL], x)
    for found, dtype in zip(results, dtypes.ALL, strict=True):
        assert_same_bits(found, expected_cast(expected_cast(x, dtype), source), x)


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("op", "x", "y", "expected"),
    [
        (ops.FloorDivide(), [7, -7, 7, -128], [2, 2, 0, -1], [3, -4, 0, -128]),
        (ops.Remainder(), [-7, 7, 7, -128], [2, -2, 0, -1], [1, -1, 0, 0]),
        (ops.ShiftLeft(), [1, 1, 1], [7, 8, -1], [-128, 0, 0]),
        (ops.ShiftRight(), [-5, 5, -5, 5], [8, 8, -1, -1], [-1, 0, -1, 0]),
        (
            ops.Power(),
            [2, 1, -1, -1, 0, 0, 3],
            [-1, -3, -3, -2, -1, 0, 5],
            [0, 1, -1, 1, 0, 1, -13],
        ),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_integer_corner_cases(op, x, y, expected, device):
    found = run(lambda *x: [op(*x)], np.array(x, np.int8), np.array(y, np.int8), device=device)
    assert found[0].tolist() == expected


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_powers_wrap(dtype):
    x, y = pairs(dtype)
    y = y & np.iinfo(dtype).max
    assert_same_bits(run(lambda *x: [ops.Power()(*x)], x, y)[0], np.power(x, y), x, y)


@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=str)
def test_nan_wins_a_maximum_and_a_tie_gives_the_second(dtype):
    x = np.array([math.nan, 1, 0.0, -0.0, 2], dtype)
    y = np.array([1, math.nan, -0.0, 0.0, 3], dtype)
    most, least = run(lambda *x: [ops.Maximum()(*x), ops.Minimum()(*x)], x, y)
    assert_same_bits(most, np.array([math.nan, math.nan, -0.0, 0.0, 3], dtype))
    assert_same_bits(least, np.array([math.nan, math.nan, -0.0, 0.0, 2], dtype))
