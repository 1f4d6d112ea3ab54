"""Where the rows that a layer is given stand: one after another, or each in its own sequence."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import tensorweld as tw
from tensorweld import nn


class Run:
    """Rows that follow the first `start` tokens of one sequence.

    Args:
        start, skipped: run-time sizes. A window shows no row any of the first `skipped` tokens.
        long: whether the sequence uses the long rotary frequencies, if there are any.
    """

    def __init__(self, rows: Any, start: Any, skipped: Any, long: tw.Tensor | None) -> None:
        self._rows, self._start, self._skipped = rows, start, skipped
        self.positions, self.long = _count(rows) + start, long

    def split(self, x: tw.Tensor, width: int) -> tw.Tensor:
        """`[heads, rows, width]`."""
        return tw.moveaxis(x.reshape(self._rows, int(x.shape[-1]) // width, width), 0, 1)

    def merged(self, x: tw.Tensor) -> tw.Tensor:
        return tw.moveaxis(x, 0, 1).reshape(self._rows, x.shape[0] * x.shape[-1])

    def written(self, cache: nn.KeyValueCache, key: Any, value: Any) -> nn.KeyValueCache:
        return cache.written(key, value, self._start)

    def seen(self, cache: nn.KeyValueCache, window: int | None) -> Seen:
        first, end = self._skipped if window else 0, self._start + self._rows
        keys, values = (x[..., first:end, :] for x in cache)
        if not window or self._rows == 1:
            return Seen(keys, values, None, causal=True)
        behind = self.positions[:, None] - _count(end)[first:end]
        return Seen(keys, values, behind < window, causal=True)


class Abreast:
    """One row for each of several sequences, at these positions, which are all below `end`."""

    def __init__(self, positions: tw.Tensor, end: Any, long: tw.Tensor | None) -> None:
        self._starts, self._end = positions, end
        self.positions = positions[:, None, None]
        self.long = None if long is None else long[:, None, None, None]

    def split(self, x: tw.Tensor, width: int) -> tw.Tensor:
        """`[rows, heads, 1, width]`."""
        return x.reshape(x.shape[0], int(x.shape[-1]) // width, 1, width)

    def merged(self, x: tw.Tensor) -> tw.Tensor:
        return x.reshape(x.shape[0], x.shape[1] * x.shape[-1])

    def written(self, cache: nn.KeyValueCache, key: Any, value: Any) -> nn.KeyValueCache:
        return nn.KeyValueCache(*tw.vmap(nn.KeyValueCache.written)(cache, key, value, self._starts))

    def seen(self, cache: nn.KeyValueCache, window: int | None) -> Seen:
        keys, values = (x[..., : self._end, :] for x in cache)
        behind = self.positions[..., None] - _count(self._end)
        mask = (behind >= 0) & (behind < window) if window else behind >= 0
        return Seen(keys, values, mask, causal=False)


Places: TypeAlias = Run | Abreast


class Seen(NamedTuple):
    """What the rows attend to, as `nn.attention` takes it."""

    keys: tw.Tensor
    values: tw.Tensor
    mask: tw.Tensor | None
    causal: bool


def _count(size: Any) -> tw.Tensor:
    return tw.arange(size, dtype=tw.int32)
