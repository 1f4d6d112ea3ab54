import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorweld as tw
from tensorweld import nn
from tensorweld.testing import check_grads


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


class Scaled(nn.Module):
    def __init__(self, factor):
        self.parts = {"first": [nn.Linear(3, 2, seed=0), nn.relu], "shift": np.float32([1, 2])}
        self.factor, self.sizes = factor, [3, 2]

    def __call__(self, x):
        layer, activation = self.parts["first"]
        return activation(layer(x)).reshape(self.sizes[1]) * self.factor + self.parts["shift"]


def test_tensors_are_leaves_and_the_rest_is_static():
    names = ["parts.first.0.weight", "parts.first.0.bias", "parts.shift"]
    assert list(nn.named_tensors(Scaled(2))) == names
    x, run = normal(3), tw.jit(lambda model, x: model(x))
    for model in (Scaled(2), Scaled(3)):
        weight, bias, shift = map(np.asarray, tw.tree.leaves(model))
        expected = np.maximum(weight @ x + bias, 0) * model.factor + shift
        assert_allclose(np.asarray(run(model, x)), expected, rtol=1e-6)


def test_a_gradient_is_a_module():
    gradient = tw.grad(lambda model: model(normal(3)).sum())(Scaled(2))
    assert isinstance(gradient, Scaled)
    assert (gradient.factor, gradient.parts["shift"].tolist()) == (2, [1, 1])


def test_a_module_of_other_leaves_keeps_its_structure():
    model = Scaled(2)
    ranks = tw.tree.map(lambda x: x.ndim, model)
    assert tw.tree.leaves(ranks) == [2, 1, 1]
    assert tw.tree.structure(ranks) == tw.tree.structure(model)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies(clone):
    assert clone(Scaled(2))(normal(3)).tolist() == Scaled(2)(normal(3)).tolist()


def test_switching_back_restores_the_structure():
    model = nn.Sequential(nn.Dropout(), nn.Linear(2, 2))
    before = tw.tree.structure(model)
    assert tw.tree.structure(model.eval()) != before
    assert not model[0].training
    assert tw.tree.structure(model.train()) == before


def test_seeds():
    same, other = (np.asarray(nn.Linear(50, 40, seed=seed).weight) for seed in (1, 2))
    assert_array_equal(np.asarray(nn.Linear(50, 40, seed=1).weight), same)
    assert not np.array_equal(same, other)
    assert nn.Linear(3, 3).weight.tolist() != nn.Linear(3, 3).weight.tolist()
    assert 0.99 * 50**-0.5 < abs(same).max() <= 50**-0.5


def convolutional(seed=0, dtype=tw.float32):
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, groups=2, seed=seed, dtype=dtype),
        nn.gelu,
        nn.MaxPool2d(2),
        nn.Upsample2d(2, "linear"),
        nn.ConvTranspose2d(4, 2, 2, stride=2, seed=seed, dtype=dtype),
        nn.AvgPool2d(3),
        nn.LayerNorm(4, dtype=dtype),
    )


def attending(seed=0, dtype=tw.float32):
    layer = nn.MultiHeadAttention(6, 3, 1, rotary=100, seed=seed, dtype=dtype)
    return nn.Sequential(nn.RMSNorm(6, dtype=dtype), layer)


