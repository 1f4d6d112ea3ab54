"""Text whose columns are named by a header."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from . import lines
from .lines import BOARD_LIKE, Fields, LineError

SEPARATORS = "|;\t,:"
COMMENT_CHARACTERS = "#/;%- \t"
NO_RESULT = "0.5"  # fills the record's field; the reader marks its positions as having none
_FEN = {"fen", "epd", "position", "board"}
_SCORE = {"score", "eval", "evaluation", "cp", "centipawn"}
_RESULT = {"result", "wdl", "outcome"}
# A name with one of these words is none of the three, whatever else is in it: `eval_depth`.
_OTHER = {"id", "index", "ply", "move", "depth", "node", "time", "check", "mate", "material"}
_OTHER |= {"count", "clock", "phase", "elo", "reason", "type", "diff", "loss"}
_NOT_WHITES = {"stm", "mover", "relative", "side", "black"}
# Stricter than elsewhere, since a column may be called #moves and a cell may hold Qh7#.
_COMMENT = re.compile(r"(?<=\s)(?:# (?![|;,])|//)")
LINES_ABOVE = 50  # that are tried as the header


class Layout(NamedTuple):
    """The index of each column that is read."""

    fen: int
    score: int | None
    result: int | None

    @property
    def from_fen(self) -> tuple[int | None, ...]:
        return tuple(None if index is None else index - self.fen for index in self[1:])


USUAL_TEXT, USUAL_BOOK = Layout(0, 1, 2), Layout(0, None, 1)


class HeaderError(Exception):
    """A fault in a header. It cannot be skipped, since every line after it would be wrong."""

    def __init__(self, cause: str, line: int) -> None:
        self.cause, self.line = cause, line


class Header:
    """A line taken as column names, and the columns whose names suit each purpose best."""

    def __init__(self, line: str, separator: str) -> None:
        self.separator = separator
        names = _trimmed(_split(line, separator))
        self.names = _closed_up(names) if separator == "\t" else names
        self.words = [_words(name) for name in self.names]
        self.fen, self.score, self.result = map(self._named, (_FEN, _SCORE, _RESULT))

    @classmethod
    def of(cls, line: str) -> Header:
        """`line`, split by the separator that shows the most names."""
        line = _COMMENT.split(line, maxsplit=1)[0]
        headers = [cls(line, separator) for separator in SEPARATORS if separator in line]
        return max(headers or [cls(line, " ")], key=lambda header: header.purposes)

    def _named(self, known: set[str]) -> list[int]:
        others = _OTHER | (_FEN | _SCORE | _RESULT) - known - _FEN
        near = [i for i, words in enumerate(self.words) if words & known and not words & others]
        if known is _FEN:  # `position_score` is a score
            near = [i for i in near if not self.words[i] & (_SCORE | _RESULT)]
        return [i for i in near if self.words[i] <= known] or near

    @property
    def purposes(self) -> int:
        return bool(self.fen) + bool(self.score) + bool(self.result)

    @property
    def names_fen(self) -> bool:
        """Whether a column is called just `fen` or the like, as no part of a title is."""
        names = [_letters(self.names[index]) for index in self.fen]
        return names in (["fen"], ["epd"]) if self.separator == " " else not _FEN.isdisjoint(names)

    @property
    def is_plain(self) -> bool:
        return self.names_fen and self.purposes > 1

    def contradicts(self, layout: Layout) -> bool:
        if not self.is_plain:
            return False
        if self.separator == " " and len(self.names) > self.purposes:  # names may have spaces
            return bool(self.result) and self.result < self.score
        named = zip((self.score, self.result), layout.from_fen, strict=True)
        return any(
            bool(found) if at is None else self.fen[0] + at not in found for found, at in named
        )

    def speaks_against(self, layout: Layout) -> bool:
        """Whether a name rules out a column that `layout` reads. An unknown name does not."""
        if not self.fen or self.separator == " ":
            return False
        for found, at in zip((self.score, self.result), layout.from_fen, strict=True):
            if at is not None and 0 <= (index := self.fen[0] + at) < len(self.names):
                words = self.words[index]
                if _not_whites(words) or (index not in found and (found or words & _OTHER)):
                    return True
        return False


class Table:
    """Reads the lines under a header."""

    def __init__(
        self, names: list[str], number: int, separator: str, layout: Layout, notes: list[str]
    ) -> None:
        self.names, self.number, self.separator, self.layout = names, number, separator, layout
        self.notes = notes  # of what the names did not settle
        self._clean = self._clean_pattern()
        # Columns in the usual order need no header, so all that reads without one reads with it.
        self._by_place: Callable[[str], Fields | None] | None = None
        if not any(self.names[: layout.fen]):
            parsers = {USUAL_TEXT.from_fen: lines.parse_text, USUAL_BOOK.from_fen: lines.parse_book}
            self._by_place = parsers.get(layout.from_fen)

    def _clean_pattern(self) -> re.Pattern[str]:
        """Matches the lines that a program writes, which need no tidying."""
        fen, score, result = self.layout
        cells = [rf'[^"#{self.separator}]*+'] * len(self.names)
        cells[0] = r"[\w.]*+"
        cells[fen], missing = lines.CLEAN_FEN, ""
        for index, name, pattern in (
            (score, "score", r"[+-]?\d{1,4}"),
            (result, "result", r"1\.0|0\.5|0\.0|1-0|0-1|1/2-1/2|[01]"),
        ):
            if index is None:
                missing = f"(?P<{name}>)"
            else:
                cells[index] = f"(?P<{name}>{pattern})"
        between = " " if self.separator == " " else f" ?+{re.escape(self.separator)} ?+"
        return re.compile(between.join(cells) + missing, re.ASCII)

    def parse(self, line: str) -> Fields | None:
        """The fields of a line, or None if it holds no data."""
        if match := self._clean.fullmatch(line):
            fields = match.group("board", "side", "clock", "fullmove", "score")
            return *fields, match["result"] or NO_RESULT
        plain = lines.in_plain_characters(line)
        starts_empty = self.layout.fen > 0 and plain.startswith(";") and BOARD_LIKE.search(plain)
        if not (lines.tidy(plain) or (starts_empty and self.separator == ";")):
            return None
        try:
            return self._by_name(plain)
        except LineError:
            with suppress(LineError):
                if self._by_place and (row := self._by_place(line)):
                    return row
            raise

    def _by_name(self, line: str) -> Fields:
        cells, (at_fen, at_score, at_result) = _cells(line, self.separator, self.names), self.layout
        # Where only unread columns are absent, those before them cannot have shifted unnoticed.
        read = [index for index in self.layout if index is not None]
        least = len(read) if max(read) < len(read) else len(self.names)
        if not least <= len(cells) <= len(self.names):
            cause = f"the header on line {self.number} has {len(self.names)} columns"
            hint = "; quote numbers that have commas" * (self.separator == ",")
            hint *= len(cells) > len(self.names)
            raise LineError(f"{cause}, but this line has {len(cells)}{hint}", line)
        for index in read:
            cells[index] = lines.uncommented(cells[index]) or cells[index]
        fen, rest = lines.split_fen(cells[at_fen])
        if BOARD_LIKE.search(rest):
            raise LineError(lines.SECOND_FEN, line)
        score = "" if at_score is None else lines.parse_score(cells[at_score])
        return *fen, score, NO_RESULT if at_result is None else lines.parse_result(cells[at_result])


def find_table(head: Sequence[str]) -> Table | None:
    """The table that the first lines of a file begin, if they have a header."""
    if BOARD_LIKE.match(head[0]):
        return None
    plain = [lines.in_plain_characters(line) for line in head]
    boards = [index for index, line in enumerate(plain) if BOARD_LIKE.search(line)]
    # A semicolon starts a comment, unless it starts every row because the first column is empty.
    data = [index for index in boards if not plain[index].lstrip().startswith(lines.COMMENT_MARKS)]
    if not (data := data or [index for index in boards if plain[index].startswith(";")]):
        return None
    rows = [plain[index] for index in data]
    above = [(index + 1, line) for index, line in enumerate(plain[: data[0]]) if line.strip()]
    # The nearest line comes first, and comments come last.
    for number, line in sorted(
        above[-LINES_ABOVE:], key=lambda pair: (not lines.tidy(pair[1]), -pair[0])
    ):
        for spelling in dict.fromkeys([line, line.lstrip(COMMENT_CHARACTERS)]):
            header = Header.of(spelling)
            if header.purposes and (found := _fit(header, rows, bool(lines.tidy(line)))):
                separator, fens = found
                cells = [_cells(row, separator, header.names) for row in rows]
                layout, notes = _layout(header, number, fens, cells)
                return Table(header.names, number, separator, layout, notes)
    return None


def _fit(header: Header, rows: Sequence[str], live: bool) -> tuple[str, list[int]] | None:
    """The rows' separator and the columns that may be the FEN's, unless `header` is a title."""
    vague = header.purposes == 1 and (
        len(header.names) < 3 or (header.fen and not header.names_fen)
    )
    if (vague or header.separator == " ") and not header.is_plain:
        return None
    rows = [_COMMENT.split(row, maxsplit=1)[0] for row in rows[:5]]  # the first may be damaged
    for row in rows:
        present = (mark for mark in header.separator.strip(" ") + SEPARATORS if mark in row)
        separator = next(present, " ")
        cells = _cells(row, separator, header.names)
        boards = [index for index, cell in enumerate(cells) if BOARD_LIKE.search(cell)]
        boards = [index for index in boards if index in (header.fen or boards)]
        alike = separator == header.separator
        if (
            len(cells if alike else _trimmed(cells)) == len(header.names)
            and boards
            and not {*boards} & {*header.score, *header.result}
            and ((alike and header.purposes > 1) or (live and (alike or header.is_plain)))
        ):
            return separator, boards
    if live and header.is_plain and header.separator != " " and header.separator in rows[0]:
        return header.separator, header.fen
    return None


def _layout(
    header: Header, number: int, fens: list[int], rows: Sequence[list[str]]
) -> tuple[Layout, list[str]]:
    """The columns to read, and a note for each choice that a name did not settle."""
    names, scores, results = header.names, header.score, header.result
    first, last = fens[0], len(names) - 1

    def may_be(purpose: set[str], index: int) -> bool:
        """Whether neither a column's name nor its first values speak against it."""
        if header.words[index] & _OTHER and not header.words[index] & purpose:
            return False
        values = [lines.uncommented(cells[index]) for cells in rows if index < len(cells)]
        if purpose is _SCORE:
            return 2 * sum(bool(lines.SCORE.fullmatch(value)) for value in values) > len(values)
        keys = [key for value in values if (key := lines.result_key(value))]
        return len(keys) > 0.9 * len(values) and not {*keys} <= {"0", "1"}  # those may be flags

    # The usual order, which needs no header, settles what the names leave open.
    if not any(names[:first]) and last > first + 1:
        as_score = first + 1 in scores or (not scores and may_be(_SCORE, first + 1))
        if as_score and (first + 2 in results or (not results and may_be(_RESULT, first + 2))):
            fens, scores, results = [first], [first + 1], [first + 2]
    elif last == first + 1 and not results and may_be(_RESULT, last):
        scores, results = [], [last]  # a game's result is often called its score
    if not scores and not results:
        raise HeaderError("the header names no column score, eval, result or wdl", number)
    for found, purpose in ((fens, "FEN"), (scores, "score"), (results, "result")):
        if len(found) > 1:
            both = " and ".join(repr(names[index]) for index in found[:2])
            raise HeaderError(f"either of {both} could be the {purpose}; rename one", number)
        words = header.words[found[0]] if found and purpose != "FEN" else set()
        if _not_whites(words):
            cause = f"the {purpose} must be White's, but its column is called {names[found[0]]!r}"
            raise HeaderError(cause, number)
    chosen = ((scores, header.score, "score"), (results, header.result, "result"))
    notes = [
        f"the column {names[found[0]]!r} is read as the {purpose}; name it {purpose} if it is"
        for found, named, purpose in chosen
        if found and found[0] not in named
    ]
    if not scores:
        unread = (i for i, name in enumerate(names) if name and i not in (*fens, *results))
        if (index := next((i for i in unread if may_be(_SCORE, i)), None)) is not None:
            notes.append(f"no scores are read; if {names[index]!r} holds them, name it score")
    return Layout(fens[0], scores[0] if scores else None, results[0] if results else None), notes


