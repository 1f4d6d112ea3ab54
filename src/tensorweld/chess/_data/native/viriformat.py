"""viriformat: a marlinformat record, then a move and a score for each position, then zero."""

from __future__ import annotations

from ..bitboards import CASTLES, EN_PASSANT, ORDINARY, PROMOTES, Bitboards, Move, to_record
from ..marlin import read_marlin, read_marlin_rights
from ..records import Array
from ..rules import SimpleRules
from .compiling import fault_code, inline, kernel, load, load_record
from .games import Header, decode_games, first_game
from .moves import is_playable
from .sift import Output

HEADER = 32
KINDS = (ORDINARY, EN_PASSANT, CASTLES, PROMOTES)


@inline
def _header(data: Array, at: int) -> Header:
    board, side, clock, ply, _, result = read_marlin(load_record(data, at))
    rights, en_passant = read_marlin_rights(load_record(data, at))
    state = side, clock, ply, result, rights, en_passant
    return fault_code(to_record(board, side, 0, result)), board, state


@inline
def _move(entry: int, board: Bitboards, side: int, rights: int) -> tuple[Move, bool]:
    move = entry & 63, entry >> 6 & 63, KINDS[entry >> 14 & 3], (entry >> 12 & 3) + 1
    return move, is_playable(board, side, move)


@kernel
def decode(
    data: Array, length: int, left: int, origin: int, rules: SimpleRules, out: Output
) -> tuple[int, int, int, int]:
    return decode_games(HEADER, _header, _move, data, length, rules, out)


@kernel
def find_game(data: Array, length: int) -> int:
    return first_game(HEADER, _header, _move, data, length)


@kernel
def whole_games(data: Array, length: int, header: int) -> int:
    """How many bytes the whole games take, judging by their terminators alone."""
    used, at = 0, header
    while at + 4 <= length:
        at += 4
        if load(data, at - 4) & 0xFFFF_FFFF == 0:
            used, at = at, at + header
    return used
