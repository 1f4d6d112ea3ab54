"""Laziness, ownership of memory, devices and exchange with other libraries."""

import copy
import dataclasses
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from arrays.checks import assert_same

import tensorweld as tw
from tensorweld._runtime import devices
from tensorweld._tensor import eager


@pytest.fixture
def compiled(monkeypatch):
    """The device of each program that is compiled from now on."""
    found, original = [], devices.compiled

    def noted(program, name, *rest, **options):
        found.append(name)
        return original(program, name, *rest, **options)

    monkeypatch.setattr(devices, "compiled", noted)
    eager._executable.cache_clear()
    return found


def test_nothing_runs_until_a_value_is_read(compiled):
    x = tw.asarray([1.0, 2.0])
    y = tw.sum(tw.exp(tw.ones((10**6, 10**6, 2)) * x), axis=0)
    assert (y.shape, y.dtype, y.ndim, y.size, compiled) == ((10**6, 2), tw.float64, 2, 2e6, [])
    doubled = x * 2
    assert doubled.tolist() == doubled.tolist() == [2, 4]
    assert compiled == ["cpu"]


def test_eval_takes_nested_tensors_in_one_program(compiled):
    @dataclasses.dataclass
    class Pair:
        first: object
        second: object

    x = tw.asarray([1, 2])
    tree = {"a": [x + 1, None], "b": Pair(x * 3, "text")}
    assert tw.eval(tree) is tree
    assert (tree["a"][0].tolist(), tree["b"].first.tolist()) == ([2, 3], [3, 6])
    assert compiled == ["cpu"]


def test_history_is_freed():
    x = tw.asarray(np.ones(8))
    source = weakref.ref(x._node.op.array)
    results = [x + 1, x[:2]]
    del x
    assert source() is not None
    tw.eval(results)
    gc.collect()
    assert source() is None


def test_a_loop_with_changing_scalars_and_rows_compiles_once(compiled):
    rows = np.arange(60, dtype=np.float32).reshape(20, 3)
    data, got, want = tw.asarray(rows), tw.asarray(rows[0]), rows[0]
    for step in range(1, 19):
        rate = 0.1 / step
        got = tw.eval(got - rate * tw.sum(data[step : step + 2], axis=0))
        want = want - rate * rows[step : step + 2].sum(0)
    assert_same(got, want)
    assert [float(value) for row in data for value in row] == list(range(60))
    assert compiled == ["cpu"]


