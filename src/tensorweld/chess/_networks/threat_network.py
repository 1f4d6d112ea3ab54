"""Stormphrax 8's network, and the file that the engine loads."""

from __future__ import annotations

import struct

import tensorweld as tw
from tensorweld import nn
from tensorweld._flags import check_flags

from .._data.records import Array
from .._errors import ChessError
from .accumulators import Accumulators
from .attacks import USUAL_ATTACKS
from .board import Board
from .export import NO_PADDING, SaveEntry, SaveList
from .features import king_buckets, material_count
from .network import Network, bucketed_layer, export_rounding
from .rescaling import rescale
from .threats import pawn_pairs, threats

MAGIC = b"CBNF"
KING_BUCKETS = (*range(8), *[8, 9, 10, 11] * 2, *[12, 12, 13, 13] * 2, *[14, 14, 15, 15] * 2)
BUCKETS, NARROW = 8, 32
QA, QB, SCALE = 255, 64, 400
# The engine divides a product of two activations by 256², where they stand for 1 at 255.
L1_SCALE = 128 * (256 / QA) ** 2
MOST_HIDDEN = 65_532  # the header has 16 bits for it
_NAME_BYTES = 48


def threat_network(
    name: str = "threats",
    hidden: int = 1024,
    *,
    quantisation_aware: bool = False,
    slots: int = USUAL_ATTACKS,
) -> Network:
    """(piece squares, pawn pairs and threats → hidden, pairwise)×2 → 32 → 64 → 1, in 8 buckets.

    Args:
        quantisation_aware: train on the weights as they will be rounded by the export.
        slots: the room for a position's attacks, as in `threats`.
    """
    check_flags("threat_network", quantisation_aware=quantisation_aware)
    if not (isinstance(hidden, int) and 0 < hidden <= MOST_HIDDEN and hidden % 4 == 0):
        raise ChessError(f"hidden must be a multiple of 4 up to {MOST_HIDDEN:,}, not {hidden}")
    squares = king_buckets(KING_BUCKETS, mirrored=True, merged_kings=True)
    first = Accumulators([squares, pawn_pairs() + threats(slots=slots)], hidden, factorised=True)
    buckets, (table, _, bias) = material_count(BUCKETS), first.save_list(QA)
    entries = [
        table,
        SaveEntry("l0w2", "i8", QA),
        bias,
        SaveEntry("l1w", "i8", L1_SCALE, transform=_inputs_in_fours),
        SaveEntry("l1b", "i32", QB**2),
        SaveEntry("l2w", "i32", QB, transform=_buckets_first),
        SaveEntry("l2b", "i32", QB**3),
        SaveEntry("l3w", "i32", QB, transpose=True),
        SaveEntry("l3b", "i32", QB**4),
    ]
    rounded = export_rounding(entries if quantisation_aware else [])

    def forward(b: tw.GraphBuilder, board: Board) -> tw.Tensor:
        bucket = buckets.bucket(board)

        def layer(number: int, x: tw.Tensor, width: int, shift: int = 0) -> tw.Tensor:
            return bucketed_layer(b, board, number, x, width, rounded, (bucket, BUCKETS), shift)

        products = [nn.pairwise_mul(nn.crelu(x)) for x in first(b, board, rounded)]
        h = tw.concat([rescale(x, shift=9) for x in products], axis=-1)
        z = layer(1, h, NARROW, shift=2)
        squares = rescale(tw.minimum(z * z, 1), shift=6)  # squared first, so a negative z counts
        both = tw.concat([nn.crelu(z), squares], axis=-1)
        out = layer(3, nn.crelu(layer(2, rescale(both, shift=6), 2 * NARROW)) + both, 1)
        return rescale(out, times=SCALE, over=QB**4, bits=64, final=True)

    settings = {
        "hidden": hidden,
        "features": str(first),
        "buckets": f"{buckets.count} by {buckets}",
        "activation": "crelu",
        "quantisation_aware": quantisation_aware,
    }
    bytes_ = {"l0w2": 127 / QA, "l1w": 127 / L1_SCALE}
    limits = first.limits | {tensor: (-most, most) for tensor, most in bytes_.items()}
    save_list: SaveList = [_header(name, hidden), *entries, NO_PADDING]
    return Network(name, forward, save_list, weight_limits=limits, settings=settings)


def _header(name: str, hidden: int) -> bytes:
    version, architecture, crelu = 1, 5, 0
    mirrored, merged_kings, pairwise, has_threats = 2, 4, 8, 0x80
    flags, inputs = mirrored | merged_kings | pairwise, (max(KING_BUCKETS) + 1) | has_threats
    text = name.encode(errors="replace")[:_NAME_BYTES].decode(errors="ignore").encode()
    fields = version, flags, architecture, crelu, hidden, inputs, BUCKETS, len(text), text
    return MAGIC + struct.pack(f"<HHxBBHBBB{_NAME_BYTES}s", *fields)


def _buckets_first(weights: Array) -> Array:
    """`[bucket, input, output]`."""
    return weights.reshape(len(weights), BUCKETS, -1).transpose(1, 0, 2)


def _inputs_in_fours(weights: Array) -> Array:
    """`[bucket, input // 4, output, input % 4]`, for an instruction that sums four products."""
    return weights.reshape(-1, 4, BUCKETS, NARROW).transpose(2, 0, 3, 1)
