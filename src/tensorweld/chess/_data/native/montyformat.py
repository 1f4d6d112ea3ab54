"""Monty's value binpack: a header, then a move and a score for each position, then zero."""

from __future__ import annotations

from ..bitboards import (
    CASTLES,
    EN_PASSANT,
    ORDINARY,
    PROMOTES,
    Bitboards,
    Move,
    pieces_of,
    to_record,
)
from ..bits import lowest
from ..monty import HEADER, read_monty
from ..records import Array
from ..rules import SimpleRules
from ..status import BAD_HEADER
from .compiling import fault_code, inline, kernel, load, load_record
from .games import Header, decode_games, first_game
from .moves import is_playable
from .sift import Output


@inline
def _header(data: Array, at: int) -> Header:
    sound, board, state = read_monty(
        load_record(data, at), load(data, at + 32), load(data, at + 40)
    )
    if not sound:
        return BAD_HEADER, board, state
    return fault_code(to_record(board, state[0], 0, state[3])), board, state


@inline
def _move(entry: int, board: Bitboards, side: int, rights: int) -> tuple[Move, bool]:
    """The move, and whether it can be played and is of the kind that it claims."""
    origin, target, code = entry >> 10 & 63, entry >> 4 & 63, entry & 15
    kind, rooks = PROMOTES if code >= 8 else EN_PASSANT if code == 5 else ORDINARY, 0
    agrees = code >> 2 & 1 == (pieces_of(board, side ^ 1) >> target & 1) | (code == 5)
    if code == 2 or code == 3:
        agrees = target == 56 * side + (6 if code == 2 else 2)
        below = (1 << origin) - 1
        rooks = rights & 255 << 56 * side & (~below if code == 2 else below)
        kind, target = CASTLES, lowest(rooks) & 63
    move = origin, target, kind, (code & 3) + 1
    known = code != 6 and code != 7 and (kind != CASTLES or rooks != 0)
    return move, known and agrees and is_playable(board, side, move)


@kernel
def decode(
    data: Array, length: int, left: int, origin: int, rules: SimpleRules, out: Output
) -> tuple[int, int, int, int]:
    return decode_games(HEADER, _header, _move, data, length, rules, out)


@kernel
def find_game(data: Array, length: int) -> int:
    return first_game(HEADER, _header, _move, data, length)
