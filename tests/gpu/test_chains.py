"""Stages that share a kernel give what they give apart, under any legal choices."""

import numpy as np
import pytest
from fuzz.choices import Drawer

import tensorweld as tw
from tensorweld import nn

ROWS, SLOTS, WIDTH = 37, 8, 32


def whole(random, *shape, dtype=np.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return random.integers(-2, 3, shape).astype(dtype)


def lists(random, rows, size):
    """With empty lists, full ones, and unused slots in the middle."""
    ids = random.integers(-size // 4, size, (rows, SLOTS), np.int32)
    return np.where(np.arange(SLOTS) < random.integers(0, SLOTS + 1, (rows, 1)), ids, -1)


def bag(table, ids):
    return tw.where((ids >= 0)[..., None], table[tw.maximum(ids, 0)], 0).sum(1)


def bucketed_network(random, rows=ROWS, width=WIDTH):
    def loss(weights, ours, theirs, bucket):
        table, bias, first, second = weights
        sides = [nn.pairwise_mul(tw.clip(bag(table, x) + bias, -2, 2)) for x in (ours, theirs)]
        hidden = nn.relu(nn.select(tw.concat(sides, axis=1) @ first, bucket, buckets=3))
        return nn.select(hidden @ second, bucket, buckets=3).sum()

    weights = [whole(random, *x) for x in ((20, width), (width,), (width, 12), (4, 3))]
    ids = [lists(random, rows, 20) for _ in range(2)]
    return tw.value_and_grad(loss), weights, *ids, random.integers(0, 3, rows, np.int32)


def rows_against_their_totals(random):
    def function(x, scale):
        centred = x - x.max(-1, keepdims=True)
        total = (centred * centred).sum(-1, keepdims=True)
        y = centred * total + scale
        return y, total, y[..., ::-1].min(-1), (y * x).sum((0, 1))

    return function, whole(random, 5, 7, WIDTH), whole(random, WIDTH)


def narrow_rows(random):
    def function(table, ids, x):
        rows = bag(table, ids).astype(tw.int16)
        halves, wanted = (rows * 2).astype(tw.bfloat16), rows > rows.sum(1, keepdims=True)
        kept = tw.where(wanted, halves[:, ::-1], x)
        return wanted, kept, kept.max(1), rows.astype(tw.int8)

    table, x = whole(random, 9, WIDTH, dtype=np.int8), whole(random, ROWS, WIDTH, dtype=tw.bfloat16)
    return function, table, lists(random, ROWS, 9), x


def rows_that_meet(random):
    def function(x, picks):
        first = x * x.sum(1, keepdims=True)
        second = first + tw.roll(first, 1, axis=0)
        picked = tw.take_along_axis(second, picks, axis=1)
        slope = tw.grad(lambda y: (tw.take_along_axis(y, picks, axis=1) * picked).sum())(x)
        return picked.sum(1), slope + first

    return function, whole(random, ROWS, 12), random.integers(0, 12, (ROWS, 4), np.int32)


PROGRAMS = [bucketed_network, rows_against_their_totals, narrow_rows, rows_that_meet]


def plan_of(device, function, *arrays, **options):
    """After checking `function` against the reference."""
    compiled = tw.jit(function, device=device, **options)
    expected = tw.jit(function, device="reference")(*arrays)
    for found, value in zip(*map(tw.tree.leaves, (compiled(*arrays), expected)), strict=True):
        np.testing.assert_array_equal(np.asarray(found), np.asarray(value), strict=True)
    return compiled.plan(*arrays)


@pytest.mark.thorough(but=r"^((shim|cuda)-.*-0|webgpu-.*-1|least-bucketed.*-2)$")
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("program", PROGRAMS)
def test_any_choices_give_the_same_values(any_device, program, seed, monkeypatch):
    monkeypatch.setattr("tensorweld._backends.gpu.compile.model", lambda _: Drawer(seed))
    function, *arrays = program(np.random.default_rng(seed))
    rows = {n: {0: "rows"} for n, x in enumerate(arrays) if np.shape(x[0]) and len(x) == ROWS}
    rows |= {3: {0: "rows"}} if program is bucketed_network else {}
    plan_of(any_device, function, *arrays, dynamic_axes=rows if seed % 2 else None)


def test_a_softmax_is_one_kernel_that_stores_nothing_else(device):
    x = np.random.default_rng(0).normal(size=(3, 200, 96)).astype(np.float32)
    compiled = tw.jit(nn.softmax, device=device)
    expected = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
    np.testing.assert_allclose(np.asarray(compiled(x)), expected, rtol=3e-6)
    assert (len(compiled.plan(x).kernels), compiled.plan(x).scratch_bytes) == (1, 0)


def test_independent_stages_share_a_launch(device):
    def function(xs):
        return [x + 1 for x in xs], xs[1].sum(1)

    random = np.random.default_rng(0)
    arrays = [whole(random, *shape) for shape in ((3,), (5, 700), (2,), (260, 3))]
    assert len(plan_of(device, function, arrays).kernels) == 1
