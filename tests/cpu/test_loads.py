"""Vectors that are gathered by shuffles hold the right elements, and stay inside their buffer."""

import numpy as np
import pytest

import tensorweld as tw
from tensorweld import nn

DTYPES = [np.float32, np.float64, np.int8, np.float16, np.bool_]


def numbers(shape, dtype):
    values = np.random.default_rng(0).integers(-100, 100, shape)
    return values > 0 if dtype is np.bool_ else values.astype(dtype)


def source(function, *arguments):
    return "".join(kernel.source for kernel in tw.jit(function).plan(*arguments).kernels)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("step", [2, 3, 4, 5, -1, -2, -3])
def test_every_nth_element(step, dtype):
    arrays = [numbers(size, dtype) for size in (5, 29, 64, 211)]
    found = tw.jit(lambda *arrays: [x[::step] for x in arrays])(*arrays)
    for result, x in zip(found, arrays, strict=True):
        np.testing.assert_array_equal(result, x[::step])


@pytest.mark.parametrize("times", [2, 3, 4, 8])
def test_repeated_elements(times):
    x = numbers((3, 23), np.float32)
    found = tw.jit(lambda x: tw.repeat(x, times, axis=1) + 1)(x)
    np.testing.assert_array_equal(found, np.repeat(x, times, axis=1) + 1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(4, 4), (14, 7), (37, 70), (64, 128)])
def test_transposes(shape, dtype):
    x = numbers(shape, dtype)
    np.testing.assert_array_equal(tw.jit(lambda x: x.T)(x), x.T)
    growing = tw.jit(lambda x: x.T, dynamic_axes={"x": {0: "rows", 1: "columns"}})
    np.testing.assert_array_equal(growing(x), x.T)


def test_a_transpose_and_a_stride_insert_no_single_elements():
    x = numbers((64, 128), np.float32)
    assert "insertelement" not in source(lambda x: x.T, x)
    assert "insertelement" not in source(lambda x: x[:, ::2], x)
    assert "insertelement" in source(lambda x: x[:, ::8], x)


@pytest.mark.parametrize("width", [9, 14, 15, 29, 61])
def test_the_overlapping_end_of_a_row_is_updated_once(width):
    x, w = numbers((7, width), np.float32), numbers((7, 7), np.float32)
    for update in (lambda x, w, y: x + w[:, :1], lambda x, w, y: x + w @ y):
        found = tw.jit(update, donate_argnums=0)(tw.asarray(x), w, -x)
        np.testing.assert_array_equal(found, update(x, w, -x))


@pytest.mark.parametrize("side", [12, 13])
def test_the_gradient_of_pooling_reaches_each_maximum(side):
    x = np.random.default_rng(0).permutation(6 * side * side).reshape(2, 3, side, side)
    x, even = x.astype(np.float32), side // 2 * 2
    gradient = tw.jit(tw.grad(lambda x: -nn.MaxPool2d(2)(x).sum()))
    windows = x[..., :even, :even].reshape(2, 3, side // 2, 2, side // 2, 2)
    expected = np.zeros_like(x)
    wins = windows == windows.max((3, 5), keepdims=True)
    expected[..., :even, :even] -= wins.reshape(2, 3, even, even)
    assert np.asarray(gradient(x)).tobytes() == expected.tobytes()
    assert any("fold" in kernel.name for kernel in gradient.plan(x).kernels) == (side != even)


def test_a_large_tensor_starts_on_a_cache_line():
    for size in range(5000, 5016):
        assert tw.asarray(np.ones(size, np.float32))._node.op.array.ctypes.data % 64 == 0


def test_work_that_both_branches_of_a_choice_share_is_done_once():
    def shifted(x, y):
        later = x >= y
        costly = tw.exp(tw.where(later, x, y))
        return tw.where(later, costly + 1, costly)

    x = np.linspace(-1, 1, 64, dtype=np.float32)
    formulas = [kernel.formula for kernel in tw.jit(shifted).plan(x, -x).kernels]
    assert " ".join(formulas).count("exp(") == 1
