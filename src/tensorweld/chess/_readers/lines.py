"""One line of `FEN | score | result` text or of a `FEN [result]` book, however it was typed."""

from __future__ import annotations

import csv
import re
import unicodedata
from typing import NamedTuple

RESULTS = {
    **dict.fromkeys(["0", "0.0", "0-1"], 0),
    **dict.fromkeys(["0.5", ".5", "1/2", "1/2-1/2", "0.5-0.5"], 1),
    **dict.fromkeys(["1", "1.0", "1-0"], 2),
}
COMMENT_MARKS = ("#", "//", ";", "%", "--", "```")
BOARD_LIKE = re.compile(r"(?:[pnbrqkPNBRQK1-8]{1,9}/){3}")

_FEN = r"([\w/]+) ([wb]) [\w-]+ [\w-]+ (\d{1,4}) (\d{1,5})"
_CLEAN_TEXT = re.compile(_FEN + r" ?\| ?(-?\d{1,4}) ?\| ?(1\.0|0\.5|0\.0)", re.ASCII)
_CLEAN_BOOK = re.compile(_FEN + r"() \[(1\.0|0\.5|0\.0)\]", re.ASCII)
_LOOSE_FEN = re.compile(
    r"""["']?\s*([^\s|;,"']+)\s+([wbWB])\b
    (?:\s+(?:-|[KQkqA-Ha-h]{1,4})(?!\w) (?:\s+(?:-|[a-h][1-8])(?!\w)
        (?:\s+(\d{1,5})\s+(\d{1,5})(?![\d./-]))?
    )?)?""",
    re.VERBOSE | re.ASCII,
)
_ENCLOSED = re.compile(r'\[([^\]]*)\]|"+([^"]+)"+')
_NUMBER_FIELD = re.compile(r'(?:^|[|;,\t])\s*"?[+-]?\d')
# In EPD, a # in a quoted operand or after a move (`bm Qh7#;`) starts no comment.
_TRAILING_COMMENT = re.compile(r'(\s"[^"]*"|[1-8QRBNO]#\s*;)|\s*(?:#|\s//).*')
_TYPOGRAPHY = str.maketrans("−–—‐⁄“”", '----/""', "\ufeff\u200b\x1a")

Fields = tuple[str, ...]  # board, side, halfmove clock, move number, score, result


class Fen(NamedTuple):
    board: str
    side: str
    clock: str
    fullmove: str


class LineError(Exception):
    """A cause to count, and the text that shows it."""

    def __init__(self, cause: str, found: str) -> None:
        self.cause, self.found = cause, found.strip()

    def __str__(self) -> str:
        shown = self.found if len(self.found) <= 100 else self.found[:100] + "…"
        return f"{self.cause}; found {shown!r}"


def tidy(line: str) -> str:
    """`line` in plain characters, without comments. A line that holds no data becomes empty."""
    if not line.isascii() or "\x1a" in line:
        line = unicodedata.normalize("NFKC", line).translate(_TYPOGRAPHY)
    line = line.strip()
    if line.startswith(COMMENT_MARKS) or not line.strip('|,;-=+" \t'):
        return ""
    return _TRAILING_COMMENT.sub(r"\1", line)


def split_fen(line: str) -> tuple[Fen, str]:
    """The FEN that `line` starts with, and the rest of the line."""
    if (match := _LOOSE_FEN.match(line)) is None:
        raise LineError("expected a FEN: a board, then w or b for the side to move", line)
    board, side, clock, fullmove = match.groups("0")
    rest = line[match.end() :]
    if line[0] in "\"'" and rest.lstrip().startswith(line[0]):
        rest = rest.lstrip()[1:]
    return Fen(board, side.lower(), clock, fullmove), rest


def result_key(field: str) -> str | None:
    """The key of `RESULTS` that `field` spells, if any."""
    key = "".join(field.split()).strip("\"';").replace(",", ".")
    if key.startswith("[") and key.endswith("]"):
        key = key[1:-1]
    key = re.sub(r"^([01]?\.[05])0+$", r"\1", key)
    return key if key in RESULTS else None


