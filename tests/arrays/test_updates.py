"""`x.at[key]`, and slices whose start is traced."""

import numpy as np
import pytest
from arrays.checks import assert_same

import tensorweld as tw

X = np.random.default_rng(0).normal(size=(4, 6, 5))
IDS = np.array([2, -2, 0, 2, 2, 1, 0])
KEYS = [
    1,
    np.s_[::-2, None, 1:3],
    IDS,
    np.s_[1:, IDS],
    np.s_[IDS, ::2, IDS],
    np.s_[IDS[:, None], IDS, 0],
    np.s_[..., IDS[:0]],
    X > 0,
    np.s_[:, X[0, :, 0] > 0],
]
UFUNCS = {name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide")}
UFUNCS |= {"min": np.minimum, "max": np.maximum}


def tensor(x, dtype=None):
    return tw.asarray(x, dtype=dtype, device="reference")


@pytest.mark.parametrize("name", UFUNCS)
@pytest.mark.parametrize("key", KEYS)
def test_every_value_counts(name, key):
    x = tensor(X)
    for values in (1.5, np.random.default_rng(1).normal(size=X[key].shape)):
        expected = X.flatten()
        UFUNCS[name].at(expected, np.arange(X.size).reshape(X.shape)[key], values)
        assert_same(getattr(x.at[key], name)(values), expected.reshape(X.shape), 1e-12)
    assert_same(x, X)


@pytest.mark.parametrize("key", KEYS)
def test_set_and_get(key):
    x, expected = tensor(X), X.copy()
    expected[key] = values = np.arange(X[key].size).reshape(X[key].shape)
    assert_same((x.at[key].set(values), x.at[key].get(), x), (expected, X[key], X))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float16"])
@pytest.mark.parametrize("name", UFUNCS)
def test_dtypes_are_jaxs(name, dtype):
    jnp = pytest.importorskip("jax.numpy")
    x, values = np.array([0, 3, 100, 1], dtype), np.array([2, 1, 1, 4, 1, 0, 2], dtype)
    if (name, dtype) == ("subtract", "bool"):
        with pytest.raises(tw.DTypeError, match="takes numbers"):
            tensor(x).at[IDS].subtract(values)
    elif name == "divide" and dtype != "float16":
        assert_same(tensor(x).at[[1, 1]].divide(2), x / np.array([1, 4, 1, 1]))
    elif dtype == "bool":  # JAX adds no bools
        found = getattr(tensor(x).at[IDS], name)(values)
        UFUNCS[name].at(x, IDS, values)
        assert_same(found, x)
    else:
        expected = np.asarray(getattr(jnp.asarray(x).at[IDS], name)(values))
        assert_same(getattr(tensor(x).at[IDS], name)(values), expected)


def test_gradient_of_a_product_with_a_zero():
    gradient = tw.grad(lambda x, v: x.at[[0, 0, 0]].multiply(v).sum(), (0, 1))
    found = gradient(tensor([2.0, 7.0]), tensor([3.0, 0.0, 5.0]))
    assert [part.tolist() for part in found] == [[0, 1], [0, 30, 0]]


@pytest.mark.parametrize("device", ["reference", pytest.param("cpu", marks=pytest.mark.thorough)])
def test_run_time_number_of_indices(device):
    scale = tw.jit(
        lambda x, ids: x.at[ids].multiply(2).at[ids].add(1), dynamic_axes={"ids": {0: "n"}}
    )
    for n in (0, 1, 7):
        counts = np.bincount(IDS[:n] % 4, minlength=4)
        assert_same(scale(tw.ones(4, device=device), IDS[:n]), 2.0**counts + counts)


def test_updates_compile():
    def update(x, ids):
        return x.at[:, ids].multiply(2).at[ids, 1].max(0).at[x > 1].add(1)

    assert_same(tw.jit(update)(X, IDS), update(tensor(X), IDS), 1e-12)


MOVING = [
    lambda i: np.s_[i : i + 2],
    lambda i: np.s_[i - 1 : 1 + i],
    lambda i: np.s_[:, i * 3 : (i + 1) * 3],
    lambda i: np.s_[..., i : i + 4 : 3],
    lambda i: np.s_[-i - 2 : -i],
    lambda i: np.s_[i:i],
    lambda i: np.s_[i, None, :, i : i + 2],
    lambda i: np.s_[1:, i : i + 2, i],
    lambda i: np.s_[0, ::2, i : i + 2],
    lambda i: np.s_[i : i + 2, ..., i : i + 3],
    lambda i: np.s_[IDS, i : i + 2, IDS],
    lambda i: np.s_[..., IDS, i : i + 2],
    lambda i: np.s_[X[:, 0, 0] > 0, i : i + 2],
]


@pytest.mark.parametrize("key", MOVING)
def test_a_traced_start_means_what_a_number_does(key):
    def both(x, i):
        part = x[key(i)]
        return part, x.at[key(i)].set(-part), x.at[key(i)].add(part)

    for start in (1, np.int32(1)):
        assert_same(tw.jit(both)(tensor(X), start), both(tensor(X), 1))
    assert_same(both(tensor(X), 1)[0], X[key(1)])


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_a_moving_slice_is_never_cut_short(device):
    x = tw.arange(5, device=device)
    sliced = tw.jit(lambda x, i: x[i : i + 2], dynamic_axes={"x": {0: "n"}})
    block = tw.jit(lambda x, i: tw.dynamic_slice(x, [i], [2]))
    written = tw.jit(lambda x, i: tw.dynamic_update_slice(x, [8, 9], [i]))
    for i in range(-7, 7):
        for function, fits in ((sliced, i != -2), (block, True), (written, True)):
            if fits and (-5 <= i <= -2 or 0 <= i <= 3):
                expected = [i % 5, i % 5 + 1]
                if function is written:
                    expected = [*range(i % 5), 8, 9, *range(i % 5 + 2, 5)]
                assert function(x, i).tolist() == expected
            else:
                with pytest.raises(IndexError, match="slice of length 2"):
                    function(x, i).tolist()


def test_a_start_that_has_a_value_is_clamped_as_before():
    i = tensor(3)
    assert tensor([0, 1, 2, 3])[i : i + 5].tolist() == [3]


def test_moving_slices_in_loops_maps_and_gradients():
    def total(x):
        def step(i, sums):
            return sums.at[:, i : i + 2].add(x[:, i : i + 2] ** 2)

        return tw.fori_loop(0, 5, step, tw.zeros_like(x)).sum()

    x = X[:, :, 0]
    assert_same(tw.jit(tw.grad(total))(x), 2 * x * [1, 2, 2, 2, 2, 1], 1e-12)
    windows = tw.vmap(lambda row, i: row[i : i + 3])(tensor(x), tensor([0, 3, 1, 2], tw.uint8))
    assert_same(windows, np.stack([x[0, :3], x[1, 3:], x[2, 1:4], x[3, 2:5]]))


def test_a_length_may_be_a_run_time_size():
    part = tw.jit(lambda x, y, i: x[i : i + y.shape[0]], dynamic_axes={"y": {0: "n"}})
    for n in (0, 3):
        assert part(tensor(np.arange(5)), np.zeros(n), np.int32(2)).tolist() == [2, 3, 4][:n]


@pytest.mark.parametrize("starts", [(1, 2, 0), (-2, -6, 0), np.array([0, 3, 0])])
def test_dynamic_slices_are_jaxs(starts):
    lax = pytest.importorskip("jax.lax")
    x, update = X.astype("f"), np.ones((2, 3, 5), "f")
    read = np.asarray(lax.dynamic_slice(x, starts, update.shape))
    written = np.asarray(lax.dynamic_update_slice(x, update, starts))
    for given in (starts, tensor(starts)):
        assert_same(tw.dynamic_slice(tensor(x), given, update.shape), read)
        assert_same(tw.dynamic_update_slice(tensor(x), update, given), written)


def traced(function):
    return lambda x: tw.jit(function)(x, 1)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: x.at[4].add(1), IndexError, "index 4 is out of range"),
        (lambda x: x.at[[9]].multiply(2).tolist(), IndexError, "index 9 is out of range"),
        (lambda x: x.astype(tw.int8).at[0].multiply(0.5), tw.DTypeError, "cannot hold"),
        (lambda x: x.at[0].add(X), tw.ShapeError, "broadcast"),
        (lambda x: list(x.at), TypeError, "not iterable"),
        (traced(lambda x, i: x[i:]), tw.TraceError, "fixed length"),
        (traced(lambda x, i: x[i : 2 * i]), tw.TraceError, "fixed length"),
        (traced(lambda x, i: x[i : i + 2 : -1]), tw.TraceError, "positive step"),
        (traced(lambda x, i: x[i : i + 5]), IndexError, "length 5 does not fit"),
        (traced(lambda x, i: x[i : i + 0.5]), tw.DTypeError, "must be integers"),
        (lambda x: tw.dynamic_slice(x, (0, 0), (1, 1, 1)), tw.ShapeError, "2 starts"),
        (lambda x: tw.dynamic_slice(x, (3, 0, 0), (2, 1, 1)), IndexError, "from 3 on"),
        (lambda x: tw.dynamic_slice(x, (-5, 0, 0), (2, 1, 1)), IndexError, "from -5 on"),
        (lambda x: tw.dynamic_slice(x, x[0, 0, :3], (1, 1, 1)), tw.DTypeError, "one integer"),
    ],
)
def test_errors(call, error, words):
    with pytest.raises(error, match=words):
        call(tensor(X))
