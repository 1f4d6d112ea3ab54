"""Running Whisper over one window of sound, a token at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import tensorweld as tw
from tensorweld.models._audio import Floats
from tensorweld.models._whisper import Whisper


class Programs:
    """Whisper's compiled functions. One serves all layers of a side, whatever the depth."""

    def __init__(self, network: Whisper, device: str | None, threads: int | None) -> None:
        encoder, decoder = network.encoder, network.decoder
        self.network, self.device = network, device
        # Flat lists, since taking modules apart on every call would show in a token's time.
        self.weights = [tw.tree.leaves(layer) for layer in decoder.layers]
        structure = tw.tree.structure(decoder.layers[0])

        def decoder_layer(x: tw.Tensor, cache: Any, past: Any, heard: Any, weights: Any) -> Any:
            return tw.tree.unflatten(structure, weights)(x, cache, past.shape[0], heard)

        where: dict[str, Any] = {"device": device, "threads": threads}
        self.embed_sound = tw.jit(lambda features: encoder.embed(features), **where)
        self.encoder_layer = tw.jit(lambda layer, x: layer(x), **where)
        self.remember = tw.jit(lambda part, x: part.remember(encoder.layer_norm(x)), **where)
        self.embed_token = tw.jit(lambda pair: decoder.embed(pair[:1], pair[1:]), **where)
        self.decoder_layer = tw.jit(
            decoder_layer, donate_argnames="cache", dynamic_axes={"past": {0: "past"}}, **where
        )
        self.logits = tw.jit(lambda x: network.proj_out(decoder.layer_norm(x[0])), **where)


class Listener:
    """The keys and values of one window of sound, and of the tokens written for it so far."""

    def __init__(self, programs: Programs, features: Floats) -> None:
        self._programs, network = programs, programs.network
        x = programs.embed_sound(features)
        for layer in network.encoder.layers:
            x = programs.encoder_layer(layer, x)
        self._heard = [programs.remember(layer.encoder_attn, x) for layer in network.decoder.layers]
        heads, _, width = self._heard[0][0].shape
        room = network.decoder.embed_positions.weight.shape[0]
        empty = np.zeros((heads, room, width), np.float32)
        self._caches = [
            [tw.asarray(empty, device=programs.device) for _ in pair] for pair in self._heard
        ]

    def logits(self, ids: Sequence[int], start: int = 0) -> Floats:
        """Write `ids` from position `start` on, and return the logits of the next token."""
        programs = self._programs
        for position, token in enumerate(ids, start):
            x = programs.embed_token(np.array([token, position], np.int64))
            past = np.empty((position, 0), np.float32)  # carries a run-time size into `jit`
            for n, weights in enumerate(programs.weights):
                x, self._caches[n] = programs.decoder_layer(
                    x, self._caches[n], past, self._heard[n], weights
                )
        return np.array(programs.logits(x))
