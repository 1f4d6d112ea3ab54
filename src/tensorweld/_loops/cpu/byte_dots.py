"""Add up several dot products of bytes together, by the best instructions for their range."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest

import numpy as np

from tensorweld._core.dtypes import int16, int32, uint32
from tensorweld._core.index import Dim
from tensorweld._loops.cpu.dots import Instructions, dot
from tensorweld._loops.cpu.lanes import lanes_of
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


def add_up(
    chains: Sequence[Chain], register: Callable[[Value], Register], native: Instructions
) -> list[Register]:
    """A word of each chain in turn, since each instruction must wait for the one before it."""
    totals = [register(chain.operands[0]) for chain in chains]
    for steps in zip_longest(*(_steps(chain, register, native) for chain in chains)):
        totals = [old if new is None else new for old, new in zip(totals, steps, strict=True)]
    return totals


def _steps(
    chain: Chain, register: Callable[[Value], Register], native: Instructions
) -> Iterator[Register]:
    """The total so far, after each word."""
    total, largest = register(chain.operands[0]), chain.largest
    builder, lanes = total.builder, lanes_of(chain.variables)
    kind = next((x for x in _KINDS if (x, lanes) in native), _KINDS[0])
    shifts = [0]
    if kind != "dot_uint8_int8" and largest > 127:  # the others would saturate, or see a sign
        shifts, largest = [0, 4], 15
    room = 2**15 // (2 * 128 * max(largest, 1))  # for words, in sums of 16 bits
    pairs = list(zip(chain.operands[1::2], chain.operands[2::2], strict=True))
    halves: dict[int, Register] = {}
    for count, pair in enumerate(pairs, 1):
        word, signed = (register(x).spread(lanes) for x in pair)
        for shift in shifts:
            unsigned = word >> shift & _NIBBLES if shifts[1:] else word
            if kind == "dot_pairs":
                part = builder.pure(kind, int16, 2 * lanes, unsigned, signed)
                halves[shift] = halves[shift] + part if shift in halves else part
            elif shift:
                total += dot(kind, builder.constant(0, int32), unsigned, signed, native) << shift
            else:
                total = dot(kind, total, unsigned, signed, native)
        while halves and (count % room == 0 or count == len(pairs)):
            shift, part = halves.popitem()
            both = builder.pure("bitcast", uint32, lanes, part)
            weight = builder.constant(0x00010001 << shift, uint32)
            total = dot("dot_int16", total, both, weight, native)
        yield total
