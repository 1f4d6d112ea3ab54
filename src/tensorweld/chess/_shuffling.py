"""A seeded random order that needs no memory and is the same under every NumPy version."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ._records import Array

CHUNK = 1 << 15
ROUNDS = 3
FEWEST_BITS = 10  # narrower words have too few odd multipliers to mix well
LARGEST_COUNT = 1 << 32


def random_order(count: int, seed: Sequence[int]) -> Iterator[Array]:
    """Every index below `count` exactly once, a chunk at a time.

    Adding, multiplying by an odd number and folding the high half onto the low are each one-to-one
    on words of a given width, so rounds of them permute all such words. Those too large are left
    out. This costs a fraction of a Fisher-Yates shuffle, whose swaps miss the cache.
    """
    bits = max((count - 1).bit_length(), FEWEST_BITS)
    mask = np.uint32((1 << bits) - 1)
    keys = np.random.SeedSequence(list(seed)).generate_state(ROUNDS)
    multipliers = np.array([0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35], np.uint32)
    for start in range(0, 1 << bits, CHUNK):
        indices = np.arange(start, min(start + CHUNK, 1 << bits), dtype=np.uint32)
        for key, multiplier in zip(keys, multipliers, strict=True):
            indices += key
            indices *= multiplier
            indices &= mask
            indices ^= indices >> np.uint32(bits // 2)
        yield indices.compress(indices <= count - 1)
