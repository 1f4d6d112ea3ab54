"""The text formats: `FEN | score | result`, `FEN [result]` books and Stockfish plain."""

from __future__ import annotations

import codecs
import re
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from .._errors import DataError
from .._fen import BAD_PLACEMENT, parse_placements
from .._positions import CAPTURE, CASTLING, FACTS, PLY, PROMOTION, Positions, details_of
from .._records import EMPTY, KING, PAWN, THEIRS, Array, from_boards, turn, turn_labels
from .._validity import CAUSES, fault_codes
from . import lines
from .base import Cursor, Piece, Reader
from .lines import RESULTS, Fields, LineError

WINDOW = 1 << 19
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)

Faults = list[tuple[int, LineError]]


def encoding_of(head: bytes) -> str:
    """An encoding that fixes the byte order, so that decoding can start at any line."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    for zeros, encoding in ((head[1:16:2], "utf-16-le"), (head[0:16:2], "utf-16-be")):
        if zeros == bytes(8):
            return encoding
    return "utf-8"


def split_lines(text: str) -> list[str]:
    if "\r" in text:
        text = re.sub(r"\r*\n|\r", "\n", text)
    return text.removesuffix("\n").split("\n")


class LineReader(Reader):
    start: ClassVar[Cursor] = (0, 1)  # the offset and number of the next line

    def __init__(self, path: str, size: int) -> None:
        super().__init__(path, size)
        self.encoding = encoding_of(self.bytes_at(0, 16))

    def text_at(self, offset: int) -> tuple[str, int]:
        """Whole lines from `offset`, and the offset after them."""
        data = self.bytes_at(offset, WINDOW)
        if offset + len(data) < self.size:
            endings = [ending.encode(self.encoding) for ending in "\n\r"]
            width = len(endings[0])
            units = np.frombuffer(data, f"u{width}")
            for ending in endings:
                if len(found := np.flatnonzero(units == np.frombuffer(ending, units.dtype))):
                    data = data[: width * (int(found[-1]) + 1)]
                    break
        # Only comments and titles can hold anything but ASCII, so their encoding does not matter.
        return data.decode(self.encoding, "replace"), offset + len(data)

    def positions(
        self, rows: Sequence[Fields], numbers: Sequence[int], faults: Faults
    ) -> tuple[Positions, Array]:
        """Positions for `rows`, and a mask of the possible ones. The rest join `faults`."""
        fields = list(zip(*rows, strict=True)) or [()] * 8
        boards, malformed = parse_placements(fields[0])
        black = np.array([side == "b" for side in fields[1]], bool)
        boards = turn(boards, black)
        details = details_of(black, integers(fields[2]), integers(fields[3]))
        score, result = self.labels(fields[4:], boards, black, details)
        records = from_boards(boards, score, result)
        codes = fault_codes(records)
        sound = ~malformed & (codes == 0)
        for index in np.flatnonzero(~sound).tolist():
            cause = BAD_PLACEMENT if malformed[index] else CAUSES[codes[index]]
            faults.append((numbers[index], LineError(cause, fields[0][index])))
        return Positions(records, self.format, details), sound

    def labels(
        self, fields: Sequence[Sequence[str]], boards: Array, black: Array, details: Array
    ) -> tuple[Array, Array]:
        """The mover's score and result, from the fields after the FEN."""
        result = np.array([RESULTS[key] for key in fields[1]], np.int16)
        return turn_labels(integers(fields[0]), result, black)

    def piece(
        self, rows: Sequence[Fields], numbers: Sequence[int], faults: Faults, cursor: Cursor
    ) -> Piece:
        positions, sound = self.positions(rows, numbers, faults)
        piece = Piece(positions if sound.all() else positions[sound], cursor)
        for number, fault in sorted(faults, key=lambda numbered: numbered[0]):
            piece.report(DataError(self.path, str(fault), line=number), fault.cause)
        return piece


def integers(fields: Sequence[str]) -> Array:
    return np.array([int(field or 0) for field in fields], np.int32)


class TextReader(LineReader):
    format = "text"
    parse = staticmethod(lines.parse_text)

    def read(self, cursor: Cursor) -> Piece:
        offset, first = cursor
        text, end = self.text_at(offset)
        rows: list[Fields] = []
        numbers: list[int] = []
        faults: Faults = []
        parse, all_lines = self.parse, split_lines(text)
        for number, line in enumerate(all_lines, first):
            try:
                if row := parse(line):
                    rows.append(row)
                    numbers.append(number)
            except LineError as fault:
                if not lines.is_header(line, at_top=offset == 0 and not rows and not faults):
                    faults.append((number, fault))
                elif lines.swaps_columns(line):  # not a fault to skip: every line would be wrong
                    cause = "the header puts the result before the score; swap those columns"
                    raise DataError(self.path, cause, line=number) from None
        if end == self.size and text.endswith(("0", "1")) and _looks_cut(rows):
            cause = "the file looks cut inside its last result; end the line if it is whole"
            faults.append((numbers.pop(), LineError(cause, rows.pop()[-1])))
        return self.piece(rows, numbers, faults, (end, first + len(all_lines)))


