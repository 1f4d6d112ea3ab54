"""GGUF's quantised types, taken apart as array code.

Each function gets uint16 `[rows, blocks, pairs]`, and works on both bytes of a pair at once.
"""

from __future__ import annotations

from collections.abc import Callable

import tensorweld as tw
from tensorweld import nn

_BOTH = 0x0101  # times a byte, gives it in both places


def _half(blocks: tw.Tensor, place: int) -> tw.Tensor:
    return tw.bitcast(blocks[..., place], tw.float16)


def _steps(count: int, step: int) -> tw.Tensor:
    return tw.arange(count, dtype=tw.uint16) * step


def _fields(packed: tw.Tensor, bits: int, run: int) -> tw.Tensor:
    """Of every `run` pairs, the lowest `bits` of each byte, then the next `bits`, and so on."""
    rows, blocks, size = packed.shape
    runs = packed.reshape(rows, blocks, size // run, 1, run)
    fields = (runs >> _steps(8 // bits, bits)[:, None]) & ((1 << bits) - 1) * _BOTH
    return fields.reshape(rows, blocks, size * 8 // bits)


def _bytes(pairs: tw.Tensor) -> tw.Tensor:
    """`[rows, bytes]`"""
    rows, blocks, size = pairs.shape
    return (pairs[..., None] >> _steps(2, 8)).astype(tw.uint8).reshape(rows, blocks * size * 2)


def _q8_0(blocks: tw.Tensor) -> nn.BlockMatrix:
    integers = blocks[..., 1:] ^ 128 * _BOTH
    return nn.BlockMatrix(_bytes(integers), _half(blocks, 0), bits=8, zero=128)


def _q4_0(blocks: tw.Tensor) -> nn.BlockMatrix:
    integers = _fields(blocks[..., 1:], 4, 8)
    return nn.BlockMatrix(_bytes(integers), _half(blocks, 0), bits=4, zero=8)


def _q5_0(blocks: tw.Tensor) -> nn.BlockMatrix:
    tops = blocks[..., 1:3, None] >> _steps(8, 2)  # they lie bit after bit, in the weights' order
    tops = ((tops & 1) << 4 | (tops & 2) << 11).reshape(*blocks.shape[:2], 16)
    integers = _fields(blocks[..., 3:], 4, 8) | tops
    return nn.BlockMatrix(_bytes(integers), _half(blocks, 0), bits=5, zero=16)


def _with_offsets(blocks: tw.Tensor, integers: tw.Tensor, bits: int) -> nn.BlockMatrix:
    """Eight scales and eight offsets of six bits share twelve bytes.

    The first four of each have a byte each, whose spare bits are the top of the other four.
    """

    def sixes(first: tw.Tensor, low: tw.Tensor) -> tw.Tensor:
        rest = (low & 0x0F * _BOTH) | (first >> 2 & 0x30 * _BOTH)
        return _bytes(tw.concat([first & 0x3F * _BOTH, rest], axis=-1))

    scales = _half(blocks, 0), sixes(blocks[..., 2:4], blocks[..., 6:8])
    offsets = _half(blocks, 1), sixes(blocks[..., 4:6], blocks[..., 6:8] >> 4)
    return nn.BlockMatrix(_bytes(integers), scales, bits=bits, zero=0, offsets=offsets)


def _q4_k(blocks: tw.Tensor) -> nn.BlockMatrix:
    return _with_offsets(blocks, _fields(blocks[..., 8:], 4, 16), 4)


def _q5_k(blocks: tw.Tensor) -> nn.BlockMatrix:
    integers = _fields(blocks[..., 24:], 4, 16) | _fields(blocks[..., 8:24], 1, 16) << 4
    return _with_offsets(blocks, integers, 5)


def _q6_k(blocks: tw.Tensor) -> nn.BlockMatrix:
    integers = _fields(blocks[..., :64], 4, 32) | _fields(blocks[..., 64:96], 2, 16) << 4
    scales = _half(blocks, 104), tw.bitcast(_bytes(blocks[..., 96:104]), tw.int8)
    return nn.BlockMatrix(_bytes(integers), scales, bits=6, zero=32)


# The pairs of bytes in a block of each type, and what takes it apart.
QUANTISED: dict[str, tuple[int, Callable[[tw.Tensor], nn.BlockMatrix]]] = {
    "Q8_0": (17, _q8_0),
    "Q4_0": (9, _q4_0),
    "Q5_0": (11, _q5_0),
    "Q4_K": (72, _q4_k),
    "Q5_K": (88, _q5_k),
    "Q6_K": (105, _q6_k),
}