def _result(field: str) -> str:
    if (key := result_key(field)) is None:
        raise LineError("the result must be 1.0, 0.5 or 0.0 (or 1-0, 1/2-1/2, 0-1)", field)
    return key


def parse_score(field: str) -> str:
    # 1.00 may be pawns and 1,000 a thousand, so only a single decimal zero is harmless.
    match = re.fullmatch(r"([+-]?) ?(\d{1,9})(?:[.,]0)?", field.strip("\"' \t"), re.ASCII)
    if match is None:
        raise LineError("the score must be a whole number of centipawns", field)
    if not -32_768 <= int(match[1] + match[2]) <= 32_767:
        raise LineError("the score must be from -32768 to 32767", field)
    return match[1] + match[2]


def columns(rest: str) -> list[str]:
    """The fields after a FEN, separated by bars or as a spreadsheet separates them."""
    for separator in "|;\t,":
        if separator in rest:
            try:
                fields = next(csv.reader([rest], delimiter=separator, skipinitialspace=True))[1:]
            except csv.Error:
                return []
            if separator == "\t":  # tabs may be repeated to line the columns up
                fields = [field for field in fields if field.strip()]
            while fields and not fields[-1].strip():
                fields.pop()
            if separator == "," and len(fields) > 2:
                raise LineError("commas could be separators or decimal marks; use |", rest)
            return fields
    return []


def parse_text(line: str) -> Fields | None:
    """The fields of a `FEN | score | result` line, or None if it holds no data."""
    if match := _CLEAN_TEXT.fullmatch(line):
        return match.groups()
    if not (line := tidy(line).lstrip("| ")):
        return None
    fen, rest = split_fen(line)
    if len(fields := columns(rest)) < 2:
        raise LineError("expected FEN | score | result", line)
    return *fen, parse_score(fields[0]), _result(fields[1])


def parse_book(line: str) -> Fields | None:
    """The fields of a `FEN [result]` or EPD line, or None if it holds no data."""
    if match := _CLEAN_BOOK.fullmatch(line):
        return match.groups()
    if not (line := tidy(line)):
        return None
    fen, rest = split_fen(line)
    enclosed = [(result_key(m[1] or m[2] or ""), m) for m in _ENCLOSED.finditer(rest)]
    if results := [(key, match) for key, match in enclosed if key]:
        key, match = results[-1]
        if _NUMBER_FIELD.search(f"{rest[: match.start()]}|{rest[match.end() :]}"):
            raise LineError("a number beside the result; write FEN | score | result", rest)
        if len({RESULTS[key] for key, _ in results}) > 1:
            raise LineError("the line has two different results", rest)
        return *fen, "", key
    bare = re.sub(r"^[\s|;,]*(?:c[0-9]\s)?", "", rest)
    if not bare:
        raise LineError("the line has no result; expected FEN [result]", line)
    if len(bare.split()) > 1 and "-" not in bare:
        raise LineError("expected FEN [result], or FEN | score | result", line)
    if (key := _result(bare)) in ("0", "1"):
        raise LineError("a lone 0 or 1 may be a score or a move count; write [0.0] or [1.0]", line)
    return *fen, "", key


def is_header(line: str, at_top: bool) -> bool:
    """Whether `line` names the columns or, above all the data, is a title."""
    names = re.findall(r"[a-z]+", line.lower())
    if BOARD_LIKE.search(line) or not names:
        return False
    if "fen" not in names:
        return at_top and re.search(r"\|\s*-?\d|\[[01]", line) is None
    return at_top or not re.search(r"\d", line)


def swaps_columns(header: str) -> bool:
    """Whether `header` puts the result before the score."""
    result = re.search(r"result|wdl|outcome", header, re.IGNORECASE)
    score = re.search(r"score|eval|\bcp\b", header, re.IGNORECASE)
    return bool(result and score and result.start() < score.start() and "fen" in header.lower())
