"""Static exchange evaluation: what a move wins if both sides go on capturing on its square.

Each captures with its cheapest piece, or stops when that is better. Pins are ignored.
"""

from __future__ import annotations

import numpy as np

from .bitboards import Bitboards, attackers, lift, piece_on
from .records import KING, PAWN, QUEEN, Array

VALUES = np.array([100, 300, 300, 500, 900, 0])
_FORBIDDEN = 1 << 20  # what taking a king wins, so that it never captures a defended piece


def exchange(board: Bitboards, origin: Array, target: Array, made: Array, passing: Array) -> Array:
    """For moves of side 0. `made` is the piece that one promotes to, or 0; `passing` is 0 or 1."""
    mover, taken = piece_on(board, origin), (board[4] >> target & 1) | passing
    won = taken * VALUES[piece_on(board, target)] + (made > 0) * (VALUES[made] - VALUES[PAWN])
    board = lift(board, 1 << origin | passing << (target ^ 8))
    outcome: Array = won - _reply(board, 1, target, np.where(made > 0, made, mover))
    return outcome


def _reply(board: Bitboards, side: int, target: Array, standing: Array) -> Array:
    """The most that `side` can win, starting with the piece `standing` on `target`."""
    squares = attackers(board, target, side)
    best = np.where((squares != 0) & (standing == KING), _FORBIDDEN, 0)
    if not len(able := np.flatnonzero((squares != 0) & (standing != KING))):
        return best
    occupied, ones, twos, fours, theirs = (plane[able] for plane in board)
    squares, target = squares[able], target[able]
    for plane in (fours, twos, ones):  # each bit of the type is 0 if it can be
        squares = np.where(squares & ~plane, squares & ~plane, squares)
    cheapest = squares & -squares
    piece = (cheapest & ones != 0) + 2 * (cheapest & twos != 0) + 4 * (cheapest & fours != 0)
    promotes = (piece == PAWN) & (target >> 3 == 7 - 7 * side)
    won = VALUES[standing[able]] + promotes * (VALUES[QUEEN] - VALUES[PAWN])
    board = lift((occupied, ones, twos, fours, theirs), cheapest)
    lost = _reply(board, side ^ 1, target, np.where(promotes, QUEEN, piece))
    best[able] = np.maximum(won - lost, 0)
    return best
