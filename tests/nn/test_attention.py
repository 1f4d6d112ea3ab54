import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensorweld as tw
from tensorweld import nn


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def causal_by_numpy(q, k, v):
    k, v = (np.repeat(x, len(q) // len(k), axis=0).astype(np.float64) for x in (k, v))
    scores = q @ k.mT / np.sqrt(q.shape[-1])
    weights = np.exp(scores) * np.tri(*scores.shape[1:], k.shape[1] - q.shape[1])
    return weights / weights.sum(-1, keepdims=True) @ v


@pytest.mark.parametrize(("queries", "keys"), [(1, 9), (5, 9), (150, 333)])
def test_causal_queries_stand_at_the_end(queries, keys):
    q, (k, v) = normal(4, queries, 16), normal(2, 2, keys, 16, seed=1)
    found = tw.jit(lambda *xs: nn.attention(*xs, causal=True))(q, k, v)
    assert_allclose(np.asarray(found), causal_by_numpy(q, k, v), atol=1e-5)


def test_a_soft_cap_bounds_the_scores_and_not_the_mask():
    q, k, v = normal(3, 1, 5, 4) * 3
    weights = np.exp(2 * np.tanh(q @ k.mT / 4)) * np.tri(5)
    found = nn.attention(q, k, v, np.tri(5, dtype=bool), soft_cap=2)
    assert_allclose(np.asarray(found), weights / weights.sum(-1, keepdims=True) @ v, atol=1e-5)
    with pytest.raises(tw.InputError, match="soft_cap must be a positive number"):
        nn.attention(q, k, v, soft_cap=0)


def test_rotary_is_a_complex_product():
    x, positions = normal(2, 3, 8), np.array([0, 7, 50])
    turned = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * positions[:, None] / [1, 3, 9, 27])
    expected = np.concatenate([turned.real, turned.imag], axis=-1)
    assert_allclose(np.asarray(nn.rotary(x, positions, 81)), expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["size", "tensor"])
def test_a_cache_gives_what_the_whole_sequence_gives(kind):
    layer, x, traces = nn.MultiHeadAttention(16, 4, 2, rotary=100), normal(2, 9, 16), []

    @tw.jit(donate_argnames="cache", dynamic_axes={"x": {1: "new"}, "past": {0: "past"}})
    def extend(x, cache, past, start):
        traces.append(None)
        return layer.extend(x, cache, past.shape[0] if kind == "size" else start)

    cache, parts = layer.cache(10, [2]), []
    for start, stop in [(0, 4), (4, 5), (5, 6), (6, 9)]:
        y, cache = extend(x[:, start:stop], cache, np.empty((start, 0)), start)
        parts.append(np.asarray(y))
    assert_allclose(np.concatenate(parts, 1), np.asarray(layer(x, causal=True)), atol=1e-5)
    assert len(traces) == 1
    with pytest.raises(tw.TensorweldError, match=r"position in the cache|reaches outside"):
        extend(x[:, :2], cache, np.empty((9, 0)), 9)


@pytest.mark.parametrize("run_time", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_memory_grows_linearly(causal, run_time):
    axes = {n: {1: "length"} for n in range(3)} if run_time else {}
    run = tw.jit(lambda q, k, v: nn.attention(q, k, v, causal=causal), dynamic_axes=axes, threads=2)

    def held(length):
        plan = run.plan(*(tw.ShapeDtypeStruct((n, length, 64), tw.float32) for n in (4, 2, 2)))
        return plan.scratch_bytes + plan.workspace_bytes

    assert held(16384) <= 4.5 * held(4096)


def test_memory_of_the_gradient_has_no_cliff():
    slopes = tw.grad(lambda *x: nn.attention(*x, causal=True).sum(), argnums=(0, 1, 2))

    def held(queries, keys):
        forms = (tw.ShapeDtypeStruct((8, n, 64), tw.float32) for n in (queries, keys, keys))
        plan = tw.jit(slopes, threads=2).plan(*forms)
        return plan.scratch_bytes + plan.workspace_bytes

    longest = held(2048, 2048)
    assert longest < 8 * 2048 * 2048 * 4 / 2
    assert all(held(*sizes) < 1.1 * longest for sizes in [(2047, 2047), (1000, 1000), (1500, 2048)])


def test_what_is_cheap_to_make_and_large_to_keep_is_computed_again_whatever_its_shape():
    def centred(xp, x, weights):
        wide = xp.tanh(x @ weights)
        return ((wide - wide.mean(0)) ** 2).max(1)

    x, weights = normal(6000, 4), normal(4, 700, seed=1)
    compiled = tw.jit(lambda *given: centred(tw, *given), threads=2)
    assert compiled.plan(x, weights).scratch_bytes > 6000 * 700 * 4  # the tanh is most of the work
    assert_allclose(compiled(x, weights), centred(np, x, weights), atol=1e-4)

    def projected(xp, x, weights):
        wide = x @ weights
        return xp.tanh(xp.exp(wide - wide.mean(0))).max(1)

    compiled = tw.jit(lambda *given: projected(tw, *given), threads=2)
    assert compiled.plan(x, weights).scratch_bytes < 6000 * 700
    assert_allclose(compiled(x, weights), projected(np, x, weights), atol=1e-4)


def stack_gradient(**options):
    layers = [nn.MultiHeadAttention(32, 2, 1, rotary=1e4, seed=seed) for seed in range(3)]

    def loss(layers, x):
        for layer in layers:
            x = x + layer(x, causal=True)
        return (x**2).mean()

    return tw.jit(tw.grad(loss, argnums=(0, 1)), **options), layers


@pytest.mark.parametrize("axes", [{}, {1: {1: "length"}}])
def test_memory_of_a_stacks_gradient_grows_linearly(axes):
    gradient, layers = stack_gradient(dynamic_axes=axes, threads=2)

    def held(length):
        plan = gradient.plan(layers, tw.ShapeDtypeStruct((1, length, 32), tw.float32))
        return plan.scratch_bytes + plan.workspace_bytes

    assert held(16384) <= 4.5 * held(4096)


@pytest.mark.parametrize(
    ("axes", "lengths", "threads"), [({}, [2048], 2), ({1: {1: "length"}}, [1, 37, 300], 3)]
)
@pytest.mark.thorough(but="axes1")
def test_scores_that_are_computed_again_give_the_references_gradient(axes, lengths, threads):
    gradient, layers = stack_gradient(dynamic_axes=axes, threads=threads)
    oracle, _ = stack_gradient(device="reference")
    for length in lengths:
        x = normal(1, length, 32)
        found, expected = (tw.tree.leaves(f(layers, x)) for f in (gradient, oracle))
        for ours, theirs in zip(found, expected, strict=True):
            assert_allclose(ours, theirs, atol=2e-5 * max(np.abs(theirs).max(), 1e-2))


def test_a_square_is_not_computed_again_from_an_input_that_was_overwritten():
    def update(xp, x, column):
        square = xp.exp(x * column)
        total = square.sum(1, keepdims=True).mean()
        return xp.exp(x * column) + 1, (square / total).max(1)

    x, column = normal(2048, 2048) / 4, normal(2048, 1)
    found = tw.jit(lambda *given: update(tw, *given), donate_argnums=0)(tw.asarray(x), column)
    for ours, theirs in zip(found, update(np, x, column), strict=True):
        assert_allclose(ours, theirs, rtol=1e-4)


def test_a_square_that_is_computed_again_still_holds_its_own_maximum():
    def winners(q, k, ids):
        scores = tw.sum(q[:, None] * tw.take(k, ids, axis=0), axis=-1)
        top = tw.max(scores, axis=-1, keepdims=True)
        # These fuse with the first scores alone, and so would have them added up in another order.
        users = tw.exp(scores / 99), tw.tanh(scores), tw.sin(scores), tw.log(scores * scores + 1)
        total = top.sum() + sum(x.max(-1).sum() + x.min(-1).sum() for x in users)
        return tw.where(scores == top, total, 0.0).sum(-1) / total

    ids = np.random.default_rng(0).integers(0, 9, (2050, 2050), np.int32)
    found = tw.jit(winners)(normal(2050, 24), normal(9, 24, seed=1), ids)
    assert np.asarray(found).min() > 0.9
