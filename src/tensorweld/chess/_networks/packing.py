"""Moving the used entries of a padded list to its front, with no loop, sort or scatter."""

from __future__ import annotations

import tensorweld as tw

from .._data.records import Array

WORD = 32
MOST_ENTRIES = 1024  # every slot is compared with every word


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
    before = tw.sum(tw.where(order[:, None] < order, counts[:, :, None], 0), axis=1, dtype=tw.int32)
    tags = before + (WORD * order << 16)  # a word's first entry, above its first slot
    slot, total = tw.arange(slots, dtype=tw.int32), before[:, -1] + counts[:, -1]
    word, tag = words[:, :1], tags[:, :1]
    for n in range(1, length):
        reached = slot >= before[:, n, None]
        word = tw.where(reached, words[:, n, None], word)
        tag = tw.where(reached, tags[:, n, None], tag)
    place = (tag >> 16) + nth_bit(word, slot - (tag & 0xFFFF))
    found = tw.take_along_axis(entries, unsigned(place), axis=1)
    return tw.where(slot < total[:, None], found, -1), total


def nth_bit(word: tw.Tensor, n: tw.Tensor) -> tw.Tensor:
    """The place of set bit number `n`, by halving. It is from 0 to 31 even if there is none."""
    counts = {1: word}  # by width: how many bits are set in each field of that width
    for width, mask in ((1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F), (8, 0x00FF00FF)):
        counts[2 * width] = (counts[width] & mask) + ((counts[width] >> width) & mask)
    place = tw.zeros_like(n)
    for width in reversed(counts):
        lower = (counts[width] >> place) & (2 * width - 1)
        place, n = tw.where(n < lower, place, place + width), tw.where(n < lower, n, n - lower)
    return place


def count_bits(word: tw.Tensor) -> tw.Tensor:
    return tw.bitwise_count(unsigned(word)).astype(tw.int32)


def look_up(table: Array, index: tw.Tensor) -> tw.Tensor:
    return tw.gather(tw.asarray(table), unsigned(index))


def unsigned(x: tw.Tensor) -> tw.Tensor:
    """As an index, it needs no test for counting from the end."""
    return tw.bitcast(x, tw.uint32)
