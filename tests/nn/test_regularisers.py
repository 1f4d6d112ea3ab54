"""Ignored and smoothed labels, and dropout in attention."""

import numpy as np
import pytest

import tensorweld as tw
from tensorweld import nn, random

LOGITS = np.random.default_rng(0).normal(size=(3, 5, 2))
CLASSES = np.array([[0, 4], [2, 2], [1, 3]])


def tensor(x):
    return tw.asarray(x, device="reference")


@pytest.mark.parametrize("smoothing", [0, 0.1, 1])
@pytest.mark.parametrize(
    ("target", "options"),
    [
        (CLASSES, {}),
        (CLASSES, {"ignore_index": 2}),
        (np.where(CLASSES > 2, -100, CLASSES), {"ignore_index": -100}),
        (abs(LOGITS[::-1]), {}),
    ],
)
def test_cross_entropy_is_torchs(target, options, smoothing):
    torch = pytest.importorskip("torch")
    theirs, options = torch.tensor(LOGITS, requires_grad=True), dict(options)
    options["label_smoothing"] = smoothing
    expected = torch.nn.functional.cross_entropy(
        theirs, torch.tensor(target), reduction="none", **options
    )
    expected.sum().backward()
    found, back = tw.vjp(
        lambda x: nn.softmax_cross_entropy(x, target, 1, **options), tensor(LOGITS)
    )
    gradient = back(tw.ones_like(found))[0]
    np.testing.assert_allclose(found, expected.detach(), rtol=1e-12)
    np.testing.assert_allclose(gradient, theirs.grad, atol=1e-12)


def test_ignored_rows_may_hold_anything():
    def loss(x, classes):
        return nn.softmax_cross_entropy(x, classes, ignore_index=-1, label_smoothing=0.5).sum()

    step = tw.jit(tw.value_and_grad(loss), dynamic_axes={0: {0: "n"}, 1: {0: "n"}})
    logits = np.float32([[np.nan, 0], [-np.inf, -np.inf], [1, 1]])
    value, gradient = step(logits, np.array([-1, -1, 0]))
    assert (value.dtype, float(value)) == (tw.float32, pytest.approx(np.log(2)))
    np.testing.assert_allclose(gradient, [[0, 0], [0, 0], [-0.25, 0.25]])
    with pytest.raises(IndexError, match="index -2"):
        tw.eval(step(logits, np.array([-1, -2, 0])))


@pytest.mark.parametrize("device", ["reference", pytest.param("cpu", marks=pytest.mark.thorough)])
def test_attention_drops_weights_after_the_softmax(device):
    generator, key = np.random.default_rng(0), random.key(3)
    q, k, v = (generator.normal(size=(2, heads, 5, 4)) for heads in (4, 2, 2))

    def ours(q):
        return (nn.attention(q, k, v, causal=True, dropout=0.4, dropout_key=key) ** 2).sum()

    def plain(q):
        scores = tw.where(np.tri(5, dtype=bool), q @ k.repeat(2, 1).swapaxes(2, 3) / 2, -np.inf)
        return ((nn.dropout(nn.softmax(scores), 0.4, key) @ v.repeat(2, 1)) ** 2).sum()

    found = tw.jit(tw.value_and_grad(ours))(tw.asarray(q, device=device))
    for mine, expected in zip(found, tw.value_and_grad(plain)(tensor(q)), strict=True):
        np.testing.assert_allclose(mine, expected, atol=1e-10)


def test_the_layer_drops_only_in_training():
    x, key = tensor(LOGITS.astype("f")), tensor(random.key(0))
    layer, plain = (nn.MultiHeadAttention(2, 1, dropout=p, seed=0) for p in (0.5, 0))
    assert not np.allclose(layer(x, key=key), plain(x, key=key))
    assert np.array_equal(nn.Sequential(layer)(x, key), layer(x, key=random.fold_in(key, 0)))
    with pytest.raises(tw.InputError, match="needs a key in training"):
        layer(x)
    assert np.array_equal(layer.eval()(x), plain(x))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: nn.softmax_cross_entropy(x, x, ignore_index=0), "not probabilities"),
        (lambda x: nn.softmax_cross_entropy(x, CLASSES, 1, ignore_index=0.5), "an integer"),
        (lambda x: nn.softmax_cross_entropy(x, x, label_smoothing=1.5), "from 0 to 1"),
        (lambda x: nn.attention(x, x, x, dropout=0.1), "needs a dropout_key"),
        (lambda x: nn.attention(x, x, x, dropout=-1), "from 0 to 1"),
        (lambda x: nn.MultiHeadAttention(2, 1, dropout="0.1"), "from 0 to 1"),
    ],
)
def test_errors(call, words):
    with pytest.raises(tw.InputError, match=words):
        call(LOGITS)
