"""Which pieces attack which, found from the records' words in 32-bit arithmetic."""

from __future__ import annotations

from typing import NamedTuple

import tensorweld as tw

from .geometry import DIRECTIONS, ray_words
from .packing import count_bits, look_up

USUAL_ATTACKS = 128
_PIECE_BITS = 10  # a piece's code above its square


class Attacks(NamedTuple):
    """Every attack of one piece on another, friend or enemy, as `[batch, slots]` tensors.

    Rays stop at the first piece, and pins are ignored. Where `present` is false the other fields
    hold nonsense, but stay in their ranges, so that they can index a table.
    """

    present: tw.Tensor
    square: tw.Tensor
    kind: tw.Tensor
    theirs: tw.Tensor
    victim_square: tw.Tensor
    victim_kind: tw.Tensor
    victim_theirs: tw.Tensor


def attack_codes(
    records: tw.Tensor, present: tw.Tensor, square: tw.Tensor, code: tw.Tensor
) -> tw.Tensor:
    """For each slot and direction, the attacker above its victim in one number, or else -1.

    A piece's eight directions are the lanes of one vector. Backward rays are laid over the board
    turned by half a circle, so the lowest bit of a ray's pieces is always the first that it meets.
    """
    low, high = records[:, 0, None, None], records[:, 1, None, None]
    forward = tw.arange(DIRECTIONS, dtype=tw.int32) < DIRECTIONS // 2
    attacker = (code << 6) | square
    near, far = (look_up(table, attacker) for table in ray_words())
    near = near & tw.where(forward, low, _reversed(high))
    far = far & tw.where(forward, high, _reversed(low))
    lowest = tw.bitwise_trailing_zeros(tw.where(near != 0, near, far)).astype(tw.int32)
    target = tw.where(near != 0, lowest, lowest + 32) ^ (63 * (~forward).astype(tw.int32))

    upper = target >= 32
    below = tw.where(upper, high, low) & ((1 << (target & 31)) - 1)
    slot = count_bits(below) + tw.where(upper, count_bits(low), 0)
    first, second, third, fourth = (records[:, n, None, None] for n in range(2, 6))
    odd = (slot & 8) != 0
    word = tw.where(slot < 16, tw.where(odd, second, first), tw.where(odd, fourth, third))
    victim = (((word >> ((slot & 7) << 2)) & 15) << 6) | target

    both = (attacker << _PIECE_BITS)[:, :, None] | victim
    found = tw.where(present[:, :, None] & (target < 64), both, -1)
    return found.reshape(-1, square.shape[1] * DIRECTIONS)


def decoded(codes: tw.Tensor, side: int, flip: tw.Tensor | int) -> Attacks:
    """Those numbers as `side` sees them, with every square xored by `flip`."""
    both = tw.maximum(codes, 0) ^ ((flip | side << 9) * (1 + (1 << _PIECE_BITS)))
    attacker, victim = (
        (piece & 63, (piece >> 6) & 7, (piece >> 9) & 1) for piece in (both >> _PIECE_BITS, both)
    )
    return Attacks(codes >= 0, *attacker, *victim)


def _reversed(word: tw.Tensor) -> tw.Tensor:
    for level, mask in enumerate((0x55555555, 0x33333333, 0x0F0F0F0F, 0x00FF00FF, 0x0000FFFF)):
        word = ((word >> (1 << level)) & mask) | ((word & mask) << (1 << level))
    return word
