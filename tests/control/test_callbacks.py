"""Python functions as steps of a graph."""

import io
import signal
from dataclasses import dataclass, field

import numpy as np
import pytest
from gpu.machines import opened

import tensorweld as tw
from tensorweld.testing import check_grads

X = np.linspace(0.1, 1.2, 12, dtype=np.float32).reshape(4, 3)
# The shim compiles each kernel with a C++ compiler.
DEVICES = ["cpu", "reference", "webgpu", pytest.param("shim", marks=pytest.mark.thorough)]


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param if request.param in ("cpu", "reference") else opened(request.param)


def close(found, wanted):
    np.testing.assert_allclose(np.asarray(found), wanted, rtol=2e-5, atol=2e-6)


def plain(x):
    return tw.pure_callback(np.sin, x, x)


@tw.custom_jvp
def sine(x):
    return plain(x)


sine.defjvp(lambda primals, tangents: (sine(*primals), tw.cos(*primals) * tangents[0]))


@tw.custom_vjp
def backwards_sine(x):
    return plain(x)


backwards_sine.defvjp(
    lambda x: (plain(x), x),
    lambda x, g: (tw.pure_callback(lambda x, g: np.cos(x) * g, x, x, g),),
)


def test_trees_go_in_and_out(device):
    def callback(pair, *, scale):
        assert all(type(x) is np.ndarray for x in (*pair, scale))
        return {"count": np.int32(pair[0].size), "sum": (pair[0] + pair[1]) * scale}

    def f(x):
        declared = {"sum": x, "count": tw.ShapeDtypeStruct((), tw.int32)}
        found = tw.pure_callback(callback, declared, [x, 2 * x], scale=np.float32(2))
        return found["sum"] + 1, found["count"], found["sum"], found["sum"], x

    for g in (f, tw.jit(f)):
        found = g(tw.asarray(X, device=device))
        for y, wanted in zip(found, (6 * X + 1, 12, 6 * X, 6 * X, X), strict=True):
            close(y, wanted)
            assert y.device == device


def control(sin):
    def f(x):
        last, rows = tw.scan(lambda c, row: (sin(c + row), c * 2), x[0], x, reverse=True)
        _, y = tw.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, sin(s[1])), (x[0, 0], last))
        native, stack = tw.scan(lambda c, row: (c + row, c), y, rows)
        chosen = [tw.cond(x[0, 0] > edge, sin, lambda z: z, native) for edge in (0, 1)]
        return *chosen, stack + chosen[0], tw.sort(sin(stack), axis=0)

    return f


def test_inside_and_between_loops_and_branches(device):
    wanted = tw.jit(control(tw.sin), device="reference")(X)
    for found, value in zip(tw.jit(control(plain), device=device)(X), wanted, strict=True):
        close(found, value)


def test_vmap_of_loops_and_branches():
    stack = np.stack([X, X + 1, X + 5])
    wanted = tw.jit(tw.vmap(control(tw.sin)), device="reference")(stack)
    found = tw.jit(tw.vmap(control(plain)), device="reference")(stack)
    for y, value in zip(found, wanted, strict=True):
        close(y, value)


def test_code_that_does_not_run_calls_nothing():
    def never(x):
        return tw.pure_callback(lambda x: 1 / 0, x, x)

    @tw.jit
    def f(x, count):
        never(x)
        y = tw.fori_loop(0, count, lambda _, y: y + never(x), x)
        return tw.cond(count > 0, never, lambda y: y, y)

    given = X.copy()
    found = f(given, 0)
    given[...] = 0
    close(found, X)
    with pytest.raises(ZeroDivisionError):
        f(given, 1)


