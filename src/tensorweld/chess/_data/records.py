"""The 32-byte bulletformat record, which every other format is turned into."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import ChessError

Array = NDArray[Any]

RECORD = np.dtype(
    [("occupied", "<u8"), ("pieces", "u1", 16), ("score", "<i2"), ("result", "u1"),
     ("king", "u1"), ("their_king", "u1"), ("spare", "u1", 3)]
)  # fmt: skip
OPAQUE = np.dtype("V32")  # NumPy copies these whole, and structured records field by field

PAWN, KNIGHT, BISHOP, ROOK, QUEEN, KING = range(6)
THEIRS = 8  # added to a piece's type: the side not to move, or Black on a board as played
EMPTY = -1
PIECE_RECORDS = 32_768  # read at a time: enough to hide Python, few enough to stay in cache


def as_records(records: Array) -> Array:
    """`records` as a contiguous one-dimensional array, refusing anything of another dtype."""
    array = np.asarray(records)
    if array.dtype != RECORD or array.ndim > 1:
        raise ChessError(
            f"expected a one-dimensional array of tensorweld.chess.RECORD, "
            f"not {array.dtype} with shape {array.shape}"
        )
    return np.ascontiguousarray(array)


def words(records: Array) -> Array:
    """The same memory as four signed 64-bit words a record."""
    return records.view("<i8").reshape(-1, 4)


def piece_count(records: Array) -> Array:
    """The number of pieces on each board, kings included."""
    count: Array = np.bitwise_count(records["occupied"])
    return count


def to_boards(records: Array) -> Array:
    """Boards as `[records, 64]` int8, a1 first, turned towards the side to move.

    A square holds -1 if empty, 0-5 for the mover's pawn to king, and 8-13 for the opponent's.
    """
    raw = as_records(records).view(np.uint8).reshape(-1, 32)
    occupied = np.unpackbits(raw[:, :8], axis=1, bitorder="little").view(bool)
    codes = np.zeros((len(raw), 64), np.int8)  # room for a corrupt record's surplus pieces
    codes[:, 0:32:2], codes[:, 1:32:2] = raw[:, 8:24] & 15, raw[:, 8:24] >> 4
    boards = np.full((len(raw), 64), EMPTY, np.int8)
    boards.ravel()[np.flatnonzero(occupied)] = codes[_leading(piece_count(raw.view(RECORD)[:, 0]))]
    return boards


def turn(boards: Array, which: Array) -> Array:
    """`boards`, with ranks mirrored and colours swapped in the rows that `which` marks."""
    mirrored = boards.view(np.uint64)[:, ::-1].copy().view(np.int8)
    swapped = np.maximum(mirrored ^ THEIRS, EMPTY)
    return np.where(which[:, None], swapped.view(np.uint64), boards.view(np.uint64)).view(np.int8)


def turn_labels(score: Array, result: Array, which: Array) -> tuple[Array, Array]:
    """The score and result as the other side sees them, in the rows that `which` marks."""
    negated = np.minimum(-score.astype(np.int32), 32_767)
    return np.where(which, negated, score), np.where(which, 2 - result.astype(np.int16), result)


def from_boards(boards: Array, score: Array, result: Array) -> Array:
    """Records from boards and labels that already face the side to move. Nothing is checked."""
    records, occupied = np.zeros(len(boards), RECORD), boards >= 0
    records["occupied"] = np.packbits(occupied, axis=1, bitorder="little").view("<u8")[:, 0]
    codes = np.zeros((len(boards), 64), np.uint8)
    codes[_leading(piece_count(records))] = boards.ravel()[np.flatnonzero(occupied)]
    records["pieces"] = codes[:, 0:32:2] | codes[:, 1:32:2] << 4
    records["score"], records["result"] = score, result
    records["king"] = np.argmax(boards == KING, axis=1)
    records["their_king"] = np.argmax(boards == KING + THEIRS, axis=1) ^ 56
    return records


def from_played(boards: Array, black_to_move: Array, score: Array, result: Array) -> Array:
    """Records from boards as played, with White's score and result."""
    return from_boards(turn(boards, black_to_move), *turn_labels(score, result, black_to_move))


def _leading(counts: Array) -> Array:
    return np.arange(64, dtype=np.uint8) < counts[:, None]
