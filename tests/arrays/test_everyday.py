"""The compositions beyond the standard, against NumPy, SciPy and JAX."""

import warnings

import numpy as np
import pytest
from arrays.checks import assert_same, special_values

import tensorweld as tw
from tensorweld import nn

INF, NAN = np.inf, np.nan
CUBE = np.random.default_rng(0).normal(size=(3, 4, 5))
CORNERS = np.array(
    [[-INF, -INF, -INF], [-INF, 0, 1], [INF, 1, 2], [INF, -INF, INF], [NAN, 1, 2], [1e3, 1e3, -1e3]]
)
AXES = [None, 0, -1, (0, -1), ()]
REDUCED = [CUBE, CORNERS, CORNERS[:, :2], np.arange(6).reshape(2, 3), np.zeros((2, 0))]


def tensor(x, dtype=None):
    return tw.asarray(x, dtype=dtype, device="reference")


def any_length(function):
    return tw.jit(function, dynamic_axes={0: {0: "n"}})


@pytest.fixture(autouse=True)
def _quiet_oracles():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        yield


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("axis", AXES)
def test_logsumexp(axis, keepdims):
    special = pytest.importorskip("scipy.special")
    for x in REDUCED[:-1]:
        expected = np.asarray(special.logsumexp(x * 1.0, axis=axis, keepdims=keepdims))
        assert_same(tw.logsumexp(tensor(x), axis=axis, keepdims=keepdims), expected, 1e-12, 1e-15)


def test_logsumexp_of_nothing_has_no_gradient():
    assert tw.logsumexp(tensor(np.zeros((2, 0))), axis=1).tolist() == [-INF, -INF]
    gradient = tw.grad(lambda x: tw.logsumexp(x, axis=1).sum())(tensor(CORNERS[:2]))
    np.testing.assert_allclose(gradient, [[0, 0, 0], [0, 1 / (1 + np.e), 1 / (1 + 1 / np.e)]])


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("axis", AXES[:-1])
def test_median(axis, keepdims):
    for x in REDUCED:
        oracle = np.median if x.size else np.mean  # NumPy's median cannot reshape some empty ones
        expected = np.asarray(oracle(x, axis=axis, keepdims=keepdims))
        assert_same(tw.median(tensor(x), axis=axis, keepdims=keepdims), expected)


def test_half_floats_and_large_values_do_not_overflow():
    assert_same(tw.median(tensor([6e4, 6e4], tw.float16)), np.float16(6e4))
    assert float(tw.median(tensor([1.7e308]))) == 1.7e308
    assert_same(tw.logsumexp(tensor(np.zeros(70000, np.float16))), np.float16(np.log(70000)))
    ones = tensor(np.ones(3000, np.float16))
    assert_same(tw.bincount(tensor(np.zeros(3000, int)), ones), np.float16([3000]))


@pytest.mark.parametrize("device", ["reference", pytest.param("cpu", marks=pytest.mark.thorough)])
def test_run_time_sizes(device):
    def together(x):
        ids = (x > 0).astype(tw.int8)
        halves = tw.split(tw.concat([x, -x]), 2)
        others = tw.diag(tw.diag(x, 1), 1), tw.bincount(ids, length=2), halves[1]
        return tw.logsumexp(x), tw.median(x), nn.one_hot(ids, 2), *others

    compiled = any_length(together)
    for n in (0, 1, 4, 5):
        x = CUBE[0, 0, :n]
        ids = (x > 0).astype(int)
        expected = np.log(np.exp(x).sum()), np.median(x), np.eye(2, dtype="f")[ids], x
        expected += np.bincount(ids, minlength=2), -x
        assert_same(compiled(tw.asarray(x, device=device)), expected, 1e-12)


@pytest.mark.parametrize(
    "cuts", [1, 2, [1, 3], [], [3, 1], [-1], [2, 9], np.array([2]), np.int8(4)]
)
def test_split(cuts):
    assert_same(tw.split(tensor(CUBE), cuts, -2), np.split(CUBE, cuts, -2))


