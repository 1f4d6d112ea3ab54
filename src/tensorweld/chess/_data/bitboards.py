"""The one form of a board that is computed with: five bitboards.

They are the occupied squares, one for each bit of the piece type, and Black's squares (in a
record, those of the side not to move). Those are a record's nibbles turned on their side, so
neither reading nor writing one needs a loop.
"""

from __future__ import annotations

import numpy as np

from .bits import Word, changed_if, deposit, extract, lowest, minus, selection, shared, swap_bytes
from .records import (
    BLACK,
    CAPTURE,
    CASTLING,
    KING,
    KNIGHT,
    NIBBLE_BITS,
    ONTO_ENEMY,
    PROMOTED_SHIFT,
    PROMOTION,
    Array,
    Record,
    as_records,
    columns,
)

Bitboards = tuple[Word, Word, Word, Word, Word]
Move = tuple[Word, Word, Word, Word]  # from, to, kind, the piece that a promotion makes

ORDINARY, PROMOTES, CASTLES, EN_PASSANT = range(4)


def lines(*steps: tuple[int, int], reach: int = 1) -> Array:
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


FILE = lines((1, 0), (-1, 0), reach=7)
DIAGONAL = lines((1, 1), (-1, -1), reach=7)
ANTIDIAGONAL = lines((1, -1), (-1, 1), reach=7)
RANK = np.array([[_along_rank(file, inner << 1) for inner in range(64)] for file in range(8)])
STEPS = np.zeros((8, 64), np.int64)
STEPS[KNIGHT] = lines((1, 2), (2, 1), (-1, 2), (-2, 1), (1, -2), (2, -1), (-1, -2), (-2, -1))
STEPS[KING] = lines((0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1), (-1, 0), (-1, 1))
PAWN_ATTACKS = np.array([lines((up, -1), (up, 1)) for up in (1, -1)])


@shared
def pieces_of(board: Bitboards, side: Word) -> Word:
    return board[4] ^ (board[0] & (side - 1))


@shared
def pawns(board: Bitboards) -> Word:
    return board[0] & ~(board[1] | board[2] | board[3])


@shared
def kings(board: Bitboards) -> Word:
    return board[1] & board[3]


@shared
def piece_on(board: Bitboards, square: Word) -> Word:
    return (board[1] >> square & 1) | (board[2] >> square & 1) << 1 | (board[3] >> square & 1) << 2


@shared
def _slide(occupied: Word, square: Word, line: Word) -> Word:
    """Subtracting a slider borrows up to its first blocker; mirrored, it does so downwards."""
    blockers = occupied & line
    downwards = swap_bytes(minus(swap_bytes(blockers), 1 << (square ^ 56)))
    return (minus(blockers, 1 << square) ^ downwards) & line


@shared
def bishop_attacks(occupied: Word, square: Word) -> Word:
    rising = _slide(occupied, square, DIAGONAL[square])
    return rising | _slide(occupied, square, ANTIDIAGONAL[square])


@shared
def rook_attacks(occupied: Word, square: Word) -> Word:
    along_rank: Word = RANK[square & 7, occupied >> (square & 56) + 1 & 63] << (square & 56)
    return along_rank | _slide(occupied, square, FILE[square])


@shared
def attackers(board: Bitboards, square: Word, side: Word) -> Word:
    """The pieces of `side` that attack `square`."""
    occupied, ones, twos, fours, _ = board
    squares: Word = (
        bishop_attacks(occupied, square) & (twos | fours) & ~ones
        | rook_attacks(occupied, square) & (ones & twos | fours & ~ones)
        | STEPS[KNIGHT, square] & ones & ~(twos | fours)
        | STEPS[KING, square] & kings(board)
        | PAWN_ATTACKS[side & 1 ^ 1, square] & pawns(board)
    )
    return squares & pieces_of(board, side)


@shared
def in_check(board: Bitboards, side: Word) -> Word:
    king = lowest(kings(board) & pieces_of(board, side)) & 63
    return attackers(board, king, side ^ 1) & ~kings(board) != 0


@shared
def lift(board: Bitboards, squares: Word) -> Bitboards:
    keep = ~squares
    return board[0] & keep, board[1] & keep, board[2] & keep, board[3] & keep, board[4] & keep


@shared
def move_facts(board: Bitboards, side: Word, move: Move) -> Word:
    origin, target, kind, promoted = move
    onto_enemy = (pieces_of(board, side ^ 1) >> target & 1) & (origin != target)
    flags = BLACK * side | (CAPTURE | ONTO_ENEMY) * onto_enemy | CAPTURE * (kind == EN_PASSANT)
    flags |= (PROMOTION | promoted << PROMOTED_SHIFT) * (kind == PROMOTES)
    return origin | target << 6 | flags | CASTLING * (kind == CASTLES)


