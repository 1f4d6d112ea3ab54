"""Published models, and what torch's exporter writes, against onnxruntime."""

import warnings

import numpy as np
import pytest
from onnx_models.graphs import assert_alike, floats, oracle

import tensorweld.onnx


def assert_runs_alike(path, *calls):
    ours, theirs = tensorweld.onnx.load(path), oracle(str(path))
    for inputs in calls:
        feeds = {port.name: x for port, x in zip(theirs.get_inputs(), inputs, strict=True)}
        assert_alike(ours.run(None, feeds), theirs.run(None, feeds), 1e-4)


@pytest.mark.thorough
def test_minilm_at_changing_sizes():
    hub = pytest.importorskip("huggingface_hub", reason="it is in the models extra")
    try:
        path = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except Exception as error:
        pytest.skip(f"the model cannot be downloaded: {type(error).__name__}")
    calls = []
    for shape in (2, 9), (3, 20), (5, 7):
        ids = np.random.default_rng(0).integers(30_000, size=shape)
        calls.append([ids, (np.arange(shape[1]) < [[5]] + 0 * ids).astype("i8"), ids % 2])
    assert_runs_alike(path, *calls)


def resnet(transformers):
    sizes = {"embedding_size": 16, "depths": [1, 1], "hidden_sizes": [16, 32]}
    config = transformers.ResNetConfig(layer_type="basic", **sizes)
    return transformers.ResNetForImageClassification(config), {"pixel_values": floats(2, 3, 32, 32)}


def whisper(transformers):
    each = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    sizes = {f"{part}_{name}": n for part in ("encoder", "decoder") for name, n in each.items()}
    config = transformers.WhisperConfig(d_model=16, max_source_positions=10, **sizes)
    config.use_cache = False
    inputs = {"input_features": floats(1, 80, 20), "decoder_input_ids": np.array([[4, 9, 2]])}
    return transformers.WhisperForConditionalGeneration(config), inputs


@pytest.mark.parametrize("make", [resnet, whisper])
@pytest.mark.thorough
def test_small_forms_of_the_benchmarks_models(make, tmp_path):
    torch = pytest.importorskip("torch", reason="it exports the models")
    pytest.importorskip("onnxscript", reason="torch's exporter needs it")
    torch.manual_seed(0)
    model, inputs = make(pytest.importorskip("transformers", reason="the models are its own"))
    tensors = {name: torch.from_numpy(x) for name, x in inputs.items()}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), (), tmp_path / "model.onnx", kwargs=tensors, verbose=False)
    assert_runs_alike(tmp_path / "model.onnx", inputs.values())
