"""Bit operations for code that runs on whole columns under NumPy, and on one word under numba.

Such code is marked `shared`. It has no branch on the data, and calls only other shared code and
the operations here, which `native.compiling` turns into single instructions. Everything is int64,
because numba turns a mix of signed and unsigned into floats.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

import tensorweld as tw

Word: TypeAlias = Any  # an int64, or an array of them
Words = TypeVar("Words", bound=tuple[Word, ...])
Function = TypeVar("Function", bound=Callable[..., Any])

SHARED: list[Callable[..., Any]] = []


def shared(function: Function) -> Function:
    """Let numba's kernels call `function` too."""
    SHARED.append(function)
    return function


def popcount(bits: Word) -> Word:
    if isinstance(bits, tw.Tensor):
        return tw.bitwise_count(bits.astype(tw.uint64)).astype(tw.int64)
    return np.bitwise_count(bits.view(np.uint64)).astype(np.int64)


def lowest(bits: Word) -> Word:
    """The place of the lowest set bit, or 64."""
    return popcount(~bits & (bits - 1))


def swap_bytes(bits: Word) -> Word:
    return bits.byteswap()


def minus(left: Word, right: Word) -> Word:
    """A subtraction that wraps. numba's own may assume that it does not."""
    return left - right


def changed_if(condition: Word, change: Callable[[Words], Words], words: Words) -> Words:
    """`change(words)` where `condition` is 1, and `words` where it is 0."""
    pairs = zip(words, change(words), strict=True)
    return cast(Words, tuple(old ^ (old ^ new) & -condition for old, new in pairs))


class Selection(NamedTuple):
    """A mask, and for each power of two, the bits that go down that far to close its gaps."""

    mask: Word
    moves: list[tuple[int, Word]]


def selection(mask: Word) -> Word:
    """`mask`, ready for `extract` and `deposit`, which also take a constant as it is."""
    mask = np.asarray(mask).view(np.uint64)
    moves, remaining, gaps = [], mask, ~mask << 1
    for distance in (1, 2, 4, 8, 16, 32):
        odd = gaps  # where an odd number of these gaps lie below
        for reach in (1, 2, 4, 8, 16, 32):
            odd = odd ^ odd << reach
        moving = odd & remaining
        remaining, gaps = remaining ^ moving | moving >> distance, gaps & ~odd
        moves.append((distance, moving))
    return Selection(mask, moves)


_constant_selection = cache(selection)


def extract(value: Word, selected: Word) -> Word:
    """The selected bits of `value`, packed at the low end."""
    mask, moves = selected if isinstance(selected, Selection) else _constant_selection(selected)
    packed = value.view(np.uint64) & mask
    for distance, moving in moves:
        moved = packed & moving
        packed ^= moved
        moved >>= distance
        packed |= moved
    return packed.view(np.int64)


def deposit(value: Word, selected: Word) -> Word:
    """The low bits of `value`, spread over the selected places."""
    mask, moves = selected if isinstance(selected, Selection) else _constant_selection(selected)
    spread = value.view(np.uint64).copy()
    for distance, moving in reversed(moves):
        change = spread << distance
        change ^= spread
        change &= moving
        spread ^= change
    return (spread & mask).view(np.int64)


@shared
def signed16(value: Word) -> Word:
    return value << 48 >> 48
