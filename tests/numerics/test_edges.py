"""A result that fits its dtype is right, though a sum or a square on the way may not fit."""

import math

import numpy as np
import pytest

import tensorweld as tw
from tensorweld import nn, optim

HALVES = pytest.mark.parametrize("dtype", [tw.float16, tw.bfloat16], ids=str)
MANY = 70_000  # beyond the largest float16


def close(got, expected, dtype, atol=0):
    assert got.dtype == dtype
    rtol = {2: 2.0**-7, 4: 1e-6, 8: 1e-14}[np.dtype(dtype).itemsize]
    np.testing.assert_allclose(np.asarray(got).astype(float), expected, rtol=rtol, atol=atol)


@HALVES
def test_softmax_and_its_losses_over_many_classes(dtype):
    logits = np.zeros(MANY, dtype)
    close(nn.softmax(logits)[0], 1 / MANY, dtype)
    close(nn.log_softmax(logits)[0], -math.log(MANY), dtype)
    close(nn.softmax_cross_entropy(logits, np.int32(1)), math.log(MANY), dtype)
    chances = (np.arange(MANY) < 2).astype(dtype) * dtype.type(0.5)
    close(nn.softmax_cross_entropy(logits, chances), math.log(MANY), dtype)
    gradient = tw.grad(nn.softmax_cross_entropy)(logits, np.int32(1))
    close(gradient[:2], [1 / MANY, 1 / MANY - 1], dtype)
    close(tw.grad(lambda x: nn.log_softmax(x).sum())(logits)[0], 0, dtype, atol=1e-6)


@pytest.mark.parametrize("logits", [np.uint8([1, 2]), np.int8([-100, 100])])
def test_integer_logits_do_not_wrap(logits):
    wide = logits.astype(float)
    close(nn.softmax(logits), np.exp(wide) / np.exp(wide).sum(), tw.float64)


@HALVES
@pytest.mark.parametrize("extremum", [tw.max, tw.min])
def test_many_ties_share_the_derivative(dtype, extremum):
    x = np.zeros(MANY, dtype)
    close(tw.grad(extremum)(x), 1 / MANY, dtype)
    close(tw.jvp(extremum, (x,), (np.ones_like(x),))[1], 1, dtype)


def test_partial_results_of_einsum_need_not_fit_float16():
    ones, small = np.ones(MANY, np.float16), np.float16([2.0**-10])
    close(tw.einsum("i,j->j", ones, small), [MANY / 1024], tw.float16)
    close(tw.einsum("i,i,j->j", ones, ones, small), [MANY / 1024], tw.float16)


def test_a_slope_need_not_fit_float16():
    x = np.float16(2.0**-20)
    close(tw.grad(lambda x: tw.log(x) / 1024)(x), 1024, tw.float16)
    x = np.float16(2.0**-10)
    close(tw.grad(lambda x: 1 / x / 1024)(x), -1024, tw.float16)
    close(tw.grad(lambda x: x**-1.5 / 4096)(x), -1.5 * 2**13, tw.float16)
    close(tw.grad(lambda x: tw.atan(x) * 1024)(np.float16(512)), 1024 / (1 + 512**2), tw.float16)


@pytest.mark.parametrize("unit", [np.float16(128), np.float32(1e20), np.float32(1e-25)], ids=str)
def test_the_gradient_of_an_angle_at_any_scale(unit):
    y, x = tw.grad(tw.atan2, (0, 1))(3 * unit, 4 * unit)
    close(tw.stack([y, x]), np.array([4, -3]) / 25 / float(unit), unit.dtype)


def test_gradients_of_lengths_are_zero_at_the_origin():
    zeros = np.zeros(3, np.float32)
    assert tw.grad(tw.atan2, (0, 1))(0.0, 0.0) == (0, 0)
    assert tw.grad(optim.global_norm)(zeros).tolist() == [0, 0, 0]
    assert tw.grad(lambda x: optim.clip_by_global_norm(x, 1.0).sum())(zeros).tolist() == [1, 1, 1]


def test_the_gradient_of_std_is_torchs_for_constant_rows_and_others():
    torch = pytest.importorskip("torch")
    x = np.float32([[2, 2, 2], [1, 2, 4]])
    peer = torch.tensor(x, requires_grad=True)
    peer.std(1).sum().backward()
    close(tw.grad(lambda x: tw.std(x, axis=1, correction=1).sum())(x), peer.grad, tw.float32)


