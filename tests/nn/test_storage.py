import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import tensorweld as tw
from tensorweld import nn


def network(seed):
    return nn.Sequential(nn.Linear(3, 4, seed=seed), nn.relu, nn.BatchNorm(4))


def test_a_model_comes_back_and_others_can_read_it(tmp_path):
    path, saved = tmp_path / "model.safetensors", network(1)
    nn.save(saved, path)
    theirs, ours = safetensors.numpy.load_file(path), nn.named_tensors(nn.load(network(2), path))
    assert "layers.2.running_var" in theirs
    for name, tensor in nn.named_tensors(saved).items():
        assert tensor.tolist() == theirs[name].tolist() == ours[name].tolist()
    assert [file.name for file in tmp_path.iterdir()] == [path.name]


@pytest.mark.parametrize("mapped", [False, True])
def test_every_dtype_and_odd_shape(tmp_path, mapped):
    dtypes = [tw.bool, tw.int8, tw.uint16, tw.int64, tw.float16, tw.bfloat16, tw.float64]
    arrays = {str(dtype): np.arange(6).reshape(2, 3).T.astype(dtype) for dtype in dtypes}
    arrays |= {"scalar": np.array(2.5), "empty": np.zeros((0, 3), np.float32)}
    nn.save(arrays, tmp_path / "x")
    found = nn.load_tensors(tmp_path / "x", mapped=mapped)
    assert found.keys() == arrays.keys()
    for name, array in arrays.items():
        assert_array_equal(np.asarray(found[name]), array, strict=True)


def test_donating_a_mapped_tensor_leaves_the_file_alone(tmp_path):
    nn.save({"x": np.float32([1, 2])}, tmp_path / "x")
    x = nn.load_tensors(tmp_path / "x", mapped=True)["x"]
    assert tw.jit(lambda x: x + 1, donate_argnums=0)(x).tolist() == [2, 3]
    assert nn.load_tensors(tmp_path / "x")["x"].tolist() == [1, 2]


def test_dtypes_follow_the_model_unless_kept(tmp_path):
    nn.save(nn.Linear(2, 2, dtype=tw.bfloat16), tmp_path / "x")
    assert nn.load(nn.Linear(2, 2), tmp_path / "x").weight.dtype == tw.float32
    assert nn.load(nn.Linear(2, 2), tmp_path / "x", keep_dtypes=True).weight.dtype == tw.bfloat16


def test_every_fault_is_named(tmp_path):
    tensors = nn.named_tensors(network(0))
    tensors["stray"] = tensors.pop("layers.0.bias")
    tensors["layers.0.weight"] = tensors["layers.0.weight"].T
    tensors["layers.2.bias"] = np.arange(4)
    nn.save(tensors, tmp_path / "faulty")
    with pytest.raises(tw.InputError) as caught:
        nn.load(network(0), tmp_path / "faulty")
    for part in (
        "faulty: ",
        "missing: 'layers.0.bias'",
        "unexpected: 'stray'",
        "'layers.0.weight' is (3, 4), not (4, 3)",
        "'layers.2.bias' is int64, not float32",
    ):
        assert part in str(caught.value)


@pytest.mark.parametrize("kept", [0, 5, 40, -1])
def test_a_cut_file_is_refused(tmp_path, kept):
    nn.save(network(0), tmp_path / "x")
    (tmp_path / "cut").write_bytes((tmp_path / "x").read_bytes()[:kept])
    with pytest.raises(tw.InputError, match="cut is not a whole safetensors file"):
        nn.load(network(0), tmp_path / "cut")


def test_saving_refuses_what_would_lose_something(tmp_path):
    with pytest.raises(tw.InputError, match=r"the name 'a\.b'"):
        nn.save({"a.b": np.ones(1), "a": {"b": np.ones(1)}}, tmp_path / "x")
    with pytest.raises(OSError, match="cannot write"):
        nn.save(network(0), tmp_path / "absent" / "x")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("tree", "metadata"),
    [
        ({"__metadata__": np.ones(1)}, None),
        ({"\udc80": np.ones(1)}, None),
        ({"w": np.ones(1)}, {"step": 3}),
        ({"w": np.ones(1)}, {3: "step"}),
    ],
    ids=["reserved", "surrogate", "value", "key"],
)
def test_what_cannot_be_stored_leaves_the_older_file(tmp_path, tree, metadata):
    nn.save({"old": np.ones(1)}, tmp_path / "x")
    with pytest.raises(tw.InputError, match="cannot write"):
        nn.save(tree, tmp_path / "x", metadata)
    assert list(nn.load_tensors(tmp_path / "x")) == ["old"]


def test_a_file_that_would_not_load_replaces_nothing(tmp_path, monkeypatch):
    nn.save({"old": np.ones(1)}, tmp_path / "x")
    monkeypatch.setattr(safetensors.numpy, "save_file", lambda _, path, __: path.write_text("cut"))
    with pytest.raises(OSError, match="cannot write"):
        nn.save({"new": np.ones(1)}, tmp_path / "x")
    assert list(nn.load_tensors(tmp_path / "x")) == ["old"]


@pytest.mark.parametrize("metadata", [None, {}, {"é": '"\n'}])
def test_views_and_odd_names_come_back(tmp_path, metadata):
    base = np.arange(12.0).reshape(3, 4)
    views = {"": base[::-1, ::2], '"\0é': np.broadcast_to(base[0], (2, 4)), "f": base.T, "b": base}
    for tree in ({}, views):
        nn.save(tree, tmp_path / "x", metadata)
        found = nn.load_tensors(tmp_path / "x")
        assert {n: x.tolist() for n, x in found.items()} == {n: x.tolist() for n, x in tree.items()}


def test_saving_over_a_mapped_file(tmp_path):
    nn.save({"x": np.float32([1, 2])}, tmp_path / "x")
    x = nn.load_tensors(tmp_path / "x", mapped=True)["x"]
    nn.save({"x": x + 1}, tmp_path / "x")
    assert (x.tolist(), nn.load_tensors(tmp_path / "x")["x"].tolist()) == ([1, 2], [2, 3])


def test_the_state_of_a_torch_batch_norm_loads():
    torch = pytest.importorskip("torch")
    peer, x = torch.nn.Sequential(torch.nn.BatchNorm1d(3)), torch.arange(12.0).reshape(4, 3) ** 2
    peer(x)
    (layer,) = nn.with_tensors([nn.BatchNorm(3)], peer.state_dict())
    expected = peer.eval()(x).detach().numpy()
    np.testing.assert_allclose(np.asarray(layer.eval()(x.numpy())), expected, atol=1e-5)
    with pytest.raises(tw.InputError, match=r"unexpected: '1\.num_batches_tracked'"):
        nn.with_tensors([layer], peer.state_dict() | {"1.num_batches_tracked": np.array(0)})