@pytest.mark.parametrize(
    ("method", "shapes"),
    [
        ("sequential", [((), ())] * 12),
        ("expand_dims", [((4, 1), (1, 3))]),
        ("broadcast_all", [((4, 3), (4, 3))]),
    ],
)
def test_vmap_methods(method, shapes):
    seen = []

    def add(a, b):
        seen.append((a.shape, b.shape))
        return a + b

    def f(a, b):
        return tw.pure_callback(add, a, a, b, vmap_method=method)

    close(tw.vmap(tw.vmap(f, (None, 0)), (0, None))(X[:, 0], X[0]), X[:, :1] + X[0])
    assert seen == shapes


def test_run_time_sizes(device):
    @tw.jit(dynamic_axes={"x": {0: "n"}}, device=device)
    def f(x):
        declared = tw.ShapeDtypeStruct((2 * x.shape[0], 3), x.dtype)
        return tw.vmap(plain)(tw.pure_callback(lambda x: np.tile(x, (2, 1)), declared, x)) + 1

    for count in (4, 1, 0):
        close(f(X[:count]), np.sin(np.tile(X[:count], (2, 1))) + 1)


def test_custom_derivatives():
    x = tw.asarray(X[0], dtype=tw.float64, device="reference")
    check_grads(sine, [x], order=2)
    check_grads(tw.vmap(backwards_sine), [x], order=1, modes=["rev"])

    close(tw.grad(tw.optimize(sine))(x[0]), np.cos(X[0, 0]))

    def loss(sin):
        step = tw.checkpoint(lambda c, row: (sin(c * row), None))
        return lambda x: tw.scan(step, x[0], x)[0].sum()

    wanted = tw.jit(tw.grad(loss(tw.sin)), device="reference")(X)
    for sin in (sine, backwards_sine):
        close(tw.jit(tw.grad(loss(sin)))(X), wanted)


def test_missing_derivatives_are_named():
    with pytest.raises(tw.TraceError, match=r"pure_callback\(sin\) has no derivative.*custom_jvp"):
        tw.grad(lambda x: tw.scan(lambda c, y: (plain(c), y), x[0], x)[0].sum())(X)
    with pytest.raises(tw.TraceError, match=r"forward mode.*cannot be transposed"):
        tw.jvp(backwards_sine, (X,), (X,))

    def needs_none(x):
        largest = tw.pure_callback(np.argmax, tw.ShapeDtypeStruct((), tw.int64), x)
        return x[largest] * tw.stop_gradient(plain(x))[0]

    close(tw.grad(needs_none)(X[0]), [0, 0, np.sin(X[0, 0])])


@pytest.mark.parametrize(
    ("callback", "error", "message"),
    [
        (lambda x: x[0], tw.ShapeError, r"result must have the shape \(4, 3\), but has \(3,\)"),
        (lambda x: x.astype(float), tw.DTypeError, "declared as float32, but is float64"),
        (lambda x: None, tw.DTypeError, "no array of numbers"),
    ],
)
def test_wrong_results(callback, error, message):
    with pytest.raises(error, match=message):
        tw.eval(tw.pure_callback(callback, X, X))


def test_bad_arguments():
    with pytest.raises(tw.InputError, match="the result: the trees differ"):
        tw.eval(tw.pure_callback(np.sin, (X, X), X))
    with pytest.raises(tw.DTypeError, match="must have a shape and a dtype"):
        tw.pure_callback(np.sin, (4, 3), X)
    with pytest.raises(tw.DTypeError, match=r"kwargs\['mode'\] is a str.*partial"):
        tw.pure_callback(np.pad, X, X, mode="edge")
    with pytest.raises(tw.InputError, match="vmap_method must be one of"):
        tw.pure_callback(np.sin, X, X, vmap_method="parallel")


def test_no_memory_is_shared_with_the_function():
    kept = []

    def meddling(x):
        x += 1
        kept.append(x)
        return x

    f = tw.jit(lambda x: x + tw.pure_callback(meddling, x, x), donate_argnums=0)
    close(f(f(tw.asarray(X))), 4 * X + 3)
    close(kept[0], X + 1)
    result = tw.eval(tw.pure_callback(meddling, X, X))
    kept[-1][...] = 0
    close(result, X + 1)


