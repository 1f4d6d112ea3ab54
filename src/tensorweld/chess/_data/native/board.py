"""Just enough chess to replay a game, on a board that lives in five registers.

A board is the occupied squares, one bitboard for each bit of the piece type, and Black's squares.
Those are bulletformat's nibbles turned on their side, so writing a record needs no loop.
"""

from __future__ import annotations

import numpy as np

from ..positions import BLACK, CAPTURE, CASTLING, CLOCK, FACTS, PLY, PROMOTION
from ..records import BISHOP, KING, KNIGHT, PAWN, QUEEN, ROOK, Array
from ..validity import NIBBLE_BITS
from .bits import all_if, deposit, extract, inline, lowest, minus, swap_bytes

Board = tuple[int, int, int, int, int]
Move = tuple[int, int, int, int]  # from, to, kind, the piece that a promotion makes
Record = tuple[int, int, int, int]

ORDINARY, PROMOTES, CASTLES, EN_PASSANT = range(4)


def _lines(*steps: tuple[int, int], reach: int = 1) -> Array:
    """For each square, the squares that up to `reach` of any one (rank, file) step lead to."""
    table = [
        sum(
            1 << 8 * (rank + n * up) + file + n * right
            for up, right in steps
            for n in range(1, reach + 1)
            if 0 <= rank + n * up < 8 and 0 <= file + n * right < 8
        )
        for rank in range(8)
        for file in range(8)
    ]
    return np.array(table, np.uint64).view(np.int64)


def _along_rank(file: int, occupied: int) -> int:
    left = max((f for f in range(file) if occupied >> f & 1), default=0)
    right = min((f for f in range(file + 1, 8) if occupied >> f & 1), default=7)
    return sum(1 << f for f in range(left, right + 1) if f != file)


