import dataclasses
import itertools

import numpy as np
import pytest
from transforms.helpers import close, counted, random, tensor
from ways import way  # noqa: F401

import tensorweld as tw
from tensorweld._graph.text import to_text
from tensorweld.testing import assert_all_close


@dataclasses.dataclass
class Affine:
    weight: object
    bias: object


def test_gradients_have_the_arguments_structure():
    def loss(model, x, label):
        return tw.sum(x @ model["layer"].weight + model["layer"].bias), {"label": label, "x": x * 2}

    model = {"layer": Affine(random(2, 3), random(3)), "unused": [tensor(1)]}
    x = np.array([1.0, 2.0])
    (value, aux), (by_model, by_x) = tw.value_and_grad(loss, (0, -2), has_aux=True)(model, x, "a")
    close(value, loss(model, x, "a")[0])
    expected = {"layer": Affine(np.outer(x, np.ones(3)), np.ones(3)), "unused": [0.0]}
    assert_all_close(by_model, expected)
    close(by_x, np.asarray(model["layer"].weight).sum(1))
    assert (aux["label"], aux["x"].tolist()) == ("a", [2, 4])


def test_equal_arguments_and_closures_are_told_apart():
    x = tensor(3)
    assert_all_close(tw.grad(lambda u, v: u * v * v, (0, 1))(x, x), (9.0, 18.0))
    close(tw.grad(lambda v: v * x)(x), 3)
    close(tw.grad(lambda v: x * x)(x), 0)
    close(tw.grad(lambda v: v * tw.grad(lambda u: v + u)(v))(x), 1)
    close(tw.jvp(lambda v: tw.jvp(lambda u: u * v, (v,), (v,))[1], (x,), (x,))[1], 18)


def test_reading_a_value_does_not_cut_the_gradient():
    def f(v):
        y = v * v
        tw.eval(y)
        return y * v if float(y) > 1 else y

    close(tw.grad(f)(tensor(2)), 12)
    close(tw.grad(tw.grad(f))(tensor(2)), 12)
    close(tw.grad(f)(tensor(0.5)), 1)


def test_python_floats_and_integer_leaves():
    close(tw.grad(lambda x: x**3)(2.0), 12)
    assert_all_close(tw.jvp(tw.exp, (np.float32(0),), (2.0,))[1], np.float32(2))
    both = tw.grad(lambda p: p[0] * p[1], allow_int=True)((tensor(2), tensor(3, np.int32)))
    assert_all_close(both, (3.0, np.int32(0)))


def test_vjp_and_linearize_run_the_function_once():
    body = counted(lambda x, y: ({"p": x * y, "s": tw.sum(x)}, "aux"))
    x, y = tensor([1, 2]), tensor([3, 4])
    _, pullback, aux = tw.vjp(body, x, y, has_aux=True)
    _, linear, _ = tw.linearize(body, x, y, has_aux=True)
    for scale in (1.0, -2.0):
        ones = np.full(2, scale)
        assert_all_close(pullback({"s": scale, "p": ones}), (ones * [4, 5], ones * [1, 2]))
        assert_all_close(linear(ones, ones), {"p": ones * [4, 6], "s": 2 * scale})
    close(tw.jit(tw.vmap(lambda c: pullback({"p": c, "s": 0.0})[0]))(np.eye(2)), np.diag([3, 4]))
    assert (len(body.calls), aux) == (2, "aux")


@pytest.mark.parametrize("jacobian", [tw.jacfwd, tw.jacrev])
def test_jacobian_blocks(jacobian):
    w, x = random(2, 3), random(3, seed=1)
    found, aux = jacobian(lambda w, x: ({"y": w @ x, "n": x @ x}, x), (0, 1), has_aux=True)(w, x)
    w, x = np.asarray(w), np.asarray(x)
    expected = {"y": (np.einsum("ij,k->ijk", np.eye(2), x), w), "n": (np.zeros((2, 3)), 2 * x)}
    assert_all_close((found, aux), (expected, x))
    assert jacobian(lambda v: v * 2)(tensor(np.zeros((0, 2)))).shape == (0, 2, 0, 2)


def test_hessian_in_every_nesting():
    a, x = np.asarray(random(3, 3)), random(3, seed=1)

    def f(v):
        return v @ a @ v + tw.sum(tw.exp(v))

    expected = a + a.T + np.diag(np.exp(np.asarray(x)))
    close(tw.hessian(f)(x), expected)
    for outer, inner in itertools.product([tw.jacfwd, tw.jacrev], [tw.jacfwd, tw.jacrev, tw.grad]):
        close(outer(inner(f))(x), expected)


def _derivative_by(name):
    return {
        "grad": lambda f: tw.grad(lambda x: tw.sum(f(x))),
        "jvp": lambda f: lambda x: tw.jvp(f, (x,), (tw.ones_like(x),))[1],
        "linearize": lambda f: lambda x: tw.linearize(f, x)[1](tw.ones_like(x)),
    }[name]


@pytest.mark.parametrize(
    "order",
    list(itertools.permutations(["jit", "vmap", "optimize", "grad", "jvp", "linearize"], 4))[::5],
)
def test_transforms_compose_in_any_order(order):
    f, count = (lambda x: tw.sin(2 * x)), 0
    for name in order:
        plain = name in ("jit", "vmap", "optimize")
        f, count = getattr(tw, name)(f) if plain else _derivative_by(name)(f), count + (not plain)
    x = random(3)
    close(f(x), 2**count * np.sin(2 * np.asarray(x) + count * np.pi / 2))


