"""bulletformat and marlinformat: 32 bytes a position. Both work without numba, more slowly."""

from __future__ import annotations

import mmap

import numpy as np

from ..._errors import DataError
from ..marlin import decode_marlin
from ..positions import Positions
from ..records import PIECE_RECORDS, RECORD, Array, columns, from_columns, words
from ..validity import CAUSES, all_sound, fault_codes
from .base import Cursor, Piece, Reader, have_numba

CUT = "the file is cut: it ends inside a 32-byte record"
WORTH_NUMBA = 16 << 20  # bytes; NumPy gets through fewer before numba has been imported


class FixedReader(Reader):
    _bytes_decoded = 0  # by the whole process, since many small files add up to a large one

    def worth_numba(self, data: Array) -> bool:
        FixedReader._bytes_decoded += len(data)
        return max(self.size, FixedReader._bytes_decoded) >= WORTH_NUMBA and have_numba()

    def decode(self, data: Array) -> tuple[Positions, Array]:
        """The positions in `data`, and a fault code for each."""
        raise NotImplementedError

    def read(self, cursor: Cursor) -> Piece:
        offset = cursor[0]
        count = min((self.size - offset) // 32, PIECE_RECORDS)
        if count == 0:
            piece = Piece(Positions(np.empty(0, RECORD), self.format), (self.size,))
            piece.report(DataError(self.path, CUT, offset))
            return piece
        positions, codes = self.decode(self.window(offset, 32 * count))
        return self.without_faulty(Piece(positions, (offset + 32 * count,)), codes, CAUSES, offset)

    def window(self, offset: int, length: int) -> Array:
        """Map just this part of the file, so that resident memory does not grow with it."""
        skipped = offset % mmap.ALLOCATIONGRANULARITY
        with self.open() as file:
            mapped = mmap.mmap(
                file.fileno(), skipped + length, offset=offset - skipped, access=mmap.ACCESS_READ
            )
        return np.frombuffer(mapped, np.uint8, length, skipped)

    def check_end(self) -> None:
        if self.size % 32:
            raise DataError(self.path, CUT, self.size - self.size % 32)


class BulletformatReader(FixedReader):
    format = "bulletformat"
    _sound_until = 0  # the bytes before this have been checked, so later epochs need not be

    def read(self, cursor: Cursor) -> Piece:
        offset = cursor[0]
        end = min(offset + 32 * PIECE_RECORDS, self.size)
        if end <= self._sound_until:
            # Copying brings it into cache in order, as checking would have, ready for shuffling.
            return Piece(Positions(self.window(offset, end - offset).copy().view(RECORD)), (end,))
        piece = super().read(cursor)
        if offset == self._sound_until and not piece.errors:
            self._sound_until = piece.cursor[0]
        return piece

    def decode(self, data: Array) -> tuple[Positions, Array]:
        records = data.view(RECORD)
        if not self.worth_numba(data):
            sound = self.size >= WORTH_NUMBA and all_sound(records)  # big enough to compile for
            codes = np.zeros(len(records), np.uint8) if sound else fault_codes(records)
            return Positions(records), codes
        from ..native.fixed import check_bulletformat

        codes = np.empty(len(records), np.uint8)
        check_bulletformat(words(records), codes)
        return Positions(records), codes


class ArrayReader(BulletformatReader):
    """Records that are already in memory."""

    def __init__(self, name: str, records: Array) -> None:
        super().__init__(name, records.nbytes)
        self.data = records.view(np.uint8)
        self.data.flags.writeable = False

    def window(self, offset: int, length: int) -> Array:
        return self.data[offset : offset + length]

    def bytes_at(self, offset: int, count: int) -> bytes:
        return self.window(offset, count).tobytes()


class MarlinformatReader(FixedReader):
    format = "marlinformat"

    def decode(self, data: Array) -> tuple[Positions, Array]:
        if not self.worth_numba(data):
            return decode_marlinformat(data)
        from ..native import fixed

        count = len(data) // 32
        records, details = np.empty(count, RECORD), np.empty((3, count), np.int32)
        codes = np.empty(count, np.uint8)
        fixed.decode_marlinformat(data, words(records), details, codes)
        return Positions(records, self.format, details), codes


def decode_marlinformat(data: Array) -> tuple[Positions, Array]:
    record, details = decode_marlin(columns(data.view(RECORD)))
    records = from_columns(record)
    return Positions(records, "marlinformat", np.array(details, np.int32)), fault_codes(records)
