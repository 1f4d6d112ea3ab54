"""The marlinformat record, which is also how a viriformat game starts."""

from __future__ import annotations

from .bitboards import Bitboards, from_nibbles, played_record
from .bits import Word, shared, signed16
from .records import BLACK, Record


@shared
def read_marlin(stored: Record) -> tuple[Bitboards, Word, Word, Word, Word, Word]:
    """The board, side to move, halfmove clock and ply, and White's score and result."""
    occupied, low, high, rest = stored
    _, ones, twos, fours, black = from_nibbles(occupied, low, high)
    castling_rooks = twos & fours & ~ones  # code 6, which must become 3
    board = occupied, ones | castling_rooks, twos, fours ^ castling_rooks, black
    side = rest >> 7 & 1
    ply = 2 * ((rest >> 16 & 0xFFFF) - 1) + side
    return board, side, rest >> 8 & 255, ply, signed16(rest >> 32), rest >> 48 & 255


@shared
def read_marlin_rights(stored: Record) -> tuple[Word, Word]:
    """The rooks that may castle, and the en-passant square or 0."""
    _, ones, twos, fours, _ = from_nibbles(stored[0], stored[1], stored[2])
    return twos & fours & ~ones, stored[3] & 63


@shared
def decode_marlin(stored: Record) -> tuple[Record, tuple[Word, Word, Word]]:
    """The position as a bulletformat record, and its details."""
    board, side, clock, ply, score, result = read_marlin(stored)
    return played_record(board, side, score, result), (ply, clock, BLACK * side)