def test_optimize_rewrites_lazily_and_keeps_derivatives():
    def f(x):
        return tw.sum(x + (-1 * tw.stop_gradient(x * x)))

    x = tensor([1, 2])
    result = tw.optimize(f)(x)
    assert "subtract" in to_text({"y": result._node})
    assert "subtract" not in to_text({"y": f(x)._node})
    close(result, -2)
    close(tw.grad(tw.optimize(f))(x), [1, 1])
    close(tw.grad(lambda v: tw.sum(tw.vmap(tw.optimize(f))(v)))(x), [1, 1])
    close(tw.grad(lambda v: tw.optimize(lambda: f(v))())(x), [1, 1])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: tw.grad(tw.sin)(x), tw.ShapeError, r"a scalar, not f64\[2\].*tw.sum"),
        (lambda x: tw.grad(lambda v: (v[0], v))(x), tw.ShapeError, "has_aux=True"),
        (lambda x: tw.grad(tw.sum, has_aux=True)(x), tw.InputError, "must return a pair"),
        (lambda x: tw.grad(tw.argmax)(x), tw.DTypeError, "result is i64"),
        (lambda x: tw.grad(lambda n: n * 1.0)(3), tw.DTypeError, "n is i64.*allow_int"),
        (lambda x: tw.grad(tw.sum, 1)(x), tw.InputError, "argument 1, but the call has 1"),
        (lambda x: tw.grad(tw.sum, (0, -1))(x), tw.InputError, "twice"),
        (lambda x: tw.jvp(tw.sin, x, x), tw.InputError, "must be tuples"),
        (lambda x: tw.jvp(tw.sin, (x,), (x[0],)), tw.ShapeError, r"must be f64\[2\], not f64\[\]"),
        (lambda x: tw.jvp(tw.sin, (x,), (x.astype("f4"),)), tw.DTypeError, "not f32"),
        (lambda x: tw.vjp(tw.sin, x)[1]((x, x)), tw.DTypeError, "cotangent.*is a tuple"),
        (lambda x: tw.vjp(lambda v: [v], x)[1](x), tw.InputError, "the trees differ"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(tensor([1, 2]))


def branching(x):
    return x if x > 0 else -x


@pytest.mark.parametrize(
    ("transformed", "advice"),
    [
        (tw.jit(branching), "static_argnums"),
        (tw.jit(tw.grad(branching)), "static_argnums"),
        (lambda x: tw.vmap(branching)(x[None]), "in_axes=None"),
        (lambda x: tw.vmap(tw.grad(branching))(x[None]), "in_axes=None"),
    ],
)
def test_branching_on_a_traced_value_points_at_the_line(transformed, advice):
    with pytest.raises(tw.TraceError) as caught:
        transformed(tensor(1))
    line = branching.__code__.co_firstlineno + 1
    assert f"{__file__}:{line}: return x if x > 0 else -x" in str(caught.value)
    assert "tw.where" in str(caught.value)
    assert advice in str(caught.value)
    close(tw.jit(tw.abs, device="reference")(-1.0), 1)  # the failed trace has been closed


@pytest.mark.parametrize("transform", [tw.jit, tw.grad, tw.vmap, tw.optimize])
def test_a_leaked_tracer_is_named(transform):
    kept = []

    def leaky(x):
        kept.append(x * 2)
        return tw.sum(x)

    transform(leaky)(tensor([1, 2]))
    uses = [np.asarray, tw.jit(abs), lambda y: tw.jit(lambda v: v * y)(1.0), tw.grad(tw.sum)]
    for use in uses:
        with pytest.raises(tw.TraceError, match=rf"leaked out of {transform.__name__}\(leaky\)"):
            np.asarray(use(kept[0]) * kept[0])


def test_modules_are_trees_for_every_transform():
    def loss(layer, x):
        return tw.sum(layer(x))

    layer, x = tw.nn.Linear(3, 2), np.arange(12, dtype=np.float32).reshape(4, 3)
    each = tw.jit(tw.vmap(tw.grad(loss), (None, 0)), device="reference")(layer, x)
    assert type(each) is tw.nn.Linear
    assert_all_close((each.weight, each.bias), (np.stack([x, x], 1), np.ones((4, 2), np.float32)))


@pytest.mark.parametrize(
    "cut",
    [
        np.sin,
        np.add.reduce,
        np.cumsum,
        np.linalg.norm,
        lambda x: np.dot(np.ones(3), x),
        lambda x: np.maximum(tw.zeros(3), x),
        lambda x: np.concatenate([np.ones(1), x]),
    ],
)
def test_numpy_never_loses_a_derivative_silently(cut):
    x = np.array([1.0, 2.0, 3.0])
    assert np.array_equal(cut(tw.asarray(x)), cut(x))
    with pytest.raises(tw.InputError, match=r"(?s)cannot carry a derivative.*test_derivatives"):
        tw.grad(lambda x: tw.sum(cut(x) + x))(x)


def test_numpy_may_still_inspect_a_value_under_grad():
    def f(x):
        assert np.isfinite(x).all() and np.allclose(x, [1, 2]) and np.shape(x) == (2,)
        return np.sum(np.ones_like(x) * np.square(np.asarray(x)) * x)

    assert tw.grad(f)(np.array([1.0, 2.0])).tolist() == [1, 4]
