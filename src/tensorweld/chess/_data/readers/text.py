"""The text formats: `FEN | score | result`, `FEN [result]` books, and tables with a header."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from ..._errors import DataError
from ..bitboards import Bitboards, to_record, turned_labels
from ..fen import BAD_PLACEMENT, parse_placements
from ..positions import Positions, PositionsWithoutResults, details_of
from ..records import Array, from_columns
from ..validity import CAUSES, fault_codes
from . import lines, tables
from .base import Cursor, Piece, Reader
from .lines import RESULTS, Fields, LineError
from .packed import HEAD

WINDOW = 1 << 19  # bytes; where pieces end is part of a stream's stored position
LONGEST_LINE = 100_000  # characters; it fits a window in every encoding
TOO_LONG = f"the line is longer than {LONGEST_LINE:,} characters"
_COLUMNS_CHANGE = "this header has other columns than the lines above; keep such files apart"

Faults = list[tuple[int, LineError]]


def split_lines(text: str) -> list[str]:
    if "\r" in text:
        text = re.sub(r"\r(?<!\r\r)\r*+\n", "\n", text).replace("\r", "\n")
    return text.removesuffix("\n").split("\n")


def first_lines(head: bytes) -> list[str]:
    # Only comments and titles can hold anything but ASCII, so their encoding does not matter.
    return split_lines(head.decode(json.detect_encoding(head), "replace"))[:2000]


class LineReader(Reader):
    start: ClassVar[Cursor] = (0, 1)  # the offset and number of the next line

    def __init__(self, path: str, size: int) -> None:
        super().__init__(path, size)
        head = self.bytes_at(0, 4)
        self.encoding = json.detect_encoding(head)
        self._mark = head[: len("".encode(self.encoding))]  # tells a window's byte order
        self._width = len(" ".encode(self.encoding)) - len(self._mark)

    def _decode(self, data: bytes) -> str:
        return (self._mark + data).decode(self.encoding, "replace")

    def character_before(self, offset: int) -> str:
        return self._decode(self.bytes_at(max(offset - self._width, 0), self._width))

    def lines_at(self, cursor: Cursor) -> tuple[list[str], Faults, int, int]:
        """The lines at `cursor`, the faults of those too long, and the next offset and number.

        A line that is too long is left empty, and may take several calls to get past.
        """
        offset, first, width = cursor[0], cursor[1], self._width
        data, unended = self.bytes_at(offset, WINDOW), False
        if offset + len(data) < self.size:
            units = np.frombuffer(data, f"u{width}")
            for ending in b"\n\r":
                either_order = (units == ending) | (units == ending << 8 * (width - 1))
                if len(found := np.flatnonzero(either_order)):
                    data = data[: width * (int(found[-1]) + 1)]
                    break
            else:
                unended = True
        all_lines, faults = split_lines(self._decode(data)), []
        if offset and self.character_before(offset) not in ("\n", "\r"):
            all_lines[0] = ""
        if unended or max(map(len, all_lines)) > LONGEST_LINE:
            for index, line in enumerate(all_lines):
                if len(line) > LONGEST_LINE or (unended and line):
                    faults.append((first + index, LineError(TOO_LONG, line)))
                    all_lines[index] = ""
        return all_lines, faults, offset + len(data), first + len(all_lines) - unended

    def positions(
        self, rows: Sequence[Fields], numbers: Sequence[int], faults: Faults
    ) -> tuple[Positions, Array]:
        """Positions for `rows`, and a mask of the possible ones. The rest join `faults`."""
        fields = list(zip(*rows, strict=True)) or [()] * 9
        boards, malformed = parse_placements(fields[0])
        black = np.array([side == "b" for side in fields[1]], np.int64)
        counters = details_of(black, integers(fields[2]), integers(fields[3]))
        score, result, details = self.labels(fields[4:], boards, black, counters)
        records = from_columns(to_record(boards, black, score, result))
        codes = fault_codes(records)
        sound = ~malformed & (codes == 0)
        for index in np.flatnonzero(~sound).tolist():
            cause = BAD_PLACEMENT if malformed[index] else CAUSES[codes[index]]
            faults.append((numbers[index], LineError(cause, fields[0][index])))
        kind = Positions if self.has_results else PositionsWithoutResults
        return kind(records, self.format, details), sound

    def labels(
        self, fields: Sequence[Sequence[str]], boards: Bitboards, black: Array, details: Array
    ) -> tuple[Array, Array, Array]:
        """The mover's score and result and the whole details, from the fields after the FEN."""
        result = np.array([RESULTS[key] for key in fields[1]], np.int64)
        return *turned_labels(black, integers(fields[0]), result), details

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


