"""A GGUF file gives the network that its Hugging Face checkpoint does."""

import numpy as np
import pytest
from models.gguf_files import (
    CONFIG,
    USUAL,
    converted,
    gguf,
    random_weights,
    write_folder,
    write_gguf,
)
from numpy.testing import assert_allclose, assert_array_equal

from tensorweld.models import CheckpointError, LanguageModel
from tensorweld.models._gguf.blocks import QUANTISED
from tensorweld.models._gguf.weights import unpacked

IDS = [5, 200, 17, 17, 99, 3, 269, 40, 0]
WIDE = {"attention.key_length": 16, "attention.value_length": 16}
GEMMA = {"head_dim": 16, "tie_word_embeddings": True, "hidden_activation": "gelu_pytorch_tanh"}
WINDOW = GEMMA | {"sliding_window": 3, "query_pre_attn_scalar": 16}
LINEAR = {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}

# The architecture, what the file says, what config.json says, and which layers have biases.
NETWORKS = {
    "llama": ("llama", {"rope.dimension_count": 8, "expert_count": 0}, {}, ()),
    "llama, stretched and biased": (
        "llama",
        WIDE | {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0},
        LINEAR | {"head_dim": 16, "attention_bias": True, "mlp_bias": True},
        ["proj"],
    ),
    "qwen2": ("qwen2", {}, {"tie_word_embeddings": True}, ["q_proj", "k_proj", "v_proj"]),
    "qwen3": ("qwen3", WIDE, {"head_dim": 16}, ()),
    "gemma": ("gemma", WIDE, GEMMA, ()),
    "gemma2": (
        "gemma2",
        WIDE | {"attention.sliding_window": 3, "attn_logit_softcapping": 2.0},
        WINDOW | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 30.0},
        (),
    ),
    "gemma3": (
        "gemma3",
        WIDE
        | {"attention.sliding_window": 3, "attention.sliding_window_pattern": 2}
        | {"rope.freq_base_swa": 20.0, "rope.scaling.factor": 4.0},
        WINDOW | LINEAR | {"sliding_window_pattern": 2, "rope_local_base_freq": 20.0},
        (),
    ),
    "phi2": (
        "phi2",
        {"rope.dimension_count": 6, "attention.layer_norm_epsilon": 1e-2},
        {"partial_rotary_factor": 0.75, "layer_norm_eps": 1e-2, "hidden_act": "gelu_new"},
        ["layers", "norm", "lm_head"],
    ),
    "phi3": ("phi3", {"attention.sliding_window": 4}, {"sliding_window": 4}, ()),
    "gpt2": (
        "gpt2",
        dict.fromkeys(USUAL) | {"attention.layer_norm_epsilon": 1e-2},
        {"n_embd": 32, "n_inner": 64, "n_layer": 2, "n_head": 4, "n_positions": 64}
        | {"layer_norm_epsilon": 1e-2, "tie_word_embeddings": True, "num_key_value_heads": 4},
        [".h.", "ln_f"],
    ),
}


def logits(source):
    return np.asarray(LanguageModel(source, device="reference").logits(IDS))


def folder_logits(folder, weights, **settings):
    return logits(write_folder(folder, CONFIG | {"model_type": "llama"} | settings, weights))


@pytest.mark.parametrize("network", NETWORKS)
def test_each_architecture_matches_its_checkpoint(network, tmp_path):
    architecture, own, settings, biased = NETWORKS[network]
    model_type = {"gemma3": "gemma3_text", "phi2": "phi"}.get(architecture, architecture)
    config = CONFIG | settings | {"model_type": model_type}
    tied = config["tie_word_embeddings"]
    weights = random_weights(architecture, config["head_dim"], tied, biased)
    tensors = converted(weights, architecture)
    path = write_gguf(tmp_path / "a.gguf", tensors, architecture, USUAL | own)
    assert_allclose(logits(path), folder_logits(tmp_path, weights, **config), atol=1e-4)


def test_llama3_frequencies_come_from_their_tensor(tmp_path):
    weights = random_weights()
    tensors = converted(weights) | {"rope_freqs.weight": np.float32([1, 1, 8, 8])}
    scaling = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
    scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 2.0}
    expected = folder_logits(tmp_path, weights, rope_scaling=scaling)
    assert_allclose(logits(write_gguf(tmp_path / "a.gguf", tensors)), expected, atol=1e-4)