def _not_whites(words: set[str]) -> bool:
    return bool(words & _NOT_WHITES) and "white" not in words


def _cells(line: str, separator: str, names: Sequence[str]) -> list[str]:
    """The cells of a row. Only if they are too many is a `#` taken to start a comment."""
    width = len(names)
    cells = _split(line, separator)
    if len(_trimmed(cells)) > width:
        cells = _split(lines.uncommented(line), separator)
    if len(_trimmed(cells)) > width and separator == "\t":
        cells = _closed_up(cells)
    return cells[:width] + _trimmed(cells[width:])


def _split(line: str, separator: str) -> list[str]:
    if separator != " ":
        return [cell.strip() for cell in lines.split_cells(line, separator)]
    if (board := BOARD_LIKE.search(line)) is None:
        return line.split()
    *before, start = line[: board.end()].split()
    rest = line[board.end() - len(start) :]
    with suppress(LineError):
        after = lines.split_fen(rest)[1]
        return [*before, rest[: len(rest) - len(after)], *after.split()]
    return line.split()


def _closed_up(cells: list[str]) -> list[str]:
    """Tabs may be repeated to line the columns up."""
    return cells[:1] + [cell for cell in cells[1:] if cell]


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max((index + 1 for index, cell in enumerate(cells) if cell), default=0)]


def _letters(name: str) -> str:
    return "".join(re.findall(r"[a-z]+", name.lower()))


def _words(name: str) -> set[str]:
    """`Game_Results` and `gameResult` both give game and result."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name).lower()
    return {re.sub(r"(?<!s)s$", "", word) for word in re.findall(r"[a-z]+", spaced)}