def table_in(path: object, head: Sequence[str]) -> tables.Table | None:
    try:
        return tables.find_table(head)
    except tables.HeaderError as error:
        raise DataError(path, error.cause, line=error.line) from None


class TextReader(LineReader):
    format = "text"
    usual = tables.USUAL_TEXT
    parse = staticmethod(lines.parse_text)

    def __init__(self, path: str, size: int) -> None:
        super().__init__(path, size)
        self.table = table = table_in(path, first_lines(self.bytes_at(0, HEAD)))
        if table is None:
            return
        missing = "score" if self.usual.score is not None else "result"
        if getattr(table.layout, missing) is None:
            cause = f"the format {self.format} needs a column named {missing}"
            raise DataError(path, cause, line=table.number)
        self.has_results = table.layout.result is not None
        for note in table.notes:
            warnings.warn(f"{path}, line {table.number}: {note}", stacklevel=2)

    def read(self, cursor: Cursor) -> Piece:
        offset, first = cursor
        all_lines, faults, end, after = self.lines_at(cursor)
        rows: list[Fields] = []
        numbers: list[int] = []
        parse, top = (self.table.parse, self.table.number) if self.table else (self.parse, 0)
        skipped = max(top + 1 - first, 0)
        for number, line in enumerate(all_lines[skipped:], first + skipped):
            try:
                if row := parse(line):
                    rows.append(row)
                    numbers.append(number)
                elif (offset or rows) and "fen" in line.lower():
                    self._check_comment(line, number)
            except LineError as fault:
                if not self._is_header(line, number, offset == 0 and not rows and not faults):
                    faults.append((number, fault))
        if end == self.size and self.character_before(end) in ("0", "1") and _looks_cut(rows):
            cause = "the file looks cut inside its last result; end the line if it is whole"
            faults.append((numbers.pop(), LineError(cause, rows.pop()[-1])))
        return self.piece(rows, numbers, faults, (end, after))

    def _is_header(self, line: str, number: int, at_top: bool) -> bool:
        """Whether `line` is a title, or names the columns again, as in files that were joined."""
        if lines.BOARD_LIKE.search(line):
            return False
        header = tables.Header.of(lines.in_plain_characters(line))
        if self.table and header.names == self.table.names:
            return True
        skippable = lines.is_header(line, at_top)
        doubted = skippable and not at_top and header.speaks_against(self._layout)
        # Not a fault to skip: every line would be wrong.
        if doubted or header.contradicts(self._layout):
            cause = "the header does not fit the rows below it" if at_top else _COLUMNS_CHANGE
            raise DataError(self.path, cause, line=number)
        return skippable

    def _check_comment(self, line: str, number: int) -> None:
        """A header may be written as a comment, also in a file that was joined to another."""
        header = tables.Header.of(lines.in_plain_characters(line).lstrip(tables.COMMENT_CHARACTERS))
        repeated = self.table is not None and header.names == self.table.names
        if header.is_plain and not repeated and header.speaks_against(self._layout):
            raise DataError(self.path, _COLUMNS_CHANGE, line=number)

    @property
    def _layout(self) -> tables.Layout:
        return self.table.layout if self.table else self.usual


def _looks_cut(rows: Sequence[Fields]) -> bool:
    """Cut after its first character, a draw would read as a loss or a win."""
    earlier = {row[-1] for row in rows[:-1]}
    spelled_out = bool(earlier - {"0.5", "1/2"}) and not earlier & {"0", "1"}
    return spelled_out and rows[-1][-1] in ("0", "1")


class BookReader(TextReader):
    format = "book"
    usual = tables.USUAL_BOOK
    parse = staticmethod(lines.parse_book)
