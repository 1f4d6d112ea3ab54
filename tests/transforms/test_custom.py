import functools
import gc
import weakref

import numpy as np
import pytest
from transforms.helpers import close, random, tensor

import tensorweld as tw
from tensorweld.testing import assert_all_close, check_grads


# Each claims three times its true derivative, at every order, so a lost rule shows.
@tw.custom_jvp
def steep_forwards(x):
    return tw.exp(x)


steep_forwards.defjvp(lambda xs, ts: (steep_forwards(*xs), 3 * steep_forwards(*xs) * ts[0]))


@tw.custom_vjp
def steep_backwards(x):
    return tw.exp(x)


steep_backwards.defvjp(lambda x: (steep_backwards(x),) * 2, lambda y, g: (3 * y * g,))

WRAPPERS = {
    "plain": lambda f: f,
    "jit": tw.jit,
    "vmap": tw.vmap,
    "vmap twice": lambda f: tw.vmap(tw.vmap(f), 1, 1),
    "optimize": tw.optimize,
}


def backwards(f):
    return tw.grad(lambda x: tw.sum(f(x)))


def forwards(f):
    return lambda x: tw.jvp(f, (x,), (tw.ones_like(x),))[1]


@pytest.mark.parametrize("f", [steep_forwards, steep_backwards], ids=["jvp", "vjp"])
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_the_rule_survives_every_transform(f, wrap):
    x = random(2, 3)
    value = np.exp(np.asarray(x))
    close(wrap(f)(x), value)
    for first in (backwards, forwards):
        close(first(wrap(f))(x), 3 * value)
        close(wrap(first(f))(x), 3 * value)
        for second in (backwards, forwards):
            close(second(first(wrap(f)))(x), 9 * value)
            close(second(wrap(first(f)))(x), 9 * value)


def test_compiled_code_has_no_trace_of_the_rule():
    x = np.linspace(0, 1, 5)
    step = tw.jit(tw.value_and_grad(lambda v: tw.sum(steep_backwards(v) + steep_forwards(v))))
    assert_all_close(step(x), (2 * np.exp(x).sum(), 6 * np.exp(x)))
    assert "custom" not in step.plan(x).text()
    close(steep_forwards(tw.asarray(x)), np.exp(x))


def test_the_backward_rule_sees_all_cotangents_at_once():
    calls = []

    @tw.custom_vjp
    def normalised(a, b):
        return {"a": a, "b": b, "count": tw.asarray(2)}

    def backward(_, g):
        calls.append(None)
        norm = tw.sqrt(g["a"] ** 2 + g["b"] ** 2)
        return g["a"] / norm, g["b"] / norm

    normalised.defvjp(lambda a, b: (normalised(a, b), None), backward)

    def loss(a, b):
        y = normalised(a, b)
        return y["a"] * y["b"] + tw.sin(y["a"]) * 0

    assert_all_close(tw.grad(loss, (0, 1))(tensor(4), tensor(3)), (0.6, 0.8))
    assert len(calls) == 1
    total = tw.grad(lambda a, b: tw.sum(tw.vmap(loss, (0, None))(a, b)), (0, 1))
    assert_all_close(total(tensor([4, -4]), tensor(3)), (np.array([0.6, 0.6]), 0.0))
    with pytest.raises(tw.TraceError, match="linear in its cotangents"):
        tw.jvp(loss, (4.0, 3.0), (1.0, 1.0))


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
def test_correct_rules_of_several_arguments_pass_the_checks(kind, axes):
    def plain(op, x, y):
        return op(x) * y, x + y

    if kind == "jvp":
        f = tw.custom_jvp(plain, nondiff_argnums=[0])

        @f.defjvp
        def _(op, primals, tangents):
            (x, y), (dx, dy) = primals, tangents
            return f(op, x, y), (tw.cos(x) * y * dx + op(x) * dy, dx + dy)
    else:
        f = tw.custom_vjp(plain, nondiff_argnames=["op"])
        f.defvjp(
            lambda op, x, y: (f(op, x, y=y), {"x": x, "y": y, "note": "kept"}),
            lambda op, r, g: (tw.cos(r["x"]) * r["y"] * g[0] + g[1], op(r["x"]) * g[0] + g[1]),
        )
    args = [
        random(2, seed=i) if axis is None else random(3, 2, seed=i) for i, axis in enumerate(axes)
    ]
    check_grads(tw.vmap(functools.partial(f, tw.sin), axes), args)


def test_traced_nondiff_arguments_and_closures_are_mapped():
    @functools.partial(tw.custom_vjp, nondiff_argnums=(0,))
    def clipped(limit, x):
        return x

    clipped.defvjp(lambda limit, x: (x, None), lambda limit, _, g: (tw.minimum(g, limit),))

    def scaled(limit, x):
        f = tw.custom_jvp(lambda v: v * limit)
        f.defjvps(lambda t, y, v: 2 * limit * t)
        return f(x)

    limits, x = tensor([1, 9]), tensor([0, 0])
    close(tw.grad(lambda v: 5 * tw.sum(tw.vmap(clipped)(limits, v)))(x), [1, 5])
    close(tw.grad(lambda v: tw.sum(tw.vmap(scaled)(limits, v)))(x), [2, 18])
    with pytest.raises(tw.TraceError, match="closes over; pass that tensor as an argument"):
        tw.grad(scaled)(1.0, 2.0)


def test_rules_can_read_values_outside_jit():
    seen = []
    f = tw.custom_vjp(lambda x: x if x > 0 else -x)
    f.defvjp(lambda x: (f(x), x), lambda x, g: (seen.append((float(x), float(g))),))
    close(tw.grad(lambda x: 5 * f(x))(tensor(-2)), 0)
    assert seen == [(-2, 5)]


def test_a_call_keeps_nothing_alive():
    x = tensor([1, 2])
    alive = weakref.ref(x._node)
    tw.eval(backwards(steep_backwards)(x), backwards(steep_forwards)(x), steep_forwards(x))
    del x
    gc.collect()
    assert alive() is None


def with_jvp(rule):
    f = tw.custom_jvp(lambda x: x)
    f.defjvp(rule)
    return f


def with_vjp(backward, forward=lambda x: (x, None)):
    f = tw.custom_vjp(lambda x: x)
    f.defvjp(forward, backward)
    return f


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (tw.custom_jvp(tw.sin), tw.InputError, "defjvp"),
        (tw.custom_vjp(tw.sin), tw.InputError, "defvjp"),
        (with_jvp(lambda xs, ts: ts[0]), tw.InputError, "must return a pair"),
        (with_jvp(lambda xs, ts: (xs[0], ts[0][0])), tw.ShapeError, r"must be f64\[2\]"),
        (with_jvp(lambda xs, ts: (xs[0], ts[0] * ts[0])), tw.GraphError, "not linear"),
        (with_jvp(lambda x, t: (x[0], tw.where(t[0] > 0, t[0], 0))), tw.GraphError, "not linear"),
        (with_vjp(lambda _, g: g), tw.ShapeError, "a tuple of 1"),
        (with_vjp(lambda _, g: (g[0],)), tw.ShapeError, r"cotangent for x must be f64\[2\]"),
        (with_vjp(lambda _, g: (g,), lambda x: x), tw.InputError, "result, residuals"),
    ],
)
def test_bad_rules(f, error, message):
    with pytest.raises(error, match=message):
        backwards(f)(tensor([1, 2]))
