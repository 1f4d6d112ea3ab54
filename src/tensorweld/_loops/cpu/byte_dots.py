"""Add up several dot products of bytes together, by the best instructions for their range."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np

from tensorweld._core.dtypes import int16, int32, uint32
from tensorweld._core.index import Dim
from tensorweld._loops.cpu.dots import Instructions, dot
from tensorweld._loops.ir import Register
from tensorweld._stages.expression import Apply, Number, Rewriter, Value, apply, number
from tensorweld._stages.stage import Stage

_ALL = 0xFFFFFFFF
_NIBBLES = 0x0F0F0F0F
_KINDS = ("dot_uint8_int8", "dot_int8", "dot_pairs")  # the best first


class Chain(Value):
    """A total to begin with, and then the two words of each dot product."""

    def define(self, *operands: Value) -> None:
        self.dtype, self.operands = int32, operands

    def rebuilt(self, operands: list[Value], dims: list[Dim]) -> Value:
        return Chain(*operands)

    @property
    def largest(self) -> int:
        """No unsigned byte is above this."""
        return max(max(_possible_bits(x).to_bytes(4)) for x in self.operands[1::2])


def chained(stage: Stage) -> Stage:
    """Instructions add to a total for nothing, and integers may be added in any order."""
    zero = number(0, int32)

    def joined(value: Value) -> Value:
        if _is(value, "dot_bytes"):
            return Chain(zero, *value.operands)
        if not (_is(value, "add") and any(isinstance(x, Chain) for x in value.operands)):
            return value
        (x, *some), (y, *more) = (
            each.operands if isinstance(each, Chain) else [each] for each in value.operands
        )
        start = y if x is zero else x if y is zero else apply("add", int32, x, y)
        return Chain(start, *some, *more)

    has_dots = any(_is(item, "dot_bytes") for item in stage.items)
    return stage.rewritten(Rewriter({}, joined)) if has_dots else stage


def _is(item: object, name: str) -> bool:
    return isinstance(item, Apply) and item.name == name


def _possible_bits(word: Value) -> int:
    """Those that may be set."""
    if isinstance(word, Number):
        return int(np.frombuffer(word.bits, uint32)[0])
    if _is(word, "and") or _is(word, "or"):
        x, y = map(_possible_bits, word.operands)
        return x & y if _is(word, "and") else x | y
    if _is(word, "shift_left") and isinstance(word.operands[1], Number):
        x, count = map(_possible_bits, word.operands)
        return x << min(count, 32) & _ALL
    return _ALL


def add_dots(
    total: Register, words: Sequence[Register], largest: int, native: Instructions
) -> Register:
    unsigned, signed = words[::2], words[1::2]
    lanes = max(x.lanes for x in (total, *words))
    kind = next((x for x in _KINDS if (x, lanes) in native), _KINDS[0])
    if kind != "dot_uint8_int8" and largest > 127:  # the others would saturate or see a sign
        low, high = (
            [word for x, y in zip(unsigned, signed, strict=True) for word in (x >> n & _NIBBLES, y)]
            for n in (0, 4)
        )
        upper = add_dots(total.builder.constant(0, int32), high, 15, native)
        return add_dots(total, low, 15, native) + (upper << 4)
    pairs = [(x.spread(lanes), y.spread(lanes)) for x, y in zip(unsigned, signed, strict=True)]
    if kind != "dot_pairs":
        return reduce(lambda so_far, pair: dot(kind, so_far, *pair, native), pairs, total)
    builder, together = total.builder, 2**15 // (2 * 128 * max(largest, 1))
    for start in range(0, len(pairs), together):  # as many as 16 bits can hold
        halves = (builder.pure(kind, int16, 2 * lanes, *x) for x in pairs[start : start + together])
        both = builder.pure("bitcast", uint32, lanes, reduce(Register.__add__, halves))
        total = dot("dot_int16", total, both, builder.constant(0x00010001, uint32), native)
    return total
