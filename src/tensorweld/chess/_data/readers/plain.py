"""Stockfish plain: records of `key value` lines, each ended by the line `e`."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

import numpy as np

from ..bitboards import (
    CASTLES,
    EN_PASSANT,
    ORDINARY,
    PROMOTES,
    Bitboards,
    kings,
    move_facts,
    pack_rights,
    pawns,
    pieces_of,
)
from ..records import FACTS, PLY, Array
from . import lines
from .base import Cursor, Piece
from .lines import Fields, LineError
from .text import LineReader, integers

KEYS = ("fen", "score", "result", "ply", "move")
UNSET = dict(zip(KEYS, ("", "", "", "0", ""), strict=True))
SPOILED = "?"  # in place of a value that could not be read
DOUBTED = "!"  # then the number and text of a line that may have been meant to replace the value
_JOINED = "the line holds a second key; a line end is missing"
_WINGS = {"Q": 1, "K": 2, "q": 1 << 8, "k": 2 << 8}
_HIGHEST = np.array([1 << byte.bit_length() >> 1 for byte in range(256)])
_ANOTHER_KEY = re.compile(r"(?i)(?:fen|score|result|ply|move)\s")


class PlainReader(LineReader):
    """A key that a record leaves out keeps its last value, so the cursor carries the values."""

    format = "plain"
    start = (0, 1, False, *UNSET.values())  # after the line: the open record's keys, and the values

    def read(self, cursor: Cursor) -> Piece:
        _, first, open_keys, *carried = cursor
        all_lines, faults, end, after = self.lines_at(cursor)
        values = dict(zip(KEYS, carried, strict=True))
        given = set(str(open_keys or "").split())  # a stored position may have just True
        rows: list[Fields] = []
        numbers: list[int] = []
        fen_line, too_long = first, {number for number, _ in faults}
        for number, line in enumerate(all_lines, first):
            key, _, value = " ".join(lines.tidy(line).split()).partition(" ")
            key = key.lower()
            try:
                if key == "e" and not value:
                    if not given.issuperset(KEYS):
                        faults += _settle_doubts(values)
                    given.clear()
                    if SPOILED not in values.values():
                        rows.append(_row(values))
                        numbers.append(fen_line)
                elif key in values:
                    again, values[key] = key in given, SPOILED
                    given.add(key)
                    values[key] = _plain_value(key, value)
                    if key == "fen":
                        fen_line = number
                        if again:
                            raise LineError("a second fen before the line e", value)
                elif key and lines.BOARD_LIKE.search(line):
                    values["fen"] = SPOILED  # or the labels would go to the last position
                    raise LineError("a position needs the key fen", line)
                elif key:
                    for meant in _perhaps_meant(key, value) - given:
                        if values[meant] not in (UNSET[meant], SPOILED):
                            values[meant] = f"{DOUBTED}{number} {line[:200]}"
                elif number in too_long:
                    values |= {name: SPOILED for name in KEYS[:3] if name not in given}
            except LineError as fault:
                faults.append((number, fault))
        if end == self.size and given:
            cause = "the file is cut: its last record does not end with the line e"
            faults.append((after - 1, LineError(cause, all_lines[-1])))
        open_keys = " ".join(sorted(given)) or False
        return self.piece(rows, numbers, faults, (end, after, open_keys, *values.values()))

    def labels(
        self, fields: Sequence[Sequence[str]], boards: Bitboards, black: Array, details: Array
    ) -> tuple[Array, Array, Array]:
        details[PLY] = integers(fields[2])
        details[FACTS] |= _move_facts(fields[3], boards, black)
        details = np.vstack([details, _rights(fields[4], boards).astype(np.int32)])
        return integers(fields[0]), integers(fields[1]) + 1, details


def _row(values: dict[str, str]) -> Fields:
    for key in ("fen", "score", "result"):
        if not values[key]:
            raise LineError(f"the record has no {key}", "e")
    board, side, clock, fullmove, *rights = values["fen"].split()
    labels = values["score"], values["result"], values["ply"], values["move"]
    return board, side, clock, fullmove, *labels, " ".join(rights)


def _perhaps_meant(key: str, value: str) -> set[str]:
    """The keys that a line with an unknown one may stand for, by its spelling or by its value."""
    meant = set(_spelt_like(key[:20]))
    for known in KEYS[1:]:
        with suppress(LineError):
            if _plain_value(known, re.split(r"[\s:=]", f"{key} {value}".strip())[-1]):
                meant.add(known)
    return meant


@lru_cache(256)
def _spelt_like(key: str) -> list[str]:
    return difflib.get_close_matches(key.rstrip("0123456789.:=+-"), KEYS[1:], cutoff=0.76)


def _settle_doubts(values: dict[str, str]) -> list[tuple[int, LineError]]:
    """At a record's end, a fault for each unknown line that stood where a key is missing."""
    faults = {}
    for key, value in reversed(values.items()):
        if value.startswith(DOUBTED):
            number, _, line = value[1:].partition(" ")
            cause = f"an unknown key, in a record that has no {key} of its own"
            faults[int(number)], values[key] = LineError(cause, line), SPOILED
    return list(faults.items())


