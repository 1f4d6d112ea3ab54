"""The decoder of the Llama and Qwen2 families. Attributes have the names of the stored tensors."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

import tensorweld as tw
from tensorweld import nn
from tensorweld.models._checkpoint import Checkpoint

_USUAL_POSITIONS = {"llama": 2048, "qwen2": 32768}  # transformers', where a config gives none
FAMILIES = tuple(_USUAL_POSITIONS)
_TIED = ("embed_tokens.weight", "lm_head.weight")
_BLANK = tw.init.Zeros()  # every weight is about to be replaced


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int, bias: bool) -> None:
        self.gate_proj = nn.Linear(width, hidden, bias, init=_BLANK)
        self.up_proj = nn.Linear(width, hidden, bias, init=_BLANK)
        self.down_proj = nn.Linear(hidden, width, bias, init=_BLANK)

    def __call__(self, x: tw.Tensor) -> tw.Tensor:
        return self.down_proj(nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, checkpoint: Checkpoint) -> None:
        config, size = checkpoint.config, checkpoint.size
        width, heads = size("hidden_size"), size("num_attention_heads")
        head_width, qwen = size("head_dim", width // heads), config["model_type"] == "qwen2"
        bias = not qwen and bool(config.get("attention_bias"))
        self.input_layernorm = _norm(checkpoint)
        self.self_attn = nn.MultiHeadAttention(
            width,
            heads,
            size("num_key_value_heads", heads),
            head_width=head_width,
            bias=bias or qwen,
            output_bias=bias,
            rotary=_frequencies(checkpoint, head_width),
            init=_BLANK,
        )
        self.post_attention_layernorm = _norm(checkpoint)
        self.mlp = FeedForward(width, size("intermediate_size"), bool(config.get("mlp_bias")))

    def __call__(
        self, x: tw.Tensor, cache: nn.KeyValueCache, start: Any
    ) -> tuple[tw.Tensor, nn.KeyValueCache]:
        attended, cache = self.self_attn.extend(self.input_layernorm(x), cache, start)
        x = x + attended
        return x + self.mlp(self.post_attention_layernorm(x)), cache


class Decoder(nn.Module):
    def __init__(self, checkpoint: Checkpoint) -> None:
        config, size = checkpoint.config, checkpoint.size
        if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
            raise checkpoint.unsupported("the activation", activation, ["silu"])
        if config.get("use_sliding_window"):
            raise checkpoint.unsupported("the setting", "use_sliding_window")
        tokens, width = size("vocab_size"), size("hidden_size")
        self.embed_tokens = nn.Embedding(tokens, width, init=_BLANK)
        self.layers = [Layer(checkpoint)] * size("num_hidden_layers")
        self.norm = _norm(checkpoint)
        self.lm_head = nn.Linear(width, tokens, bias=False, init=_BLANK)


def load_decoder(checkpoint: Checkpoint, device: str | None) -> Decoder:
    blank = Decoder(checkpoint)
    tensors = {
        name.removeprefix("model."): tensor
        for name, tensor in checkpoint.tensors().items()
        if not name.endswith("rotary_emb.inv_freq")  # old files keep what the config implies
    }
    stored = [tensors[name] for name in _TIED if name in tensors]
    if checkpoint.config.get("tie_word_embeddings") and stored:  # a file may keep either name
        tensors = dict.fromkeys(_TIED, stored[0]) | tensors
    return checkpoint.filled(blank, tensors, device)


def context_length(checkpoint: Checkpoint) -> int:
    """Linear scaling stretches the configured length. Under `llama3` that is already stretched."""
    rope = _rotary_settings(checkpoint)
    factor = checkpoint.number(rope, "factor") if rope["rope_type"] == "linear" else 1
    return int(_positions(checkpoint) * max(factor, 1))


def _positions(checkpoint: Checkpoint) -> int:
    usual = _USUAL_POSITIONS[checkpoint.config["model_type"]]
    return checkpoint.size("max_position_embeddings", usual, most=math.inf)


def _norm(checkpoint: Checkpoint) -> nn.RMSNorm:
    return nn.RMSNorm(checkpoint.size("hidden_size"), checkpoint.epsilon("rms_norm_eps", 1e-6))


def _rotary_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """As in transformers, `rope_scaling` takes the place of all of `rope_parameters`."""
    config = checkpoint.config
    own = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(own, dict):
        raise checkpoint.unsupported("the rotary scaling", own)
    rope: dict[str, Any] = {
        key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config
    }
    rope |= {"rope_type": own.get("type", "default")} | own
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise checkpoint.unsupported("the setting", "partial_rotary_factor")
    if rope["rope_type"] not in ("default", "linear", "llama3"):
        raise checkpoint.unsupported("the rotary scaling", rope["rope_type"], ["linear", "llama3"])
    return rope


def _frequencies(checkpoint: Checkpoint, width: int) -> list[float]:
    """The rotary frequencies, rounded step by step as they were in training."""
    rope = _rotary_settings(checkpoint)
    number = partial(checkpoint.number, rope)
    exponents = np.arange(0, width, 2, dtype=np.float32) / width
    rates = 1 / (np.float64(number("rope_theta", 10000.0)) ** exponents).astype(np.float32)
    if rope["rope_type"] == "linear":
        rates = rates / number("factor")
    elif rope["rope_type"] == "llama3":
        # Slow waves are stretched, fast ones kept, and the rest blended.
        key = "original_max_position_embeddings"
        trained = checkpoint.number(checkpoint.config, key, number(key, _positions(checkpoint)))
        turns = trained * rates / (2 * math.pi)
        low, high = number("low_freq_factor"), number("high_freq_factor")
        kept = np.clip((turns - low) / (high - low), 0, 1)
        rates = (1 - kept) * rates / number("factor") + kept * rates
    return [float(rate) for rate in rates]
