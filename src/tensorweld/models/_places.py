"""Where the rows that a layer is given stand: one after another, or each in its own sequence."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import tensorweld as tw
from tensorweld import nn


class Run:
    """Rows that follow the first `start` tokens of one sequence.

    Args:
        start: a run-time size, or a tensor.
        end: a run-time size that reaches to the last row, and with a tensor `start` maybe further.
        skipped: a run-time size. A window shows no row any of this many first tokens.
        long: whether the sequence uses the long rotary frequencies, if there are any.
    """

    def __init__(self, rows: Any, start: Any, end: Any, skipped: Any, long: tw.Tensor) -> None:
        self._rows, self._start, self._end, self._skipped = rows, start, end, skipped
        self.positions, self.long = _count(rows) + start, long

    def split(self, x: tw.Tensor, width: int) -> tw.Tensor:
        """`[heads, rows, width]`."""
        return tw.moveaxis(x.reshape(self._rows, int(x.shape[-1]) // width, width), 0, 1)

    def merged(self, x: tw.Tensor) -> tw.Tensor:
        return tw.moveaxis(x, 0, 1).reshape(self._rows, x.shape[0] * x.shape[-1])

    def written(self, cache: nn.KeyValueCache, key: Any, value: Any) -> nn.KeyValueCache:
        return cache.written(key, value, self._start)

    def seen(self, cache: nn.KeyValueCache, window: int | None) -> Seen:
        first, exact = self._skipped if window else 0, not isinstance(self._start, tw.Tensor)
        keys, values = (x[..., first : self._end, :] for x in cache)
        behind = self.positions[:, None] - _count(self._end)[first : self._end]
        if exact:
            return Seen(keys, values, behind < window if window else None, causal=True)
        return Seen(keys, values, _within(behind, window), causal=False)


class Abreast:
    """One row for each of several sequences, at these positions, which are all below `end`."""

    def __init__(self, positions: tw.Tensor, end: Any, long: tw.Tensor) -> None:
        self._starts, self._end = positions, end
        self.positions = positions[:, None, None]
        self.long = long[:, None, None, None]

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
        return Seen(keys, values, _within(behind, window), causal=False)


Places: TypeAlias = Run | Abreast


class Seen(NamedTuple):
    """What the rows attend to, as `nn.attention` takes it."""

    keys: tw.Tensor
    values: tw.Tensor
    mask: tw.Tensor | None
    causal: bool


def _within(behind: tw.Tensor, window: int | None) -> tw.Tensor:
    return (behind >= 0) & (behind < window) if window else behind >= 0


def _count(size: Any) -> tw.Tensor:
    return tw.arange(size, dtype=tw.int32)
