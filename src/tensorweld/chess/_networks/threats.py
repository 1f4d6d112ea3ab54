"""The inputs that pair up pieces, in Stormphrax's order: threats, and pawns near each other."""

from __future__ import annotations

import numpy as np

import tensorweld as tw

from .._data.records import BISHOP, KING, KNIGHT, PAWN, QUEEN, ROOK, Array
from .attacks import USUAL_ATTACKS
from .board import Board
from .features import FeatureSet, Pair, built_in
from .geometry import reach
from .packing import look_up
from .views import View

KINDS = KING + 1
VICTIMS = {
    PAWN: (KNIGHT, ROOK),
    KNIGHT: (PAWN, KNIGHT, BISHOP, ROOK, QUEEN),
    BISHOP: (PAWN, KNIGHT, BISHOP, ROOK),
    ROOK: (PAWN, KNIGHT, BISHOP, ROOK),
    QUEEN: (PAWN, KNIGHT, BISHOP, ROOK, QUEEN),
}
PAWN_SQUARES, MOST_PAWNS = 48, 16


def threats(*, slots: int = USUAL_ATTACKS) -> FeatureSet:
    """59,808 inputs: a piece attacks another, friend or enemy, on the mirrored board.

    They are numbered by the attacker's side and kind, the victim's side and kind, and the two
    squares. Kings take no part. `slots` is the room for a position's attacks, as in `attacks`.
    """
    starts, moves, size = _threat_tables()

    def side(view: View) -> tw.Tensor:
        attack = view.attacks(slots)
        piece = KINDS * attack.theirs + attack.kind
        victim = KINDS * attack.victim_theirs + attack.victim_kind
        start = look_up(starts, 2 * KINDS * piece + victim)
        move = look_up(moves, (piece << 12) | (attack.square << 6) | attack.victim_square)
        # Two pieces of one kind attack each other, and only the one on the higher square counts.
        once = (attack.kind != attack.victim_kind) | (attack.square > attack.victim_square)
        return tw.where(attack.present & (start >= 0) & once, start + move, -1)

    def indices(board: Board) -> Pair:
        stm, ntm = board.views(mirrored=True)
        return side(stm), side(ntm)

    return built_in(FeatureSet(size, indices, "threats"), "threats", slots=int(slots))


def pawn_pairs() -> FeatureSet:
    """4,560 inputs: two pawns stand on the same or neighbouring files, on the mirrored board.

    A pawn's number is `48 * theirs + square - 8`, and a pair's is `high * (high - 1) // 2 + low`.
    """
    # Each pawn meets the next eight round a circle. The last eight meetings repeat earlier ones.
    distances, pairs = range(1, MOST_PAWNS // 2 + 1), MOST_PAWNS * (MOST_PAWNS - 1) // 2
    new = np.arange(len(distances) * MOST_PAWNS).reshape(-1, MOST_PAWNS) < pairs

    def side(view: View) -> tw.Tensor:
        number = PAWN_SQUARES * view.theirs + view.square - 8
        pawns = tw.where(view.present & (view.kind == PAWN), number, -1)
        pawns = view.packed(pawns, MOST_PAWNS, "pawns")
        circle = tw.concat([pawns, pawns], axis=1)
        others = tw.stack([circle[:, n : n + MOST_PAWNS] for n in distances], axis=1)
        high, low = tw.maximum(pawns[:, None], others), tw.minimum(pawns[:, None], others)
        near = tw.asarray(new) & (low >= 0) & (abs((high & 7) - (low & 7)) <= 1)
        return tw.where(near, ((high * (high - 1)) >> 1) + low, -1).reshape(-1, new.size)

    def indices(board: Board) -> Pair:
        stm, ntm = board.views(mirrored=True)
        return side(stm), side(ntm)

    size = PAWN_SQUARES * (2 * PAWN_SQUARES - 1)
    return built_in(FeatureSet(size, indices, "pawn pairs"), "pawn_pairs")


def _threat_tables() -> tuple[Array, Array, int]:
    """Where each attacker and victim's block starts, each move's place in it, and the total."""
    moves = reach().reshape(2, KINDS, -1)
    counted = np.zeros((2, KINDS, 2, KINDS), bool)
    for kind, victims in VICTIMS.items():
        counted[:, kind, :, victims] = True
    sizes = (counted * moves.sum(axis=2)[:, :, None, None]).ravel()
    starts = np.where(counted.ravel(), sizes.cumsum() - sizes, -1)
    places = moves.cumsum(axis=2).ravel() - 1
    return starts.astype(np.int32), places.astype(np.int32), int(sizes.sum())
