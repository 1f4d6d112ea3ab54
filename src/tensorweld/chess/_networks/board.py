"""A batch of positions as tensors, so that features are computed inside the training step."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

import tensorweld as tw

from .._data.fen import from_fens
from .._data.filters import name_of
from .._data.positions import Positions
from .._data.records import Array, as_records
from .._errors import ChessError

SLOTS = 32
_PROBE = ["rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w - - 0 1"] * 3
_BYTES = 0x01010101
_BITS = np.arange(256)[:, None] >> np.arange(8) & 1
_FILES = np.argsort(1 - _BITS, kind="stable").astype(np.int32).ravel()  # [byte, n]: its nth set bit

HostFunction = Callable[[Positions], Any]


class Board:
    """Declares an input for raw bulletformat records, and reads their fields as int32 tensors.

    Everything faces the side to move. The pieces stand in 32 slots, in the order of their squares.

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
        records = builder.dense_input("records", (8,), tw.int32)
        self.square, count = _squares(records[:, 0:1], records[:, 1:2])
        self.present, self.piece_count = tw.arange(SLOTS, dtype=tw.int32) < count, count[:, 0]
        code = (records[:, 2:6, None] >> (tw.arange(8, dtype=tw.int32) << 2)).reshape(-1, SLOTS)
        self.kind, self.theirs = code & 7, (code >> 3) & 1
        labels = records[:, 6]
        self.score, self.result = (labels << 16) >> 16, (labels >> 16) & 255
        self.king, self.their_king = (labels >> 24) & 63, records[:, 7] & 63

    def inputs(self, records: Array) -> dict[str, Array]:
        """The part of a graph's batch that stands for an array of `RECORD`."""
        records = as_records(records)
        batch: dict[str, Array] = {"records": records.view("<i4").reshape(-1, 8)}
        positions = Positions(records)
        for function, tensors in self._host.items():
            arrays = _as_tuple(function(positions))
            if len(arrays) != len(tensors):
                raise ChessError(f"{name_of(function)} must always return {len(tensors)} arrays")
            batch.update(zip(tensors, arrays, strict=True))
        return batch

    def _computed(self, function: HostFunction) -> Any:
        if function not in self._host:
            found, tensors = function(Positions(from_fens(_PROBE))), {}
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
    bool, int32 or float32 tensors. It is called on every batch, and once before, to learn the
    shapes.
    """

    @wraps(function)
    def on_board(board: Board) -> Any:
        return board._computed(function)

    return on_board


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _squares(low: tw.Tensor, high: tw.Tensor) -> tuple[tw.Tensor, tw.Tensor]:
    """The places of the first 32 set bits of a 64-bit word, and how many are set.

    Each slot picks its half of the word, compares its number with that half's four running counts
    in one subtraction to find its rank, and looks up its file in a table.
    """
    below, above = _running_counts(low), _running_counts(high)
    middle = below >> 24
    count, upper = middle + (above >> 24), tw.arange(SLOTS, dtype=tw.int32) >= middle
    before = tw.where(upper, (above << 8) + middle * _BYTES, below << 8)
    # Each byte: 128, plus the slot's number, less the pieces on earlier ranks.
    margins = tw.asarray(np.repeat(128 + np.arange(SLOTS, dtype=np.uint8), 4).view("<i4")) - before
    start = ((((margins >> 12) & 0x080808) * 0x010101) >> 16) & 24  # 8 for each rank passed
    rank, nth = (tw.where(upper, high, low) >> start) & 255, (margins >> start) & 7
    file = tw.gather(tw.asarray(_FILES), (rank << 3) | nth)
    return tw.where(upper, start + 32, start) + file, count


def _running_counts(word: tw.Tensor) -> tw.Tensor:
    """In each byte, how many bits are set in that byte and the lower ones."""
    for width, mask in ((1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F)):
        word = (word & mask) + ((word >> width) & mask)
    return word * _BYTES
