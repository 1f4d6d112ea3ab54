"""Games stored as a header, then four bytes of move and score for each position, then zero."""

from __future__ import annotations

from collections.abc import Callable

from ..bitboards import Bitboards, Move, pack_rights, turned_labels
from ..bits import signed16
from ..records import OPENS_GAME, PIECE_RECORDS, Array
from ..rules import SimpleRules
from ..status import BAD_MOVE, ENDLESS, LONGEST_GAME, SHORT
from .compiling import inline, load
from .moves import leapt_over, next_clock, next_rights, play
from .sift import Output, accept_game, offer

# A status, the board, and its side, clock, ply, White's result, castling rooks and en passant.
Header = tuple[int, Bitboards, tuple[int, int, int, int, int, int]]
ReadHeader = Callable[[Array, int], Header]
# From an entry, the board, the side and the castling rooks: the move, and whether it is sound.
ReadMove = Callable[[int, Bitboards, int, int], tuple[Move, bool]]


@inline
def _game(
    start: Header,
    read_move: ReadMove,
    data: Array,
    length: int,
    at: int,
    rules: SimpleRules,
    out: Output,
    index: int,
) -> tuple[int, int, int]:
    """Decode the entries at `at`. Returns the status, the offset after them and the new count."""
    fault, board, (side, clock, ply, result, rights, en_passant) = start
    if fault:
        return fault, 0, 0
    facts = OPENS_GAME
    for _ in range(LONGEST_GAME):
        if at + 4 > length:
            return SHORT, 0, 0
        entry = load(data, at) & 0xFFFF_FFFF
        at += 4
        if entry == 0:
            return 0, at, index
        move, playable = read_move(entry, board, side, rights)
        if not playable:
            return BAD_MOVE, 0, 0
        score, outcome = turned_labels(side, signed16(entry >> 16), result)
        state = score, outcome, ply, clock, facts, pack_rights(rights, en_passant)
        index = offer(out, index, rules, board, side, move, state)
        rights, en_passant = next_rights(board, side, move, rights), leapt_over(board, move)
        board, clock = play(board, side, move), next_clock(board, side, move, clock)
        side, ply, facts = side ^ 1, ply + 1, 0
    return ENDLESS, 0, 0


@inline
def decode_games(
    header: int,
    read_header: ReadHeader,
    read_move: ReadMove,
    data: Array,
    length: int,
    rules: SimpleRules,
    out: Output,
) -> tuple[int, int, int, int]:
    """Decode whole games. Returns the status, the record count, the bytes used, and zero."""
    at = count = 0
    while at < length and count < PIECE_RECORDS:
        if at + header + 4 > length:
            return SHORT, count, at, 0
        start = read_header(data, at)
        status, end, total = _game(start, read_move, data, length, at + header, rules, out, count)
        if status:
            return status, count, at, 0
        at, count = end, total
        accept_game(out)
    return 0, count, at, 0


@inline
def first_game(
    header: int, read_header: ReadHeader, read_move: ReadMove, data: Array, length: int
) -> int:
    """The first offset with a possible position and a move that can be played in it, or -1."""
    for at in range(length - header - 3):
        fault, board, state = read_header(data, at)
        if not fault and read_move(load(data, at + header), board, state[0], state[4])[1]:
            return at
    return -1