@pytest.mark.parametrize("build", [convolutional, attending])
def test_vmap_over_samples_and_over_models(build, any_device):
    models, x = [build(seed) for seed in range(3)], normal(3, 2, 4, 6)
    gradient = tw.jit(tw.grad(lambda model, x: (model(x) ** 3).sum()), device=any_device)
    stacked = tw.tree.map(lambda *xs: tw.stack(xs), *models)
    together = tw.jit(tw.vmap(gradient), device=any_device)(stacked, x)
    per_sample = tw.jit(tw.vmap(gradient, (None, 0)), device=any_device)(models[1], x)
    for found in (together, per_sample):
        pairs = zip(*map(tw.tree.leaves, (found, gradient(models[1], x[1]))), strict=True)
        for mapped, alone in pairs:
            assert_allclose(np.asarray(mapped)[1], np.asarray(alone), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("build", [convolutional, attending])
def test_gradients_agree_with_differences(build):
    model, x = (
        build(dtype=tw.float64),
        tw.asarray(normal(2, 4, 6), dtype=tw.float64, device="reference"),
    )
    check_grads(lambda model, x: model(x), [model, x], order=1)


def test_convolution_with_a_run_time_batch_and_length():
    layer = nn.Conv1d(2, 3, 3, stride=2, padding=1)
    run = tw.jit(layer, dynamic_axes={0: {0: "batch", 2: "length"}})
    for x in (normal(1, 2, 5), normal(4, 2, 18)):
        padded = np.pad(x, [(0, 0), (0, 0), (1, 1)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, 3, axis=2)[:, :, ::2]
        expected = np.einsum("nclk,ock->nol", windows, np.asarray(layer.weight))
        assert_allclose(np.asarray(run(x)), expected + np.asarray(layer.bias)[:, None], atol=1e-5)


def test_max_pooling_pads_with_the_lowest_value():
    x = np.int8([-128, -5, -9, -7])
    assert nn.max_pool1d(x, 2, 2, 1).tolist() == [-128, -5, -7]


def test_dropout():
    model, x = nn.Sequential(nn.Dropout(0.25), nn.relu), np.ones(20_000, np.float32)
    run = tw.jit(lambda x, key: (model(x, key), tw.grad(lambda x: model(x, key).sum())(x)))
    (y, gradient), (other, _) = (map(np.asarray, run(x, tw.random.key(n))) for n in (0, 1))
    assert set(y) == {0, np.float32(4 / 3)}
    assert (y == 0).mean() == pytest.approx(0.25, abs=0.015)
    assert_array_equal(gradient, y)
    assert ((y == 0) & (other == 0)).mean() == pytest.approx(1 / 16, abs=0.01)
    assert nn.dropout(x[:2], 1, tw.random.key(0)).tolist() == [0, 0]
    with pytest.raises(tw.InputError, match="needs a key"):
        model(x)
    assert_array_equal(np.asarray(model.eval()(x)), x)


def test_each_dropout_of_a_chain_has_its_own_key():
    y = nn.Sequential(nn.Dropout(), nn.Dropout())(np.ones(20_000, np.float32), tw.random.key(0))
    assert (np.asarray(y) > 0).mean() == pytest.approx(0.25, abs=0.015)


def test_half_precision_norm_does_not_overflow():
    y = nn.rms_norm(np.float16([3000, -3000]))
    assert (y.dtype, y.tolist()) == (tw.float16, [1, -1])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: nn.Linear(3, 2)(normal(2, 4)), r"f32\[2, 4\] must end in"),
        (lambda: nn.Linear(0, 2), "inputs must be a whole number"),
        (lambda: nn.Linear(2, 2, dtype=tw.int32), "floating dtype"),
        (lambda: nn.linear(normal(3), normal(2, 3), normal(3)), "bias must have shape"),
        (lambda: nn.Embedding(4, 2)([0, -1]).tolist(), "index -1 is out of range"),
        (lambda: nn.Embedding(4, 2)([0.5]), "must be integers"),
        (lambda: nn.Conv2d(3, 4, 3)(normal(1, 2, 5, 5)), "takes 3 channels"),
        (lambda: nn.Conv2d(3, 4, 3)(normal(1, 3, 2, 5)), "does not fit"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "groups must divide"),
        (lambda: nn.Conv2d(3, 4, 3, 2, "same")(normal(3, 5, 5)), "stride of 1"),
        (lambda: nn.ConvTranspose1d(1, 1, 2, output_padding=1)(normal(1, 3)), "output_padding"),
        (lambda: nn.max_pool1d(normal(5), 2, padding=2), "more than half"),
        (lambda: nn.upsample1d(normal(5), 1.5), "whole number"),
        (lambda: nn.LayerNorm(4)(normal(4, 1)), "must end in"),
        (lambda: nn.BatchNorm(3)(normal(1, 3)), "more than one value"),
        (lambda: nn.BatchNorm(3)(normal(3, 4)), "3 channels"),
        (lambda: nn.squared_error(normal(4, 1), normal(4)), "must have the shape"),
        (lambda: nn.Sequential([nn.relu]), "module or a function"),
        (lambda: nn.Dropout(1.5), "from 0 to 1"),
        (lambda: nn.MultiHeadAttention(8, 3), "must divide width"),
        (lambda: nn.attention(*normal(3, 4, 2)), "attention takes"),
        (lambda: nn.attention(*normal(3, 1, 4, 2), mask=np.eye(4, dtype=int)), "bools or floats"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(tw.TensorweldError, match=message):
        misuse()
