"""One line of `FEN | score | result` text or of a `FEN [result]` book, however it was typed.

Every pattern here takes time in proportion to the line. One that is searched for must not be able
to scan the same run of characters from each place in that run.
"""

from __future__ import annotations

import csv
import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple

RESULTS = {
    **dict.fromkeys(["0", "0.0", "0-1"], 0),
    **dict.fromkeys(["0.5", ".5", "1/2", "1/2-1/2", "0.5-0.5"], 1),
    **dict.fromkeys(["1", "1.0", "1-0"], 2),
}
COMMENT_MARKS = ("#", "//", ";", "%", "--", "```")
BOARD_LIKE = re.compile(r"(?:[pnbrqkPNBRQK1-8]{1,9}/){3}")
SCORE = re.compile(r"([+-]?) ?(\d{1,9})(?:[.,]0)?", re.ASCII)
SECOND_FEN = "the line holds a second position; a line end is missing"
CLEAN_FEN = (
    r"(?P<board>[\w/]+) (?P<side>[wb]) [\w-]+ [\w-]+ (?P<clock>\d{1,4}) (?P<fullmove>\d{1,5})"
)

_CLEAN_TEXT = re.compile(CLEAN_FEN + r" ?\| ?(-?\d{1,4}) ?\| ?(1\.0|0\.5|0\.0)", re.ASCII)
_CLEAN_BOOK = re.compile(CLEAN_FEN + r"() \[(1\.0|0\.5|0\.0)\]", re.ASCII)
_LOOSE_FEN = re.compile(
    r"""["']?\s*([^\s|;,"']+)\s+([wbWB])\b
    (?:\s+(?:-|[KQkqA-Ha-h]{1,4})(?!\w) (?:\s+(?:-|[a-h][1-8])(?!\w)
        (?:\s+(\d{1,5})\s+(\d{1,5})(?![\d./-]))?
    )?)?""",
    re.VERBOSE | re.ASCII,
)
_OPERAND = re.compile(
    r"""(?:\b(?P<opcode>[A-Za-z]\w*+) [\s:=]*+)?
    (?: \[(?P<bracketed>[^\[\]]*+)\]
      | (?<!")"++(?P<quoted>[^"]++)"++
      | (?(opcode) (?P<bare>[\d.][\d./,-]*+) (?=\s*+(?:;|$)) | (?!)) )""",
    re.VERBOSE,
)
_EXPONENT_FORM = re.compile(r"[0-9](?:\.0*+)?[eE][+-][0-9]{2}")
_RESULT_OPCODE = re.compile(r"c9|res|wdl|outcome|\w*result")
_SCORE_AFTER_RESULT = re.compile(r"[\s|;,]*+(\[[^\[\]]*+\])[\s|;,]*+([+-]?\d[\d.,]*+)[\s|;]*+")
_NUMBER_FIELD = re.compile(r'(?:^|[|;,\t])[^\S\t]*+"?[+-]?\d')
# In EPD, a # in a quoted operand or after a move (`bm Qh7#;`) starts no comment.
_TRAILING_COMMENT = re.compile(r'(\s"[^"]*+"|[1-8QRBNO]#\s*+;)|(?:#|\s//).*')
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


@lru_cache(1024)
def _plain_character(character: str) -> str:
    return unicodedata.normalize("NFKC", character).translate(_TYPOGRAPHY)


def in_plain_characters(line: str) -> str:
    if line.isascii() and "\x1a" not in line:
        return line
    return "".join(map(_plain_character, line))  # normalising a run of accents is quadratic


def uncommented(text: str) -> str:
    return _TRAILING_COMMENT.sub(r"\1", text).rstrip() if "#" in text or "//" in text else text


def tidy(line: str) -> str:
    """`line` in plain characters, without comments. A line that holds no data becomes empty."""
    line = in_plain_characters(line).strip()
    if line.startswith(COMMENT_MARKS) or not line.strip('|,;:-=+" \t'):
        return ""
    return uncommented(line)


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
    if _EXPONENT_FORM.fullmatch(key):  # as NumPy saves text
        key = str(float(key))
    return key if key in RESULTS else None


def parse_result(field: str) -> str:
    if (key := result_key(field)) is None:
        raise LineError("the result must be 1.0, 0.5 or 0.0 (or 1-0, 1/2-1/2, 0-1)", field)
    return key


def parse_score(field: str) -> str:
    # 1.00 may be pawns and 1,000 a thousand, so only a single decimal zero is harmless.
    if (match := SCORE.fullmatch(field.strip("\"' \t"))) is None:
        raise LineError("the score must be a whole number of centipawns", field)
    if not -32_768 <= int(match[1] + match[2]) <= 32_767:
        raise LineError("the score must be from -32768 to 32767", field)
    return match[1] + match[2]


