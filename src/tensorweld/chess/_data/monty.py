"""The header with which a game of Monty's value binpack starts."""

from __future__ import annotations

from .bitboards import Bitboards
from .bits import Word, shared
from .records import Record

HEADER = 43  # bytes
_USUAL_FILES = 0x0700_0700  # of the castling rooks, which all zeros stand for


@shared
def read_monty(
    planes: Record, state: Word, rest: Word
) -> tuple[Word, Bitboards, tuple[Word, Word, Word, Word, Word, Word]]:
    """Whether the header's six words are well formed, the board, and the game's state.

    That is the side to move, halfmove clock, ply, White's result, castling rooks and en-passant
    square.
    """
    black, heavy, minor, diagonal = planes
    occupied, queens, kings = heavy | minor | diagonal, heavy & diagonal, heavy & minor
    ones = (heavy | minor) & ~diagonal
    twos = heavy & ~(minor | diagonal) | minor & diagonal
    side, en_passant, held = state & 255, state >> 8 & 255, state >> 16 & 255
    files = (state >> 48 & 0xFFFF) | (rest & 0xFFFF) << 16
    files = files | _USUAL_FILES * (files == 0)
    rights = 0
    for right in range(4):
        square = (files >> 8 * right & 7) + 56 * (right >> 1)
        rights = rights | (held >> 3 - right & 1) << square
    stray = black & ~occupied | heavy & minor & diagonal | files & ~0x0707_0707
    sound = (stray | side >> 1 | en_passant >> 6 | held >> 4) == 0
    ply = 2 * ((state >> 32 & 0xFFFF) - 1) + side
    rights = rights & ones & twos
    game = side & 1, state >> 24 & 255, ply, rest >> 16 & 255, rights, en_passant
    return sound, (occupied, ones, twos, queens | kings, black), game