FILE = _lines((1, 0), (-1, 0), reach=7)
DIAGONAL = _lines((1, 1), (-1, -1), reach=7)
ANTIDIAGONAL = _lines((1, -1), (-1, 1), reach=7)
RANK = np.array([[_along_rank(file, inner << 1) for inner in range(64)] for file in range(8)])
STEPS = np.zeros((8, 64), np.int64)
STEPS[KNIGHT] = _lines((1, 2), (2, 1), (-1, 2), (-2, 1), (1, -2), (2, -1), (-1, -2), (-2, -1))
STEPS[KING] = _lines((0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1), (-1, 0), (-1, 1))
PAWN_ATTACKS = np.array([_lines((up, -1), (up, 1)) for up in (1, -1)])
PAWN_PUSH = np.array([_lines((up, 0)) for up in (1, -1)])
PAWN_LEAP = np.array(
    [_lines((up, 0)) * (np.arange(64) // 8 == home) for up, home in ((2, 1), (-2, 6))]
)


@inline
def pieces_of(board: Board, side: int) -> int:
    return board[4] ^ (board[0] & (side - 1))


@inline
def pawns(board: Board) -> int:
    return board[0] & ~(board[1] | board[2] | board[3])


@inline
def kings(board: Board) -> int:
    return board[1] & board[3]


@inline
def piece_on(board: Board, square: int) -> int:
    return (board[1] >> square & 1) | (board[2] >> square & 1) << 1 | (board[3] >> square & 1) << 2


@inline
def place(board: Board, square: int, piece: int, side: int) -> Board:
    return (
        board[0] | 1 << square,
        board[1] | (piece & 1) << square,
        board[2] | (piece >> 1 & 1) << square,
        board[3] | (piece >> 2 & 1) << square,
        board[4] | side << square,
    )


@inline
def lift(board: Board, squares: int) -> Board:
    keep = ~squares
    return board[0] & keep, board[1] & keep, board[2] & keep, board[3] & keep, board[4] & keep


@inline
def _slide(occupied: int, square: int, line: int) -> int:
    """Subtracting a slider borrows up to its first blocker; mirrored, it does so downwards."""
    blockers = occupied & line
    downwards = swap_bytes(minus(swap_bytes(blockers), 1 << (square ^ 56)))
    return (minus(blockers, 1 << square) ^ downwards) & line


@inline
def _bishop_attacks(occupied: int, square: int) -> int:
    rising = _slide(occupied, square, DIAGONAL[square])
    return rising | _slide(occupied, square, ANTIDIAGONAL[square])


@inline
def _rook_attacks(occupied: int, square: int) -> int:
    along_rank: int = RANK[square & 7, occupied >> (square & 56) + 1 & 63] << (square & 56)
    return along_rank | _slide(occupied, square, FILE[square])


@inline
def in_check(board: Board, side: int) -> bool:
    occupied, ones, twos, fours, _ = board
    king = lowest(kings(board) & pieces_of(board, side)) & 63
    attackers: int = (
        _bishop_attacks(occupied, king) & (twos | fours) & ~ones
        | _rook_attacks(occupied, king) & (ones & twos | fours & ~ones)
        | STEPS[KNIGHT, king] & ones & ~(twos | fours)
        | PAWN_ATTACKS[side & 1, king] & pawns(board)
    )
    return attackers & pieces_of(board, side ^ 1) != 0


@inline
def destinations(board: Board, side: int, square: int, en_passant: int) -> int:
    """Where the piece on `square` can go, ignoring pins, checks and castling."""
    square &= 63
    occupied, piece = board[0], piece_on(board, square)
    push = PAWN_PUSH[side & 1, square] & ~occupied
    leap = PAWN_LEAP[side & 1, square] & ~occupied & all_if(push != 0)
    takes = PAWN_ATTACKS[side & 1, square] & (occupied | en_passant)
    reached: int = (
        STEPS[piece, square]
        | (push | leap | takes) & all_if(piece == PAWN)
        | _bishop_attacks(occupied, square) & all_if((1 << BISHOP | 1 << QUEEN) >> piece & 1)
        | _rook_attacks(occupied, square) & all_if((1 << ROOK | 1 << QUEEN) >> piece & 1)
    )
    return reached & ~pieces_of(board, side)


@inline
def _castled_squares(king: int, rook: int) -> tuple[int, int]:
    rank = king & 56
    return (rank + 6, rank + 5) if rook > king else (rank + 2, rank + 3)


@inline
def is_playable(board: Board, side: int, move: Move) -> bool:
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
def play(board: Board, side: int, move: Move) -> Board:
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
def next_clock(board: Board, side: int, move: Move, clock: int) -> int:
    restarts = (pawns(board) >> move[0] | pieces_of(board, side ^ 1) >> move[1]) & 1
    return (clock + 1) & ~all_if(restarts)


@inline
def to_record(board: Board, side: int, score: int, result: int) -> Record:
    """The four words of a bulletformat record, given the mover's score and result."""
    occupied, ones, twos, fours, theirs = board
    if side:
        occupied, theirs = swap_bytes(occupied), swap_bytes(occupied ^ theirs)
        ones, twos, fours = swap_bytes(ones), swap_bytes(twos), swap_bytes(fours)
    low = high = 0
    for bit, squares in ((0, ones), (1, twos), (2, fours), (3, theirs)):
        packed = extract(squares, occupied)
        low |= deposit(packed, NIBBLE_BITS) << bit
        high |= deposit(packed >> 16, NIBBLE_BITS) << bit
    our_king, their_king = lowest(ones & fours & ~theirs), lowest(ones & fours & theirs) ^ 56
    labels = score & 0xFFFF | (result & 255) << 16 | our_king << 24 | their_king << 32
    return occupied, low, high, labels


@inline
def move_facts(board: Board, side: int, move: Move) -> int:
    origin, target, kind, _ = move
    takes = (pieces_of(board, side ^ 1) >> target & 1) & (origin != target) | (kind == EN_PASSANT)
    flags = BLACK * side | CAPTURE * takes
    flags |= PROMOTION * (kind == PROMOTES) | CASTLING * (kind == CASTLES)
    return origin | target << 6 | flags


@inline
def store(
    records: Array, details: Array, index: int, record: Record, ply: int, clock: int, facts: int
) -> None:
    row = np.uint64(index)
    records[row, 0], records[row, 1], records[row, 2], records[row, 3] = record
    details[PLY, row], details[CLOCK, row], details[FACTS, row] = ply, clock, facts
