"""The 32-byte bulletformat record, which every other format is turned into."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import ChessError
from .bits import Word

Array = NDArray[Any]
Record = tuple[Word, Word, Word, Word]  # occupied squares, two words of nibbles, and the labels

RECORD = np.dtype(
    [("occupied", "<u8"), ("pieces", "u1", 16), ("score", "<i2"), ("result", "u1"),
     ("king", "u1"), ("their_king", "u1"), ("spare", "u1", 3)]
)  # fmt: skip
OPAQUE = np.dtype("V32")  # NumPy copies these whole, and structured records field by field

PAWN, KNIGHT, BISHOP, ROOK, QUEEN, KING = range(6)
THEIRS = 8  # added to a piece's type: the side not to move, or Black on a board as played
EMPTY = -1
NIBBLE_BITS = 0x1111_1111_1111_1111
PIECE_RECORDS = 32_768  # read at a time: enough to hide Python, few enough to stay in cache

# The rows of a details array. FACTS holds the move's squares, six bits each, and then flags.
# Only formats with moves have RIGHTS, which `pack_rights` makes.
PLY, CLOCK, FACTS, RIGHTS = range(4)
BLACK, CHECK, CAPTURE, PROMOTION, CASTLING = (1 << bit for bit in range(12, 17))
ONTO_ENEMY = 1 << 17  # any capture but en passant
GUESSED_FILLER, OPENS_GAME = 1 << 18, 1 << 19
PROMOTED_SHIFT = 20  # above the flags, the piece that a promotion makes

# A record with its details beside it, so that the two can be shuffled as one.
DETAILED = np.dtype([("record", OPAQUE), ("details", "<i4", 3)])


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


def columns(records: Array) -> Record:
    """A contiguous array for each of the records' words."""
    occupied, low, high, labels = np.ascontiguousarray(words(records).T)
    return occupied, low, high, labels


def from_columns(record: Record) -> Array:
    return np.stack(record, axis=1).view(RECORD).reshape(-1)


def piece_count(records: Array) -> Array:
    """The number of pieces on each board, kings included."""
    count: Array = np.bitwise_count(records["occupied"])
    return count