@shared
def move_in(facts: Word) -> Move:
    """The move, as played, that `move_facts` was given."""
    passing = facts & (CAPTURE | ONTO_ENEMY) == CAPTURE
    kind = PROMOTES * (facts & PROMOTION != 0) + CASTLES * (facts & CASTLING != 0)
    return facts & 63, facts >> 6 & 63, kind + EN_PASSANT * passing, facts >> PROMOTED_SHIFT


@shared
def pack_rights(rooks: Word, en_passant: Word) -> Word:
    """The rooks that may castle and the en-passant square (0 for none), as played, in 22 bits."""
    return rooks & 255 | rooks >> 48 & 0xFF00 | en_passant << 16


@shared
def unpack_rights(packed: Word) -> tuple[Word, Word]:
    return packed & 255 | (packed & 0xFF00) << 48, packed >> 16


@shared
def _other_view(board: Bitboards) -> Bitboards:
    occupied, ones, twos, fours, black = board
    ones, twos, fours = swap_bytes(ones), swap_bytes(twos), swap_bytes(fours)
    return swap_bytes(occupied), ones, twos, fours, swap_bytes(occupied ^ black)


@shared
def turned(board: Bitboards, side: Word) -> Bitboards:
    """Where `side` is 1, the board with its ranks mirrored and its colours swapped."""
    return changed_if(side, _other_view, board)


@shared
def _other_labels(labels: tuple[Word, Word]) -> tuple[Word, Word]:
    return np.minimum(-labels[0], 32_767), 2 - labels[1]


@shared
def turned_labels(side: Word, score: Word, result: Word) -> tuple[Word, Word]:
    """Where `side` is 1, the score and result as the other side sees them."""
    return changed_if(side, _other_labels, (score, result))


@shared
def _squares_with(bit: int, selected: Word, low: Word, high: Word) -> Word:
    packed = extract(low >> bit, NIBBLE_BITS) | extract(high >> bit, NIBBLE_BITS) << 16
    return deposit(packed, selected)


@shared
def from_nibbles(occupied: Word, low: Word, high: Word) -> Bitboards:
    """The board in a record's first three words."""
    selected = selection(occupied)
    ones, twos = _squares_with(0, selected, low, high), _squares_with(1, selected, low, high)
    fours, black = _squares_with(2, selected, low, high), _squares_with(3, selected, low, high)
    return occupied, ones, twos, fours, black


@shared
def to_record(board: Bitboards, side: Word, score: Word, result: Word) -> Record:
    """A bulletformat record, given the mover's score and result. Nothing is checked."""
    occupied, ones, twos, fours, theirs = turned(board, side)
    selected, low, high = selection(occupied), 0, 0
    for bit, squares in ((0, ones), (1, twos), (2, fours), (3, theirs)):
        packed = extract(squares, selected)
        low |= deposit(packed, NIBBLE_BITS) << bit
        high |= deposit(packed >> 16, NIBBLE_BITS) << bit
    our_king, their_king = lowest(ones & fours & ~theirs), lowest(ones & fours & theirs) ^ 56
    labels = score & 0xFFFF | (result & 255) << 16 | our_king << 24 | their_king << 32
    return occupied, low, high, labels


@shared
def played_record(board: Bitboards, side: Word, score: Word, result: Word) -> Record:
    """`to_record`, given White's score and result."""
    score, result = turned_labels(side, score, result)
    return to_record(board, side, score, result)


def from_records(records: Array) -> Bitboards:
    return from_nibbles(*columns(records)[:3])


def from_squares(squares: Array) -> Bitboards:
    """From `[boards, 64]` piece codes, in which a negative one is an empty square."""
    planes: list[Array] = [squares >= 0, *(squares & 1 << bit for bit in range(4))]
    occupied, ones, twos, fours, black = (
        np.packbits(flags, bitorder="little").view("<i8") for flags in planes
    )
    return occupied, ones & occupied, twos & occupied, fours & occupied, black & occupied


def to_squares(board: Bitboards) -> Array:
    """As `[boards, 64]` piece codes, which is how FENs and users' functions want them."""
    squares = np.empty((len(board[0]), 64), np.int8)
    for start in range(0, len(squares), 1024):  # so that the temporaries stay in cache
        part = np.array([bits[start : start + 1024] for bits in board]).view(np.uint8)
        occupied, ones, twos, fours, black = np.unpackbits(part, 1, bitorder="little").view(np.int8)
        codes = ones | twos * 2 | fours * 4 | black * 8 | occupied - 1
        squares[start : start + 1024] = codes.reshape(-1, 64)
    return squares


def to_boards(records: Array) -> Array:
    """Boards as `[records, 64]` int8, a1 first, turned towards the side to move.

    A square holds -1 if empty, 0-5 for the mover's pawn to king, and 8-13 for the opponent's.
    """
    return to_squares(from_records(as_records(records)))
