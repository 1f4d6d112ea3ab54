"""Each architecture's settings and tensor names, in Hugging Face's terms."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from tensorweld.models._checkpoint import CheckpointError
from tensorweld.models._gguf.header import Metadata, Stored
from tensorweld.models._gguf.weights import numbers

Config: TypeAlias = dict[str, Any]
Tensors: TypeAlias = Mapping[str, Stored]

# These divide the rotary frequencies, and are settings in config.json.
ROTARY_TENSORS = {
    "rope_freqs.weight": "factors",
    "rope_factors_short.weight": "short_factor",
    "rope_factors_long.weight": "long_factor",
}
_SCALINGS = ("none", "linear", "longrope")
# Converters write these where they change nothing.
_NEUTRAL = {
    "attention.causal": True,
    "attention.max_alibi_bias": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "pooling_type": 0,
    "tensor_data_layout": "reference",
}


@dataclass(frozen=True)
class Family:
    """
    Attributes:
        settings: the part of config.json that is particular to the family.
        layers: what the names of a layer's tensors start with, up to its number.
        inner: the names within a layer, and `outer` the rest, without "weight" or "bias".
        interleaved: the converter has put the rows that rotate together side by side.
        shifted: the converter has added 1 to the weights of the norms.
    """

    model_type: str
    settings: Callable[[Metadata, Tensors], Config]
    inner: Mapping[str, str]
    outer: Mapping[str, str]
    layers: str = "model.layers"
    interleaved: bool = False
    shifted: bool = False

    def config(self, own: Metadata, tensors: Tensors) -> Config:
        if "token_embd.weight" not in tensors:
            raise CheckpointError(f"{own.name} has no token_embd.weight, so it is no whole model")
        if (depth := own.size("block_count")) > len(tensors):  # building so many could take hours
            raise own.fault("block_count", f"is {depth:,}, which is more than there are tensors")
        for key, value in _NEUTRAL.items():
            own.insist(key, value)
        own.raw("vocab_size")  # a converter may have trimmed the embedding
        config = {
            "model_type": self.model_type,
            "vocab_size": tensors["token_embd.weight"].shape[0],
            "tie_word_embeddings": "output.weight" not in tensors,
            **self.settings(own, tensors),
        }
        own.insist_all_read()
        return config

    def renamed(self, name: str) -> str | None:
        if not (parts := re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)):
            return None
        layer, stem, role = parts.groups()
        new = (self.inner if layer else self.outer).get(stem)
        return new and (f"{self.layers}.{layer}.{new}.{role}" if layer else f"{new}.{role}")


def _sizes(own: Metadata, rms: bool = True) -> Config:
    width, heads = own.size("embedding_length"), own.size("attention.head_count")
    head_width = own.size("attention.key_length", width // heads)
    own.insist("attention.value_length", head_width)
    epsilon = "attention.layer_norm_rms_epsilon" if rms else "attention.layer_norm_epsilon"
    for either in ("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"):
        own.raw(either)
    return {
        "hidden_size": width,
        "intermediate_size": own.size("feed_forward_length"),
        "num_hidden_layers": own.size("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": own.size("attention.head_count_kv", heads),
        "head_dim": head_width,
        "max_position_embeddings": own.size("context_length"),
        "rms_norm_eps" if rms else "layer_norm_eps": own.get(epsilon, float),
    }


def _rotary(own: Metadata, tensors: Tensors, head_width: int, partial: bool = False) -> Config:
    config: Config = {"rope_theta": own.get("rope.freq_base", float, 10000.0)}
    if partial:
        share = own.size("rope.dimension_count", head_width) / head_width
        config["partial_rotary_factor"] = math.nextafter(share, 1)  # its product is rounded down
    else:
        own.insist("rope.dimension_count", head_width)
    for idle in ("rope.scaling.finetuned", "rope.scaling.original_context_length"):
        own.raw(idle)
    if (kind := own.get("rope.scaling.type", str, "linear")) not in _SCALINGS:
        raise own.unsupported("the rotary scaling", kind, _SCALINGS)
    factor = own.get("rope.scaling.factor", float, own.get("rope.scale_linear", float, 1.0))
    factor = 1.0 if kind == "none" else factor or 1.0
    divisors = {
        key: (numbers(tensors[name]) * factor).tolist()
        for name, key in ROTARY_TENSORS.items()
        if name in tensors
    }
    if kind == "longrope" or divisors.keys() - {"factors"}:
        gain = {"attention_factor": own.get("rope.scaling.attn_factor", float, 1.0)}
        config["original_max_position_embeddings"] = own.size(
            "rope.scaling.original_context_length"
        )
        return config | {"rope_scaling": {"rope_type": "longrope"} | divisors | gain}
    own.insist("rope.scaling.attn_factor", 1)
    if divisors:
        config["rope_scaling"] = {"rope_type": "factors"} | divisors
    elif factor != 1:
        config["rope_scaling"] = {"rope_type": "linear", "factor": factor}
    return config


def _plain(own: Metadata, tensors: Tensors) -> Config:
    sizes = _sizes(own)
    return sizes | _rotary(own, tensors, sizes["head_dim"])


def _biased(own: Metadata, tensors: Tensors) -> Config:
    return _plain(own, tensors) | {
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
    }


def _gemma(own: Metadata, tensors: Tensors) -> Config:
    activation = dict.fromkeys(["hidden_act", "hidden_activation"], "gelu_pytorch_tanh")
    return _biased(own, tensors) | activation


def _windowed_gemma(
    own: Metadata, tensors: Tensors, window: int, period: int, largest_depth: int
) -> Config:
    config = _gemma(own, tensors)
    depth, key = config["num_hidden_layers"], "attention.sliding_window_pattern"
    window = own.get("attention.sliding_window", int, window)
    if isinstance(own.raw(key), list):
        sliding = own.each(key, bool, depth)
    else:
        period = own.size(key, period)
        sliding = [(n + 1) % period != 0 for n in range(depth)]
    # No file says what divides the queries. It is the head's width in all but the 27B models.
    share = config["hidden_size"] // config["num_attention_heads"]
    return config | {
        "sliding_window": window or None,
        "layer_types": ["sliding_attention" if x and window else "full_attention" for x in sliding],
        "query_pre_attn_scalar": share if depth == largest_depth else config["head_dim"],
    }


def _gemma2(own: Metadata, tensors: Tensors) -> Config:
    config = _windowed_gemma(own, tensors, window=4096, period=2, largest_depth=46)
    own.insist("rope.freq_base_swa", config["rope_theta"])
    return config | {
        "attn_logit_softcapping": own.get("attn_logit_softcapping", float, 50.0),
        "final_logit_softcapping": own.get("final_logit_softcapping", float, 30.0),
    }


def _gemma3(own: Metadata, tensors: Tensors) -> Config:
    return _windowed_gemma(own, tensors, window=0, period=6, largest_depth=62) | {
        "rope_local_base_freq": own.get("rope.freq_base_swa", float, 10000.0),
        "final_logit_softcapping": own.find("final_logit_softcapping", float) or None,
    }


def _phi2(own: Metadata, tensors: Tensors) -> Config:
    sizes = _sizes(own, rms=False)
    return (
        sizes | _rotary(own, tensors, sizes["head_dim"], partial=True) | {"hidden_act": "gelu_new"}
    )


def _phi3(own: Metadata, tensors: Tensors) -> Config:
    sizes = _sizes(own)
    window = {"sliding_window": own.find("attention.sliding_window", int) or None}
    return sizes | _rotary(own, tensors, sizes["head_dim"], partial=True) | window


def _gpt2(own: Metadata, tensors: Tensors) -> Config:
    return {
        "n_embd": own.size("embedding_length"),
        "n_inner": own.size("feed_forward_length"),
        "n_layer": own.size("block_count"),
        "n_head": own.size("attention.head_count"),
        "n_positions": own.size("context_length"),
        "layer_norm_epsilon": own.get("attention.layer_norm_epsilon", float),
        "activation_function": "gelu_new",
    }


_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_PROJECTIONS = {f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"}
_COMMON = {
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_down": "mlp.down_proj",
}
_LLAMA = _COMMON | _PROJECTIONS | {"ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj"}
_HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_GEMMA2 = _LLAMA | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_PHI2 = _PROJECTIONS | {
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.dense",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}
_PHI3 = _COMMON | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
_GPT2 = {
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
_GPT2_OUTER = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
}

_FAMILIES = {
    "llama": Family("llama", _biased, _LLAMA, _OUTER, interleaved=True),
    "qwen2": Family("qwen2", _plain, _LLAMA, _OUTER),
    "qwen3": Family("qwen3", _biased, _LLAMA | _HEAD_NORMS, _OUTER),
    "gemma": Family("gemma", _gemma, _LLAMA, _OUTER, shifted=True),
    "gemma2": Family("gemma2", _gemma2, _GEMMA2, _OUTER, shifted=True),
    "gemma3": Family("gemma3_text", _gemma3, _GEMMA2 | _HEAD_NORMS, _OUTER, shifted=True),
    "phi2": Family("phi", _phi2, _PHI2, _OUTER | {"output_norm": "model.final_layernorm"}),
    "phi3": Family("phi3", _phi3, _PHI3, _OUTER),
    "gpt2": Family("gpt2", _gpt2, _GPT2, _GPT2_OUTER, layers="transformer.h"),
}


def family_of(metadata: Metadata) -> Family:
    if (name := metadata.get("general.architecture", str)) not in _FAMILIES:
        raise metadata.unsupported("the architecture", name, _FAMILIES)
    metadata.insist("general.type", "model")  # an adapter has its base model's architecture
    return _FAMILIES[name]
