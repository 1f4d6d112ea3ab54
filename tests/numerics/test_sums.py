"""The error of long sums and products, and the same bits on every run."""

import numpy as np
import pytest
from numerics.running import assert_same_bits, compiled, run

from tensorweld import _ops as ops
from tensorweld._core.dtypes import bfloat16, float16, float32, float64

ROUNDING = 2.0**-24
SUM_BOUND, PRODUCT_BOUND = 64, 512  # roundings, whatever the length

on_threads = pytest.mark.parametrize("threads", [1, 2])


def tenths(*shape):
    """Equal terms are the hard case: every addition errs in the same direction."""
    return np.full(shape, 0.1, float32)


def drawn(*shape):
    return np.random.default_rng(shape).random(shape, float32)


def roundings(found, wanted):
    """The terms are positive, so `wanted` is also the sum of their sizes."""
    return np.abs(found / wanted - 1).max() / ROUNDING


def product(x, y):
    return [ops.contract(x, [0, 1], y, [1, 2], [0, 2])]


def test_adding_in_order_would_break_the_bounds():
    x = tenths(1 << 16)
    assert roundings(np.cumsum(x)[-1], x.sum(dtype=float64)) > 10 * PRODUCT_BOUND


@on_threads
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((4_000_037,), (0,)),
        ((5, 1 << 19), (1,)),
        ((1 << 19, 3), (0,)),
        ((1 << 19, 3), (0, 1)),
        ((70_001, 24), (0,)),
        ((1024, 4, 512), (0, 2)),
    ],
    ids=str,
)
def test_the_error_of_a_sum_does_not_grow(shape, axes, threads):
    total = compiled(lambda x: [ops.Sum(axes)(x)], [tenths(*shape)], threads=threads)
    for x in (tenths(*shape), drawn(*shape)):
        assert roundings(total([x], {})[0], x.sum(axes, dtype=float64)) <= SUM_BOUND


@on_threads
@pytest.mark.parametrize(("m", "k", "n"), [(1, 1 << 21, 1), (12, 70_001, 16), (64, 16384, 64)])
def test_the_error_of_a_product_does_not_grow(m, k, n, threads):
    multiply = compiled(product, [tenths(m, k), tenths(k, n)], threads=threads)
    for make in (tenths, drawn):
        x, y = make(m, k), make(k, n)
        wanted = x.astype(float64) @ y.astype(float64)
        assert roundings(multiply([x, y], {})[0], wanted) <= PRODUCT_BOUND


def fused_sum(x):
    shares = ops.divide(x, ops.broadcast(ops.Sum((1,))(x), x.shape, (1,)))
    return [ops.Sum((0,))(shares), shares]


def scatter(ids, x):
    return [ops.ScatterAdd()(ops.full((4, x.shape[1]), 0, x.dtype), ids, x)]


def scatter_operands(rows):
    return np.random.default_rng(0).integers(0, 4, rows, np.int32), drawn(rows, 16)


@on_threads
def test_sums_taken_in_order_err_as_the_root_of_their_length(threads):
    rows = 1 << 16
    found, shares = run(fused_sum, drawn(rows, 16), threads=threads)
    assert roundings(found, shares.sum(0, dtype=float64)) <= 2 * rows**0.5
    ids, x = scatter_operands(rows)
    wanted = np.stack([x[ids == n].sum(0, dtype=float64) for n in range(4)])
    assert roundings(run(scatter, ids, x, threads=threads)[0], wanted) <= 2 * (rows / 4) ** 0.5


@pytest.mark.parametrize("dtype", [float16, bfloat16], ids=str)
def test_halves_accumulate_in_float32(dtype):
    """In their own type, a total of ones stops at 2048 or at 256."""
    x, ids = np.ones((8192, 2), dtype), np.zeros(8192, np.int32)

    def build(ids, x):
        return [ops.Sum((0,))(x), ops.contract(x, [0, 1], x, [0, 1], [1]), *scatter(ids, x)]

    total, squares, table = (x.astype(float32).tolist() for x in run(build, ids, x))
    assert total == squares == table[0] == [8192, 8192]


def test_float64_sums_keep_their_digits():
    x = np.random.default_rng(0).integers(0, 2**32, 1 << 20)
    assert run(lambda x: [ops.Sum((0,))(x)], x.astype(float64))[0] == x.sum()


@pytest.mark.parametrize("threads", [2, 5])
@pytest.mark.parametrize(
    ("build", "operands"),
    [
        (lambda x: [ops.Sum((0, 1))(x)], lambda: [drawn(1 << 16, 16)]),
        (fused_sum, lambda: [drawn(1 << 16, 16)]),
        (scatter, lambda: scatter_operands(1 << 16)),
        (product, lambda: [drawn(12, 70_001), drawn(70_001, 16)]),
    ],
    ids=["sum", "fused", "scatter", "product"],
)
def test_every_run_gives_the_same_bits(build, operands, threads):
    arrays = operands()
    first = run(build, *arrays, threads=threads)[0]
    again = compiled(build, arrays, threads=threads)
    for _ in range(10):
        assert_same_bits(again(arrays, {})[0], first)
    # The same values at an address with another alignment.
    moved = [np.concatenate([x.ravel()[:1], x.ravel()])[1:].reshape(x.shape) for x in arrays]
    assert_same_bits(again(moved, {})[0], first)
