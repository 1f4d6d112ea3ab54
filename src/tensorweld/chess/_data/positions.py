"""A batch of positions with whatever else their format knows about them."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from .._errors import ChessError
from .fen import format_placements
from .records import (
    BISHOP,
    EMPTY,
    KING,
    KNIGHT,
    OPAQUE,
    PAWN,
    QUEEN,
    RECORD,
    ROOK,
    THEIRS,
    Array,
    piece_count,
    to_boards,
    turn,
    turn_labels,
)

# The rows of a details array. FACTS holds the move's squares, six bits each, and then flags.
PLY, CLOCK, FACTS = range(3)
BLACK, CHECK, CAPTURE, PROMOTION, CASTLING = (1 << bit for bit in range(12, 17))

GAME_FORMATS = ("viriformat", "binpack")
FORMATS_WITH_MOVES = (*GAME_FORMATS, "plain")


class Positions:
    """What a filter sees: each attribute is an array with an element for each position.

    Scores, results, boards and squares all face the side to move, as in bulletformat. Asking for
    something that the format does not store raises `ChessError`.
    """

    def __init__(
        self, records: Array, format: str = "bulletformat", details: Array | None = None
    ) -> None:
        self.records, self.format, self._details = records, format, details

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, which: Array | slice) -> Positions:
        details = None if self._details is None else self._details[:, which]
        kind = PositionsWithoutResults if isinstance(self, PositionsWithoutResults) else Positions
        return kind(self.records.view(OPAQUE)[which].view(RECORD), self.format, details)

    @cached_property
    def score(self) -> Array:
        """The engine's score, as int32."""
        return self.records["score"].astype(np.int32)

    @property
    def result(self) -> Array:
        """0 for a loss, 1 for a draw and 2 for a win."""
        return self.records["result"]

    @cached_property
    def piece_count(self) -> Array:
        """The number of pieces, kings included."""
        return piece_count(self.records).astype(np.int32)

    @cached_property
    def boards(self) -> Array:
        """`[positions, 64]`: -1 empty, 0-5 the mover's pawn to king, 8-13 the opponent's."""
        return to_boards(self.records)

    @cached_property
    def in_check(self) -> Array:
        """Whether the side to move is in check."""
        if self.format in GAME_FORMATS:
            return self._flag(CHECK, "checks")
        return _in_check(self.boards)

    @property
    def ply(self) -> Array:
        """Half-moves since the game began; negative if the move number is 0 or missing."""
        return self._row(PLY, "the ply")

    @property
    def halfmove_clock(self) -> Array:
        """Half-moves since the last capture or pawn move."""
        return self._row(CLOCK, "the halfmove clock")

    @property
    def black_to_move(self) -> Array:
        """Whether Black was to move in the game."""
        return (self._row(FACTS, "the side to move") & BLACK).astype(bool)

    @property
    def move_from(self) -> Array:
        """The square that the move played starts on."""
        return self._square(0)

    @property
    def move_to(self) -> Array:
        """The square that it ends on; in binary formats, castling ends on the rook."""
        return self._square(6)

    @property
    def is_capture(self) -> Array:
        """Whether the move played captures, en passant included."""
        return self._flag(CAPTURE, "moves")

    @property
    def is_promotion(self) -> Array:
        """Whether the move played promotes."""
        return self._flag(PROMOTION, "moves")

    @property
    def is_castling(self) -> Array:
        """Whether the move played castles."""
        return self._flag(CASTLING, "moves")

    def to_text(self) -> str:
        """`FEN | score | result` lines, as played and for White; no castling or en passant."""
        details = np.zeros((3, len(self)), np.int32) if self._details is None else self._details
        black = (details[FACTS] & BLACK).astype(bool)
        score, result = turn_labels(self.score, self.result, black)
        columns = zip(
            format_placements(turn(self.boards, black)),
            np.where(black, "b", "w").tolist(),
            details[CLOCK].tolist(),
            np.maximum(details[PLY] // 2 + 1, 1).tolist(),
            score.tolist(),
            np.array(["0.0", "0.5", "1.0"])[result].tolist(),
            strict=True,
        )
        return "".join(map("%s %s - - %d %d | %d | %s\n".__mod__, columns))

    def _row(self, row: int, what: str) -> Array:
        if self._details is None or (what == "moves" and self.format not in FORMATS_WITH_MOVES):
            raise ChessError(f"{self.format} does not store {what}")
        values: Array = self._details[row]
        return values

    def _flag(self, flag: int, what: str) -> Array:
        return np.not_equal(self._row(FACTS, what) & flag, 0)  # type: ignore[no-any-return]

    def _square(self, shift: int) -> Array:
        square: Array = (self._row(FACTS, "moves") >> shift & 63) ^ 56 * self.black_to_move
        return square


class PositionsWithoutResults(Positions):
    """From a table that has only scores. A record must hold some result, so these hold draws."""

    @property
    def result(self) -> Array:
        raise ChessError("the file has no column of results")


def details_of(black_to_move: Array, clock: Array, fullmove: Array) -> Array:
    """The details of positions that come with a FEN's counters and no move."""
    ply = 2 * (fullmove.astype(np.int32) - 1) + black_to_move
    return np.array([ply, clock, BLACK * black_to_move], np.int32)


_STRAIGHT, _DIAGONAL = [(0, 1), (0, -1), (1, 0), (-1, 0)], [(1, 1), (1, -1), (-1, 1), (-1, -1)]
_JUMPS = [(a * r, b * f) for a, b in ((1, 2), (2, 1)) for r, f in _DIAGONAL]
_ATTACKERS = (
    (_STRAIGHT, 7, [ROOK, QUEEN]),
    (_DIAGONAL, 7, [BISHOP, QUEEN]),
    (_JUMPS, 1, [KNIGHT]),
    (_DIAGONAL[:2], 1, [PAWN]),
)


def _in_check(boards: Array) -> Array:
    """Look outwards from the king for a piece that attacks along that line."""
    rows, checked = np.arange(len(boards)), np.zeros(len(boards), bool)
    king_rank, king_file = np.divmod(np.argmax(boards == KING, axis=1), 8)
    for directions, reach, kinds in _ATTACKERS:
        for up, right in directions:
            nearest = np.full(len(boards), EMPTY, np.int8)
            for distance in range(reach, 0, -1):
                rank, file = king_rank + distance * up, king_file + distance * right
                piece = boards[rows, (8 * rank + file) & 63]
                nearest = np.where(((rank | file) >> 3 == 0) & (piece != EMPTY), piece, nearest)
            checked |= np.isin(nearest - THEIRS, kinds)
    return checked
