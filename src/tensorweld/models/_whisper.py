"""Whisper's encoder and decoder. Attributes have the names of the stored tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorweld as tw
from tensorweld import nn
from tensorweld.models._checkpoint import Checkpoint, CheckpointError, tied

_BLANK = tw.init.Zeros()  # every weight is about to be replaced
_TIED = ("decoder.embed_tokens.weight", "proj_out.weight")


class Attention(nn.Module):
    """Its keys and values are made apart from its queries, so that they can be kept."""

    def __init__(self, width: int, heads: int) -> None:
        self.heads = heads
        self.q_proj = nn.Linear(width, width, init=_BLANK)
        self.k_proj = nn.Linear(width, width, bias=False, init=_BLANK)
        self.v_proj = nn.Linear(width, width, init=_BLANK)
        self.out_proj = nn.Linear(width, width, init=_BLANK)

    def remember(self, x: tw.Tensor) -> list[tw.Tensor]:
        return [self._split(self.k_proj(x)), self._split(self.v_proj(x))]

    def __call__(self, x: tw.Tensor, keys: tw.Tensor, values: tw.Tensor) -> tw.Tensor:
        mixed = nn.attention(self._split(self.q_proj(x)), keys, values)
        return self.out_proj(tw.moveaxis(mixed, 0, 1).reshape(*x.shape))

    def _split(self, x: tw.Tensor) -> tw.Tensor:
        return tw.moveaxis(x.reshape(x.shape[0], self.heads, -1), 1, 0)


class Layer(nn.Module):
    """What the layers of both sides have in common."""

    def __init__(self, checkpoint: Checkpoint, side: str) -> None:
        width, hidden = checkpoint.size("d_model", 384), checkpoint.size(f"{side}_ffn_dim", 1536)
        if width % (heads := checkpoint.size(f"{side}_attention_heads", 6)):
            raise CheckpointError(f"{checkpoint.name}: {side}_attention_heads must divide d_model")
        self.self_attn_layer_norm, self.final_layer_norm = _norm(checkpoint), _norm(checkpoint)
        self.self_attn = Attention(width, heads)
        self.fc1 = nn.Linear(width, hidden, init=_BLANK)
        self.fc2 = nn.Linear(hidden, width, init=_BLANK)

    def feed_forward(self, x: tw.Tensor) -> tw.Tensor:
        return x + self.fc2(nn.gelu(self.fc1(self.final_layer_norm(x))))


class EncoderLayer(Layer):
    def __call__(self, x: tw.Tensor) -> tw.Tensor:
        normal = self.self_attn_layer_norm(x)
        return self.feed_forward(x + self.self_attn(normal, *self.self_attn.remember(normal)))


class DecoderLayer(Layer):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, "decoder")
        self.encoder_attn_layer_norm = _norm(checkpoint)
        self.encoder_attn = Attention(checkpoint.size("d_model", 384), self.self_attn.heads)

    def __call__(
        self, x: tw.Tensor, cache: Sequence[tw.Tensor], past: Any, heard: Sequence[tw.Tensor]
    ) -> tuple[tw.Tensor, list[tw.Tensor]]:
        """`x` is one token, which follows `past` others."""
        normal = self.self_attn_layer_norm(x)
        key, value = self.self_attn.remember(normal)
        cache = nn.KeyValueCache(*cache).written(key, value, past)
        x = x + self.self_attn(normal, *(part[:, : past + 1] for part in cache))
        x = x + self.encoder_attn(self.encoder_attn_layer_norm(x), *heard)
        return self.feed_forward(x), list(cache)


class Encoder(nn.Module):
    def __init__(self, checkpoint: Checkpoint) -> None:
        size, width = checkpoint.size, checkpoint.size("d_model", 384)
        self.conv1 = nn.Conv1d(size("num_mel_bins", 80), width, 3, padding=1, init=_BLANK)
        self.conv2 = nn.Conv1d(width, width, 3, stride=2, padding=1, init=_BLANK)
        self.embed_positions = nn.Embedding(size("max_source_positions", 1500), width, init=_BLANK)
        self.layers = [EncoderLayer(checkpoint, "encoder")] * size("encoder_layers", 4)
        self.layer_norm = _norm(checkpoint)

    def embed(self, features: tw.Tensor) -> tw.Tensor:
        return nn.gelu(self.conv2(nn.gelu(self.conv1(features)))).mT + self.embed_positions.weight


class Decoder(nn.Module):
    def __init__(self, checkpoint: Checkpoint) -> None:
        size, width = checkpoint.size, checkpoint.size("d_model", 384)
        self.embed_tokens = nn.Embedding(size("vocab_size", 51865), width, init=_BLANK)
        self.embed_positions = nn.Embedding(size("max_target_positions", 448), width, init=_BLANK)
        self.layers = [DecoderLayer(checkpoint)] * size("decoder_layers", 4)
        self.layer_norm = _norm(checkpoint)

    def embed(self, token: tw.Tensor, position: tw.Tensor) -> tw.Tensor:
        return self.embed_tokens(token).astype(tw.float32) + self.embed_positions(position)


class Whisper(nn.Module):
    def __init__(self, checkpoint: Checkpoint) -> None:
        config, size = checkpoint.config, checkpoint.size
        if (activation := config.get("activation_function", "gelu")) != "gelu":
            raise checkpoint.unsupported("the activation", activation, ["gelu"])
        if config.get("scale_embedding"):
            raise checkpoint.unsupported("the setting", "scale_embedding")
        self.encoder, self.decoder = Encoder(checkpoint), Decoder(checkpoint)
        self.proj_out = nn.Linear(
            size("d_model", 384), size("vocab_size", 51865), bias=False, init=_BLANK
        )


def load_whisper(checkpoint: Checkpoint, device: str | None) -> Whisper:
    blank = Whisper(checkpoint)
    tensors = {name.removeprefix("model."): x for name, x in checkpoint.tensors().items()}
    if checkpoint.config.get("tie_word_embeddings", True):
        tensors = tied(tensors, _TIED)
    return checkpoint.filled(blank, tensors, device)


def _norm(checkpoint: Checkpoint) -> nn.LayerNorm:
    return nn.LayerNorm(checkpoint.size("d_model", 384), 1e-5)