def test_functions_that_look_alike_share_nothing():
    @dataclass(frozen=True)
    class Scale:
        factor: int = field(compare=False)

        def __call__(self, x):
            return x * self.factor

    x = tw.asarray(X)
    for make in (Scale, lambda n: Scale(n).__call__, lambda n: lambda x: x * n):
        for n in (2, 3):
            close(tw.pure_callback(make(n), x, x) + 1, n * X + 1)
        close(tw.pure_callback(make(2), x, x) - tw.pure_callback(make(3), x, x), -X)


@pytest.mark.parametrize("error", [StopIteration, KeyboardInterrupt])
def test_a_failure_donates_nothing(device, error):
    bump = tw.jit(lambda x: x + 1, donate_argnums=0)
    armed = [True]

    def callback(x):
        result = bump(tw.asarray(x))  # a donating call of its own
        if armed and error is KeyboardInterrupt:
            signal.raise_signal(signal.SIGINT)
        if armed:
            raise error
        return result

    f = tw.jit(lambda a, b: (a * 2, tw.pure_callback(callback, b, a * 2)), donate_argnums=(0, 1))
    a, b = (tw.asarray(x, device=device) for x in (X, -X))
    with pytest.raises(error):
        f(a, b)
    close(a, X)
    close(b, -X)
    armed.clear()
    a, b = f(a, b)
    close(a, 2 * X)
    close(b, 2 * X + 1)


def trainer_with(activation, device):
    b = tw.GraphBuilder(seed=1)
    hidden = activation(b.affine("l0", 3, 2)(b.dense_input("x", (3,))))
    return tw.Trainer(b.build(hidden**2, device=device))


def test_training(device):
    failing = []

    @tw.custom_vjp
    def fragile(x):
        return plain(x)

    def slope(x):
        if failing:
            raise OSError("no slope")
        return np.cos(x)

    fragile.defvjp(lambda x: (plain(x), x), lambda x, g: (g * tw.pure_callback(slope, x, x),))
    ours, theirs = trainer_with(fragile, device), trainer_with(tw.sin, "reference")
    for count in (4, 2):
        close(ours.step({"x": X[:count]}), theirs.step({"x": X[:count]}))
        failing.append(True)
        with pytest.raises(OSError, match="no slope"):
            ours.step({"x": X})
        failing.clear()
    plan = ours.plan({"x": X})
    timings = plan.profile(runs=1, file=io.StringIO())
    assert [x.seconds > 0 for x in timings if x.kernel.name == "callback"] == [True] * 2 * (
        device != "reference"
    )
    assert ours.set_choices(ours.get_choices())
    for name, weight in theirs.graph.get_weights().items():
        close(ours.graph.get_weights()[name], weight)


@pytest.mark.thorough
def test_search_and_mixed_precision():
    close(tw.jit(lambda x: plain(x @ x.T) * 2, tune=0.2)(X), np.sin(X @ X.T) * 2)
    found = tw.jit(lambda x: plain(x @ x.T) @ x, precision="mixed")(X)
    np.testing.assert_allclose(found, np.sin(X @ X.T) @ X, atol=0.05)
    trainer = trainer_with(sine, "cpu")
    before = trainer.graph.get_weights()
    trainer.tune({"x": X}, 0.2)
    assert trainer_with(sine, "cpu").set_choices(trainer.get_choices())
    assert not trainer_with(tw.sin, "cpu").set_choices(trainer.get_choices())
    assert not trainer.set_choices(trainer_with(tw.sin, "cpu").get_choices())
    tw.tree.map(np.testing.assert_array_equal, before, trainer.graph.get_weights())


def test_export_refuses_it_by_name(tmp_path):
    with pytest.raises(tw.InputError, match="calls sin through pure_callback"):
        tw.export(lambda x: tw.fori_loop(0, 3, lambda _, y: plain(y), x), X, path=tmp_path / "f")
