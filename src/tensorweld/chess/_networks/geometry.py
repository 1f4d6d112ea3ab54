"""How pieces move on an empty board, as tables. A piece's code is `8 * side + kind`."""

from __future__ import annotations

from functools import cache

import numpy as np

from .._data.records import BISHOP, KING, KNIGHT, PAWN, QUEEN, ROOK, THEIRS, Array

CODES, DIRECTIONS = 16, 8
# (files, ranks) of the four directions towards higher squares. The other four are their opposites.
_LINES = [(1, 0), (0, 1), (-1, 1), (1, 1)]
_JUMPS = [(-2, 1), (2, 1), (-1, 2), (1, 2)]


@cache
def rays() -> Array:
    """`[code, from, direction, to]`: whether the piece reaches `to` in that direction."""
    table = np.zeros((CODES, 64, DIRECTIONS, 64), bool)
    rank, file = np.divmod(np.arange(64), 8)
    for side, kind, direction in np.ndindex(2, KING + 1, DIRECTIONS):
        backward, line = divmod(direction, 4)
        diagonal = line >= 2
        moves = {PAWN: diagonal and backward == side, BISHOP: diagonal, ROOK: not diagonal}
        if not moves.get(kind, True):
            continue
        files, ranks = np.array((_JUMPS if kind == KNIGHT else _LINES)[line]) * (1 - 2 * backward)
        for distance in range(1, 8 if kind in (BISHOP, ROOK, QUEEN) else 2):
            table[THEIRS * side + kind, :, direction] |= (
                file == file[:, None] + distance * files
            ) & (rank == rank[:, None] + distance * ranks)
    table[[PAWN, THEIRS + PAWN], :8] = table[[PAWN, THEIRS + PAWN], 56:] = False
    return table


def reach() -> Array:
    """`[side, kind, from, to]`: whether that piece attacks `to` on an empty board.

    Side 0 moves up. Pawns stand only on ranks 2 to 7.
    """
    table: Array = rays().any(axis=2).reshape(2, THEIRS, 64, 64)[:, : KING + 1]
    return table


@cache
def ray_words() -> tuple[Array, Array]:
    """`[64 * code + from, direction]`: the nearer and the further half of each ray's bitboard.

    Backward rays are turned by half a circle, so that every ray runs from low bits to high.
    """
    forward, backward = np.split(rays(), 2, axis=2)
    words = _words(np.concatenate([forward, backward[..., ::-1]], axis=2), "<i4")
    near, far = np.moveaxis(words.reshape(-1, DIRECTIONS, 2), -1, 0)
    return near.copy(), far.copy()


@cache
def reach_bitboards() -> Array:
    """By `64 * code + from`."""
    return _words(rays().max(axis=2), "<u8").ravel()


@cache
def shadow_bitboards() -> Array:
    """By `64 * from + to`: the squares that a piece on `to` hides from `from`."""
    lines = rays()[QUEEN]
    shadows = (lines[:, :, :, None] & lines.transpose(1, 0, 2)[None]).any(axis=1)
    return _words(shadows, "<u8").ravel()


def _words(bits: Array, dtype: str) -> Array:
    return np.packbits(np.ascontiguousarray(bits), axis=-1, bitorder="little").view(dtype)