@pytest.mark.parametrize("trained", [4, 16])
def test_long_and_short_frequencies_come_from_their_tensors(trained, tmp_path):
    weights, factors = random_weights("phi3"), {"short": [1, 1, 2, 2], "long": [2, 3, 5, 9]}
    tensors = converted(weights, "phi3")
    tensors |= {f"rope_factors_{key}.weight": np.float32(x) for key, x in factors.items()}
    own = {"rope.scaling.original_context_length": trained, "rope.scaling.attn_factor": 1.25}
    scaling = {f"{key}_factor": x for key, x in factors.items()}
    scaling |= {"rope_type": "longrope", "attention_factor": 1.25}
    settings = {"rope_scaling": scaling, "original_max_position_embeddings": trained}
    expected = folder_logits(tmp_path, weights, model_type="phi3", **settings)
    path = write_gguf(tmp_path / "a.gguf", tensors, "phi3", USUAL | own)
    assert_allclose(logits(path), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "error"), [("F16", 1e-4), ("BF16", 1e-4), ("Q8_0", 0.05), ("Q4_0", 0.05)]
)
def test_a_file_matches_the_weights_that_it_stands_for(kind, error, tmp_path):
    """Quantised weights meet inputs that are rounded to 8 bits."""
    stored, weights = gguf.GGMLQuantizationType[kind], random_weights()
    rounded = {
        name: gguf.dequantize(gguf.quantize(x, stored), stored) if x.ndim == 2 else x
        for name, x in weights.items()
    }
    found = logits(write_gguf(tmp_path / "a.GGUF", converted(weights), kind=kind))
    expected = folder_logits(tmp_path, rounded)
    assert np.linalg.norm(found - expected) < error * np.linalg.norm(expected)


@pytest.mark.parametrize("kind", QUANTISED)
def test_blocks_mean_what_the_gguf_package_says(kind, monkeypatch):
    monkeypatch.setattr("tensorweld.models._gguf.weights._SLICE_BYTES", 1)  # makes two slices
    stored = gguf.GGMLQuantizationType[kind]
    block, size = gguf.GGML_QUANT_SIZES[stored]
    rows = np.random.default_rng(1).integers(0, 256, (37, 512 // block * size), np.uint8)
    with np.errstate(invalid="ignore"):
        expected = gguf.dequantize(rows, stored)
    finite = np.isfinite(expected)
    assert finite.mean() > 0.8
    found = np.asarray(unpacked(kind, rows).dense().to_device("reference"))
    assert_allclose(found[finite], expected[finite], rtol=1e-6)


def test_stacked_projections_are_taken_apart(tmp_path):
    tensors = converted(random_weights(biased=["self_attn"]))
    expected = logits(write_gguf(tmp_path / "apart.gguf", tensors, kind="F16"))
    for pattern in (f"blk.{n}.attn_%s.{role}" for n in (0, 1) for role in ("weight", "bias")):
        tensors[pattern % "qkv"] = np.concatenate([tensors.pop(pattern % x) for x in "qkv"])
    assert_array_equal(logits(write_gguf(tmp_path / "stacked", tensors, kind="F16")), expected)


def test_a_split_file_is_read_from_its_first_part(tmp_path):
    write_gguf(tmp_path / "a.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("a-*-of-00003.gguf"))
    assert_array_equal(logits(first), logits(write_gguf(tmp_path / "whole.gguf")))
    with pytest.raises(CheckpointError, match="is part 2 of 3; give the first"):
        LanguageModel(second)
    third.write_bytes(second.read_bytes())
    with pytest.raises(CheckpointError, match="is not part 3 of"):
        LanguageModel(first)
    third.unlink()
    with pytest.raises(CheckpointError, match=r"a-00003-of-00003\.gguf is missing"):
        LanguageModel(first)
    with pytest.raises(CheckpointError, match="its name must end in -00001-of-00003"):
        LanguageModel(first.rename(tmp_path / "b.gguf"))
