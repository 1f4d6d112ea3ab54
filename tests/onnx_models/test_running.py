import warnings

import numpy as np
import pytest
from onnx_models.graphs import assert_alike, floats, oracle, parsed

import tensorweld as tw
from tensorweld._frontends.compiling import Compiled
from tensorweld.onnx import load

LAYERS = """g (float[batch, 6] x) => (float[batch, 3] y, float[batch, 8] h) {
    a = Gemm <transB = 1> (x, first, bias)
    h = Tanh (a)
    y = MatMul (h, second)
}"""


def layers():
    return parsed(LAYERS, first=floats(8, 6), bias=floats(8), second=floats(8, 3))


@pytest.fixture
def compiles(monkeypatch):
    made, original = [], Compiled.__init__

    def counted(self, *arguments):
        original(self, *arguments)
        made.append(self)

    monkeypatch.setattr(Compiled, "__init__", counted)
    return made


SIZED = {
    "heads": """s = Shape <end = 2> (x)
        tail = Constant <value_ints = [2, -1]> ()
        shape = Concat <axis = 0> (s, tail)
        split = Reshape (x, shape)
        y = Transpose <perm = [0, 2, 1, 3]> (split)""",
    "positions": """s = Shape (x)
        one = Constant <value_int = 1> ()
        zero = Constant <value_int = 0> ()
        n = Gather (s, one)
        r = Range (zero, n, one)
        f = Cast <to = 1> (r)
        y = MatMul (f, x)""",
    "clamped slice": """a = Constant <value_ints = [-5]> ()
        b = Constant <value_ints = [7]> ()
        axis = Constant <value_ints = [1]> ()
        y = Slice (x, a, b, axis)""",
    "backwards by twos": """a = Constant <value_ints = [-1]> ()
        b = Constant <value_ints = [-1000]> ()
        axis = Constant <value_ints = [1]> ()
        step = Constant <value_ints = [-2]> ()
        y = Slice (x, a, b, axis, step)""",
    "pool": """t = Transpose <perm = [0, 2, 1]> (x)
        y = AveragePool <kernel_shape = [3], strides = [2], auto_pad = "SAME_UPPER"> (t)""",
    "branch on a size": """s = Shape <start = 1, end = 2> (x)
        limit = Constant <value_ints = [6]> ()
        long = Greater (s, limit)
        y = If (long) <
            then_branch = a () => (float[] p) { p = ReduceMax <keepdims = 0> (x) },
            else_branch = b () => (float[] q) { q = Neg (x) }>""",
    "softmax": "y = Softmax <axis = 1> (x)",
}


@pytest.mark.parametrize("name", SIZED)
def test_free_sizes_match_at_every_size_with_few_programs(name, compiles):
    proto = parsed(f"g (float[batch, length, 4] x) => (float[] y) {{ {SIZED[name]} }}")
    model, peer = load(proto), oracle(proto)
    shapes = [(2, 3), (3, 5), (1, 1), *((2 + n % 3, n) for n in range(2, 24))]
    for shape in shapes:
        feeds = {"x": floats(*shape, 4)}
        assert_alike(model.run(None, feeds), peer.run(None, feeds))
    assert len(compiles) <= 9


def test_a_loop_that_data_ends_is_one_program(compiles):
    proto = parsed("""g (float[3] x, int64 most) => (float[3] y) {
        go = Constant <value = bool {1}> ()
        y = Loop (most, go, x) <body = b (int64 n, bool c, float[3] v) => (bool more, float[3] w) {
            w = Add (v, x)
            total = ReduceL1 <keepdims = 0> (w)
            limit = Constant <value_float = 40.0> ()
            more = Less (total, limit)
        }>
    }""")
    model, peer = load(proto), oracle(proto)
    for seed, most in enumerate([0, 3, 1000]):
        feeds = {"x": floats(3, seed=seed), "most": np.array(most)}
        assert_alike(model.run(None, feeds), peer.run(None, feeds))
    assert len(compiles) == 1


