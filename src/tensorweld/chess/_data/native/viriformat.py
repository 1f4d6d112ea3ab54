"""viriformat: a marlinformat record, then a move and a score for each position, then zero."""

from __future__ import annotations

from ..bitboards import (
    CASTLES,
    EN_PASSANT,
    ORDINARY,
    PROMOTES,
    Move,
    pack_rights,
    to_record,
    turned_labels,
)
from ..bits import signed16
from ..marlin import read_marlin, read_marlin_rights
from ..records import OPENS_GAME, PIECE_RECORDS, Array
from ..rules import SimpleRules
from ..status import BAD_MOVE, ENDLESS, LONGEST_GAME, SHORT
from .compiling import fault_code, inline, kernel, load, load_record
from .moves import is_playable, leapt_over, next_clock, next_rights, play
from .sift import Output, accept_game, offer

KINDS = (ORDINARY, EN_PASSANT, CASTLES, PROMOTES)


@inline
def _move(entry: int) -> Move:
    return entry & 63, entry >> 6 & 63, KINDS[entry >> 14 & 3], (entry >> 12 & 3) + 1


@inline
def _game(
    data: Array, length: int, at: int, rules: SimpleRules, out: Output, index: int
) -> tuple[int, int, int]:
    """Decode one game. Returns the status, the offset after it and the new record count."""
    if at + 36 > length:
        return SHORT, 0, 0
    board, side, clock, ply, _, result = read_marlin(load_record(data, at))
    fault = fault_code(to_record(board, side, 0, result))
    if fault:
        return fault, 0, 0
    rights, en_passant = read_marlin_rights(load_record(data, at))
    at, facts = at + 32, OPENS_GAME
    for _ in range(LONGEST_GAME):
        if at + 4 > length:
            return SHORT, 0, 0
        entry = load(data, at) & 0xFFFF_FFFF
        at += 4
        if entry == 0:
            return 0, at, index
        move = _move(entry)
        if not is_playable(board, side, move):
            return BAD_MOVE, 0, 0
        score, outcome = turned_labels(side, signed16(entry >> 16), result)
        state = score, outcome, ply, clock, facts, pack_rights(rights, en_passant)
        index = offer(out, index, rules, board, side, move, state)
        rights, en_passant = next_rights(board, side, move, rights), leapt_over(board, move)
        board, clock = play(board, side, move), next_clock(board, side, move, clock)
        side, ply, facts = side ^ 1, ply + 1, 0
    return ENDLESS, 0, 0


@kernel
def decode(
    data: Array, length: int, left: int, origin: int, rules: SimpleRules, out: Output
) -> tuple[int, int, int, int]:
    """Decode whole games. Returns the status, the record count, the bytes used, and zero."""
    at = count = 0
    while at < length and count < PIECE_RECORDS:
        status, end, new_count = _game(data, length, at, rules, out, count)
        if status:
            return status, count, at, 0
        at, count = end, new_count
        accept_game(out)
    return 0, count, at, 0


@kernel
def whole_games(data: Array, length: int, header: int) -> int:
    """How many bytes the whole games take, judging by their terminators alone."""
    used, at = 0, header
    while at + 4 <= length:
        at += 4
        if load(data, at - 4) & 0xFFFF_FFFF == 0:
            used, at = at, at + header
    return used


@kernel
def find_game(data: Array, length: int) -> int:
    """The first offset with a possible position and a move that can be played in it, or -1."""
    for at in range(length - 35):
        board, side, _, _, _, result = read_marlin(load_record(data, at))
        possible = fault_code(to_record(board, side, 0, result)) == 0
        if possible and is_playable(board, side, _move(load(data, at + 32))):
            return at
    return -1
