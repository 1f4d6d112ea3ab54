"""Running a decoder over growing sequences of tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import tensorweld as tw
from tensorweld.models._programs import CHUNK, Programs

# `jit` takes a while to bind new sizes, so a token reads on to a multiple of this, under a mask.
_STRIDE = 16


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
            _lengthen(self._programs, self.caches, more)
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
        skipped = max(past + 1 - programs.window, 0) if programs.window else 0
        long = np.array(self._long, np.int32)  # `jit` would check a bool's bits in every call
        if len(ids) == 1:
            end, first = _end(past + 1, self._capacity), _size(skipped - skipped % _STRIDE)
            position = np.array(past, np.int32)
            for steps, own in programs.groups:
                x, *caches[own] = steps.one(x, position, end, first, long, *caches[own])
        else:
            places = _size(past), _size(skipped), long
            for steps, own in programs.layers:
                x, *caches[own] = steps.many(x, *places, *caches[own])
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
            _lengthen(programs, self._caches, self._capacity)
            self._capacity *= 2
        self._fill([n for n in going if lengths[n] - 1 <= programs.short_length < lengths[n]])
        x, caches = _embedded(programs, [ids[-1] for ids in self._ids], lengths - 1), self._caches
        places = lengths - 1, _end(end, self._capacity), lengths > programs.short_length
        for steps, own in programs.groups:
            x, *caches[own] = steps.abreast(x, *places, *caches[own])
        logits: tw.Tensor = programs.logits_abreast(x)
        return logits

    def _fill(self, rows: Sequence[int]) -> list[tw.Tensor]:
        """Work out these sequences from their start, one by one, since their lengths differ."""
        if not rows:
            return []
        programs, logits = self._programs, []
        arrays = [np.asarray(self._caches.pop(0)) for _ in range(len(self._caches))]
        for row in rows:
            context = Context(programs, length := len(self._ids[row]))
            logits.append(context.feed(self._ids[row]))
            for array, own in zip(arrays, context.caches, strict=True):
                array[row, :, :length] = np.asarray(own, copy=False)
        while arrays:  # one by one, so that all is never held twice
            self._caches.append(tw.asarray(arrays.pop(0), device=programs.device))
        return logits


def _embedded(programs: Programs, ids: Sequence[int], positions: Any) -> tw.Tensor:
    learnt = [] if programs.decoder.embed_positions is None else [np.array(positions, np.int64)]
    x: tw.Tensor = programs.embed(np.array(ids, np.int64), *learnt)
    return x


def _size(count: int) -> Any:
    """An array without elements, whose first axis carries a run-time size into `jit`."""
    return np.empty((count, 0), np.float32)


def _end(length: int, capacity: int) -> Any:
    return _size(min(length + -length % _STRIDE, capacity))


def _empty(programs: Programs, batch: tuple[int, ...], capacity: int) -> list[tw.Tensor]:
    zeros = np.zeros((*batch, programs.kv_heads, capacity, programs.head_width), np.float32)
    return [tw.asarray(zeros, device=programs.device) for _ in range(2 * len(programs.layers))]


def _lengthen(programs: Programs, caches: list[tw.Tensor], more: int) -> None:
    """On the host, so that nothing is compiled, and one by one, so that little is held twice."""
    for n, cache in enumerate(caches):
        widths = [(0, 0)] * (cache.ndim - 2) + [(0, more), (0, 0)]
        padded = np.pad(np.asarray(cache, copy=False), widths)
        caches[n] = tw.asarray(padded, device=programs.device)
