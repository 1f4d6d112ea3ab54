"""A batch of positions as tensors, so that features are computed inside the training step."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, wraps
from typing import Any

import numpy as np

import tensorweld as tw
from tensorweld._flags import check_flags

from .._data.fen import from_fens, to_fens
from .._data.filters import name_of
from .._data.positions import Positions
from .._data.records import FACTS, RECORD, Array, as_records
from .._errors import ChessError
from .packing import count_bits, nth_bit
from .views import Limit, Source, View

SLOTS = 32
_PROBE = ["rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w - - 0 1"] * 3

HostFunction = Callable[[Positions], Any]


class Board(View):
    """Declares an input for raw bulletformat records, and reads their fields as int32 tensors.

    Everything faces the side to move. The pieces stand in 32 slots, in the order of their squares.
    It is that side's `View`, so it has a view's attacks and bitboards too.

    Attributes:
        present: `[batch, 32]`, whether a slot holds a piece. Other slots hold nonsense below.
        square: `[batch, 32]`, from 0 (a1) to 63 (h8).
        kind: `[batch, 32]`, from 0 (pawn) to 5 (king).
        theirs: `[batch, 32]`, 0 for a piece of the side to move and 1 for its opponent's.
        piece_count: `[batch]`, kings included.
        king: `[batch]`, the square of the king of the side to move.
        their_king: `[batch]`, the square of the other king as its owner sees it.
        score: `[batch]`, the engine's score.
        result: `[batch]`, 0 for a loss, 1 for a draw and 2 for a win.
        activations: a dict in which a network puts any tensors that a loss may want, by name.
    """

    def __init__(self, builder: tw.GraphBuilder) -> None:
        self._builder = builder
        self.activations: dict[str, tw.Tensor] = {}
        self._host: dict[HostFunction, dict[str, tw.Tensor]] = {}
        self._several: set[HostFunction] = set()
        self._detailed: set[HostFunction] = set()  # those that read more than a record holds
        records = builder.dense_input("records", (8,), tw.int32)
        square, count = _squares(records[:, 0:1], records[:, 1:2])
        present, self.piece_count = tw.arange(SLOTS, dtype=tw.int32) < count, count[:, 0]
        code = (records[:, 2:6, None] >> (tw.arange(8, dtype=tw.int32) << 2)).reshape(-1, SLOTS)
        labels = records[:, 6]
        self.score, self.result = (labels << 16) >> 16, (labels >> 16) & 255
        king, self.their_king = (labels >> 24) & 63, records[:, 7] & 63
        super().__init__(Source(records, present, square, code & 15), 0, king, False)

    def views(self, *, mirrored: bool = False) -> tuple[View, View]:
        """The board as the side to move sees it, and as its opponent does.

        If `mirrored`, a side whose king is on files e to h sees it flipped left to right.
        """
        check_flags("views", mirrored=mirrored)
        source = self._source
        return View(source, 0, self.king, mirrored), View(source, 1, self.their_king, mirrored)

    @contextmanager
    def naming_positions(self, batch: Mapping[str, Array], first: int = 0) -> Iterator[None]:
        """Around a call on `batch`: name the position that has more of something than its slots.

        Compiled code can only say that there is one. `first` is the number of the batch's first.
        """
        try:
            yield
        except tw.IndexRangeError:
            self._check_slots(batch, first)
            raise

    @cached_property
    def _counters(self) -> list[tuple[tw.Graph, Limit]]:
        bare, counters = copy.copy(self._builder), []
        bare._weights = {}  # or each graph would draw a copy of them all
        for limit in self._source.limits:
            with suppress(tw.GraphError):  # a count that reads weights is known only to the step
                counters.append((bare.build(outputs={"count": limit.number}), limit))
        return counters

    def _check_slots(self, batch: Mapping[str, Array], first: int) -> None:
        # One at a time, since a later list may be made of an earlier one, and fail with it.
        for graph, (what, _, slots) in self._counters:
            counts = graph.forward(batch)["count"]
            for row in np.flatnonzero(counts > slots):
                (fen,) = to_fens(batch["records"][row].view(RECORD))
                raise ChessError(
                    f"position {first + row} has {counts[row]} {what}, but there are only "
                    f"{slots} slots for them; the side to move sees it as {fen!r}"
                ) from None

    def inputs(self, records: Array | Positions) -> dict[str, Array]:
        """The part of a graph's batch that stands for an array of `RECORD`, or for `Positions`."""
        bare = Positions(as_records(records.records if isinstance(records, Positions) else records))
        full = records if isinstance(records, Positions) else bare
        batch: dict[str, Array] = {"records": bare.records.view("<i4").reshape(-1, 8)}
        for function, tensors in self._host.items():
            try:
                arrays = _as_tuple(function(full if function in self._detailed else bare))
            except ChessError as error:
                raise ChessError(f"{name_of(function)} cannot be computed: {error}") from error
            if len(arrays) != len(tensors):
                raise ChessError(f"{name_of(function)} must always return {len(tensors)} arrays")
            batch.update(zip(tensors, arrays, strict=True))
        return batch

    def _computed(self, function: HostFunction) -> Any:
        if function not in self._host:
            try:
                found = function(Positions(from_fens(_PROBE)))
            except ChessError:
                found = function(example_positions())
                self._detailed.add(function)
            tensors = {}
            for n, array in enumerate(map(np.asarray, _as_tuple(found))):
                if array.shape[:1] != (len(_PROBE),) or array.dtype.kind not in "biuf":
                    raise ChessError(
                        f"{name_of(function)} must return numbers with a row for each position, "
                        f"but for {len(_PROBE)} positions gave {array.dtype}, shape {array.shape}"
                    )
                name = f"{name_of(function)} (function {len(self._host)}, result {n})"
                dtype = {"b": tw.bool, "f": tw.float32}.get(array.dtype.kind, tw.int32)
                tensors[name] = self._builder.dense_input(name, array.shape[1:], dtype)
            self._host[function] = tensors
            self._several |= {function} if isinstance(found, tuple) else set()
        results = tuple(tensor.copy() for tensor in self._host[function].values())
        return results if function in self._several else results[0]


def from_numpy(function: Callable[[Positions], Any]) -> Callable[[Board], Any]:
    """Turn a NumPy function of `Positions` into a function of a `Board`.

    It returns an array or a tuple of arrays, each with a row for each position; they become
    bool, int32 or float32 tensors. It is called on every batch, and before that on made-up
    positions, to learn the shapes and whether it reads the ply, the clock or the move.
    """

    @wraps(function)
    def on_board(board: Board) -> Any:
        return board._computed(function)

    return on_board


def example_positions(kind: type[Positions] = Positions) -> Positions:
    """The start of a game that opens with e2e4, with all that any format stores."""
    details = np.zeros((3, len(_PROBE)), np.int32)
    details[FACTS] = 12 | 28 << 6
    return kind(from_fens(_PROBE), "viriformat", details)


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _squares(low: tw.Tensor, high: tw.Tensor) -> tuple[tw.Tensor, tw.Tensor]:
    """The places of the first 32 set bits of a 64-bit word, and how many are set."""
    middle, slot = count_bits(low), tw.arange(SLOTS, dtype=tw.int32)
    upper = slot >= middle
    place = nth_bit(tw.where(upper, high, low), tw.where(upper, slot - middle, slot))
    return tw.where(upper, place + 32, place), middle + count_bits(high)
