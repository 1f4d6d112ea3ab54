"""The first layer, which both perspectives share: a table for each feature set, and one bias."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

import tensorweld as tw
from tensorweld import nn

from .._errors import ChessError
from .board import SLOTS, Board
from .export import SaveEntry
from .features import BLOCK, FeatureSet

HALF_LIMITS = (-0.99, 0.99)  # a table and its factoriser are added up on export
Rounding = Callable[[str, tw.Tensor], tw.Tensor]


@dataclass(frozen=True)
class Accumulators:
    """The tables are `l0w`, `l0w2`, `l0w3` and so on. The factoriser `l0f` belongs to the first."""

    sets: Sequence[FeatureSet]
    hidden: int
    factorised: bool

    def __post_init__(self) -> None:
        if not self.sets or not all(isinstance(x, FeatureSet) for x in self.sets):
            raise ChessError(f"features must be a FeatureSet or a list of them, not {self.sets!r}")
        first = self.sets[0]
        if self.factorised and first.factors is None and first.size % BLOCK:
            raise ChessError(f"a factoriser needs blocks of {BLOCK} inputs, not {first.size}")
        if self.factorised and first.factors is not None and max(first.factors) < 0:
            raise ChessError(f"a factoriser needs piece squares, and {first} has none")

    def __str__(self) -> str:
        return " and ".join(map(str, self.sets))

    @property
    def tables(self) -> list[str]:
        return ["l0w", *(f"l0w{number}" for number in range(2, len(self.sets) + 1))]

    @property
    def limits(self) -> dict[str, tuple[float, float]]:
        return dict.fromkeys(["l0w", "l0f"] if self.factorised else [], HALF_LIMITS)

    @property
    def _factors(self) -> Sequence[int] | None:
        """None if the first table is whole blocks, to which the factoriser is added as it is."""
        first = self.sets[0]
        if not self.factorised or first.factors is None:
            return None
        whole = np.array_equal(first.factors, np.tile(np.arange(BLOCK), first.size // BLOCK))
        return None if whole else first.factors

    def save_list(self, scale: int) -> list[SaveEntry]:
        factoriser = "l0f" if self.factorised else None
        first = SaveEntry("l0w", "i16", scale, factoriser=factoriser, factors=self._factors)
        return [first, *(SaveEntry(name, "i16", scale) for name in [*self.tables[1:], "l0b"])]

    def __call__(self, b: tw.GraphBuilder, board: Board, rounded: Rounding) -> list[tw.Tensor]:
        """For the side to move and for its opponent."""
        inputs, several = self.sets[0].size, len(self.sets) > 1
        active = 4 * SLOTS if several else SLOTS if inputs > BLOCK else inputs
        layer = b.affine("l0", inputs, self.hidden, effective_inputs=active)
        tables = [layer.weights + self._shared(b) if self.factorised else layer.weights]
        for name, features in zip(self.tables[1:], self.sets[1:], strict=True):
            start = tw.init.Normal(0.0, (2 / active) ** 0.5)
            tables.append(b.weights(name, (features.size, self.hidden), start))
        tables = list(map(rounded, self.tables, tables))
        sums = []
        for side in zip(*(features(board) for features in self.sets), strict=True):
            first, *rest = (x @ table for x, table in zip(side, tables, strict=True))
            sums.append(sum(rest, first) + rounded("l0b", layer.bias))
        return sums

    def _shared(self, b: tw.GraphBuilder) -> tw.Tensor:
        shared = b.weights("l0f", (BLOCK, self.hidden))
        if self._factors is None:
            return tw.tile(shared, (self.sets[0].size // BLOCK, 1))
        rows = tw.asarray(np.array(self._factors, np.int32)[:, None])
        return nn.SparseTensor(rows, BLOCK, name="factors") @ shared