@pytest.mark.parametrize("k", [-5, -1, 0, 2, 7])
def test_diag(k):
    for x in (
        CUBE[0],
        CUBE[0].T,
        CUBE[0] > 0,
        CORNERS[3],
        CORNERS[3] > 0,
        CUBE[0, :0],
        np.zeros(0),
    ):
        assert_same(tw.diag(tensor(x), k), np.diag(x, k))


def test_bincount():
    x, weights = np.uint8([3, 0, 3, 255]), np.array([0.5, INF, 2, -1])
    assert_same(tw.bincount(tensor(x)), np.bincount(x))
    assert_same(tw.bincount(tensor(x), weights, 300), np.bincount(x, weights, 300))
    assert_same(tw.bincount(tensor(x > 0)), np.bincount(x > 0))
    assert tw.bincount(tensor(x), x, length=4).tolist() == [0, 0, 0, 6]
    assert tw.bincount(tensor(x), length=0).tolist() == []
    assert tw.bincount([], minlength=2).tolist() == [0, 0]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "bool"])
def test_nan_to_num(dtype):
    x = special_values(dtype)
    for options in ({}, {"nan": INF, "posinf": 1, "neginf": -2}):
        assert_same(tw.nan_to_num(tensor(x), **options), np.nan_to_num(x, **options))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint8"])
@pytest.mark.parametrize("options", [{}, {"rtol": 0.5, "atol": 0.1}, {"equal_nan": True}])
def test_isclose(dtype, options):
    x = special_values(dtype)
    assert_same(tw.isclose(tensor(x)[:, None], x, **options), np.isclose(x[:, None], x, **options))
    assert bool(tw.allclose(tensor(x), x, **options)) == np.allclose(x, x, **options)


@pytest.mark.parametrize("axis", [-1, 0, 1])
def test_one_hot(axis):
    jax = pytest.importorskip("jax")
    classes = np.int8([[0, -1], [2, 127]])
    expected = np.asarray(jax.nn.one_hot(classes.astype("i"), 300, axis=axis, dtype="float32"))
    assert_same(nn.one_hot(tensor(classes), 300, axis=axis), expected)
    assert nn.one_hot(tensor([3, 1]), 2, dtype=tw.bool).tolist() == [[False, False], [False, True]]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: tw.split(CUBE, 2), tw.ShapeError, "size 3 does not divide into 2"),
        (lambda: tw.split(CUBE, 0), tw.ShapeError, "at least one part"),
        (lambda: any_length(lambda x: tw.split(x, 3))(CUBE), tw.ShapeError, "size n does not"),
        (lambda: tw.diag(CUBE), tw.ShapeError, "a vector or a matrix"),
        (lambda: tw.median(CUBE, axis=3), tw.ShapeError, "median: axis 3"),
        (lambda: tw.bincount([0.5]), tw.DTypeError, "integers"),
        (lambda: tw.bincount([[1]]), tw.ShapeError, "a vector"),
        (lambda: tw.bincount([1], [1, 2]), tw.ShapeError, "weights as long"),
        (lambda: tw.bincount([1], length=-1), tw.ShapeError, "length cannot be negative"),
        (lambda: tw.bincount(tensor([-2])), ValueError, "negative values, such as -2"),
        (lambda: tw.bincount([-2], length=3).tolist(), IndexError, "bincount: index -2"),
        (lambda: tw.jit(tw.bincount)(np.arange(3)), tw.TraceError, "needs length="),
        (lambda: nn.one_hot([0.5], 2), tw.DTypeError, "integers"),
        (lambda: nn.one_hot([0], -1), tw.ShapeError, "negative"),
    ],
)
def test_errors(call, error, words):
    with pytest.raises(error, match=words):
        call()
