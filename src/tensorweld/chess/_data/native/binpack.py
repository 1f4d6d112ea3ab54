"""Stockfish binpack: chunks of chains, each a position and then a stream of bit-packed moves."""

from __future__ import annotations

from ..bitboards import (
    CASTLES,
    EN_PASSANT,
    ORDINARY,
    PAWN_ATTACKS,
    PROMOTES,
    Bitboards,
    Move,
    in_check,
    kings,
    pack_rights,
    pawns,
    piece_on,
    pieces_of,
    to_record,
)
from ..bits import lowest, minus, popcount, signed16, swap_bytes
from ..records import GUESSED_FILLER, KING, OPENS_GAME, PAWN, PIECE_RECORDS, ROOK, Array
from ..rules import FILLER_SCORE, SimpleRules
from ..status import (
    BAD_CHUNK_SIZE,
    BAD_CODE,
    BAD_MAGIC,
    BAD_MOVE,
    BAD_SCORE,
    OVERRUN,
    SEAM_BITS,
    SHORT,
)
from .compiling import all_if, fault_code, inline, kernel, leading_zeros, load, nth_bit, shift_right
from .moves import destinations, is_playable, leapt_over, next_clock, next_rights, place, play
from .sift import Output, accept_game, offer

MAGIC = int.from_bytes(b"BINP", "little")
LARGEST_CHUNK = 100 << 20
STEM = 34  # bytes, with the count of the records that follow

Last = tuple[int, int]  # the previous record's ply, and the last score that was no filler


@inline
def _unzig(value: int) -> int:
    return (value >> 1) ^ -(value & 1)


@inline
def _take(bits: int, choices: int) -> tuple[int, int]:
    """An index among `choices` from the top of `bits`, and how many bits it took."""
    width = 64 - leading_zeros(max(choices - 1, 0))
    return shift_right(shift_right(bits, 1), 63 - width), width


@inline
def _stem_board(data: Array, at: int) -> tuple[Bitboards, int, int, int]:
    """The board, side to move, castling rooks and en-passant squares; side is -1 if corrupt."""
    occupied = swap_bytes(load(data, at))
    board = (occupied, 0, 0, 0, 0)
    side = rights = en_passant = 0
    for index in range(min(popcount(occupied), 32)):
        square = lowest(occupied)
        occupied &= minus(occupied, 1)
        code = load(data, at + 8 + (index >> 1)) >> 4 * (index & 1) & 15
        piece, colour = code >> 1, code & 1
        if code == 12:
            if square >> 3 != 3 and square >> 3 != 4:
                return board, -1, 0, 0
            piece, colour, en_passant = PAWN, square >> 5, 1 << (square ^ 8)
        elif code == 15:
            piece, side = KING, 1
        elif code > 12:
            piece, colour = ROOK, code - 13
            rights |= 1 << 56 * colour + (0 if square == 56 * colour else 7)
        board = place(board, square, piece, colour)
    return board, side, rights, en_passant


@inline
def legal_en_passant(board: Bitboards, side: int, square: int) -> int:
    """`square` as a bitboard if `side` can legally capture there, which decides a field's width."""
    capturers = PAWN_ATTACKS[side ^ 1, square] & pawns(board) & pieces_of(board, side)
    while capturers:
        if not in_check(play(board, side, (lowest(capturers), square, EN_PASSANT, 0)), side):
            return 1 << square
        capturers &= minus(capturers, 1)
    return 0


@inline
def _read_move(
    bits: int, board: Bitboards, side: int, rights: int, en_passant: int
) -> tuple[Move, int]:
    """The move at the top of `bits` and its length, which is -1 if there is no such move."""
    ours, none = pieces_of(board, side), (0, 0, 0, 0)
    index, used = _take(bits, popcount(ours))
    if index >= popcount(ours):
        return none, -1
    origin = nth_bit(ours, index)
    piece, targets = piece_on(board, origin), destinations(board, side, origin, en_passant)
    count, home = popcount(targets), 56 * side
    if (piece == PAWN) & (origin >> 3 == 6 - 5 * side):
        index, width = _take(bits << used, 4 * count)
        if index >= 4 * count:
            return none, -1
        return (origin, nth_bit(targets, index >> 2), PROMOTES, (index & 3) + 1), used + width
    castles = rights & 255 << home & all_if(piece == KING)
    index, width = _take(bits << used, count + popcount(castles))
    if index >= count:
        if index >= count + popcount(castles):
            return none, -1
        return (origin, nth_bit(castles, index - count), CASTLES, 0), used + width
    target = nth_bit(targets, index)
    kind = EN_PASSANT * (en_passant >> target & (piece == PAWN))
    return (origin, target, kind, 0), used + width


