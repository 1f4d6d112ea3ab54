"""The formats that store games as moves: viriformat and two binpacks. They need numba."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

import numpy as np

from tensorweld._errors import MissingPackageError

from ..._errors import DataError
from ..monty import HEADER
from ..positions import Positions
from ..records import PIECE_RECORDS, RECORD, Array, words
from ..rules import NO_RULES, SimpleRules
from ..status import GAME_CAUSES, LONGEST_GAME, SEAM_BITS, SHORT, SLACK
from .base import Cursor, Piece, Reader, have_numba

WINDOW = 1 << 17  # bytes; a little more than a piece's worth of any format
LARGE_WINDOW = 1 << 19  # holds the longest game of any
CHUNKS_GLANCED_AT = 1024

Decode = Callable[
    [Array, int, int, int, SimpleRules, tuple[Array, Array, Array]], tuple[int, int, int, int]
]


class GameReader(Reader):
    start = (0, 0)  # the next game's offset, and the bytes left in its chunk
    decode: Decode

    def __init__(self, path: str, size: int) -> None:
        super().__init__(path, size)
        if not have_numba():
            raise MissingPackageError(
                f"{path} is {self.format}, and reading that needs numba: "
                "install tensorweld's chess extra, or run `pip install numba`"
            )

    def find_start(self, window: bytes) -> int:
        """Where in `window` decoding can start afresh, or -1."""
        raise NotImplementedError

    def read(self, cursor: Cursor) -> Piece:
        return self.read_sifted(cursor, NO_RULES, False)

    def read_sifted(self, cursor: Cursor, rules: SimpleRules, seams: bool) -> Piece:
        offset, left = cursor
        capacity = PIECE_RECORDS + LONGEST_GAME  # the last game starts within the piece
        records, details = np.empty(capacity, RECORD), np.empty((4, capacity), np.int32)
        for limit in (WINDOW, LARGE_WINDOW):
            window = self.bytes_at(offset, limit)
            drops = np.zeros((2, len(rules.reasons)), np.int64)
            out = words(records), details, drops
            origin = offset if seams else -1
            outcome = self.decode(padded(window), len(window), left, origin, rules, out)
            status, count, used, left_after = outcome
            more_follows = offset + len(window) < self.size
            if status != SHORT or used or not more_follows:
                break
        end = offset + used
        piece = Piece(
            Positions(records[:count], self.format, details[:, :count]), (end, left_after)
        )
        piece.dropped += Counter(dict(zip(rules.reasons, drops[0].tolist(), strict=True)))
        if status == 0 and end == self.size and left_after:
            status = SHORT
        if status and not (status == SHORT and used and more_follows):
            piece.report(DataError(self.path, GAME_CAUSES[status], end))
            piece.cursor = (self._next_start(end + 1), 0)
        return piece

    def _next_start(self, offset: int) -> int:
        size = 4096  # the next game is usually near
        while offset < self.size:
            if (found := self.find_start(self.bytes_at(offset, size + SLACK))) >= 0:
                return offset + found
            offset, size = offset + size, WINDOW
        return self.size


def padded(window: bytes) -> Array:
    return np.frombuffer(window + bytes(SLACK), np.uint8)


class ViriformatReader(GameReader):
    format = "viriformat"
    header = 32  # bytes before a game's entries

    def __init__(self, path: str, size: int) -> None:
        super().__init__(path, size)
        from ..native import montyformat, viriformat

        own = viriformat if self.format == "viriformat" else montyformat
        self.decode, self._find_game = own.decode, own.find_game
        self._whole_games = viriformat.whole_games

    def seam_after(self, cursor: Cursor, seams: bool) -> Cursor | None:
        """A piece is the whole games in a window."""
        window = self.bytes_at(cursor[0], WINDOW)
        used = self._whole_games(padded(window), len(window), self.header)
        return (cursor[0] + used, 0) if used else None

    def find_start(self, window: bytes) -> int:
        return int(self._find_game(padded(window), len(window)))

    def check_end(self) -> None:
        if self.size < self.header + 4 or self.bytes_at(self.size - 4, 4) != bytes(4):
            raise DataError(self.path, GAME_CAUSES[SHORT], self.size)


class MontyformatReader(ViriformatReader):
    format = "montyformat"
    header = HEADER


class BinpackReader(GameReader):
    format = "binpack"

    def __init__(self, path: str, size: int) -> None:
        super().__init__(path, size)
        from ..native import binpack

        self.decode = binpack.decode

    def find_start(self, window: bytes) -> int:
        return window.find(b"BINP")

    def seam_after(self, cursor: Cursor, seams: bool) -> Cursor | None:
        """The start of the next chunk that ends in another stretch of the file than it begins."""
        offset = cursor[0] + cursor[1]
        with self.open() as file:
            while seams and offset < self.size:
                file.seek(offset)
                if (header := file.read(8))[:4] != b"BINP":
                    return None
                end = offset + 8 + int.from_bytes(header[4:], "little")
                if offset > cursor[0] and offset >> SEAM_BITS != end >> SEAM_BITS:
                    break
                offset = end
        return (offset, 0) if seams else None

    def check_end(self) -> None:
        offset = 0
        for _ in range(CHUNKS_GLANCED_AT):
            header = self.bytes_at(offset, 8)
            if header[:4] != b"BINP":
                return
            length = 8 + int.from_bytes(header[4:], "little")
            if (missing := offset + length - self.size) > 0:
                cause = f"the file is cut: the chunk that starts here lacks {missing:,} bytes"
                raise DataError(self.path, cause, offset)
            offset += length
