"""Tiny random checkpoints, and real ones where they can be had."""

import json

import numpy as np
import pytest
import safetensors.numpy

import tensorweld as tw

WIDTH, HIDDEN, VOCABULARY = 16, 24, 258
CONFIG = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 600,
    "rope_theta": 500.0,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "eos_token_id": None,
}


def random_weights(config):
    each = config.get("head_dim", 4)
    queries, keys = 4 * each, 2 * each
    layer = {
        "input_layernorm": (WIDTH,),
        "self_attn.q_proj": (queries, WIDTH),
        "self_attn.k_proj": (keys, WIDTH),
        "self_attn.v_proj": (keys, WIDTH),
        "self_attn.o_proj": (WIDTH, queries),
        "post_attention_layernorm": (WIDTH,),
        "mlp.gate_proj": (HIDDEN, WIDTH),
        "mlp.up_proj": (HIDDEN, WIDTH),
        "mlp.down_proj": (WIDTH, HIDDEN),
    }
    shapes = {"model.embed_tokens.weight": (VOCABULARY, WIDTH), "model.norm.weight": (WIDTH,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (VOCABULARY, WIDTH)
    for n in range(config["num_hidden_layers"]):
        for name, shape in layer.items():
            shapes[f"model.layers.{n}.{name}.weight"] = shape
            if config["model_type"] == "qwen2" and name[-6:] in ("q_proj", "k_proj", "v_proj"):
                shapes[f"model.layers.{n}.{name}.bias"] = shape[:1]
    random = np.random.default_rng(0)
    return {
        name: random.normal("norm" in name, 0.3, shape).astype(tw.bfloat16)
        for name, shape in shapes.items()
    }


@pytest.fixture
def checkpoint(tmp_path):
    """Writes a tiny decoder into `tmp_path` with these settings, and returns its weights."""

    def write(**settings):
        config = CONFIG | settings
        weights = random_weights(config)
        (tmp_path / "config.json").write_text(json.dumps(config))
        safetensors.numpy.save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
        return weights

    return write


@pytest.fixture
def tokeniser(tmp_path):
    """One token for each byte, and `<s>`, which starts a plain prompt."""
    tokenizers = pytest.importorskip("tokenizers", reason="it is in the models extra")
    pytest.importorskip("jinja2", reason="it is in the models extra")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    made = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens(["<s>", "</s>"])
    made.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 256)]
    )
    made.save(str(tmp_path / "tokenizer.json"))
    template = (
        "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    settings = {"chat_template": template, "bos_token": {"content": "<s>"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    return made


@pytest.fixture
def oracle():
    """torch and transformers."""
    torch = pytest.importorskip("torch", reason="transformers is the oracle")
    transformers = pytest.importorskip("transformers", reason="it is the oracle")
    with torch.no_grad():
        yield torch, transformers


@pytest.fixture
def downloaded():
    """Returns a model's name once its files are here, and skips the test if they cannot be."""
    hub = pytest.importorskip("huggingface_hub", reason="it is in the models extra")

    def fetch(name, files=("config.json", "model.safetensors")):
        try:
            for file in files:
                hub.hf_hub_download(name, file)
        except Exception as error:
            pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")
        return name

    return fetch
