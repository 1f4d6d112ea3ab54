"""Loops, branches, running totals and sorts on every GPU back end."""

import numpy as np
import pytest
from control.programs import OURS, arguments, checkpointed, converging, filling, switching

import tensorweld as tw


def agree(device, function, *args):
    expected = tw.jit(function, device="reference")(*args)
    found = tw.jit(function, device=device)(*args)
    for x, y in zip(tw.tree.leaves(found), tw.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-3, atol=1e-5, strict=True)


@pytest.mark.parametrize("program", [switching, checkpointed, filling], ids=lambda x: x.__name__)
@pytest.mark.thorough(but="webgpu|cuda|filling")
def test_gradients(device, program):
    def loss(*args):
        return sum(tw.sum(x * x) for x in tw.tree.leaves(program(OURS, *args)))

    agree(device, tw.value_and_grad(loss, (0, 1, 2)), *arguments())


def test_a_mapped_while(any_device):
    h, w, xs = arguments()
    agree(any_device, tw.vmap(lambda h: converging(OURS, h, tw.asarray(w), tw.asarray(xs))), xs + h)


def test_run_time_lengths_donations_and_profiles(device):
    def totals(x, xs):
        last, ys = tw.scan(lambda c, y: (c + y, c > 2), x, xs, reverse=True)
        return last, tw.reshape(ys, (-1,))

    step = tw.jit(totals, device=device, donate_argnums=0, dynamic_axes={1: {0: "n"}})
    for count in (5, 0):
        x, xs = tw.eval(tw.zeros(3, dtype=tw.float32, device=device)), np.ones((count, 3), "f")
        assert any(timing.seconds for timing in step.plan(x, xs).profile(runs=1))
        last, ys = step(x, xs)
        assert last.tolist() == [count] * 3
        assert ys.tolist() == np.repeat(np.arange(count)[::-1] > 2, 3).tolist()


def test_a_bad_index_ends_a_loop(device):
    with pytest.raises(IndexError, match="index 3 is out of range"):
        tw.jit(lambda x: tw.fori_loop(0, 99, lambda i, v: v + v[i], x), device=device)(
            np.ones(3, "f")
        )


def test_sorts_and_running_totals(device):
    x = np.random.default_rng(0).normal(size=600).astype(np.float32)
    agree(device, lambda x: (tw.sort(x), tw.top_k(x, 5), tw.cumulative_sum(abs(x))), x)


def test_no_inner_stretch_of_a_product_overflows(any_device):
    x = np.full(400, 3, np.float32)
    x[:6] = 1e-30, 1e30, 1e30, 1e-30, -2, 0
    agree(any_device, tw.cumulative_prod, x)
    agree(any_device, tw.grad(lambda x: tw.sum(tw.cumulative_prod(x))), x[4:40])
