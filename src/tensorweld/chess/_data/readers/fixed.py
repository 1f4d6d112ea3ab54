"""bulletformat and marlinformat: 32 bytes a position. Both work without numba, more slowly."""

from __future__ import annotations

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
        return max(self.length, FixedReader._bytes_decoded) >= WORTH_NUMBA and have_numba()

    def decode(self, data: Array) -> tuple[Positions, Array]:
        """The positions in `data`, and a fault code for each."""
        raise NotImplementedError

    def read(self, cursor: Cursor) -> Piece:
        offset = cursor[0]
        data = self.window(offset, 32 * PIECE_RECORDS)
        if (count := len(data) // 32) == 0:
            piece = Piece(self.decode(data[:0])[0], (self.size,))
            piece.report(DataError(self.path, CUT, offset))
            return piece
        positions, codes = self.decode(data[: 32 * count])
        return self.without_faulty(Piece(positions, (offset + 32 * count,)), codes, CAUSES, offset)

    def seam_after(self, cursor: Cursor, seams: bool) -> Cursor | None:
        return (cursor[0] + 32 * PIECE_RECORDS,)

    def window(self, offset: int, length: int) -> Array:
        """Read, not mapped: unmapping interrupts every core that the process is training on."""
        return np.frombuffer(self.bytes_at(offset, length), np.uint8)

    def check_end(self) -> None:
        if self.size % 32:
            raise DataError(self.path, CUT, self.size - self.size % 32)


class BulletformatReader(FixedReader):
    format = "bulletformat"

    def read(self, cursor: Cursor) -> Piece:
        # The pieces that have been checked, so that later epochs need not be.
        sound: set[int] = vars(self).setdefault("_sound", set())
        if (offset := cursor[0]) in sound:
            data = self.window(offset, 32 * PIECE_RECORDS)
            records = data[: len(data) // 32 * 32].view(RECORD)
            return Piece(Positions(records), (offset + records.nbytes,))
        piece = super().read(cursor)
        if not piece.errors:
            sound.add(offset)
        return piece

    def decode(self, data: Array) -> tuple[Positions, Array]:
        records = data.view(RECORD)
        if not self.worth_numba(data):
            big = self.length >= WORTH_NUMBA and len(records) > 0  # enough to compile for
            sound = big and all_sound(records)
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

    def _open_packed(self) -> None:
        return None

    def window(self, offset: int, length: int) -> Array:
        # Copying brings it into cache in order, ready for shuffling.
        return self.data[offset : offset + length].copy()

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