def _plain_value(key: str, value: str) -> str:
    if key == "fen":
        fen, rest = lines.split_fen(value)
        if rest and (_ANOTHER_KEY.search(rest) or lines.BOARD_LIKE.search(rest)):
            raise LineError(_JOINED, rest)
        return " ".join([*fen, *value[: len(value) - len(rest)].split()[2:4]])
    if key == "move" and " " in value and _ANOTHER_KEY.search(value):
        raise LineError(_JOINED, value)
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


@lru_cache(1024)
def _named_rights(words: str) -> tuple[int, int, int]:
    """From a FEN's castling and en-passant fields: the files named, the wings, and the square.

    White's files and wings are in the low byte, and Black's in the next.
    """
    castling, _, square = words.strip("\"'").partition(" ")
    files = sum(1 << bit for bit, letter in enumerate("ABCDEFGHabcdefgh") if letter in castling)
    wings = sum(bit for letter, bit in _WINGS.items() if letter in castling)
    named = re.match(r"([a-h])([36])", square)
    return files, wings, ord(named[1]) - ord("a") + 8 * (int(named[2]) - 1) if named else 0


def _rights(fields: Sequence[str], boards: Bitboards) -> Array:
    """K and Q stand for the outermost rook on that side of the king."""
    files, wings, square = np.array([*map(_named_rights, fields)], np.int64).reshape(-1, 3).T
    rights = np.zeros(len(fields), np.int64)
    for side in range(2):
        own = pieces_of(boards, side)
        rooks, king = ((x & own) >> 56 * side & 255 for x in (boards[1] & boards[2], kings(boards)))
        left, right, wing = rooks & (king - 1), rooks & -king, wings >> 8 * side
        held = files >> 8 * side & rooks | (wing & 1) * (left & -left)
        held |= (wing >> 1 & 1) * _HIGHEST[right]
        rights |= held * (king != 0) << 56 * side
    packed: Array = pack_rights(rights, square)
    return packed


def _move_facts(moves: Sequence[str], boards: Bitboards, black: Array) -> Array:
    """The squares and flags of UCI moves."""
    text = "".join((move or "a1a1").ljust(5) for move in moves).encode()
    letters = np.frombuffer(text, np.uint8).reshape(-1, 5).astype(np.int32)
    origin, target = (8 * (letters[:, i + 1] - ord("1")) + letters[:, i] - ord("a") for i in (0, 2))
    ours, sideways = pieces_of(boards, black), np.abs(letters[:, 2] - letters[:, 0])
    pawn, king = ((those(boards) & ours) >> origin & 1 == 1 for those in (pawns, kings))
    kinds = {
        ORDINARY: origin == target,  # the record has no move
        PROMOTES: letters[:, 4] != ord(" "),
        CASTLES: king & ((sideways > 1) | (ours >> target & 1 == 1)),
        EN_PASSANT: pawn & (sideways > 0) & (boards[0] >> target & 1 == 0),
    }
    made = np.select([letters[:, 4] == letter for letter in b"nbrq"], [1, 2, 3, 4], 0)
    kind = np.select(list(kinds.values()), list(kinds), ORDINARY)
    facts: Array = move_facts(boards, black, (origin, target, kind, made)).astype(np.int32)
    return facts
