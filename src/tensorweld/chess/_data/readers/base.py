"""What all readers share.

A reader keeps no place and no open file. Its cursor is a short JSON-able list that starts with a
byte offset, so any number of files can be read in turn and a stream can resume from the cursors.
In a compressed file, offsets are those of what it holds, and `size` is huge until the end is near.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, BinaryIO, ClassVar

import numpy as np

from tensorweld._errors import MissingPackageError

from ..._errors import DataError
from ..filters import Counts
from ..marlin import decode_marlin
from ..positions import Positions
from ..records import RECORD, Array, columns, from_columns
from ..rules import NO_RULES, SimpleRules
from ..validity import fault_codes
from .packed import Packed, compression_of

Cursor = Sequence[Any]
ERRORS_KEPT = 10


@dataclass
class Piece:
    """The sound positions of a stretch of a file, the cursor after it, and its faults."""

    positions: Positions
    cursor: Cursor
    errors: list[DataError] = field(default_factory=list)  # the first few
    bad: Counter[str] = field(default_factory=Counter)  # all of them, by cause
    dropped: Counter[str] = field(default_factory=Counter)  # by the rules given to the reader

    def counts(self) -> Counts:
        """Of what the reader itself left out. A sieve counts the `positions`."""
        return Counts(self.dropped.total(), self.dropped, self.bad)

    def report(self, error: DataError, cause: str | None = None) -> None:
        """Note a fault, counting it under `cause` if its own message quotes the data."""
        self.bad[cause or error.cause] += 1
        if len(self.errors) < ERRORS_KEPT:
            self.errors.append(error)


class Reader:
    format: ClassVar[str]
    start: ClassVar[Cursor] = (0,)
    has_results = True
    packed: Packed | None = None
    nothing_found = "the file holds no positions"

    def __init__(self, path: str, size: int) -> None:
        self.path, self.size = path, size
        self._absolute_path = os.path.abspath(path)  # the process may change folder in a long run
        self.packed = self._open_packed()
        self.size = self.packed.size if self.packed else size

    def _open_packed(self) -> Packed | None:
        start = self.bytes_at(0, 32)
        if (kind := compression_of(start)) is None:
            return None
        try:
            packed = Packed(self.path, kind, self.size)
            if packed.size == 0:
                raise DataError(self.path, packed.fault or "the file is empty once unpacked")
        except (DataError, MissingPackageError):
            if _is_position(start) or start.isascii():  # either can begin with those few bytes
                return None
            raise
        return packed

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
        piece = self.read_sifted(cursor, rules, seams)
        if self.packed and piece.cursor[0] >= self.size:
            self.packed.release()
            if self.packed.fault:  # the cause of whatever else is wrong at the end
                piece.errors.insert(0, DataError(self.path, self.packed.fault, self.size))
                piece.bad["the compressed data is cut or damaged"] += 1
        return piece

    def seam_after(self, cursor: Cursor, seams: bool) -> Cursor | None:
        """Where a later piece should begin, if that can be told without decoding."""
        return None

    def has_more(self, cursor: Cursor) -> bool:
        return self.packed.has(cursor[0]) if self.packed else bool(cursor[0] < self.size)

    def progress(self, cursor: Cursor) -> int:
        """From 0 to `length`."""
        return min(int(cursor[0]), self.length) if self.has_more(cursor) else self.length

    @property
    def length(self) -> int:
        """`size`, or an estimate of it."""
        return self.packed.length if self.packed else self.size

    @property
    def stored_size(self) -> int:
        return self.packed.stored_size if self.packed else self.size

    def glance(self) -> None:
        """Raise now, if a glance shows that the file is cut, rather than hours into a run."""
        if self.packed is None:
            self.check_end()
        elif self.packed.fault:
            raise DataError(self.path, self.packed.fault, self.size)

    def check_end(self) -> None:
        """`glance` at a file that is not compressed."""

    def open(self) -> BinaryIO:
        if os.path.getsize(self._absolute_path) < self.size:
            raise DataError(self.path, "the file has shrunk since it was opened")
        return open(self._absolute_path, "rb")

    def bytes_at(self, offset: int, count: int) -> bytes:
        if self.packed:
            data = self.packed.bytes_at(offset, count)
            if self.packed.size < self.size:
                self.size = self.packed.size
            return data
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


def _is_position(start: bytes) -> bool:
    stored = np.frombuffer(start, RECORD, len(start) // 32)
    as_marlin = from_columns(decode_marlin(columns(stored))[0])
    return not (fault_codes(stored).all() and fault_codes(as_marlin).all())


@cache
def have_numba() -> bool:
    try:
        import numba  # noqa: F401
    except ImportError:
        return False
    return True
