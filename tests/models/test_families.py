"""Each family of decoders against transformers. Most run on the device that compiles nothing."""

import json

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

import tensorweld as tw
from tensorweld.models import CheckpointError, LanguageModel
from tensorweld.models._programs import group_size

IDS = np.random.default_rng(0).integers(0, 64, 20).tolist()
SIZES = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
}
LONGROPE = {
    "type": "longrope",
    "short_factor": [1.0, 1.5, 2.0],
    "long_factor": [2.0, 5.0, 9.0],
}
FAMILIES = {
    "mistral": SIZES | {"sliding_window": 5},
    "qwen3": SIZES | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "gemma": SIZES | {"hidden_act": "gelu"},
    "gemma2": SIZES
    | {"sliding_window": 5, "query_pre_attn_scalar": 4, "attn_logit_softcapping": 2.0},
    "gemma3_text": SIZES
    | {
        "sliding_window": 5,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 4,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
    },
    "phi": SIZES | {"qk_layernorm": True},
    "phi3": SIZES
    | {
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 12,
        "rope_scaling": LONGROPE,
        "sliding_window": 9,
        "num_hidden_layers": 1,
    },
    "gpt2": {
        "vocab_size": 64,
        "n_embd": 16,
        "n_layer": 2,
        "n_head": 2,
        "scale_attn_by_inverse_layer_idx": True,
    },
}


@pytest.fixture
def pair(tmp_path, oracle):
    """Our model and a function that gives transformers' logits, for a family's random weights."""
    torch, transformers = oracle

    def make(family, device="reference"):
        config = {"model_type": family, "eos_token_id": None, "pad_token_id": 0} | FAMILIES[family]
        (tmp_path / "config.json").write_text(json.dumps(config))
        theirs = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(tmp_path), attn_implementation="eager"
        ).eval()
        torch.manual_seed(0)
        for name, weight in theirs.named_parameters():
            weight.normal_(float(weight.ndim == 1 and name.endswith("weight")), 0.3)
        theirs.save_pretrained(tmp_path)
        # transformers writes every default out, and under the newest names.
        resaved = LanguageModel(tmp_path)
        (tmp_path / "config.json").write_text(json.dumps(config))
        ours = LanguageModel(tmp_path, device=device)
        assert ours.max_length == theirs.config.max_position_embeddings
        layouts = [tw.tree.structure(x._programs.decoder) for x in (ours, resaved)]
        assert layouts[0] == layouts[1]
        return ours, lambda ids: theirs(torch.tensor([ids]), use_cache=False).logits[0].numpy()

    return make


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers(pair, family):
    ours, theirs = pair(family)
    for ids in (IDS[:10], IDS):
        assert_allclose(np.asarray(ours.logits(ids)), theirs(ids), atol=2e-4)


@pytest.mark.parametrize(("family", "device"), [("phi3", "cpu"), ("gpt2", "reference")])
def test_steps_alone_and_in_a_batch_match_transformers(pair, family, device):
    """Between them: a window, frequencies that change on the way, and learnt positions."""
    ours, theirs = pair(family, device)
    prompts = [IDS[:3], IDS[5:14], IDS]
    batch = ours.tokens_batch(prompts, 12, repetition_penalty=1e6)
    for prompt, made in zip(prompts, batch, strict=True):
        expected = list(prompt)
        for _ in range(12):
            logits = theirs(expected)[-1]
            logits[expected] = -np.inf  # a random model would repeat itself
            expected.append(int(logits.argmax()))
        assert prompt + made == expected
        assert list(ours.tokens(prompt, 12, repetition_penalty=1e6)) == made


@pytest.mark.thorough
def test_distilgpt2_gives_the_text_of_transformers(downloaded, oracle):
    torch, transformers = oracle
    name = downloaded("distilbert/distilgpt2")
    ours, words = LanguageModel(name), transformers.AutoTokenizer.from_pretrained(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt, how = "The river was", {"repetition_penalty": 1.3}
    expected = theirs.generate(**words(prompt, return_tensors="pt"), max_new_tokens=12, **how)
    assert prompt + ours.generate(prompt, 12, **how) == words.decode(expected[0])


def test_a_divisor_for_each_frequency(checkpoint, tmp_path):
    def frequencies(**scaling):
        checkpoint(rope_scaling=scaling)
        return LanguageModel(tmp_path)._programs.decoder.layers[0].self_attn.rotary.frequencies

    assert_allclose(
        frequencies(rope_type="factors", factors=[2, 8]), np.divide(frequencies(), [2, 8])
    )


def test_layers_may_be_stored_differently(checkpoint, tmp_path):
    weights = checkpoint()
    expected = np.asarray(LanguageModel(tmp_path, device="reference").logits(IDS))
    wider = {name: x.astype(np.float32) for name, x in weights.items() if "layers.1.mlp" in name}
    (tmp_path / "model.safetensors").unlink()
    safetensors.numpy.save_file(weights | wider, tmp_path / "model.safetensors")
    assert_allclose(
        np.asarray(LanguageModel(tmp_path, device="reference").logits(IDS)), expected, atol=1e-5
    )


def test_groups_are_as_large_as_keeps_tracing_short():
    assert group_size([0] * 30) == 6
    assert group_size([0, 1] * 13) == 6
    assert group_size([1] * 4 + [0, 0, 1] * 8 + [1] * 4) == 3


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "'use_bidirectional_attention' is"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "'attn_logit_softcapping' is not"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5.0}}, "for each type of layer"),
        ("gemma2", {"hidden_activation": "tanh"}, "activation 'tanh'"),
        ("gemma2", {"final_logit_softcapping": "30"}, "final_logit_softcapping in config.json"),
        ("gemma2", {"layer_types": ["full_attention"]}, "a list of 2 names"),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, "layer type 'linear_attention'"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 2}, "sliding_window in config.json"),
        ("qwen3", {"rope_scaling": {"rope_type": "yarn"}}, "scaling 'yarn' is not supported"),
        ("mistral", {"sliding_window": 0}, "sliding_window in config.json"),
        ("mistral", {"partial_rotary_factor": 0.5}, "'partial_rotary_factor' is not"),
        ("mistral", {"num_key_value_heads": 3}, "a divisor of 4"),
        ("mistral", {"is_causal": False}, "'is_causal' is not"),
        ("phi", {"partial_rotary_factor": 0.75}, "an even number"),
        ("phi3", {"rope_scaling": LONGROPE}, "short_factor in config.json must be a list of 2"),
        ("gpt2", {"add_cross_attention": True}, "'add_cross_attention' is not"),
        ("gpt2", {"n_inner": -1}, "n_inner in config.json"),
    ],
)
def test_what_would_change_the_result_is_refused(checkpoint, tmp_path, family, settings, message):
    checkpoint(model_type=family, **settings)
    with pytest.raises(CheckpointError, match=message):
        LanguageModel(tmp_path)