@pytest.mark.parametrize("dtype", [tw.bfloat16, tw.float32, tw.float64], ids=str)
def test_norms_and_clipping_at_every_scale(dtype):
    limits, random = tw.finfo(dtype), np.random.default_rng(0)
    clipped = tw.jit(optim.clip_by_global_norm)
    fixed = tw.jit(lambda gradients: optim.clip_by_global_norm(gradients, 1.0))
    low, high = math.log2(limits.smallest_normal) + 12, math.log2(limits.max) - 4
    for power in np.linspace(low, high, 60):
        parts = [(random.uniform(-1, 1, size) * 2.0**power).astype(dtype) for size in (3, 40)]
        flat = np.concatenate(parts).astype(float)
        norm = math.hypot(*flat)
        close(optim.global_norm(parts), norm, np.float64 if dtype == np.float64 else np.float32)
        close(tw.concat(clipped(parts, norm / 2)), flat / 2, dtype, atol=limits.smallest_normal)
        close(tw.concat(fixed(parts)), flat / max(norm, 1), dtype)


def test_clipping_works_though_the_norm_does_not_fit():
    gradients = np.full(4, 3e38, np.float32)
    assert optim.global_norm(gradients) == math.inf
    close(optim.clip_by_global_norm(gradients, 1e-6), 5e-7, tw.float32)
    close(optim.clip_by_global_norm(np.float32([3e-30, 4e-30]), 1e-30), [6e-31, 8e-31], tw.float32)
    assert tw.isnan(optim.global_norm(np.float32([1e30, math.nan])))
    assert optim.global_norm(np.float32([1, math.inf])) == math.inf


@pytest.mark.parametrize("norm", [nn.layer_norm, nn.rms_norm, nn.BatchNorm(2, momentum=0)])
def test_a_normalisation_whose_squares_overflow_does_not_pass_for_zeros(norm):
    assert tw.isnan(norm(np.float32([[3e20, -4e20], [-4e20, 3e20]]))).all()


def test_batch_statistics_ignore_a_run_time_batch_that_is_too_small():
    forward = tw.jit(lambda layer, x: (layer(x), layer)[1], dynamic_axes={"x": {0: "batch"}})
    x = np.float32([[1, 2], [3, 8]])
    layer = forward(nn.BatchNorm(2, momentum=1), x)
    for count in (1, 0):
        layer = forward(layer, x[:count])
        close(layer.running_mean, x.mean(0), tw.float32)
        close(layer.running_var, x.var(0, ddof=1), tw.float32)


def test_a_small_eps_survives_float16_statistics():
    layer = nn.BatchNorm(1, eps=1e-8, dtype=tw.float16).eval()
    layer.running_var = tw.zeros(1, dtype=tw.float16)
    close(layer(np.float16([[0], [1]])), [[0], [1e4]], tw.float16)


def test_infinite_logits_cost_nothing_or_everything():
    logits, targets = np.float32([1, -1, 1, -1, 1]) * np.inf, np.float32([1, 0, 0, 1, 0.5])
    close(nn.sigmoid_cross_entropy(logits, targets), [0, 0, np.inf, np.inf, np.inf], tw.float32)
    gradient = tw.grad(lambda x: nn.sigmoid_cross_entropy(x, targets).sum())(logits)
    close(gradient, (logits > 0) - targets, tw.float32)
    # The gradient for a target of exactly 0 or 1 is still minus the logit.
    close(tw.grad(nn.sigmoid_cross_entropy, 1)(np.float32(2), np.float32(0)), -2, tw.float32)


def test_huber_loss_at_its_extremes():
    def slopes(errors, delta):
        return tw.grad(lambda x: nn.huber_loss(x, 0, delta).sum())(np.float32(errors)).tolist()

    assert slopes([np.inf, -np.inf, 1], 2.0) == [2, -2, 1]
    assert slopes([3, -5], np.inf) == [3, -5]
    close(nn.huber_loss(np.float16(60_000), np.float16(-60_000), 0.25), 30_000, tw.float16)


def test_dropout_rounds_once():
    x = np.linspace(1, 2, 128).astype(tw.bfloat16)
    got = np.asarray(nn.dropout(x, 0.1, tw.random.key(0)))
    expected = (x.astype(float) / 0.9).astype(tw.bfloat16)
    assert np.array_equal(got[got != 0], expected[got != 0])


@pytest.mark.parametrize("dtype", [tw.float16, tw.float32], ids=str)
def test_uniform_numbers_over_a_span_that_does_not_fit(dtype):
    most, key = float(tw.finfo(dtype).max), tw.random.key(0)
    unit = np.asarray(tw.random.uniform(key, 100, dtype), float)
    got = tw.random.uniform(key, 100, dtype, -most, most)
    close(got, (2 * unit - 1) * most, dtype, atol=most * float(tw.finfo(dtype).eps))
