"""A batch of positions with whatever else their format knows about them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from .._errors import ChessError
from . import bitboards
from .exchange import exchange
from .fen import format_placements
from .records import (
    BLACK,
    CAPTURE,
    CASTLING,
    CHECK,
    CLOCK,
    DETAILED,
    FACTS,
    OPAQUE,
    PLY,
    PROMOTED_SHIFT,
    PROMOTION,
    RECORD,
    Array,
    as_records,
    piece_count,
)

GAME_FORMATS = ("viriformat", "binpack", "montyformat")
FORMATS_WITH_MOVES = (*GAME_FORMATS, "plain", "pgn")

_T = TypeVar("_T")


class cached_property(functools.cached_property[_T]):
    """Without the lock of Python 3.11's, which a child forked beside the loader could inherit."""

    if not TYPE_CHECKING:

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            return (
                self
                if instance is None
                else vars(instance).setdefault(self.attrname, self.func(instance))
            )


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
        return bitboards.to_squares(self._bitboards)

    @cached_property
    def _bitboards(self) -> bitboards.Bitboards:
        return bitboards.from_records(as_records(self.records))

    @cached_property
    def in_check(self) -> Array:
        """Whether the side to move is in check."""
        if self.format in GAME_FORMATS:
            return self._flag(CHECK, "checks")
        checked: Array = bitboards.in_check(self._bitboards, 0)
        return checked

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

    @property
    def promoted_to(self) -> Array:
        """The piece that the move played promotes to, from 1 (knight) to 4 (queen), or 0."""
        return self._row(FACTS, "moves") >> PROMOTED_SHIFT

    @cached_property
    def exchange(self) -> Array:
        """What the move played wins, by static exchange evaluation: a pawn is 100, a queen 900."""
        kind = bitboards.move_in(self._row(FACTS, "moves"))[2]
        origin, target = self.move_from.astype(np.int64), self.move_to.astype(np.int64)
        passing = (kind == bitboards.EN_PASSANT).astype(np.int64)
        won = exchange(self._bitboards, origin, target, self.promoted_to, passing)
        moves = (kind != bitboards.CASTLES) & (origin != target)
        return np.where(moves, won, 0).astype(np.int32)

    def to_text(self) -> str:
        """`FEN | score | result` lines, as played and for White; no castling or en passant."""
        details = np.zeros((3, len(self)), np.int32) if self._details is None else self._details
        black = ((details[FACTS] & BLACK) != 0).astype(np.int64)
        score, result = bitboards.turned_labels(black, self.score, self.result)
        columns = zip(
            format_placements(bitboards.turned(self._bitboards, black)),
            np.where(black, "b", "w").tolist(),
            details[CLOCK].tolist(),
            np.maximum(details[PLY] // 2 + 1, 1).tolist(),
            score.tolist(),
            np.array(["0.0", "0.5", "1.0"])[result].tolist(),
            strict=True,
        )
        return "".join(map("%s %s - - %d %d | %d | %s\n".__mod__, columns))

    def _rows(self) -> Array:
        """An array of `DETAILED`."""
        assert self._details is not None
        rows = np.empty(len(self), DETAILED)
        rows["record"], rows["details"] = self.records.view(OPAQUE), self._details[:3].T
        return rows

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


def poorest(formats: Sequence[str]) -> str:
    """The one of `formats` that stores least, so that all the others store what it does."""
    return min(
        formats, key=lambda f: (f != "bulletformat", f in FORMATS_WITH_MOVES, f in GAME_FORMATS)
    )


def from_rows(rows: Array, format: str, has_results: bool) -> Positions:
    """From the bytes of `DETAILED`, or of bare records if `format` is bulletformat."""
    kind = Positions if has_results else PositionsWithoutResults
    if format == "bulletformat":
        return kind(rows.view(RECORD))
    rows = rows.view(DETAILED)
    return kind(rows["record"].copy().view(RECORD), format, rows["details"].T.copy())


def details_of(black_to_move: Array, clock: Array, fullmove: Array) -> Array:
    """The details of positions that come with a FEN's counters and no move."""
    ply = 2 * (fullmove.astype(np.int32) - 1) + black_to_move
    return np.array([ply, clock, BLACK * black_to_move], np.int32)
