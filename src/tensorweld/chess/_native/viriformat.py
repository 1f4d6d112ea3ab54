"""viriformat: a marlinformat record, then a move and a score for each position, then zero."""

from __future__ import annotations

from .._records import PIECE_RECORDS, Array
from .._status import BAD_MOVE, ENDLESS, LONGEST_GAME, SHORT
from .bits import fault_code, inline, kernel, load, signed16
from .board import (
    CASTLES,
    EN_PASSANT,
    ORDINARY,
    PROMOTES,
    Move,
    is_playable,
    move_facts,
    next_clock,
    play,
    store,
)
from .fixed import read_marlin, record_from_white

KINDS = (ORDINARY, EN_PASSANT, CASTLES, PROMOTES)


@inline
def _move(entry: int) -> Move:
    return entry & 63, entry >> 6 & 63, KINDS[entry >> 14 & 3], (entry >> 12 & 3) + 1


@inline
def _game(
    data: Array, length: int, at: int, records: Array, details: Array, first: int
) -> tuple[int, int, int]:
    """Decode one game. Returns the status, the offset after it and the new record count."""
    if at + 36 > length:
        return SHORT, 0, 0
    board, side, clock, ply, _, result = read_marlin(data, at)
    fault = fault_code(record_from_white(board, side, 0, result))
    if fault:
        return fault, 0, 0
    at += 32
    for index in range(first, first + LONGEST_GAME):
        if at + 4 > length:
            return SHORT, 0, 0
        entry = load(data, at) & 0xFFFF_FFFF
        at += 4
        if entry == 0:
            return 0, at, index
        move = _move(entry)
        if not is_playable(board, side, move):
            return BAD_MOVE, 0, 0
        record = record_from_white(board, side, signed16(entry >> 16), result)
        store(records, details, index, record, ply, clock, move_facts(board, side, move))
        board, clock = play(board, side, move), next_clock(board, side, move, clock)
        side, ply = side ^ 1, ply + 1
    return ENDLESS, 0, 0


@kernel
def decode(
    data: Array, length: int, unused: int, records: Array, details: Array
) -> tuple[int, int, int, int]:
    """Decode whole games. Returns the status, the record count, the bytes used, and zero."""
    at = count = 0
    while at < length and count < PIECE_RECORDS:
        status, end, new_count = _game(data, length, at, records, details, count)
        if status:
            return status, count, at, 0
        at, count = end, new_count
    return 0, count, at, 0


@kernel
def find_game(data: Array, length: int) -> int:
    """The first offset with a possible position and a move that can be played in it, or -1."""
    for at in range(length - 35):
        board, side, _, _, _, result = read_marlin(data, at)
        possible = fault_code(record_from_white(board, side, 0, result)) == 0
        if possible and is_playable(board, side, _move(load(data, at + 32))):
            return at
    return -1
