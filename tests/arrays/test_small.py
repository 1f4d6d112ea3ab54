"""Small graphs run without compiling, within the promises that compiled ones keep."""

import numpy as np
import pytest
from fuzz.moves import generate
from fuzz.run import REFUSALS
from fuzz.slack import expectations, mismatches
from ways import USUAL_WAY

import tensorweld as tw
from tensorweld import _ops as ops
from tensorweld import nn
from tensorweld._graph.walk import ordered, replace
from tensorweld._runtime import devices
from tensorweld._runtime.executable import Executable, Options
from tensorweld._tensor import direct

pytestmark = USUAL_WAY
RANDOM = np.random.default_rng(0)


@pytest.fixture
def no_compiling(monkeypatch):
    for dtype in (tw.float32, tw.float64):
        tw.eval(tw.exp(tw.ones(1, dtype=dtype)))
    monkeypatch.setattr(devices, "compiled", lambda *_: pytest.fail("it compiled"))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_new_shapes_compile_nothing(no_compiling, dtype):
    for shape in [(1, 1), (3, 5), (7, 2), (64, 100)]:
        x = RANDOM.normal(size=shape).astype(dtype)
        powers = np.exp(x - x.max(1, keepdims=True))
        found = nn.softmax(tw.asarray(x)) @ np.ones((shape[1], 2), dtype) + nn.softmax(x)[:, :1]
        expected = 1 + (powers / powers.sum(1, keepdims=True))[:, :1].repeat(2, 1)
        np.testing.assert_allclose(np.asarray(found), expected, rtol=1e-6, strict=True)
        slope = tw.grad(lambda x: (x[::-1] * x).sum())(tw.asarray(x))
        np.testing.assert_array_equal(np.asarray(slope), 2 * x[::-1])


def test_a_large_array_is_only_touched_where_it_is_read(no_compiling):
    table = RANDOM.normal(size=(3000, 40))
    found = tw.asarray(table)[7:9].T[::2] * 2 + tw.asarray(table)[tw.asarray([5, 1]), :20].T
    np.testing.assert_array_equal(np.asarray(found), table[7:9].T[::2] * 2 + table[[5, 1], :20].T)


@pytest.mark.thorough(but="float32")
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_maths_functions_have_the_bits_that_they_have_when_compiled(dtype):
    def functions(x):
        return tw.exp(x), tw.tanh(x), tw.log(x), x**1.7, tw.pow(x, tw.full_like(x, 0.5))

    x = np.append(RANDOM.normal(size=500) * 3, [0, -0.0, np.inf, -np.inf]).astype(dtype)
    for small, compiled in zip(functions(tw.asarray(x)), tw.jit(functions)(x), strict=True):
        np.testing.assert_array_equal(np.asarray(small), np.asarray(compiled), strict=True)


def test_random_graphs_give_the_references_values():
    ran = 0
    for seed in range(300):
        case = generate(seed, large=False)
        if any(isinstance(x.op, ops.Smooth) for x in ordered(case.outputs)):
            continue  # each function and dtype would compile a kernel
        fixed = {x: ops.data(y.copy()) for x, y in case.inputs.items() if x.shape == y.shape}
        roots = replace(case.outputs, fixed)
        try:
            Executable(list(case.inputs), case.outputs, Options("reference")).require(case.sizes)
            expected = expectations(case.outputs, case.inputs, case.sizes)
        except REFUSALS:
            continue
        if (found := direct.run(roots)) is not None:
            ran += 1
            for root, array, (value, slack) in zip(roots, found, expected, strict=True):
                assert (array.dtype, array.shape) == (root.dtype, root.shape), seed
                assert not mismatches(array, value, slack).any(), seed
    assert ran > 50


def test_equal_numbers_of_other_kinds_are_not_mixed_up():
    whole, real = tw.asarray(np.int8([3])), tw.asarray(np.float32([3]))
    found = [whole * 1, whole * 1.0, whole * True, whole + (1,), whole + (1.0,)]  # noqa: RUF005
    assert [x.dtype for x in found] == [tw.int8, tw.float64, tw.int8, tw.int64, tw.float64]
    assert [float(real / zero) for zero in (0.0, -0.0, 0.0)] == [np.inf, -np.inf, np.inf]


def test_a_result_has_memory_of_its_own():
    x, bump = tw.asarray(np.float32([1, 2])), tw.jit(lambda x: x + 1, donate_argnums=0)
    for same in (x[:], x**1, tw.eval(x.reshape(2, 1)), tw.eval(tw.stop_gradient(x))):
        assert bump(same).ravel().tolist() == [2, 3]
        assert x.tolist() == [1, 2]


def test_a_mask_selects_by_its_values_each_time():
    x = tw.asarray([1, 2, 3])
    assert [x[x > limit].tolist() for limit in (0, 1, 3)] == [[1, 2, 3], [2, 3], []]


def test_a_bad_index_raises_when_the_value_is_read():
    picked = tw.asarray([1.0, 2.0])[tw.asarray([2])]
    with pytest.raises(IndexError, match="index 2"):
        picked.tolist()
