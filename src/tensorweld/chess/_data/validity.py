"""Which bulletformat records are impossible, and why.

`fault_words` has no branch and no loop, so the same source runs on whole columns under NumPy or
tensorweld, and on one record at a time under numba.
"""

from __future__ import annotations

import operator
from functools import cache, reduce

import numpy as np

import tensorweld as tw

from .bits import Word, popcount, shared
from .records import NIBBLE_BITS, Array, columns, words

CAUSES = (
    "",
    "impossible position: more than 32 pieces",
    "invalid piece code",
    "impossible position: each side needs exactly one king",
    "the stored king squares disagree with the board",
    "impossible position: a pawn on the first or last rank",
    "the result is not a win, a draw or a loss",
)
KING_BYTE_EXCESS = 0xC0C0 << 24

# A plane has one bit for each of the 32 nibbles. NTH[n] is the n-th nibble's, counting from 1,
# and FIRST[n] has those of the first n.
NTH = np.array([0] + [1 << 4 * (i % 16) + i // 16 for i in range(32)] + [0] * 32, np.int64)
FIRST = np.cumsum(NTH)


@shared
def plane(low: Word, high: Word, bit: int) -> Word:
    return (low >> bit & NIBBLE_BITS) | (high >> bit & NIBBLE_BITS) << 1


@shared
def fault_words(
    occupied: Word, low: Word, high: Word, labels: Word, nth: Word, first: Word
) -> tuple[Word, ...]:
    """For each of `CAUSES[1:]`, a word that is non-zero where the record has that fault."""
    count = popcount(occupied)
    used = first[count]
    ones, twos, fours = plane(low, high, 0), plane(low, high, 1), plane(low, high, 2) & used
    kings = ones & fours
    their_king = kings & plane(low, high, 3)
    our_king = kings ^ their_king
    # Shifting a king's square to the top leaves the pieces up to and including that king.
    up_to_ours = occupied << ((labels >> 24 & 63) ^ 63)
    up_to_theirs = occupied << ((labels >> 32 & 63) ^ 7)
    misplaced = (our_king ^ nth[popcount(up_to_ours)]) | (their_king ^ nth[popcount(up_to_theirs)])
    on_end_ranks = first[popcount(occupied << 56)] | (used ^ first[popcount(occupied << 8)])
    return (
        (32 - count) >> 63,
        twos & fours,
        (popcount(our_king) ^ 1) | (popcount(their_king) ^ 1),
        misplaced | ~(up_to_ours & up_to_theirs) >> 63 | labels & KING_BYTE_EXCESS,
        on_end_ranks & ~(ones | twos | fours),
        (2 - (labels >> 16 & 255)) >> 63,
    )


def fault_codes(records: Array) -> Array:
    """For each record, an index into `CAUSES`: 0 if it is sound."""
    codes = np.zeros(len(records), np.uint8)
    for start in range(0, len(records), 8192):  # so that the temporaries stay in cache
        part = slice(start, start + 8192)
        faults = fault_words(*columns(records[part]), NTH, FIRST)
        for code, fault in reversed(list(enumerate(faults, 1))):
            if np.bitwise_or.reduce(fault):
                codes[part][fault != 0] = code
    return codes


def all_sound(records: Array) -> bool:
    """Whether no record has a fault, found by compiled code on the calling thread."""
    return not _compiled_check().forward({"words": words(records)})["faulty"]


@cache
def _compiled_check() -> tw.Graph:
    b = tw.GraphBuilder()
    stored = b.dense_input("words", (4,), tw.int64)
    occupied, low, high, labels = (stored[:, n] for n in range(4))
    faults = fault_words(occupied, low, high, labels, b.constant(NTH), b.constant(FIRST))
    return b.build(outputs={"faulty": tw.any(reduce(operator.or_, faults) != 0)}, threads=1)