def test_a_shape_that_data_decides_warns_once():
    proto = parsed("g (float[n] x) => (int64[1, m] y) { r = Relu (x)\n y = NonZero (r) }")
    model, feeds = load(proto), {"x": floats(30)}
    with pytest.warns(UserWarning, match="runs in pieces.*'x'"):
        assert_alike(model.run(None, feeds), oracle(proto).run(None, feeds))
    with warnings.catch_warnings(action="error"):
        assert_alike(model.run(None, {"x": floats(9)}), oracle(proto).run(None, {"x": floats(9)}))


def test_it_answers_as_a_session_does():
    model, peer, feeds = load(layers()), oracle(layers()), {"x": floats(6, 5).T}
    for ports in ("get_inputs", "get_outputs"):
        wanted = [(x.name, x.type, x.shape) for x in getattr(peer, ports)()]
        assert getattr(model, ports)() == wanted
    assert_alike(model.run(["h"], feeds), peer.run(["h"], feeds))
    first = model.run(None, feeds)
    first[0][:] = 0  # the results are the caller's
    assert_alike(model.run([], feeds), peer.run(None, feeds))


@pytest.mark.parametrize(
    ("outputs", "feeds", "error", "words"),
    [
        (None, {}, tw.InputError, "needs the inputs .*'x'"),
        (None, {"x": floats(2, 6), "z": 1}, tw.InputError, "no input 'z'"),
        (["a"], {"x": floats(2, 6)}, tw.InputError, "no output 'a'"),
        (None, {"x": np.ones((2, 6))}, tw.DTypeError, "must be float32, not float64"),
        (None, {"x": floats(2, 7)}, tw.ShapeError, r"\['batch', 6\], not \(2, 7\)"),
    ],
)
def test_bad_feeds_are_named(outputs, feeds, error, words):
    with pytest.raises(error, match=words):
        load(layers()).run(outputs, feeds)


def test_an_id_out_of_range_raises():
    proto = parsed("g (int64[n] i) => (float[n, 2] y) { y = Gather (t, i) }", t=floats(50, 2))
    with pytest.raises(tw.IndexRangeError):
        load(proto).run(None, {"i": np.array([3, 50])})


def test_jit_grad_and_vmap_accept_it():
    model, x = load(layers()), floats(4, 6)
    first, bias, second = floats(8, 6), floats(8), floats(8, 3)
    hidden = np.tanh(x @ first.T + bias)
    assert_alike([*map(np.asarray, tw.jit(model)(x))], [hidden @ second, hidden])
    slope = tw.grad(lambda x: model(x)[0].sum())(x)
    assert_alike([np.asarray(slope)], [(second.sum(1) * (1 - hidden**2)) @ first])
    each = tw.vmap(lambda row: model(x=row[None])[1][0])(x)
    assert_alike([np.asarray(each)], [hidden])


def test_a_fine_tuned_model_is_saved_for_onnxruntime(tmp_path):
    model, x, target = load(layers()), floats(16, 6), floats(16, 3)

    def loss(weights):
        return tw.square(model.with_weights(weights)(x)[0] - target).mean()

    @tw.jit
    def step(weights):
        return tw.tree.map(lambda w, g: w - 0.1 * g, weights, tw.grad(loss)(weights))

    weights = model.weights
    for _ in range(100):
        weights = step(weights)
    assert float(loss(weights)) < float(loss(model.weights)) / 4
    model.with_weights(weights).save(tmp_path / "tuned.onnx")
    (y,) = oracle(str(tmp_path / "tuned.onnx")).run(["y"], {"x": x})
    assert np.square(y - target).mean() == pytest.approx(float(loss(weights)), rel=1e-4)


OLD = {
    "Softmax": "y = Softmax <axis = 1> (x)",
    "Squeeze": "u = Unsqueeze <axes = [0, 2]> (x)\n y = Squeeze <axes = [0]> (u)",
    "ReduceSum": "y = ReduceSum <axes = [-1], keepdims = 0> (x)",
    "Split": "y, z = Split <axis = 2, split = [1, 3]> (x)",
    "Dropout": "y = Dropout <ratio = 0.5> (x)",
}


@pytest.mark.parametrize("name", OLD)
def test_operator_set_11_keeps_its_meanings(name):
    proto = parsed(f"g (float[2, 3, 4] x) => (float[] y) {{ {OLD[name]} }}", 11)
    feeds = {"x": floats(2, 3, 4)}
    assert_alike(load(proto).run(None, feeds), oracle(proto).run(None, feeds))
