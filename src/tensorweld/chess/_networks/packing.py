"""Moving the used entries of a padded list to its front, with no loop, sort or scatter."""

from __future__ import annotations

import numpy as np

import tensorweld as tw

from .._data.records import Array

WORD = 32
MOST_ENTRIES = 4096  # every slot is compared with every word
BYTES = 0x01010101
_BITS = np.arange(256)[:, None] >> np.arange(8) & 1
_PLACES = np.argsort(1 - _BITS, kind="stable").astype(np.int32).ravel()  # [byte, n]: nth set bit


def packed(entries: tw.Tensor, slots: int) -> tuple[tw.Tensor, tw.Tensor]:
    """The first `slots` entries of each row that are not -1, padded with -1; and how many it has.

    A row's used entries become the bits of a few words. Each slot finds its word from their
    running counts, and then its bit.
    """
    if spare := -entries.shape[1] % WORD:
        unused = tw.full((entries.shape[0], spare), -1, dtype=entries.dtype)
        entries = tw.concat([entries, unused], axis=1)
    length = entries.shape[1] // WORD
    lanes, order = tw.arange(WORD, dtype=tw.int32), tw.arange(length, dtype=tw.int32)
    used = (entries != -1).reshape(-1, length, WORD)
    words = tw.sum(used.astype(tw.int32) << lanes, axis=2, dtype=tw.int32)
    counts = count_bits(words)
    ends = tw.sum(tw.where(order[:, None] <= order, counts[:, :, None], 0), axis=1, dtype=tw.int32)
    slot, total = tw.arange(slots, dtype=tw.int32), ends[:, -1]
    # One sum counts the words that end before a slot, above, and their bits, below.
    passed = tw.where(ends[:, :, None] <= slot, counts[:, :, None] + (1 << 20), 0)
    passed = tw.sum(passed, axis=1, dtype=tw.int32)
    which = tw.minimum(passed >> 20, length - 1)
    word = tw.take_along_axis(words, unsigned(which), axis=1)
    place = nth_bit(word, running_counts(word) << 8, (slot - passed) & (WORD - 1))
    found = tw.take_along_axis(entries, unsigned(WORD * which + place), axis=1)
    return tw.where(slot < total[:, None], found, -1), total


def nth_bit(word: tw.Tensor, before: tw.Tensor, n: tw.Tensor) -> tw.Tensor:
    """The place of set bit number `n`. Each byte of `before` counts those in the lower bytes.

    One subtraction compares `n` with all four counts, and a table finds the bit in its byte.
    """
    margins = (n + 128) * BYTES - before
    start = ((((margins >> 12) & 0x080808) * 0x010101) >> 16) & 24  # 8 for each byte passed
    byte, nth = (word >> start) & 255, (margins >> start) & 7
    return start + look_up(_PLACES, (byte << 3) | nth)


def running_counts(word: tw.Tensor) -> tw.Tensor:
    """In each byte, how many bits are set in that byte and the lower ones."""
    for width, mask in ((1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F)):
        word = (word & mask) + ((word >> width) & mask)
    return word * BYTES


def count_bits(word: tw.Tensor) -> tw.Tensor:
    return tw.bitwise_count(unsigned(word)).astype(tw.int32)


def look_up(table: Array, index: tw.Tensor) -> tw.Tensor:
    return tw.gather(tw.asarray(table), unsigned(index))


def unsigned(x: tw.Tensor) -> tw.Tensor:
    """As an index, it needs no test for counting from the end."""
    return tw.bitcast(x, tw.uint32)
