"""Monty's value binpack: a header, then a move and a score for each position, then zero."""

from __future__ import annotations

from ..bitboards import (
    CASTLES,
    EN_PASSANT,
    ORDINARY,
    PROMOTES,
    Bitboards,
    Move,
    pack_rights,
    pieces_of,
    to_record,
    turned_labels,
)
from ..bits import lowest, signed16
from ..monty import HEADER, read_monty
from ..records import OPENS_GAME, PIECE_RECORDS, Array
from ..rules import SimpleRules
from ..status import BAD_HEADER, BAD_MOVE, ENDLESS, LONGEST_GAME, SHORT
from .compiling import fault_code, inline, kernel, load, load_record
from .moves import is_playable, leapt_over, next_clock, next_rights, play
from .sift import Output, accept_game, offer


@inline
def _header(data: Array, at: int) -> tuple[int, Bitboards, tuple[int, int, int, int, int, int]]:
    """The status, and what `read_monty` gives."""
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


@inline
def _game(
    data: Array, length: int, at: int, rules: SimpleRules, out: Output, index: int
) -> tuple[int, int, int]:
    """Decode one game. Returns the status, the offset after it and the new record count."""
    if at + HEADER + 4 > length:
        return SHORT, 0, 0
    fault, board, (side, clock, ply, result, rights, en_passant) = _header(data, at)
    if fault:
        return fault, 0, 0
    at, facts = at + HEADER, OPENS_GAME
    for _ in range(LONGEST_GAME):
        if at + 4 > length:
            return SHORT, 0, 0
        entry = load(data, at) & 0xFFFF_FFFF
        at += 4
        if entry == 0:
            return 0, at, index
        move, playable = _move(entry, board, side, rights)
        if not playable:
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
    """As viriformat's."""
    at = count = status = 0
    while status == 0 and at < length and count < PIECE_RECORDS:
        status, end, total = _game(data, length, at, rules, out, count)
        if status == 0:
            at, count = end, total
            accept_game(out)
    return status, count, at, 0


@kernel
def find_game(data: Array, length: int) -> int:
    """The first offset with a possible position and a move that can be played in it, or -1."""
    for at in range(length - HEADER - 3):
        fault, board, state = _header(data, at)
        if not fault and _move(load(data, at + HEADER), board, state[0], state[4])[1]:
            return at
    return -1
