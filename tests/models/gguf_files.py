"""Tiny networks, written both as Hugging Face folders and as llama.cpp's converter would."""

import json

import numpy as np
import pytest
import safetensors.numpy

gguf = pytest.importorskip("gguf", reason="it is in the models extra")

WIDTH, HIDDEN, HEADS, VOCABULARY = 32, 64, 4, 270
SIZES = {
    "embedding_length": WIDTH,
    "feed_forward_length": HIDDEN,
    "block_count": 2,
    "context_length": 64,
    "attention.head_count": HEADS,
}
USUAL = {
    "attention.head_count_kv": 2,
    "attention.layer_norm_rms_epsilon": 1e-3,
    "rope.freq_base": 500.0,
}
CONFIG = {
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 2,
    "num_attention_heads": HEADS,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "rope_theta": 500.0,
    "rms_norm_eps": 1e-3,
    "tie_word_embeddings": False,
}


def random_weights(architecture="llama", head_width=8, tied=False, biased=()):
    """By Hugging Face's names. Those that hold any part of `biased` have a bias too."""
    queries, keys, vector = HEADS * head_width, 2 * head_width, (WIDTH,)
    outer = {"model.embed_tokens": (VOCABULARY, WIDTH), "model.norm": vector}
    layers, inner = "model.layers", {"input_layernorm": vector}
    projections = {
        f"self_attn.{x}_proj": (n, WIDTH) for x, n in [("q", queries), ("k", keys), ("v", keys)]
    }
    if architecture == "gpt2":
        outer = {"transformer.wte": (VOCABULARY, WIDTH), "transformer.wpe": (64, WIDTH)}
        outer["transformer.ln_f"] = vector
        layers, inner = "transformer.h", {"ln_1": vector, "ln_2": vector}
        inner |= {"attn.c_attn": (3 * WIDTH, WIDTH), "attn.c_proj": (WIDTH, WIDTH)}
        inner |= {"mlp.c_fc": (HIDDEN, WIDTH), "mlp.c_proj": (WIDTH, HIDDEN)}
    elif architecture == "phi2":
        outer["model.final_layernorm"] = outer.pop("model.norm")
        inner |= projections | {"self_attn.dense": (WIDTH, queries)}
        inner |= {"mlp.fc1": (HIDDEN, WIDTH), "mlp.fc2": (WIDTH, HIDDEN)}
    else:
        inner |= {"self_attn.o_proj": (WIDTH, queries), "post_attention_layernorm": vector}
        inner["mlp.down_proj"] = (WIDTH, HIDDEN)
    if architecture == "phi3":
        inner["self_attn.qkv_proj"] = (queries + 2 * keys, WIDTH)
        inner["mlp.gate_up_proj"] = (2 * HIDDEN, WIDTH)
    elif "mlp.down_proj" in inner:
        inner |= projections | dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (HIDDEN, WIDTH))
    if architecture in ("qwen3", "gemma3"):
        inner |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], (head_width,))
    if architecture in ("gemma2", "gemma3"):
        inner |= {f"{x}_feedforward_layernorm": vector for x in ("pre", "post")}
    stems = outer | ({} if tied else {"lm_head": (VOCABULARY, WIDTH)})
    stems |= {f"{layers}.{n}.{name}": shape for n in range(2) for name, shape in inner.items()}
    shapes = {f"{stem}.weight": shape for stem, shape in stems.items()}
    shapes |= {f"{x}.bias": stems[x][:1] for x in stems if any(part in x for part in biased)}
    random = np.random.default_rng(0)
    return {
        name: random.normal(len(shape) == 1 and "weight" in name, 0.3, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def write_folder(folder, config, weights):
    if config["model_type"] == "gpt2":
        weights = {name: x.T.copy() if ".c_" in name else x for name, x in weights.items()}
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return folder


def converted(weights, architecture="llama"):
    """Under the gguf package's own names for them."""
    numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    names, tensors = gguf.get_tensor_name_map(numbers[architecture], 2), {}
    for name, x in weights.items():
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            halves = np.split(x.reshape(HEADS if "q_proj" in name else 2, -1, *x.shape[1:]), 2, 1)
            x = np.stack(halves, axis=2).reshape(x.shape)
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            x = x + 1
        tensors[names.get_name(name, [".weight", ".bias"])] = x
    return tensors


def write_gguf(path, tensors=None, architecture="llama", own=USUAL, other=(), kind="F32", **how):
    """`own` holds the architecture's settings, and `other` any with whole keys.

    Matrices are quantised to `kind`, except for those that come as bytes already.
    """
    writer = gguf.GGUFWriter(path, architecture, **how)
    settings = {f"{architecture}.{key}": x for key, x in (SIZES | own).items()} | dict(other)
    for key, value in settings.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, x in (converted(random_weights()) if tensors is None else tensors).items():
        stored = gguf.GGMLQuantizationType[kind if x.ndim == 2 else "F32"]
        data = x if x.dtype == np.uint8 else gguf.quants.quantize(x, stored)
        writer.add_tensor(name, data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def tokeniser_settings(kind, tokens, **settings):
    """`tokens` maps each text to the name of its type, and is padded to the vocabulary's size."""
    tokens = tokens | {f"[PAD{n}]": "UNUSED" for n in range(len(tokens), VOCABULARY)}
    types = [gguf.TokenType[name].value for name in tokens.values()]
    settings = {"model": kind, "tokens": list(tokens), "token_type": types} | settings
    return {f"tokenizer.ggml.{key}": value for key, value in settings.items()}


def byte_level(**settings):
    tokenizers = pytest.importorskip("tokenizers", reason="it is in the models extra")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokens = dict.fromkeys([*alphabet, "12", "123", "34", "Ġa", "Ġab", "xyz", "aB"], "NORMAL")
    tokens |= dict.fromkeys(["<s>", "<|over|>", "<|im_end|>", "<|turn|>"], "CONTROL")
    tokens["<think>"] = "USER_DEFINED"
    usual = {"pre": "gpt-2", "merges": ["3 4", "1 2", "12 3", "Ġ a", "Ġa b", "a B"]}
    usual |= {"bos_token_id": 263, "eos_token_id": 264}
    return tokeniser_settings("gpt2", tokens, **usual | settings)


def sentencepiece(**settings):
    tokens = {"<unk>": "UNKNOWN", "<s>": "CONTROL", "</s>": "CONTROL"}
    tokens |= {f"<0x{n:02X}>": "BYTE" for n in range(256)}
    tokens |= dict.fromkeys(["▁", "a", "b", "c", "ab", "bc", "▁a", "▁▁"], "NORMAL")
    tokens["<|user|>"] = "CONTROL"
    scores = [0.0] * 263 + [-2.0, -1.0, -3.0, -4.0] + [0.0] * 3
    return tokeniser_settings("llama", tokens, **{"scores": scores} | settings)