@inline
def _read_score(bits: int) -> tuple[int, int]:
    """Up to four 5-bit groups, read without a branch. The length is over 20 if more follow."""
    groups = leading_zeros(~bits & (-1 << 63 | 1 << 58 | 1 << 53 | 1 << 48) | 1 << 43) // 5 + 1
    value = bits >> 59 & 0xF | bits >> 50 & 0xF0 | bits >> 41 & 0xF00 | bits >> 32 & 0xF000
    return _unzig(value & (1 << 4 * groups) - 1), 5 * groups


@inline
def _guess_filler(last: Last, score: int, result: int, ply: int) -> tuple[bool, Last]:
    """nnue-pytorch's guess: a 0 in a decisive game, when the last real score was far from it."""
    guessed = (score == 0) & (result != 1) & (ply > last[0]) & (abs(last[1]) > 100)
    return guessed, (ply, last[1] if guessed | (score == FILLER_SCORE) else score)


@inline
def _chain(
    data: Array, end: int, at: int, rules: SimpleRules, out: Output, index: int, last: Last
) -> tuple[int, int, int, Last]:
    """Decode one chain. Returns the status, the offset after it, the record count and `last`."""
    board, side, rights, en_passant = _stem_board(data, at)
    if side < 0:
        return BAD_CODE, 0, 0, last
    stem = swap_bytes(load(data, at + 24))
    move = stem >> 56 & 63, stem >> 50 & 63, stem >> 62 & 3, (stem >> 48 & 3) + 1
    score, result = _unzig(stem >> 32 & 0xFFFF), _unzig(stem >> 30 & 3) + 1
    ply, clock = stem >> 16 & 0x3FFF, stem & 0xFFFF
    fault = fault_code(to_record(board, side, score, result))
    if fault:
        return fault, 0, 0, last
    left = following = swap_bytes(load(data, at + 32)) >> 48 & 0xFFFF
    position = 8 * (at + STEM)
    while True:
        guessed, last = _guess_filler(last, score, result, ply)
        facts = GUESSED_FILLER * guessed | OPENS_GAME * (left == following)
        state = score, result, ply, clock, facts, pack_rights(rights, lowest(en_passant) & 63)
        index = offer(out, index, rules, board, side, move, state)
        if left == 0:
            return 0, position + 7 >> 3, index, last
        _, target, kind, _ = move
        # Any other move came from the piece's own list of destinations.
        doubtful = (left == following) | (kind != ORDINARY) | (kings(board) >> target & 1)
        if doubtful and not is_playable(board, side, move):
            return BAD_MOVE, 0, 0, last
        rights, passed = next_rights(board, side, move, rights), leapt_over(board, move)
        board, clock = play(board, side, move), next_clock(board, side, move, clock)
        side, ply, result, left = side ^ 1, ply + 1, 2 - result, left - 1
        en_passant = legal_en_passant(board, side, passed) if passed else 0
        bits = swap_bytes(load(data, position >> 3)) << (position & 7)
        move, move_width = _read_move(bits, board, side, rights, en_passant)
        change, score_width = _read_score(bits << (move_width & 63))
        score = signed16(change - score)
        if move_width < 0 or score_width > 20:
            near_end = position + 32 > 8 * end  # the bits beyond are not this chain's
            return OVERRUN if near_end else BAD_MOVE if move_width < 0 else BAD_SCORE, 0, 0, last
        position += move_width + score_width
        if position > 8 * end:
            return OVERRUN, 0, 0, last


@kernel
def decode(
    data: Array, length: int, chunk_end: int, origin: int, rules: SimpleRules, out: Output
) -> tuple[int, int, int, int]:
    """Decode whole chains, the first of them in a chunk that has `chunk_end` bytes left.

    Returns the status, the record count, the bytes used, and the bytes then left in the chunk.
    Given the `origin` of `data` in its file, and not -1, it stops at a seam.
    """
    at = count = status = 0
    last = 0, 0
    while status == 0 and count < PIECE_RECORDS:
        if chunk_end - at >= STEM:
            if at + STEM > length:
                return SHORT, count, at, chunk_end - at
            limit = min(chunk_end, length)
            status, end, total, last = _chain(data, limit, at, rules, out, count, last)
            if status == 0:
                at, count = end, total
                accept_game(out)
            elif status == OVERRUN and chunk_end > length:
                status = SHORT
        elif chunk_end == length:
            return 0, count, length, 0
        elif chunk_end + 8 > length:
            status = SHORT
        else:
            at, header = chunk_end, load(data, chunk_end)
            if header & 0xFFFF_FFFF != MAGIC:
                status = BAD_MAGIC
            elif shift_right(header, 32) > LARGEST_CHUNK:
                status = BAD_CHUNK_SIZE
            else:
                end = at + 8 + shift_right(header, 32)
                if at and origin >= 0 and (origin + at ^ origin + end) >> SEAM_BITS:
                    return 0, count, at, 0
                at, chunk_end = at + 8, end
    return status, count, at, chunk_end - at
