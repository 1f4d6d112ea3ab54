"""Keyed random numbers: the generator's bits, the distributions, and purity."""

import math

import numpy as np
import pytest
from arrays.checks import assert_same

import tensorweld as tw
from tensorweld import random

COUNT = 40_000


@pytest.fixture
def key():
    return random.key(7).to_device("reference")


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_threefry_gives_the_published_answers(device):
    for words, counter, answer in [
        ([0, 0], 0, [0x6B200159, 0x99BA4EFE]),
        ([0xFFFFFFFF] * 2, 2**64 - 1, [0x1CB996FC, 0xBB002BE7]),
        ([0x13198A2E, 0x03707344], 0x243F6A8885A308D3, [0xC4923A9C, 0x483DF7A0]),
    ]:
        key = tw.asarray(words, dtype=tw.uint32, device=device)
        assert random.fold_in(key, counter).tolist() == answer


def test_keys_bits_and_uniform_floats_are_those_of_jax():
    jax = pytest.importorskip("jax")

    def draws(module, key):
        shape, third = (3, 5), module.split(key, 3)[2]
        found = [third, module.fold_in(key, 9), module.bits(key, shape, np.uint32)]
        return [*found, module.uniform(third, shape, np.float32)]

    want = draws(jax.random, jax.random.PRNGKey(42))
    assert_same(tw.eval(draws(random, random.key(42))), [np.asarray(x) for x in want])


@pytest.mark.parametrize("dtype", [tw.float32, tw.float64], ids=str)
@pytest.mark.parametrize(
    ("name", "cumulative"),
    [
        ("uniform", lambda x: x),
        ("normal", np.vectorize(lambda x: (1 + math.erf(x / math.sqrt(2))) / 2)),
        ("exponential", lambda x: -np.expm1(-x)),
        ("gumbel", lambda x: np.exp(-np.exp(-x))),
    ],
)
def test_continuous_distributions(key, name, cumulative, dtype):
    drawn = np.asarray(getattr(random, name)(key, (COUNT,), dtype))
    assert drawn.dtype == dtype
    gap = np.abs(cumulative(np.sort(drawn)) - np.linspace(0, 1, COUNT)).max()
    assert gap < 1.95 / math.sqrt(COUNT)  # Kolmogorov and Smirnov's test at 0.1%
    assert abs(np.corrcoef(drawn[1:], drawn[:-1])[0, 1]) < 4 / math.sqrt(COUNT)


def assert_frequencies(drawn, chances):
    counts, chances = np.bincount(np.asarray(drawn), minlength=len(chances)), np.array(chances)
    expected = counts.sum() * chances
    assert (abs(counts - expected) <= 4 * np.sqrt(expected * (1 - chances))).all()


def test_discrete_distributions(key):
    chances = [0.1, 0, 0.6, 0.3]
    assert_frequencies(random.categorical(key, tw.log(chances), shape=(COUNT,)), chances)
    assert_frequencies(random.choice(key, 4, (COUNT,), p=chances), chances)
    assert_frequencies(random.choice(key, 4, (COUNT,)), [0.25] * 4)
    assert_frequencies(random.randint(key, (COUNT,), -2, 3, tw.int8) + 2, [0.2] * 5)
    for p in (0.0, 0.3, 1.0):
        assert_frequencies(random.bernoulli(key, p, (COUNT,)), [1 - p, p])
    keys = random.split(key, 6000)
    first = tw.vmap(lambda k: random.choice(k, 4, (2,), replace=False, p=chances))(keys)
    assert_frequencies(first[:, 0], chances)
    assert not tw.any(first[:, 0] == first[:, 1])
    orders = np.asarray(tw.vmap(lambda k: random.permutation(k, 3))(keys))
    assert (np.sort(orders) == [0, 1, 2]).all()
    assert_frequencies(np.unique(orders, axis=0, return_inverse=True)[1].ravel(), [1 / 6] * 6)


def test_wide_integer_ranges_have_no_bias(key):
    assert_frequencies(random.randint(key, (COUNT,), -(2**63), 2**62) // 2**62 + 2, [1 / 3] * 3)
    whole = random.randint(key, (COUNT,), 0, 2**64, tw.uint64)
    assert_frequencies(tw.astype(whole >> 63, tw.int8), [0.5, 0.5])


@pytest.mark.parametrize("dtype", [tw.float16, tw.bfloat16, tw.float32], ids=str)
def test_uniform_never_reaches_its_upper_end(key, dtype):
    drawn = np.asarray(random.uniform(key, (COUNT,), dtype, 100, 102), np.float64)
    assert 100 <= drawn.min() < 100.1 < 101.4 < drawn.max() < 102


def test_draws_are_pure_and_pass_through_transforms():
    def draw(key):
        return random.uniform(key, (5,), tw.float32)

    keys = tw.eval(random.split(random.key(1), 3))
    rows = np.stack([draw(key) for key in keys])
    assert len(np.unique(rows)) == rows.size
    assert_same(tw.jit(tw.vmap(draw))(keys), rows)
    assert_same(draw(keys[1].to_device("reference")), rows[1])
    assert_same(tw.jit(random.fold_in)(random.key(1), 2), keys[2])
    sized = tw.jit(lambda x: random.uniform(keys[0], x.shape, x.dtype), dynamic_axes={0: {0: "n"}})
    assert_same(sized(rows[0]), rows[0])


def test_mistakes(key):
    with pytest.raises(tw.DTypeError, match=r"random.key\(seed\)"):
        random.normal(0, (2,))
    with pytest.raises(tw.DTypeError, match="one integer"):
        random.key(0.5)
    with pytest.raises(tw.DTypeError, match="gives floats"):
        random.uniform(key, (2,), tw.int32)
    with pytest.raises(ValueError, match="no integer"):
        random.randint(key, (), 3, 3)
    with pytest.raises(tw.ShapeError, match="without repeats"):
        random.choice(key, 2, (3,), replace=False)
