"""Matrices of quantised blocks, against NumPy."""

from dataclasses import replace

import numpy as np
import pytest
from fuzz.guards import guarded_buffers
from numpy.testing import assert_allclose, assert_array_equal

import tensorweld as tw
from tensorweld import nn
from tensorweld._backends.cpu import host

# Bits, the block, whether scales are pairs, and whether there are offsets in place of a zero.
FORMATS = [(8, 32, False, False), (4, 32, False, False), (5, 32, True, True), (6, 16, True, False)]


def drawn(bits, block, paired, shifted, shape=(70, 256)):
    """A matrix whose first rows are all extremes, and its values."""
    random, count = np.random.default_rng(bits), -(-shape[1] // block)

    def factors():
        coarse = random.normal(size=(shape[0], 2 if paired else count)).astype(np.float16)
        fine = random.integers(-128, 128, (shape[0], count), np.int8)
        value = coarse.astype(np.float64).repeat(count // 2, 1) * fine if paired else coarse
        return (coarse, fine) if paired else coarse, value.repeat(block, 1)[:, : shape[1]]

    integers = random.integers(0, 1 << bits, shape, np.uint8)
    integers[0], integers[1] = (1 << bits) - 1, 0
    (scales, scale), (offsets, offset) = factors(), factors() if shifted else (None, 0)
    zero = 0 if shifted else 1 << bits - 1
    matrix = tw.jit(lambda *x: nn.BlockMatrix(*x[:2], bits, zero, x[2]))(integers, scales, offsets)
    return matrix, scale * (integers.astype(np.float64) - zero) - offset


def whole_inputs(rows, width):
    """Every 16 hold 127 or -127, so that nothing is lost by rounding them."""
    x = np.random.default_rng(rows).integers(-127, 128, (rows, width)).astype(np.float32)
    x[:, ::16], x[:1], x[1:2] = 127, 127, -127
    return x / 4


def assert_is_product(found, x, values):
    slack = 2e-6 * (abs(x) @ abs(values).T)
    assert (abs(np.asarray(found) - x @ values.T) <= slack).all()


@pytest.mark.parametrize("form", FORMATS)
def test_products_rows_and_slices(form):
    matrix, values = drawn(*form)
    product = tw.jit(nn.linear, dynamic_axes={"x": {0: "rows"}}, threads=2)
    with guarded_buffers("cpu", at_end=True, separate=True):
        for rows in (1, 13):
            x = whole_inputs(rows, 256)
            assert_is_product(product(x, matrix), x, values)
    assert not any(kernel.name == "pack" for kernel in product.plan(x, matrix).preparations)
    ids = np.array([[69, 0], [33, 33]])
    found = tw.jit(lambda m: (m.dense(), nn.embedding(ids, m), m[3:40].dense()))(matrix)
    for ours, expected in zip(found, (values, values[ids], values[3:40]), strict=True):
        assert_allclose(np.asarray(ours), expected, rtol=1e-6, atol=1e-4)


@pytest.mark.parametrize("features", ["+avx,+avx2,+fma,+f16c,+ssse3", "+sse2"])
def test_older_processors_saturate_nowhere(features, monkeypatch):
    own = host.processor()
    if not set(features.split(",")) <= set(own.features.split(",")):
        pytest.skip(f"this processor lacks some of {features}")
    matrices, x = [drawn(*form) for form in FORMATS], whole_inputs(2, 256)
    older = replace(own, name="x86-64", features=features)
    monkeypatch.setattr(host, "processor", lambda: older)
    found = tw.jit(lambda x, all: [nn.linear(x, m) for m in all])(x, [m for m, _ in matrices])
    for ours, (_, values) in zip(found, matrices, strict=True):
        assert_is_product(ours, x, values)


def test_inputs_are_rounded_by_blocks_and_special_values_spread():
    matrix, values = drawn(*FORMATS[0], shape=(5, 70))
    x = np.random.default_rng(0).normal(size=(5, 70)).astype(np.float32)
    x[0, :32] *= 1e6
    x[1], x[2, 3], x[3, 69] = 0, np.nan, np.inf
    found = np.asarray(tw.jit(nn.linear)(x, matrix))
    steps = abs(np.pad(x[[0, 4]], [(0, 0), (0, 26)])).reshape(2, 3, 32).max(-1).repeat(32, 1) / 127
    slack = 0.501 * steps[:, :70] @ abs(values).T
    assert (abs(found[[0, 4]] - x[[0, 4]] @ values.T) <= slack).all()
    assert_array_equal(found[1], 0)
    assert not np.isfinite(found[2:4]).any()


@pytest.mark.parametrize(("kind", "levels"), [("int8", 128), ("int4", 8)])
def test_quantise_rounds_every_linear_layer_of_a_copy(kind, levels, tmp_path):
    model = nn.Sequential(nn.Linear(64, 40), nn.relu, nn.Sequential(nn.Linear(40, 3, False)))
    model[0].weight = model[0].weight * np.logspace(-20, 20, 40, dtype=np.float32)[:, None]
    small = nn.quantise(model, kind)
    assert isinstance(model[0].weight, tw.Tensor)
    assert isinstance(small[2][0].weight, nn.BlockMatrix)
    exact = np.asarray(model[0].weight).reshape(40, 2, 32)
    errors = abs(np.asarray(small[0].weight.dense()).reshape(40, 2, 32) - exact)
    errors /= abs(exact).max(-1, keepdims=True) / levels
    assert errors.max() < 1.6  # the largest positive integer is one short
    assert errors.mean() < 0.3
    nn.save(small, tmp_path / "small")
    again = nn.load(nn.quantise(small, "int8"), tmp_path / "small")
    assert_array_equal(again[0].weight.planes[0], small[0].weight.planes[0])


def test_layers_before_a_quantised_one_still_learn():
    model = nn.Sequential(nn.Linear(3, 32), nn.quantise(nn.Linear(32, 4), "int4"))
    x, values = np.ones((2, 3), np.float32), np.asarray(model[1].weight.dense())
    first = tw.jit(tw.grad(lambda layer: model[1](layer(x)).sum()))(model[0])
    assert_allclose(np.asarray(first.bias), 2 * values.sum(0), atol=1e-5)
    each = tw.jit(tw.vmap(model))(x)
    assert_allclose(np.asarray(each), np.asarray(tw.jit(model)(x)), atol=1e-6)


BYTES, SCALES = np.zeros((2, 64), np.uint8), np.ones((2, 2), np.float32)


def test_settings_may_be_narrow_numpy_integers():
    matrix = nn.BlockMatrix(BYTES + 1, SCALES, np.uint8(8), np.uint8(128))
    assert_allclose(np.asarray(matrix(tw.ones(64))), [-127 * 64] * 2, rtol=1e-6)


def test_a_wider_bias_keeps_the_product_from_overflowing():
    x = np.full(64, 2048, np.float16)
    found = nn.linear(x, nn.BlockMatrix(BYTES + 1, SCALES), np.ones(2, np.float32))
    assert_allclose(np.asarray(found), [64 * 2048 + 1] * 2, rtol=1e-6)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: nn.quantise(nn.Linear(2, 2), "int3"), "'int8' or 'int4', not 'int3'"),
        (lambda: nn.quantise(nn.Embedding(2, 2), "int8"), "holds no nn.Linear"),
        (lambda: nn.BlockMatrix(BYTES.view(np.int8), SCALES), "must be a uint8 matrix"),
        (lambda: nn.BlockMatrix(BYTES, SCALES, bits=3), "bits must be 4, 5, 6 or 8"),
        (lambda: nn.BlockMatrix(BYTES, SCALES, bits=4, zero=16), "zero must fit"),
        (lambda: nn.BlockMatrix(BYTES, SCALES[:, :1]), "64 inputs are not 1 blocks"),
        (lambda: nn.BlockMatrix(BYTES, SCALES[:1]), "for each of 2 rows"),
        (lambda: nn.BlockMatrix(BYTES, SCALES, bits=8.0), "bits must be 4, 5, 6 or 8"),
        (lambda: nn.BlockMatrix(BYTES, (), offsets=SCALES), "needs scales"),
        (lambda: nn.BlockMatrix(BYTES, SCALES)[:, ::-1], "only a slice of rows"),
        (lambda: nn.quantise(tw.tree.map(lambda x: x[None], nn.Linear(2, 2)), "int8"), "vmap"),
        (lambda: nn.linear(tw.ones(63), nn.BlockMatrix(BYTES, SCALES)), "second axis"),
        (lambda: nn.embedding([2], nn.BlockMatrix(BYTES, SCALES)).tolist(), "2 is out of range"),
    ],
)
def test_mistakes_are_named(attempt, message):
    with pytest.raises(tw.TensorweldError, match=message):
        attempt()
