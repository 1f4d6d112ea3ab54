"""Each checker accepts a right answer and rejects a wrong one."""

import numpy as np
import pytest
from transforms.helpers import random, tensor

import tensorweld as tw
from tensorweld import testing

nan, inf = np.nan, np.inf


def test_assert_all_close_accepts():
    special = np.array([nan, inf, -inf, 0.0, 1.0])
    testing.assert_all_close({"a": tensor(special), "b": 1}, {"b": 1, "a": special + 1e-13})
    testing.assert_all_close(tensor(0.1, np.float32), 0.1)
    testing.assert_all_close(tensor([1], tw.bfloat16), tensor([1.01], tw.bfloat16))
    testing.assert_all_close(np.int8([-1]), np.int8([1]), atol=2)
    for x, y in [(1.0, 2.0), (2.0, 1.0)]:
        testing.assert_all_close(x, y, rtol=0.5, atol=0)
        testing.assert_all_close(x, y, rtol=0, atol=1)


@pytest.mark.parametrize(
    ("x", "y", "options"),
    [
        (1.0, 1.001, {}),
        (1.0, 2.0, {"rtol": 0.4, "atol": 0}),
        (1e6, 1e6 + 1, {"rtol": 0, "atol": 0.5}),
        (0.0, 1e-9, {"rtol": 0.5, "atol": 0}),
        (nan, 1.0, {"atol": inf}),
        (nan, nan, {"equal_nan": False}),
        (inf, 1e308, {"rtol": 1}),
        (inf, -inf, {}),
        (np.zeros(3), np.zeros((1, 3)), {}),
        (np.zeros(3), 0.0, {}),
        (np.zeros(0), np.zeros((0, 1)), {}),
        (np.float32(1), np.float64(1), {}),
        (np.int64(2**62), np.int64(2**62 + 1), {}),
        (np.int8(-128), np.int8(127), {"atol": 2}),
        (np.int32(1), 1.5, {}),
        (np.bool_(True), np.bool_(False), {}),
        ({"a": 1.0}, {"b": 1.0}, {}),
        ((1.0, 2.0), (1.0, 3.0), {}),
        (None, 1.0, {}),
    ],
)
def test_assert_all_close_rejects_from_either_side(x, y, options):
    for pair in [(x, y), (y, x)]:
        with pytest.raises(AssertionError):
            testing.assert_all_close(*pair, **options)


def test_the_message_names_the_worst_element():
    with pytest.raises(AssertionError, match=r"\['w'\] differs in 2 of 3.*\(2,\) it is 9.0, exp"):
        testing.assert_all_close({"w": tensor([1, 3, 9])}, {"w": tensor([1, 2, 3])})


def test_numerical_jvp_is_central_and_ignores_rules():
    slope = testing.numerical_jvp(lambda x: tw.stop_gradient(x) ** 3, (tensor(2),), (1.0,), eps=0.5)
    testing.assert_all_close(slope, 12.25)


def sine(slope):
    f = tw.custom_jvp(tw.sin)
    f.defjvps(lambda t, y, x: t * slope(x))
    return f


@pytest.mark.parametrize("check", [testing.check_jvp, testing.check_vjp, testing.check_grads])
@pytest.mark.parametrize(("dtype", "error"), [(tw.float64, 1e-4), (tw.float32, 0.05)])
def test_checks_reject_a_wrong_derivative(check, dtype, error):
    args = [random(5).astype(dtype)]
    check(sine(tw.cos), args)
    one_element = np.array([0, 0, 20 * error, 0, 0], dtype)
    for slope in (lambda x: tw.cos(x) * (1 + error), lambda x: tw.cos(x) + one_element):
        with pytest.raises(AssertionError, match="differs"):
            check(sine(slope), args)
    with pytest.raises(AssertionError, match="nan"):
        check(sine(lambda x: x * nan), args)
    with pytest.raises(AssertionError, match="not finite"):
        check(tw.log, [-tw.abs(args[0])])


def test_check_grads_reaches_the_order_asked_for():
    f = sine(lambda x: tw.stop_gradient(tw.cos(x)))
    testing.check_grads(f, [random(3)], order=1)
    with pytest.raises(AssertionError, match="rev over rev"):
        testing.check_grads(f, [random(3)], modes=["rev"])
    with pytest.raises(AssertionError, match="fwd over fwd"):
        testing.check_grads(f, [random(3)])


def test_checks_that_could_not_fail_are_refused():
    with pytest.raises(tw.InputError):
        testing.check_grads(tw.sin, [random(3)], order=0)
    for f, x in [(tw.argmax, random(3)), (tw.sin, random(3).astype(tw.float16))]:
        with pytest.raises(tw.DTypeError, match="float32 or float64"):
            testing.check_grads(f, [x])


def test_a_bare_array_is_not_taken_for_a_list_of_arguments():
    with pytest.raises(tw.InputError, match="tuple"):
        tw.testing.check_grads(tw.sin, np.ones((1, 3)))
