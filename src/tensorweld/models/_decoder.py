"""One decoder for every family. Attributes have the names of Llama's stored tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import tensorweld as tw
from tensorweld import nn
from tensorweld.models._checkpoint import tied
from tensorweld.models._families import Family, Settings
from tensorweld.models._places import Places
from tensorweld.models._rotary import context_length, rotary_of

_TIED = ("embed_tokens.weight", "lm_head.weight")
# Old files keep what the config implies: rotary frequencies and causal masks.
_IMPLIED = ("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")
_BLANK = tw.init.Zeros()  # every weight is about to be replaced


def _tanh_gelu(x: tw.Tensor) -> tw.Tensor:
    return nn.gelu(x, approximate=True)


_ACTIVATIONS: dict[str, Callable[[tw.Tensor], tw.Tensor]] = {
    "silu": nn.silu,
    "swish": nn.silu,
    "gelu": nn.gelu,
    "gelu_new": _tanh_gelu,
    "gelu_fast": _tanh_gelu,
    "gelu_pytorch_tanh": _tanh_gelu,
}


class OffsetNorm(nn.RMSNorm):
    def __call__(self, x: Any) -> tw.Tensor:
        return nn.rms_norm(x, 1 + self.weight.astype(tw.float32), self.eps)


def _norm(settings: Settings, width: int) -> nn.Module:
    kinds = {"rms": nn.RMSNorm, "offset": OffsetNorm, "layer": nn.LayerNorm}
    norm: nn.Module = kinds[settings.family.norm](width, settings.epsilon())
    return norm


def _linear(inputs: int, outputs: int, bias: bool) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias, init=_BLANK)


class FeedForward(nn.Module):
    def __init__(self, settings: Settings) -> None:
        family, width = settings.family, settings.size("hidden_size")
        implied = 4 * width if settings.knows("intermediate_size") else None
        self.hidden = hidden = settings.size("intermediate_size", implied)
        self.gated, self.fused = family.gated, family.gated and family.fused
        self.activation = settings.get("hidden_act")
        if settings.kind == "gemma" and self.activation == "gelu":  # its releases meant this
            self.activation = "gelu_pytorch_tanh"
        if self.activation not in list(_ACTIVATIONS):
            raise settings.checkpoint.unsupported(
                "the activation", self.activation, [*_ACTIVATIONS]
            )
        bias = "mlp" in family.biases or settings.flag("mlp_bias")
        if self.fused:
            self.gate_up_proj = _linear(width, 2 * hidden, bias)
        else:
            if self.gated:
                self.gate_proj = _linear(width, hidden, bias)
            self.up_proj = _linear(width, hidden, bias)
        self.down_proj = _linear(hidden, width, bias)

    def __call__(self, x: tw.Tensor) -> tw.Tensor:
        activation = _ACTIVATIONS[self.activation]
        if self.fused:
            both = self.gate_up_proj(x)
            return self.down_proj(activation(both[:, : self.hidden]) * both[:, self.hidden :])
        if self.gated:
            return self.down_proj(activation(self.gate_proj(x)) * self.up_proj(x))
        return self.down_proj(activation(self.up_proj(x)))


class Attention(nn.Module):
    def __init__(self, settings: Settings, sliding: bool, damping: int) -> None:
        family, size = settings.family, settings.size
        width, heads = size("hidden_size"), size("num_attention_heads")
        self.heads, self.kv_heads = heads, size("num_key_value_heads", heads)
        if heads % self.kv_heads:
            raise settings.invalid("num_key_value_heads", f"a divisor of {heads}", self.kv_heads)
        self.head_width = each = size("head_dim", width // heads)
        window = settings.window() if sliding else None
        self.window = window if window and window < context_length(settings) else None
        self.rotary = rotary_of(settings, each, sliding) if family.positions == "rotary" else None
        unscaled = settings.knows("scale_attn_weights") and not settings.flag("scale_attn_weights")
        spread = 1 if unscaled else settings.number("query_pre_attn_scalar") or each
        self.scale = spread**-0.5 / damping
        self.soft_cap = settings.number("attn_logit_softcapping")
        self.fused, self.normed = family.fused, family.head_norms or settings.flag("qk_layernorm")

        biases = ("qkv", "output") if settings.flag("attention_bias") else family.biases
        if self.fused:
            self.qkv_proj = _linear(width, (heads + 2 * self.kv_heads) * each, "qkv" in biases)
        else:
            self.q_proj = _linear(width, heads * each, "qkv" in biases)
            self.k_proj = _linear(width, self.kv_heads * each, "qkv" in biases)
            self.v_proj = _linear(width, self.kv_heads * each, "qkv" in biases)
        self.o_proj = _linear(heads * each, width, "output" in biases)
        if self.normed:
            self.q_norm, self.k_norm = _norm(settings, each), _norm(settings, each)

    def __call__(
        self, x: tw.Tensor, cache: nn.KeyValueCache, places: Places
    ) -> tuple[tw.Tensor, nn.KeyValueCache]:
        query, key, value = (places.split(y, self.head_width) for y in self._projected(x))
        if self.normed:
            query, key = self.q_norm(query), self.k_norm(key)
        if self.rotary:
            query, key = (self.rotary(y, places.positions, places.long) for y in (query, key))
        cache = places.written(cache, key, value)
        keys, values, mask, causal = places.seen(cache, self.window)
        mixed = nn.attention(
            query, keys, values, mask, causal=causal, scale=self.scale, soft_cap=self.soft_cap
        )
        return self.o_proj(places.merged(mixed)), cache

    def _projected(self, x: tw.Tensor) -> tuple[tw.Tensor, tw.Tensor, tw.Tensor]:
        if not self.fused:
            return self.q_proj(x), self.k_proj(x), self.v_proj(x)
        y, first = self.qkv_proj(x), self.heads * self.head_width
        second = first + self.kv_heads * self.head_width
        return y[:, :first], y[:, first:second], y[:, second:]


class Layer(nn.Module):
    def __init__(self, settings: Settings, sliding: bool, damping: int) -> None:
        width, self.block = settings.size("hidden_size"), settings.family.block
        self.input_layernorm = _norm(settings, width)
        self.self_attn = Attention(settings, sliding, damping)
        if self.block != "parallel":
            self.post_attention_layernorm = _norm(settings, width)
        if self.block == "around":
            self.pre_feedforward_layernorm = _norm(settings, width)
            self.post_feedforward_layernorm = _norm(settings, width)
        self.mlp = FeedForward(settings)

    def __call__(
        self, x: tw.Tensor, cache: nn.KeyValueCache, places: Places
    ) -> tuple[tw.Tensor, nn.KeyValueCache]:
        normed = self.input_layernorm(x)
        attended, cache = self.self_attn(normed, cache, places)
        if self.block == "parallel":
            return x + attended + self.mlp(normed), cache
        if self.block == "around":
            x = x + self.post_attention_layernorm(attended)
            fed = self.mlp(self.pre_feedforward_layernorm(x))
            return x + self.post_feedforward_layernorm(fed), cache
        x = x + attended
        return x + self.mlp(self.post_attention_layernorm(x)), cache


class Decoder(nn.Module):
    def __init__(self, settings: Settings) -> None:
        family, size = settings.family, settings.size
        tokens, width = size("vocab_size"), size("hidden_size")
        self.embed_tokens = nn.Embedding(tokens, width, init=_BLANK)
        self.embed_positions = None
        if family.positions == "learnt":
            self.embed_positions = nn.Embedding(size("max_position_embeddings"), width, init=_BLANK)
        self.gain = math.sqrt(width) if family.scaled_embedding else None
        layer = functools.cache(functools.partial(Layer, settings))  # like blanks are built once
        damped = settings.flag("scale_attn_by_inverse_layer_idx")
        self.layers = [
            layer(sliding, depth if damped else 1)
            for depth, sliding in enumerate(settings.sliding_layers(), 1)
        ]
        self.norm = _norm(settings, width)
        self.lm_head = _linear(width, tokens, "head" in family.biases)
        self.soft_cap = settings.number("final_logit_softcapping")

    def embed(self, ids: tw.Tensor, positions: tw.Tensor | None = None) -> tw.Tensor:
        x = self.embed_tokens(ids).astype(tw.float32)
        if self.embed_positions is not None and positions is not None:
            x = x + self.embed_positions(positions).astype(tw.float32)
        return x * self.gain if self.gain else x

    def logits(self, x: tw.Tensor) -> tw.Tensor:
        logits = self.lm_head(self.norm(x))
        return tw.tanh(logits / self.soft_cap) * self.soft_cap if self.soft_cap else logits


def load_decoder(settings: Settings, device: str | None) -> Decoder:
    blank, family, checkpoint = Decoder(settings), settings.family, settings.checkpoint
    found = checkpoint.tensors(transposed=lambda name: name.endswith(family.transposed))
    tensors = {
        _renamed(name, family): x for name, x in found.items() if not name.endswith(_IMPLIED)
    }
    if settings.flag("tie_word_embeddings"):
        tensors = tied(tensors, _TIED)
    return checkpoint.filled(blank, tensors, device)


def _renamed(name: str, family: Family) -> str:
    name = "." + name.removeprefix("model.").removeprefix("transformer.")
    for theirs, ours in family.renamed.items():
        name = name.replace(f".{theirs}.", f".{ours}.")
    return name[1:]
