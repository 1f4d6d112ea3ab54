"""Running totals, sorts and searches have NumPy's results, at every length and on any data."""

import ml_dtypes
import numpy as np
import pytest

import tensorweld as tw

ANY_LENGTH = {0: {0: "rows", 1: "n"}}
DTYPES = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16, np.bool_, np.int8, np.uint16]
DTYPES += [np.int32, np.uint32, np.int64, np.uint64]


def drawn(rng, shape, dtype):
    """Any bits at all, with many repeats, and among floats both zeros and NaNs of either sign."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    x = rng.integers(0, 256, (*shape, dtype.itemsize), np.uint8).view(dtype)[..., 0]
    if dtype.kind in "iu":
        special = np.array([0, 1, np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    else:
        special = np.array([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1], dtype)
    return np.where(rng.random(shape) < 0.3, rng.choice(special, shape), x)


def stable_order(x, descending):
    with np.errstate(invalid="ignore"):
        x = x.astype(np.float32) if x.dtype == ml_dtypes.bfloat16 else x
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if descending else ranks, kind="stable")


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda x: x.__name__)
@pytest.mark.thorough(but="^(float32|bfloat16|int8|uint64)$")
def test_sorts_are_stable_to_the_bit(dtype):
    rng, descending = np.random.default_rng(0), DTYPES.index(dtype) % 2 == 1
    both = tw.jit(
        lambda x: (tw.sort(x, descending=descending), tw.argsort(x, descending=descending)),
        dynamic_axes=ANY_LENGTH,
    )
    for shape in [(0, 5), (2, 0), (1, 40_000), *((3, n) for n in [*range(1, 270), 1000])]:
        x = drawn(rng, shape, dtype)
        values, order = map(np.asarray, both(x))
        np.testing.assert_array_equal(order, stable_order(x, descending))
        assert values.tobytes() == np.take_along_axis(x, order, -1).tobytes()


PATTERNS = {
    "rising": lambda n: np.arange(n),
    "falling": lambda n: -np.arange(n),
    "equal": lambda n: np.full(n, 7),
    "two values": lambda n: np.arange(n) % 2,
    "organ pipe": lambda n: np.minimum(np.arange(n), n - np.arange(n)),
    "saw": lambda n: np.arange(n) % 1024,
    "powers": lambda n: 1 << np.arange(n) % 31,
}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.thorough(but="3")
def test_patterns_are_sorted(threads):
    ranked = tw.jit(lambda x: (tw.sort(x), tw.top_k(x, 40)), threads=threads)
    for pattern in PATTERNS.values():
        x = pattern(1 << 17).astype(np.int32)
        values, top = ranked(x)
        np.testing.assert_array_equal(values, np.sort(x))
        np.testing.assert_array_equal(top.indices, stable_order(x, True)[:40])
        np.testing.assert_array_equal(top.values, np.sort(x)[::-1][:40])


def test_halving_the_bounds_sorts_where_pivots_are_given_up(monkeypatch, tmp_path):
    from tensorweld._loops.cpu import sorting

    monkeypatch.setattr(sorting, "_PATIENCE", 2)
    monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path))
    x = drawn(np.random.default_rng(1), (20_011,), np.int64) >> np.arange(20_011) % 64
    np.testing.assert_array_equal(tw.sort(x), np.sort(x))


@pytest.mark.parametrize(("length", "k"), [(5, 0), (5, 5), (16, 3), (17, 17), (100, 1), (3000, 70)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.thorough(but="float32")
def test_top_k_is_the_start_of_a_descending_sort(length, k, dtype):
    x = drawn(np.random.default_rng(length), (length, 3), dtype)
    values, indices = tw.eval(tw.top_k(x, k, axis=0))
    np.testing.assert_array_equal(indices, stable_order(x.T, True).T[:k])
    assert np.asarray(values).tobytes() == np.take_along_axis(x, np.asarray(indices), 0).tobytes()


def test_top_k_refuses_more_than_there_are():
    for k in (6, -1):
        with pytest.raises(tw.ShapeError, match=f"top {k} of 5"):
            tw.top_k(np.ones(5), k)
    with pytest.raises(tw.ShapeError, match="top 6 of n elements when n is 5"):
        tw.jit(lambda x: tw.top_k(x, 6), dynamic_axes={0: {0: "n"}})(np.ones(5))


@pytest.mark.parametrize("dtype", [np.float32, np.uint64, np.int8])
@pytest.mark.thorough(but="float32")
def test_searches_match_at_any_length(dtype):
    rng = np.random.default_rng(2)
    search = tw.jit(
        lambda x, y: [tw.searchsorted(x, y, side=side) for side in ("left", "right")],
        dynamic_axes={0: {0: "n"}},
    )
    for length in [*range(40), 1023, 1024, 1025]:
        table = np.sort(drawn(rng, (length,), dtype))
        queries = rng.choice(np.concat([table, drawn(rng, (20,), dtype)]), 50)
        for found, side in zip(search(table, queries), ("left", "right"), strict=True):
            np.testing.assert_array_equal(found, np.searchsorted(table, queries, side))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((16, 3), 0), ((100_000,), 0), ((50, 17), 1), ((3, 40, 2077), 1), ((99, 3), 0)],
)
def test_running_totals_have_numpys_bits(shape, axis):
    x = np.random.default_rng(3).normal(1, 0.01, shape).astype(np.float32)
    sums, products = tw.eval(tw.cumulative_sum(x, axis=axis), tw.cumulative_prod(x, axis=axis))
    np.testing.assert_array_equal(sums, np.cumsum(x, axis))
    np.testing.assert_array_equal(products, np.cumprod(x, axis))


def test_no_inner_stretch_of_a_product_overflows():
    x = np.full(400, 3, np.float32)
    x[5] = 0
    np.testing.assert_array_equal(tw.cumulative_prod(x), np.cumprod(x))
    slope = tw.grad(lambda x: tw.sum(tw.cumulative_prod(x)[:40]))(x[:60])
    np.testing.assert_allclose(slope[5], sum(3.0**n for n in range(5, 40)), rtol=1e-5)
    assert not np.asarray(slope)[6:].any()


def test_derivatives_of_long_lines(any_device):
    x = np.random.default_rng(4).normal(1, 0.3, (2, 40))
    x[0, 7] = 0
    for f in (tw.cumulative_prod, tw.cumulative_sum, tw.sort):
        for device, order in [("cpu", 1), (any_device, 2)]:
            given = (tw.asarray(x, device=device),)
            tw.testing.check_grads(lambda x, f=f: tw.sin(f(x, axis=1)), given, order)
