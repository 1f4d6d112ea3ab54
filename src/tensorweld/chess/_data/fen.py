"""Boards to and from the placement field of a FEN, a batch at a time."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .._errors import ChessError
from .bitboards import Bitboards, from_records, from_squares, to_record, to_squares
from .records import EMPTY, Array, as_records, from_columns
from .validity import CAUSES, fault_codes

BAD_PLACEMENT = "the FEN's board is not 8 ranks of 8 squares holding PNBRQK, pnbrqk or nothing"

_LETTERS = np.frombuffer(b"PNBRQK??pnbrqk??1", np.uint8)  # EMPTY indexes the last
_UNKNOWN = -2
_CODES = np.full(256, _UNKNOWN, np.int8)
_CODES[_LETTERS] = [*range(16), EMPTY]
_CODES[ord("?")] = _UNKNOWN
_WIDTH = 72  # eight ranks of eight squares, each followed by a slash


def parse_placements(placements: Sequence[str]) -> tuple[Bitboards, Array]:
    """Boards as played, and a mask of the placements that are malformed."""
    text = "/\n".join([*placements, ""]).encode("ascii", "replace")
    for run in range(2, 9):
        text = text.replace(b"%d" % run, b"1" * run)
    rows = [row if len(row) == _WIDTH else b"?" * _WIDTH for row in text.split(b"\n")[:-1]]
    cells = np.frombuffer(b"".join(rows), np.uint8).reshape(-1, 8, 9)
    boards = np.ascontiguousarray(_CODES[cells[:, ::-1, :8]]).reshape(-1, 64)
    malformed = (boards == _UNKNOWN).any(axis=1) | (cells[:, :, 8] != ord("/")).any(axis=1)
    return from_squares(boards), malformed


def format_placements(board: Bitboards) -> list[str]:
    boards = to_squares(board)
    cells = np.full((len(boards), 8, 9), ord("/"), np.uint8)
    cells[:, ::-1, :8] = _LETTERS[boards].reshape(-1, 8, 8)
    cells[:, 7, 8] = ord("\n")
    text = cells.tobytes()
    for run in range(8, 1, -1):
        text = text.replace(b"1" * run, b"%d" % run)
    return text.decode().splitlines()


def from_fens(fens: str | Sequence[str]) -> Array:
    """A record for each FEN, with score 0 and a drawn result."""
    fens = [fens] if isinstance(fens, str) else list(fens)
    fields = [fen.split() for fen in fens]
    for fen, parts in zip(fens, fields, strict=True):
        if len(parts) < 2 or parts[1].lower() not in ("w", "b"):
            raise ChessError(f"{fen!r}: a FEN needs a board and then w or b for the side to move")
    boards, malformed = parse_placements([parts[0] for parts in fields])
    black = np.array([parts[1].lower() == "b" for parts in fields], np.int64)
    records = from_columns(to_record(boards, black, 0, 1))
    codes = fault_codes(records)
    for index in np.flatnonzero(malformed | (codes != 0)):
        cause = BAD_PLACEMENT if malformed[index] else CAUSES[codes[index]]
        raise ChessError(f"{fens[index]!r}: {cause}")
    return records


def to_fens(records: Array) -> list[str]:
    """A FEN for each record. Records face the side to move, so White is always to move."""
    return [f"{board} w - - 0 1" for board in format_placements(from_records(as_records(records)))]
