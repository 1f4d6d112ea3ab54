"""What all readers share.

A reader keeps no place and no open file. Its cursor is a short JSON-able list that starts with a
byte offset, so any number of files can be read in turn and a stream can resume from the cursors.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, BinaryIO, ClassVar

import numpy as np

from ..._errors import DataError
from ..positions import Positions
from ..records import Array
from ..rules import NO_RULES, SimpleRules

Cursor = Sequence[Any]
ERRORS_KEPT = 10
HEAD = 1 << 16  # bytes that decide a file's format and its columns


@dataclass
class Piece:
    """The sound positions of a stretch of a file, the cursor after it, and its faults."""

    positions: Positions
    cursor: Cursor
    errors: list[DataError] = field(default_factory=list)  # the first few
    bad: Counter[str] = field(default_factory=Counter)  # all of them, by cause
    dropped: Counter[str] = field(default_factory=Counter)  # by the rules given to the reader

    def report(self, error: DataError, cause: str | None = None) -> None:
        """Note a fault, counting it under `cause` if its own message quotes the data."""
        self.bad[cause or error.cause] += 1
        if len(self.errors) < ERRORS_KEPT:
            self.errors.append(error)


class Reader:
    format: ClassVar[str]
    start: ClassVar[Cursor] = (0,)
    has_results = True
    nothing_found = "the file holds no positions"

    def __init__(self, path: str, size: int) -> None:
        self.path, self.size = path, size
        self._absolute_path = os.path.abspath(path)  # the process may change folder in a long run

    def read(self, cursor: Cursor) -> Piece:
        """The piece at `cursor`, which must be before the end. The cursor always advances."""
        raise NotImplementedError

    def read_sifted(self, cursor: Cursor, rules: SimpleRules, seams: bool) -> Piece:
        """`read`, without what `rules` drop. Only game formats are given any."""
        return self.read(cursor)

    def read_piece(
        self, cursor: Cursor, rules: SimpleRules = NO_RULES, seams: bool = False
    ) -> Piece:
        """With `seams`, pieces also end where `seam_after` needs them to."""
        return self.read_sifted(cursor, rules, seams)

    def seam_after(self, cursor: Cursor, seams: bool) -> Cursor | None:
        """Where a later piece should begin, if that can be told without decoding."""
        return None

    def has_more(self, cursor: Cursor) -> bool:
        return bool(cursor[0] < self.size)

    def progress(self, cursor: Cursor) -> int:
        """From 0 to `length`."""
        return min(int(cursor[0]), self.length) if self.has_more(cursor) else self.length

    @property
    def length(self) -> int:
        return self.size

    @property
    def stored_size(self) -> int:
        return self.size

    def check_end(self) -> None:
        """Raise now, if a glance shows that the file is cut, rather than hours into a run."""

    def open(self) -> BinaryIO:
        if os.path.getsize(self._absolute_path) < self.size:
            raise DataError(self.path, "the file has shrunk since it was opened")
        return open(self._absolute_path, "rb")

    def bytes_at(self, offset: int, count: int) -> bytes:
        with self.open() as file:
            file.seek(offset)
            return file.read(max(min(count, self.size - offset), 0))

    def without_faulty(self, piece: Piece, codes: Array, causes: Sequence[str], at: int) -> Piece:
        """Take out and report the 32-byte records, from offset `at`, that have a fault code."""
        if codes.any():
            for index in np.flatnonzero(codes)[:ERRORS_KEPT].tolist():
                piece.errors.append(DataError(self.path, causes[codes[index]], at + 32 * index))
            totals = np.bincount(codes).tolist()
            piece.bad.update({causes[code]: n for code, n in enumerate(totals) if code and n})
            piece.positions = piece.positions[codes == 0]
        return piece


@cache
def have_numba() -> bool:
    try:
        import numba  # noqa: F401
    except ImportError:
        return False
    return True
