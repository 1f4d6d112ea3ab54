"""Running a decoder over a growing sequence of tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import tensorweld as tw
from tensorweld import nn
from tensorweld.models._llama import Decoder

# Longer chunks make better products; shorter ones skip more of what the causal mask hides.
CHUNK = 256
# One program serves every group of layers, so tracing takes the same time at any depth.
GROUP = 3


class Programs:
    """A decoder's compiled functions: one set for a single token and one for any other number."""

    def __init__(self, decoder: Decoder, device: str | None, threads: int | None) -> None:
        self.decoder, self.device = decoder, device
        count = max(n for n in range(1, GROUP + 1) if len(decoder.layers) % n == 0)
        groups = [decoder.layers[n : n + count] for n in range(0, len(decoder.layers), count)]
        # Flat lists, since taking modules apart on every call would show in a token's time.
        self.weights = [tw.tree.leaves(group) for group in groups]
        structure = tw.tree.structure(groups[0])

        def layers(x: tw.Tensor, caches: list[tw.Tensor], past: Any, weights: Any) -> Any:
            written: list[tw.Tensor] = []
            for n, layer in enumerate(tw.tree.unflatten(structure, weights)):
                x, cache = layer(x, nn.KeyValueCache(*caches[2 * n : 2 * n + 2]), past.shape[0])
                written += cache
            return x, written

        def embed(ids: tw.Tensor) -> tw.Tensor:
            return decoder.embed_tokens(ids).astype(tw.float32)

        def logits(x: tw.Tensor) -> tw.Tensor:
            return decoder.lm_head(decoder.norm(x))

        where: dict[str, Any] = {"device": device, "threads": threads}
        sizes, rows = {"caches": {1: "capacity"}, "past": {0: "past"}}, {"x": {0: "tokens"}}
        self.caches_per_group = 2 * count
        self.embed = tw.jit(embed, dynamic_axes={"ids": {0: "tokens"}}, **where)
        self.one = tw.jit(layers, donate_argnames="caches", dynamic_axes=sizes, **where)
        self.many = tw.jit(layers, donate_argnames="caches", dynamic_axes=sizes | rows, **where)
        self.all_logits = tw.jit(logits, dynamic_axes=rows, **where)
        self.last_logits = tw.jit(lambda x: logits(x[-1]), dynamic_axes=rows, **where)


def _size(count: int) -> Any:
    """An array without elements, whose first axis carries a run-time size into `jit`."""
    return np.empty((count, 0), np.float32)


class Context:
    """The keys and values of one sequence. They get more room as they need it."""

    def __init__(self, programs: Programs, capacity: int) -> None:
        self._programs, self._capacity, self.length = programs, capacity, 0
        attention = programs.decoder.layers[0].self_attn
        empty = np.zeros((attention.kv_heads, capacity, attention.head_width), np.float32)
        self._caches = [
            [tw.asarray(empty, device=programs.device) for _ in range(programs.caches_per_group)]
            for _ in programs.weights
        ]

    def feed(self, ids: Sequence[int]) -> tw.Tensor:
        """Append tokens, and return the logits of the next one."""
        for start in range(0, len(ids), CHUNK):
            x = self.hidden(ids[start : start + CHUNK])
        logits: tw.Tensor = self._programs.last_logits(x)
        return logits

    def hidden(self, ids: Sequence[int]) -> tw.Tensor:
        """Append one chunk of tokens, and return what the last layer makes of each."""
        programs = self._programs
        if (lacking := self.length + len(ids) - self._capacity) > 0:
            self._grow(max(lacking, self._capacity))
        x: tw.Tensor = programs.embed(np.array(ids, np.int64))
        run, past = programs.one if len(ids) == 1 else programs.many, _size(self.length)
        for n, weights in enumerate(programs.weights):
            x, self._caches[n] = run(x, self._caches[n], past, weights)
        self.length += len(ids)
        return x

    def _grow(self, more: int) -> None:
        def longer(cache: tw.Tensor) -> tw.Tensor:  # on the host, so that nothing is compiled
            padded = np.pad(np.asarray(cache, copy=False), ((0, 0), (0, more), (0, 0)))
            return tw.asarray(padded, device=self._programs.device)

        self._caches = tw.tree.map(longer, self._caches)
        self._capacity += more
