"""Stockfish 15.1's network, and the file that the engine loads."""

from __future__ import annotations

import struct
from functools import partial

import numpy as np

import tensorweld as tw
from tensorweld import nn
from tensorweld._flags import check_flags

from .._data.records import KING, Array
from .._errors import ChessError
from .board import SLOTS, Board
from .export import NO_PADDING, TYPES, SaveEntry
from .features import MERGED_BLOCK, FeatureSet, Pair, built_in
from .network import MOST_HIDDEN, Network, bucketed_layer, export_rounding
from .rescaling import rescale
from .views import View

MAGIC = struct.pack("<I", 0x7AF32F20)
ARCHITECTURE, FIRST_LAYER, STACK = 0x1C102EF2, 0x7F2344B8, 0x63336A4A
HIDDEN, BUCKETS, NARROW, SECOND = 1024, 8, 15, 32
QA, QB, UNITS = 127, 64, 16
# The engine's trainer takes an output of 1 for 600, where a recipe here takes it for 400.
_THEIR_SCALE, _SCALE = 600, 400
_OUTPUT = UNITS * _SCALE
_SHRINK = QA / (QA + 1)  # the engine divides a product by 128, where 127 stands for 1


def half_king_pieces() -> FeatureSet:
    """HalfKAv2_hm: a block for each square of the own king, which is mirrored onto files e to h."""

    def side(view: View) -> tw.Tensor:
        king = view.king[:, None]  # on files a to d
        plane = tw.where(view.kind == KING, 2 * KING, 2 * view.kind + view.theirs)
        bucket = 4 * (7 - (king >> 3)) + (king & 7)
        return tw.where(view.present, MERGED_BLOCK * bucket + 64 * plane + (view.square ^ 7), -1)

    def indices(board: Board) -> Pair:
        stm, ntm = board.views(mirrored=True)
        return side(stm), side(ntm)

    return built_in(FeatureSet(32 * MERGED_BLOCK, indices, "HalfKAv2_hm"), "HalfKAv2_hm")


def stockfish_network(
    name: str = "stockfish", hidden: int = HIDDEN, *, quantisation_aware: bool = False
) -> Network:
    """(HalfKAv2_hm → 1024, pairwise)×2 → 15 → 32 → 1, and piece-square values, in 8 buckets."""
    check_flags("stockfish_network", quantisation_aware=quantisation_aware)
    if not (isinstance(hidden, int) and 0 < hidden <= MOST_HIDDEN and hidden % 2 == 0):
        raise ChessError(f"hidden must be even, and up to {MOST_HIDDEN:,}, not {hidden}")
    features = half_king_pieces()
    first = [
        SaveEntry("l0b", "i16", QA),
        SaveEntry("l0w", "i16", QA),
        SaveEntry("psqt", "i32", _OUTPUT),
    ]
    stacks = [_stack(bucket) for bucket in range(BUCKETS)]
    entries = [*first, *stacks[0]]
    rounded = export_rounding(entries if quantisation_aware else [])

    def forward(b: tw.GraphBuilder, board: Board) -> tw.Tensor:
        choice, sides = ((board.piece_count - 1) // 4, BUCKETS), features(board)
        l0 = b.affine("l0", features.size, hidden, effective_inputs=SLOTS)
        table, bias = rounded("l0w", l0.weights), rounded("l0b", l0.bias)
        products = (nn.pairwise_mul(nn.crelu(x @ table + bias)) * _SHRINK for x in sides)
        h = tw.concat([rescale(x, shift=7) for x in products], axis=-1)
        z = bucketed_layer(b, board, 1, h, NARROW + 1, rounded, choice)
        z, skip = z[:, :NARROW], z[:, NARROW:]
        squares = tw.minimum(rescale(z * z, shift=19, bits=64) * _SHRINK, 1)
        u = tw.concat([squares, nn.crelu(rescale(z, shift=6))], axis=-1)
        y = nn.crelu(rescale(bucketed_layer(b, board, 2, u, SECOND, rounded, choice), shift=6))
        out = bucketed_layer(b, board, 3, y, 1, rounded, choice)
        skip = rescale(skip * (_THEIR_SCALE / _SCALE), times=UNITS * _THEIR_SCALE, over=QA * QB)
        values = rounded("psqt", b.weights("psqt", (features.size, BUCKETS)))
        material = nn.select(sides[0] @ values - sides[1] @ values, *choice)
        return rescale(out + skip + rescale(material / 2, over=2), over=UNITS, final=True)

    # The released network goes far beyond a recipe's usual limits.
    most = {x.name: min(np.iinfo(TYPES[x.dtype]).max, 2**22) / x.scale for x in entries}
    layers: list[SaveEntry | bytes] = []
    for stack in stacks:
        layers += [struct.pack("<I", STACK), *stack]
    return Network(
        name,
        forward,
        [header(name.encode(errors="replace")), *first, *layers, NO_PADDING],
        weight_limits={tensor: (-limit, limit) for tensor, limit in most.items()},
        settings={
            "hidden": hidden,
            "features": str(features),
            "buckets": f"{BUCKETS} by Stockfish's rule",
            "activation": "crelu",
            "quantisation_aware": quantisation_aware,
        },
    )


def header(text: bytes) -> bytes:
    return (
        MAGIC + struct.pack("<II", ARCHITECTURE, len(text)) + text + struct.pack("<I", FIRST_LAYER)
    )


def _stack(bucket: int) -> list[SaveEntry]:
    scales = {"l1": (QA * QB, QB), "l2": (QA * QB, QB), "l3": (_OUTPUT, _OUTPUT / QA)}
    own = partial(_of_bucket, bucket)
    return [
        entry
        for layer, (bias, weights) in scales.items()
        for entry in (
            SaveEntry(f"{layer}b", "i32", bias, transform=own),
            SaveEntry(f"{layer}w", "i8", weights, transform=own),
        )
    ]


def _of_bucket(bucket: int, values: Array) -> Array:
    """A bias, or a matrix as `[outputs, inputs]` with zeros up to a multiple of 32 inputs."""
    own = np.split(values, BUCKETS, axis=-1)[bucket].T
    return np.pad(own, [(0, 0), (0, -own.shape[1] % 32)]) if own.ndim > 1 else own
