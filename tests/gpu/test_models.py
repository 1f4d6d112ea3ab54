"""Whole networks give on a GPU what they give on the host."""

import json
from dataclasses import replace

import numpy as np
import pytest
from gpu.machines import opened
from safetensors.numpy import load_file, save_file

import tensorweld as tw
from tensorweld import chess, models, nn, optim
from tensorweld._runtime import devices
from tensorweld.chess._data.sample import load_sample


@pytest.mark.thorough(but="cuda|webgpu-small|shim-deep")
@pytest.mark.parametrize("net", ["small", "wide", "deep"])
def test_chess_networks_learn_as_the_reference_does(device, networks, net):
    """The batch fills many workgroups and two windows of rows, and leaves a short one of each."""
    batch = networks.batch(net, size=301)
    ours, oracle = (networks.trainer(net, device=name) for name in (device, "reference"))
    assert ours.step(batch) == pytest.approx(oracle.step(batch), rel=1e-5)
    found, expected = (x.get_state()["momentum"] for x in (ours, oracle))
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, 1e-4, 3e-5 * abs(array).max(), err_msg=name)
    assert ours.step(batch) == pytest.approx(oracle.step(batch), rel=1e-4)


@pytest.mark.parametrize("net", ["small", "wide", "deep"])
@pytest.mark.parametrize("kind", ["webgpu", "cuda"])
def test_ten_whole_batches_on_real_hardware(kind, networks, net):
    if "in software" in devices.gpu(opened(kind)).description:
        pytest.skip("a software adapter takes minutes")
    batch = networks.batch(net)
    ours, oracle = (networks.trainer(net, device=name) for name in (kind, "cpu"))
    for _ in range(10):
        assert ours.step(batch) == pytest.approx(oracle.step(batch), rel=2e-4)


@pytest.mark.thorough(but="cuda|webgpu")
def test_quantised_layers(device):
    layer = nn.quantise(nn.Linear(64, 40), "int4")
    x = np.random.default_rng(0).integers(-127, 128, (3, 64)).astype(np.float32)
    x[:, ::32] = 127  # so that rounding changes nothing
    found = tw.jit(lambda layer, x: layer(x), device=device)(layer, x)
    expected = x @ np.asarray(layer.weight.dense()).T + np.asarray(layer.bias)
    np.testing.assert_allclose(np.asarray(found), expected, atol=1e-3)


def test_a_refused_batch_changes_nothing(device, networks):
    training, batch = networks.trainer("small", device=device), networks.batch("small", size=40)
    training.step(batch)
    before = training.graph.get_weights(), training.get_state()
    batch["ntm"][39, 0] = 768
    with pytest.raises(IndexError, match="768"):
        training.step(batch)
    np.testing.assert_equal((training.graph.get_weights(), training.get_state()), before)


def mlp():
    return [nn.flatten, nn.Linear(144, 40), nn.relu, nn.Linear(40, 24), nn.relu, nn.Linear(24, 10)]


def cnn():
    first = [nn.Conv2d(1, 8, 5, padding=2), nn.relu, nn.MaxPool2d(2)]
    second = [nn.Conv2d(8, 12, 3, padding=1), nn.relu, nn.MaxPool2d(2)]
    return [*first, *second, nn.flatten, nn.Linear(12 * 3 * 3, 10)]


@pytest.mark.thorough(but="cuda|least-mlp|shim-cnn")
@pytest.mark.parametrize(
    ("kind", "layers"),
    [("least", mlp), *((kind, x) for kind in ("webgpu", "shim", "cuda") for x in (mlp, cnn))],
)
def test_dense_networks_learn_as_on_the_cpu(kind, layers):
    random, optimiser, start = np.random.default_rng(0), optim.AdamW(), nn.Sequential(*layers())
    images, labels = random.random((16, 1, 12, 12), np.float32), random.integers(0, 10, 16)

    def loss(model, images, labels):
        return nn.softmax_cross_entropy(model(images), labels).mean()

    def losses(device):
        model = tw.tree.map(lambda x: x.to_device(device), start)
        state = optim.init(optimiser, model)
        train = tw.jit(lambda *xs: optim.step(optimiser, loss, *xs), donate_argnums=(0, 1))
        for _ in range(4):
            value, model, state = train(model, state, images, labels)
            yield float(value)

    np.testing.assert_allclose(list(losses(opened(kind))), list(losses("cpu")), rtol=1e-4)


def tiny_llama(folder):
    config = {"model_type": "llama", "vocab_size": 50, "hidden_size": 32, "intermediate_size": 48}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    shapes = {"self_attn.q_proj": (32, 32), "self_attn.o_proj": (32, 32)}
    shapes |= {"self_attn.k_proj": (16, 32), "self_attn.v_proj": (16, 32)}
    shapes |= {"mlp.gate_proj": (48, 32), "mlp.up_proj": (48, 32), "mlp.down_proj": (32, 48)}
    shapes |= {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
    shapes = {f"model.layers.0.{name}": shape for name, shape in shapes.items()}
    shapes |= {"model.embed_tokens": (50, 32), "model.norm": (32,), "lm_head": (50, 32)}
    random = np.random.default_rng(0)
    arrays = {f"{x}.weight": random.normal(0, 0.3, y).astype(np.float16) for x, y in shapes.items()}
    save_file(arrays, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 64}))
    return folder


@pytest.mark.thorough(but="cuda|shim")
def test_a_tiny_llama_matches_the_cpu(device, tmp_path):
    ours, oracle = (models.LanguageModel(tiny_llama(tmp_path), device=x) for x in (device, "cpu"))
    ids = [3, 1, 4, 1, 5, 9, 2, 6, 5, 35]
    found, expected = (np.asarray(model.logits(ids)) for model in (ours, oracle))
    np.testing.assert_allclose(found, expected, atol=2e-5)
    assert list(ours.tokens(ids, max_tokens=5)) == list(oracle.tokens(ids, max_tokens=5))


@pytest.mark.thorough(but="cuda|webgpu")
def test_a_chess_run_resumes_on_another_device(device, tmp_path):
    network, records = chess.standard_network("small", 8), load_sample().training[:600]
    recipe = chess.Recipe(superbatches=3, batches=2, batch_size=64, buffer_size=0, save_every=1)

    def weights(out, *places):
        for count, place in enumerate(places, 1):
            part = replace(recipe, superbatches=count + 3 - len(places))
            run = chess.train(
                network, records, out, part, device=place, resume=count > 1, quiet=True
            )
        return [load_file(path) for path in sorted(run.checkpoint.glob("*.safetensors"))]

    found, expected = weights(tmp_path / "a", "cpu", device, "cpu"), weights(tmp_path / "b", "cpu")
    assert expected
    for ours, theirs in zip(found, expected, strict=True):
        for name, array in theirs.items():
            np.testing.assert_allclose(ours[name], array, rtol=1e-3, atol=2e-5, err_msg=name)


def test_chess_records_are_uploaded_as_they_are(device, monkeypatch):
    model, gpu = chess.Model(chess.standard_network("small", 8), device=device), devices.gpu(device)
    records, upload, sent = load_sample().training[:64], gpu.upload, []
    monkeypatch.setattr(gpu, "upload", lambda xs, size: sent.extend(xs) or upload(xs, size))
    model.trainer.step(model.batch(records))
    largest, *rest = sorted((data for _, data in sent), key=len, reverse=True)
    assert largest.tobytes() == records.tobytes()
    assert sum(map(len, rest)) < 5 * len(
        records
    )  # the result's weight, and the optimiser's numbers