def _looks_cut(rows: Sequence[Fields]) -> bool:
    """Cut after its first character, a draw would read as a loss or a win."""
    earlier = {row[-1] for row in rows[:-1]}
    spelled_out = bool(earlier - {"0.5", "1/2"}) and not earlier & {"0", "1"}
    return spelled_out and rows[-1][-1] in ("0", "1")


class BookReader(TextReader):
    format = "book"
    parse = staticmethod(lines.parse_book)


class PlainReader(LineReader):
    """A key that a record leaves out keeps its last value, so the cursor carries the values."""

    format = "plain"
    KEYS = ("fen", "score", "result", "ply", "move")
    SPOILED = "?"  # in place of a value that could not be read
    start = (0, 1, False, "", "", "", "0", "")  # then whether a record is open, and KEYS' values

    def read(self, cursor: Cursor) -> Piece:
        offset, first, is_open, *carried = cursor
        text, end = self.text_at(offset)
        values = dict(zip(self.KEYS, carried, strict=True))
        rows: list[Fields] = []
        numbers: list[int] = []
        faults: Faults = []
        all_lines, fen_line = split_lines(text), first
        for number, line in enumerate(all_lines, first):
            key, _, value = " ".join(lines.tidy(line).split()).partition(" ")
            key = key.lower()
            try:
                if key == "e" and not value:
                    is_open = False
                    if self.SPOILED not in values.values():
                        rows.append(self._row(values))
                        numbers.append(fen_line)
                elif key in values:
                    values[key] = self.SPOILED
                    values[key] = _plain_value(key, value)
                    if key == "fen":
                        was_open, is_open, fen_line = is_open == "fen", "fen", number
                        if was_open:
                            raise LineError("a second fen before the line e", value)
                    is_open = is_open or True
                elif lines.BOARD_LIKE.search(line) and key:
                    values["fen"] = self.SPOILED  # or the labels would go to the last position
                    raise LineError("a position needs the key fen", line)
            except LineError as fault:
                faults.append((number, fault))
        after = first + len(all_lines)
        if end == self.size and is_open:
            cause = "the file is cut: its last record does not end with the line e"
            faults.append((after - 1, LineError(cause, all_lines[-1])))
        return self.piece(rows, numbers, faults, (end, after, is_open, *values.values()))

    def _row(self, values: dict[str, str]) -> Fields:
        for key in ("fen", "score", "result"):
            if not values[key]:
                raise LineError(f"the record has no {key}", "e")
        return *values["fen"].split(), *(values[key] for key in self.KEYS[1:])

    def labels(
        self, fields: Sequence[Sequence[str]], boards: Array, black: Array, details: Array
    ) -> tuple[Array, Array]:
        details[PLY] = integers(fields[2])
        details[FACTS] |= _move_facts(fields[3], boards, black)
        return integers(fields[0]), integers(fields[1]) + 1


def _plain_value(key: str, value: str) -> str:
    if key == "fen":
        return " ".join(lines.split_fen(value)[0])
    if key == "score":
        return lines.parse_score(value)
    if key == "move":
        return value.lower() if re.fullmatch(r"(?ia)([a-h][1-8]){2}[nbrq]?", value) else ""
    if key == "result":
        if not (match := re.fullmatch(r"([+-]?[01])(?:[.,]0+)?", value)):
            raise LineError("the result must be 1, 0 or -1, for the side to move", value)
        return match[1]
    if not re.fullmatch(r"-?[0-9]{1,6}", value):
        raise LineError("the ply must be a whole number", value)
    return value


def _move_facts(moves: Sequence[str], boards: Array, black: Array) -> Array:
    """The squares and flags of UCI moves, on boards that face the mover."""
    text = "".join((move or "a1a1").ljust(5) for move in moves).encode()
    letters = np.frombuffer(text, np.uint8).reshape(-1, 5).astype(np.int32)
    origin, target = (8 * (letters[:, i + 1] - ord("1")) + letters[:, i] - ord("a") for i in (0, 2))
    rows = np.arange(len(boards))
    mover, victim = boards[rows, origin ^ 56 * black], boards[rows, target ^ 56 * black]
    sideways = np.abs(letters[:, 2] - letters[:, 0])
    takes = (victim >= THEIRS) | (mover == PAWN) & (sideways > 0)
    castles = (mover == KING) & ((sideways > 1) | (victim != EMPTY) & (victim < THEIRS))
    flags = CAPTURE * takes | CASTLING * castles | PROMOTION * (letters[:, 4] != ord(" "))
    facts: Array = (origin | target << 6 | flags * (origin != target)).astype(np.int32)
    return facts