def split_cells(line: str, separator: str) -> list[str]:
    if '"' not in line:
        return line.split(separator)
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return []


def columns(rest: str) -> list[str]:
    """The fields after a FEN, separated by bars or as a spreadsheet separates them."""
    for separator in "|;\t,":
        if separator in rest:
            before, *fields = split_cells(rest, separator) or [""]
            if separator == "\t":  # tabs may be repeated to line the columns up
                fields = [field for field in fields if field.strip()]
            while fields and not fields[-1].strip():
                fields.pop()
            # A further column may hold a FEN, but not one that has its own score and result.
            pairs = zip(fields, fields[2:], strict=False)
            if BOARD_LIKE.search(before) or any(
                BOARD_LIKE.search(field) and result_key(later) for field, later in pairs
            ):
                raise LineError(SECOND_FEN, rest)
            if separator == "," and len(fields) > 2:
                cause = "commas could be separators or decimal marks; use |, or add a header"
                raise LineError(cause, rest)
            return fields
    return []


def score_after_result(rest: str) -> tuple[str, str] | None:
    """The score and result, if what follows a FEN is `[result] score`."""
    match = _SCORE_AFTER_RESULT.fullmatch(rest)
    return (match[2], match[1]) if match else None


def parse_text(line: str) -> Fields | None:
    """The fields of `FEN | score | result` or `FEN [result] score`, or None if there is no data."""
    if match := _CLEAN_TEXT.fullmatch(line):
        return match.groups()
    if not (line := tidy(line).lstrip("| ")):
        return None
    fen, rest = split_fen(line)
    if len(fields := score_after_result(rest) or columns(rest)) < 2:
        raise LineError("expected FEN | score | result, or a header that names the columns", line)
    return *fen, parse_score(fields[0]), parse_result(fields[1])


def parse_book(line: str) -> Fields | None:
    """The fields of a `FEN [result]` or EPD line, or None if it holds no data."""
    if match := _CLEAN_BOOK.fullmatch(line):
        return match.groups()
    if not (line := tidy(line)):
        return None
    fen, rest = split_fen(line)
    results = [(key, match) for match in _OPERAND.finditer(rest) if (key := _result_in(match))]
    if BOARD_LIKE.search(rest) and (len(results) > 1 or BOARD_LIKE.search(_OPERAND.sub("", rest))):
        raise LineError(SECOND_FEN, rest)
    if results:
        key, match = results[-1]
        if _NUMBER_FIELD.search(f"{rest[: match.start()]}|{rest[match.end() :]}"):
            raise LineError("a number beside the result; write FEN | score | result", rest)
        if len({RESULTS[key] for key, _ in results}) > 1:
            raise LineError("the line has two different results", rest)
        return *fen, "", key
    bare = re.sub(r"^[\s|;,]*(?:c[0-9]\s)?", "", rest)
    if not bare or (re.match(r'"|[A-Za-z]\w*+\s', bare) and ";" in bare):
        raise LineError('the line has no result; expected FEN [result] or c9 "result"', line)
    if len(bare.split()) > 1 and "-" not in bare:
        raise LineError("expected FEN [result], or FEN | score | result", line)
    if (key := parse_result(bare)) in ("0", "1"):
        raise LineError("a lone 0 or 1 may be a score or a move count; write [0.0] or [1.0]", line)
    return *fen, "", key


def _result_in(operand: re.Match[str]) -> str | None:
    """The result that an operand gives. The less its opcode says, the more its spelling must."""
    opcode = (operand["opcode"] or "").lower()
    key = result_key(operand["bracketed"] or operand["quoted"] or operand["bare"] or "")
    if key is None or opcode == "id":
        return None
    named, lone, dashed = _RESULT_OPCODE.fullmatch(opcode), key in ("0", "1"), "-" in key
    if operand["bare"]:
        return key if dashed or (named and not lone) else None
    after_comment_or_move = not opcode.isalpha() and not lone
    certain = named or not opcode or operand["bracketed"] or dashed or after_comment_or_move
    return key if certain else None


def is_header(line: str, at_top: bool) -> bool:
    """Whether `line` names the columns or, above all the data, is a title."""
    names = re.findall(r"[a-z]+", line.lower())
    if BOARD_LIKE.search(line) or not names:
        return False
    if "fen" not in names:
        return at_top and re.search(r"\|\s*-?\d|\[[01]", line) is None
    return at_top or not re.search(r"\d", line)