def test_threads_share_the_cache():
    def work(n):
        return [float(tw.sum(tw.asarray([n, step]) * 3)) for step in range(30)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [
            [3 * (n + step) for step in range(30)] for n in range(8)
        ]


def test_no_write_reaches_a_tensor():
    source = np.ones(4)
    x = tw.asarray(source)
    later, part = x + 1, x[:2]
    for array in (source, np.asarray(x), np.from_dlpack(x)):
        if array.flags.writeable:  # NumPy 2.1 makes all that it takes by DLPack read-only
            array[:] = 9
    view = np.asarray(x, copy=False)
    with pytest.raises(ValueError, match="read-only"):
        view[:] = 9
    with pytest.raises(ValueError, match="WRITEABLE"):
        view.flags.writeable = True
    part[0] = 5
    copies = [tw.asarray(x), copy.copy(x), copy.deepcopy(x), x[...], +x]
    alias = x
    x += 2
    assert (alias.tolist(), later.tolist(), part.tolist()) == ([3] * 4, [2] * 4, [5, 1])
    assert [other.tolist() for other in copies] == [[1] * 4] * 5


def test_each_part_of_a_graph_runs_on_its_own_device(compiled):
    x = tw.asarray([1.0, 2.0], device="reference") * tw.asarray([2.0, 2.0])
    y = tw.to_device(x.to_device("cpu") + 1, "reference") * 5
    assert (x.device, y.device, tw.zeros_like(y).device) == ("reference",) * 3
    assert y.tolist() == [15, 25]
    assert (compiled, y.device) == (["reference", "cpu", "reference"], "reference")
    with pytest.raises(tw.DeviceError, match="cpu and reference"):
        x + tw.ones(2, device="cpu")
    with pytest.raises(tw.DeviceError, match="no device 'abacus'"):
        tw.ones(2, device="abacus")


def test_a_weak_tensor_behaves_as_a_python_float():
    def program(x, rate):
        rate *= 2
        return x * (1 - rate**2), -rate + x, tw.sqrt(rate) * x, tw.where(x > rate, rate, x)

    for dtype in (tw.float32, tw.int8):
        x = tw.asarray([0, 3], dtype=dtype)
        assert_same(tw.jit(program)(x, 0.1), program(x, 0.1))


def test_python_protocols():
    x = tw.asarray([[1, 2], [3, 4]], dtype=tw.int16)
    assert (len(x), int(x[1, 0]), float(x[0, 1]), complex(x[0, 0])) == (2, 3, 2.0, 1)
    assert ("abc"[x[0, 0]], f"{x[1, 1]:03d}", 4 in x, 5 in x) == ("b", "004", True, False)
    assert repr(x) == "Tensor([[1, 2],\n        [3, 4]], dtype=int16)"
    assert (x == "text") is False
    assert_same(pickle.loads(pickle.dumps(x + 1)), np.int16([[2, 3], [4, 5]]))
    assert_same(tw.asarray([[x[0, 0], 7], x[1]]), np.int16([[1, 7], [3, 4]]))
    assert_same(x.reshape(4, 1).transpose(1, 0).max(1, keepdims=True), np.int16([[4]]))
    assert (float(np.mean(x)), float(np.var(x, ddof=1)), int(np.sum(x.T))) == (2.5, 5 / 3, 10)


def test_host_data_of_any_layout():
    assert_same(tw.asarray(np.arange(3, dtype=">i4")) + 1, np.int32([1, 2, 3]))
    assert_same(~tw.asarray(np.uint8([0, 2]).view(bool)), np.array([True, False]))
    assert_same(tw.asarray(memoryview(b"ab")), np.uint8([97, 98]))
    assert_same(tw.asarray([2**64 - 1], dtype=tw.uint64), np.uint64([2**64 - 1]))
    assert_same(tw.arange(2**64 - 2, 2**64, dtype=tw.uint64), np.uint64([2**64 - 2, 2**64 - 1]))


def test_exchange_with_torch():
    torch = pytest.importorskip("torch")
    theirs = torch.arange(6.0).reshape(2, 3).T
    x = tw.from_dlpack(theirs)
    theirs += 1
    back = torch.from_dlpack(x + 1)
    assert torch.equal(back, theirs)
    back += 1
    assert_same(x + 1, theirs.numpy())
    assert_same(tw.asarray(theirs.bfloat16()), theirs.numpy().astype(tw.bfloat16))


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: x + tw.ones(2), tw.ShapeError, r"\(2, 3\) and \(2,\)"),
        (lambda x: x @ x, tw.ShapeError, "3 columns, but .* 2 rows"),
        (lambda x: tw.sum(x, axis=2), tw.ShapeError, "sum: axis 2"),
        (lambda x: tw.sum(x, axis=(1, -1)), tw.ShapeError, "twice"),
        (lambda x: tw.max(x[:0]), tw.ShapeError, "no elements"),
        (lambda x: tw.argmax(x[:0], axis=0), tw.ShapeError, "no elements"),
        (lambda x: tw.reshape(x, (4, -1)), tw.ShapeError, "does not divide"),
        (lambda x: tw.reshape(x, (-1, -1)), tw.ShapeError, "-1"),
        (lambda x: tw.concat([x, x[0]]), tw.ShapeError, "concat"),
        (lambda x: tw.stack([x, x.T]), tw.ShapeError, "one shape"),
        (lambda x: tw.squeeze(x, 0), tw.ShapeError, "size 1"),
        (lambda x: tw.expand_dims(x, axis=3), IndexError, "axis 3"),
        (lambda x: tw.pad(x, -1), tw.ShapeError, "negative"),
        (lambda x: tw.zeros((2, -1)), tw.ShapeError, "negative"),
        (lambda x: tw.zeros(2.0), tw.DTypeError, "integer"),
        (lambda x: bool(x), tw.ShapeError, "any, all"),
        (lambda x: x & x, tw.DTypeError, "astype"),
        (lambda x: tw.take(x, x), tw.DTypeError, "integers"),
        (lambda x: tw.take(x[:0], [0]), IndexError, "empty"),
        (lambda x: tw.astype(x, tw.uint8) + 256, OverflowError, "256"),
        (lambda x: x[0].__iadd__(x), tw.ShapeError, "cannot replace"),
        (lambda x: tw.arange(3).__iadd__(0.5), tw.DTypeError, "cannot replace"),
        (lambda x: tw.asarray([1j]), tw.DTypeError, "complex"),
        (lambda x: tw.asarray(None), tw.DTypeError, "None"),
        (lambda x: tw.asarray(None, dtype=tw.float32), tw.DTypeError, "None"),
        (lambda x: tw.asarray(["1"], dtype=tw.float32), tw.DTypeError, "'1'"),
        (lambda x: x.__setitem__(0, None), tw.DTypeError, "None"),
        (lambda x: tw.asarray([[1], [1, 2]]), tw.ShapeError, "not an array"),
        (lambda x: tw.asarray(np.ones(2), copy=False), ValueError, "copy=False"),
    ],
)
def test_mistakes_are_named_where_they_are_made(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(tw.ones((2, 3)))


def test_a_loop_over_columns_compiles_once(compiled):
    want = np.arange(400.0).reshape(20, 20)
    source, got = tw.asarray(want), tw.asarray(np.zeros((20, 20)))
    for i in range(3, 20):
        got[:, i] = source[:, i] / i + source.T[i - 1]
        tw.eval(got)
    assert_same(got[:, 3:], want[:, 3:] / np.arange(3, 20) + want[:, 2:-1])
    assert compiled == ["cpu"] * 2  # the second reads the result


@pytest.mark.parametrize(
    "habit",
    [
        lambda x: x.T.flatten(),
        lambda x: x[:0].ravel(),
        lambda x: x[None, :, :1].squeeze(),
        lambda x: x[None].swapaxes(0, -1),
        lambda x: x.clip(max=2),
        lambda x: np.clip(x, -1, 1),
        lambda x: divmod(x, 2)[0] * 10 + divmod(7, x)[1],
        lambda x: [x.itemsize, x.nbytes, round(x[0, 0]), round(x[0, 0] / 3, 2)],
    ],
)
def test_numpy_methods(habit):
    x = np.arange(6.0).reshape(2, 3) - 2.5
    assert_same(tw.asarray(habit(tw.asarray(x))), np.asarray(habit(x)))


def test_submodules_load_on_use_and_other_names_are_pointed_out():
    assert tw.__getattr__("testing").check_grads.__name__ == "check_grads"
    with pytest.raises(AttributeError, match=r"use tw\.concat"):
        tw.concatenate([])
