import numpy as np
import pytest
from transforms.helpers import close, random, tensor

import tensorweld as tw
from tensorweld.testing import assert_all_close


def test_axes_by_argument_and_by_branch():
    def f(pair, mode, *, shift):
        assert mode == "plain"
        return {"sum": pair["a"] + pair["b"] + shift, "same": pair["b"]}

    a, b, shift = random(2, 3), random(2), random(3)
    mapped = tw.vmap(f, [{"b": None, "a": -1}, None], {"sum": 1, "same": None})
    found = mapped({"a": a, "b": b}, "plain", shift=shift)
    assert_all_close(found, {"sum": a + b[:, None] + shift, "same": b})


def test_nested_maps_and_closures():
    x, y = random(3), random(4, seed=1)
    close(tw.vmap(lambda u: tw.vmap(lambda v: u * v)(y))(x), np.outer(x, y))
    close(tw.vmap(lambda u: tw.vmap(lambda v: u * v)(x))(x), np.outer(x, x))


def test_results_that_do_not_vary_are_repeated():
    close(tw.vmap(lambda: 2.0, axis_size=3)(), [2, 2, 2])
    assert tw.vmap(lambda x: tw.ones(2))(tensor(np.zeros((0, 5)))).shape == (0, 2)


def test_assigning_to_an_unmapped_argument_does_not_leak():
    def f(total, x):
        total += x
        return total

    total = tensor(1)
    close(tw.vmap(f, (None, 0))(total, tensor([1, 2])), [2, 3])
    close(total, 1)


def test_an_index_out_of_range_still_raises():
    with pytest.raises(IndexError):
        tw.eval(tw.vmap(lambda row, i: row[i])(random(2, 3), np.array([0, 3])))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: tw.vmap(lambda a, b: a)(x, x.T), tw.ShapeError, "of a is 2, but.*of b is 3"),
        (lambda x: tw.vmap(tw.sin, axis_size=3)(x), tw.ShapeError, "axis_size is 3"),
        (lambda x: tw.vmap(tw.sin, 2)(x), tw.ShapeError, "has no axis 2"),
        (lambda x: tw.vmap(tw.sin, 0, 2)(x), tw.ShapeError, "has no axis 2"),
        (lambda x: tw.vmap(tw.add)(x, 1.0), tw.ShapeError, "has no axis 0; None"),
        (lambda x: tw.vmap(tw.sin, (0, 0))(x), tw.InputError, "2 entries"),
        (lambda x: tw.vmap(tw.sin, ((0, 0),))(x), tw.InputError, "a single tensor"),
        (lambda x: tw.vmap(tw.sin, None)(x), tw.InputError, "give axis_size"),
        (lambda x: tw.vmap(tw.sin, 0, None)(x), tw.ShapeError, "differs among the examples"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(random(2, 3))
