"""Running a decoder over growing sequences of tokens."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import tensorweld as tw
from tensorweld.models._programs import Programs

# Longer chunks make better products; shorter ones skip more of what the causal mask hides.
CHUNK = 256


class Context:
    """The keys and values of one sequence, `ids`. They get more room as they need it."""

    def __init__(self, programs: Programs, capacity: int) -> None:
        self._programs, self._capacity = programs, capacity
        self.ids: list[int] = []
        self.caches = _empty(programs, (), capacity)
        self._long = False  # whether the keys were turned by the long rotary frequencies

    def feed(self, ids: Sequence[int]) -> tw.Tensor:
        """Append tokens, and return the logits of the next one."""
        logits: tw.Tensor = self._programs.last_logits(self.hidden(ids, only_last=True)[0])
        return logits

    def rewind(self, ids: Sequence[int]) -> Sequence[int]:
        """Keep only what `ids` begins with, and return the rest: at least its last token."""
        shared, most = 0, min(len(self.ids), len(ids) - 1)
        while shared < most and self.ids[shared] == ids[shared]:
            shared += 1
        del self.ids[shared:]
        return ids[shared:]

    def hidden(self, ids: Sequence[int], only_last: bool = False) -> list[tw.Tensor]:
        """Append tokens, and return what the last layer makes of each chunk of them."""
        length = len(self.ids) + len(ids)
        if self._long != (length > self._programs.short_length):  # every key is out of date
            ids, self.ids, self._long = [*self.ids, *ids], [], not self._long
        if (lacking := length - self._capacity) > 0:
            more = max(lacking, self._capacity)
            self.caches = _longer(self._programs, self.caches, more)
            self._capacity += more
        chunks: list[tw.Tensor] = []
        for start in range(0, len(ids), CHUNK):
            if only_last:
                chunks.clear()
            chunks.append(self._chunk(ids[start : start + CHUNK]))
        return chunks

    def _chunk(self, ids: Sequence[int]) -> tw.Tensor:
        programs, past, caches = self._programs, len(self.ids), self.caches
        x = _embedded(programs, ids, range(past, past + len(ids)))
        places = [_size(past)]
        if programs.window or programs.short_length < math.inf:
            places.append(_size(max(past + 1 - programs.window, 0) if programs.window else 0))
        if programs.short_length < math.inf:
            places.append(np.array(self._long))
        for n, (steps, weights, _) in enumerate(programs.groups):
            run = steps.one if len(ids) == 1 else steps.many
            x, caches[n] = run(x, caches[n], weights, *places)
        self.ids += ids
        return x


class Batch:
    """The keys and values of several sequences, which share each reading of the weights.

    Attributes:
        first_logits: for each prompt, the logits of the token that follows it.
    """

    def __init__(self, programs: Programs, prompts: Sequence[Sequence[int]], room: int) -> None:
        self._programs, self._ids = programs, [list(ids) for ids in prompts]
        self._capacity = max(map(len, prompts)) + room
        self._caches = _empty(programs, (len(prompts),), self._capacity)
        self.first_logits = self._fill(range(len(prompts)))

    def feed(self, tokens: Sequence[int | None]) -> tw.Tensor:
        """Append a token to each sequence, and return the logits of the next ones.

        A sequence that is given None has ended. It keeps its row, so that nothing is compiled for
        another size of batch, and does its last token again.
        """
        programs = self._programs
        going = {row: token for row, token in enumerate(tokens) if token is not None}
        for row, token in going.items():
            self._ids[row].append(token)
        lengths = np.array([len(ids) for ids in self._ids], np.int32)
        if (end := int(lengths.max())) > self._capacity:
            self._caches = _longer(programs, self._caches, self._capacity)
            self._capacity *= 2
        places = [lengths - 1, _size(end)]
        if programs.short_length < math.inf:
            places.append(lengths > programs.short_length)
            self._fill([n for n in going if lengths[n] - 1 <= programs.short_length < lengths[n]])
        x = _embedded(programs, [ids[-1] for ids in self._ids], lengths - 1)
        for n, (steps, weights, _) in enumerate(programs.groups):
            x, self._caches[n] = steps.abreast(x, self._caches[n], weights, *places)
        logits: tw.Tensor = programs.logits_abreast(x)
        return logits

    def _fill(self, rows: Sequence[int]) -> list[tw.Tensor]:
        """Work out these sequences from their start, one by one, since their lengths differ."""
        if not rows:
            return []
        programs, logits = self._programs, []
        self._caches = tw.tree.map(np.asarray, self._caches)
        for row in rows:
            context = Context(programs, length := len(self._ids[row]))
            logits.append(context.feed(self._ids[row]))
            for ours, own in zip(*map(tw.tree.leaves, (self._caches, context.caches)), strict=True):
                ours[row, :, :length] = np.asarray(own, copy=False)
        for n, caches in enumerate(self._caches):  # by groups, so that all is never held twice
            self._caches[n] = [tw.asarray(x, device=programs.device) for x in caches]
        return logits


def _embedded(programs: Programs, ids: Sequence[int], positions: Any) -> tw.Tensor:
    learnt = [] if programs.decoder.embed_positions is None else [np.array(positions, np.int64)]
    x: tw.Tensor = programs.embed(np.array(ids, np.int64), *learnt)
    return x


def _size(count: int) -> Any:
    """An array without elements, whose first axis carries a run-time size into `jit`."""
    return np.empty((count, 0), np.float32)


def _empty(programs: Programs, batch: tuple[int, ...], capacity: int) -> list[list[tw.Tensor]]:
    zeros = np.zeros((*batch, programs.kv_heads, capacity, programs.head_width), np.float32)
    return [
        [tw.asarray(zeros, device=programs.device) for _ in range(2 * group.layers)]
        for group in programs.groups
    ]


def _longer(programs: Programs, caches: list[list[tw.Tensor]], more: int) -> list[list[tw.Tensor]]:
    def padded(cache: tw.Tensor) -> tw.Tensor:  # on the host, so that nothing is compiled
        widths = [(0, 0)] * (cache.ndim - 2) + [(0, more), (0, 0)]
        return tw.asarray(np.pad(np.asarray(cache, copy=False), widths), device=programs.device)

    return [[padded(cache) for cache in group] for group in caches]
