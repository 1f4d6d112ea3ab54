"""Just enough chess to replay a game, one position at a time."""

from __future__ import annotations

import numpy as np

from ..bitboards import (
    CASTLES,
    EN_PASSANT,
    ORDINARY,
    PAWN_ATTACKS,
    PROMOTES,
    STEPS,
    Bitboards,
    Move,
    bishop_attacks,
    kings,
    lift,
    lines,
    pawns,
    piece_on,
    pieces_of,
    rook_attacks,
)
from ..bits import Word
from ..records import BISHOP, KING, PAWN, QUEEN, ROOK
from .compiling import all_if, inline

PAWN_PUSH = np.array([lines((up, 0)) for up in (1, -1)])
PAWN_LEAP = np.array(
    [lines((up, 0)) * (np.arange(64) // 8 == home) for up, home in ((2, 1), (-2, 6))]
)


@inline
def place(board: Bitboards, square: int, piece: int, side: int) -> Bitboards:
    return (
        board[0] | 1 << square,
        board[1] | (piece & 1) << square,
        board[2] | (piece >> 1 & 1) << square,
        board[3] | (piece >> 2 & 1) << square,
        board[4] | side << square,
    )


@inline
def destinations(board: Bitboards, side: int, square: int, en_passant: int) -> Word:
    """Where the piece on `square` can go, ignoring pins, checks and castling."""
    square &= 63
    occupied, piece = board[0], piece_on(board, square)
    push = PAWN_PUSH[side & 1, square] & ~occupied
    leap = PAWN_LEAP[side & 1, square] & ~occupied & all_if(push != 0)
    takes = PAWN_ATTACKS[side & 1, square] & (occupied | en_passant)
    reached: int = (
        STEPS[piece, square]
        | (push | leap | takes) & all_if(piece == PAWN)
        | bishop_attacks(occupied, square) & all_if((1 << BISHOP | 1 << QUEEN) >> piece & 1)
        | rook_attacks(occupied, square) & all_if((1 << ROOK | 1 << QUEEN) >> piece & 1)
    )
    return reached & ~pieces_of(board, side)


@inline
def _castled_squares(king: int, rook: int) -> tuple[int, int]:
    rank = king & 56
    return (rank + 6, rank + 5) if rook > king else (rank + 2, rank + 3)


@inline
def is_playable(board: Bitboards, side: int, move: Move) -> Word:
    """Whether the piece moves that way, which is what keeps the next position possible."""
    origin, target, kind, _ = move
    ours, piece = pieces_of(board, side), piece_on(board, origin)
    if not ours >> origin & 1:
        return False
    if kind == CASTLES:
        king, rook = _castled_squares(origin, target)
        in_the_way = board[0] & ~(1 << origin | 1 << target) & (1 << king | 1 << rook)
        at_home = origin >> 3 == target >> 3 == 7 * side
        has_rook = ours >> target & 1 == 1 and piece_on(board, target) == ROOK
        return piece == KING and has_rook and at_home and in_the_way == 0
    if kind == EN_PASSANT:
        victim = (pawns(board) & ~ours) >> (target ^ 8) & 1
        reaches: int = (PAWN_ATTACKS[side, origin] & ~board[0]) >> target & 1
        return piece == PAWN and target >> 3 == 5 - 3 * side and victim & reaches == 1
    must_promote = (piece == PAWN) & (target >> 3 == 7 - 7 * side)
    allowed = destinations(board, side, origin, 0) & ~kings(board)
    return (allowed >> target & 1 == 1) & (must_promote == (kind == PROMOTES))


@inline
def play(board: Bitboards, side: int, move: Move) -> Bitboards:
    origin, target, kind, promoted = move
    piece, board = piece_on(board, origin), lift(board, 1 << origin | 1 << target)
    if kind != ORDINARY:
        if kind == CASTLES:
            target, rook = _castled_squares(origin, target)
            board = place(board, rook, ROOK, side)
        elif kind == EN_PASSANT:
            board = lift(board, 1 << (target ^ 8))
        else:
            piece = promoted
    return place(board, target, piece, side)


@inline
def next_clock(board: Bitboards, side: int, move: Move, clock: int) -> int:
    restarts = (pawns(board) >> move[0] | pieces_of(board, side ^ 1) >> move[1]) & 1
    return (clock + 1) & ~all_if(restarts)


@inline
def next_rights(board: Bitboards, side: int, move: Move, rights: int) -> int:
    """The rooks that may still castle after `move`."""
    home = 255 << 56 * side & all_if(kings(board) >> move[0] & 1)
    return rights & ~(1 << move[0] | 1 << move[1] | home)  # type: ignore[no-any-return]


@inline
def leapt_over(board: Bitboards, move: Move) -> Word:
    """The square that a pawn's double step passes, or 0."""
    return (move[1] ^ 8) & all_if(pawns(board) >> move[0] & (move[0] ^ move[1] == 16))
