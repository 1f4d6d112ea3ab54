"""Feature sets and output buckets."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import tensorweld as tw
from tensorweld import nn
from tensorweld._flags import check_flags

from .._data.filters import name_of
from .._data.records import KING, Array
from .._errors import ChessError
from .board import Board

BLOCK, MERGED_BLOCK = 768, 704
Pair = tuple[tw.Tensor, tw.Tensor]


@dataclass(frozen=True)
class FeatureSet:
    """`size` inputs, of which `indices(board)` lists the active ones, padded with -1.

    It returns two `[batch, slots]` integer tensors: for the side to move, and for its opponent.
    A resumed run is checked against `name`, which is the function's by default. `factors`
    gives each input's row of a factoriser, which is an input of `chess768`, or -1 for none; by
    default the inputs are whole blocks of those 768.

    `a + b` is the two sets in one table: `b`'s inputs are numbered after `a`'s.
    """

    size: int
    indices: Callable[[Board], Pair]
    name: str = ""
    factors: Sequence[int] | None = field(default=None, kw_only=True, repr=False, compare=False)
    # How a description names a built-in set.
    _kind: dict[str, Any] | None = field(default=None, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.factors is None:
            return
        rows = np.asarray(self.factors)
        whole = rows.shape == (self.size,) and rows.dtype.kind in "iu"
        if not (whole and ((rows >= -1) & (rows < BLOCK)).all()):
            raise ChessError(
                f"the factors of {self} must be {self.size} whole numbers from -1 to {BLOCK - 1}"
            )

    def __add__(self, other: FeatureSet) -> FeatureSet:
        if not isinstance(other, FeatureSet):
            return NotImplemented

        def indices(board: Board) -> Pair:
            # Each part is checked alone, or its stray index would pass as one of the other's.
            stm, ntm = (
                tw.concat([a.indices, _shifted(b.indices, self.size)], axis=-1)
                for a, b in zip(self(board), other(board), strict=True)
            )
            return stm, ntm

        factors = [[-1] * x.size if x.factors is None else x.factors for x in (self, other)]
        joined = (*factors[0], *factors[1])
        both = FeatureSet(self.size + other.size, indices, f"{self} + {other}", factors=joined)
        parts = [self._kind, other._kind]
        return built_in(both, "joined", parts=parts) if all(parts) else both

    def __call__(self, board: Board) -> tuple[nn.SparseTensor, nn.SparseTensor]:
        """The two perspectives, ready for a layer."""
        sides = self.indices(board)
        if not isinstance(sides, tuple) or len(sides) != 2:
            raise ChessError(f"{self} must return a tuple of two arrays, one for each perspective")
        stm = nn.SparseTensor(sides[0], self.size, name=f"{self} stm")
        ntm = nn.SparseTensor(sides[1], self.size, name=f"{self} ntm")
        board._source.listed += [(stm.indices, self._kind, "stm"), (ntm.indices, self._kind, "ntm")]
        return stm, ntm

    def __str__(self) -> str:
        return self.name or name_of(self.indices)


def built_in(features: FeatureSet, kind: str, **settings: Any) -> FeatureSet:
    """A copy with other `indices` is no longer that, and so it is no argument of the class."""
    object.__setattr__(features, "_kind", {"kind": kind, **settings})
    return features


@dataclass(frozen=True)
class OutputBuckets:
    """`count` output buckets, of which `bucket(board)` chooses one for each position."""

    count: int
    bucket: Callable[[Board], tw.Tensor]
    name: str = ""

    def __str__(self) -> str:
        return self.name or name_of(self.bucket)


def chess768() -> FeatureSet:
    """One input for each colour, kind of piece and square."""

    def indices(board: Board) -> Pair:
        return _padded(board, *_piece_squares(board))

    return built_in(FeatureSet(BLOCK, indices, "chess768", factors=range(BLOCK)), "chess768")


def king_buckets(
    table: Sequence[int], *, mirrored: bool = False, merged_kings: bool = False
) -> FeatureSet:
    """A block of `chess768` for each bucket; each side uses the one that its king stands in.

    `table` gives the bucket of each of 64 squares, a1 first. If `mirrored`, it has 32 entries, for
    files a to d, and a side whose king is on another file sees the board flipped left to right.
    With `merged_kings` both kings use the own king's 64 inputs, so a block has 704. The squares
    of each bucket must then all touch, which tells the kings apart.
    """
    check_flags("king_buckets", mirrored=mirrored, merged_kings=merged_kings)
    squares, entries = 32 if mirrored else 64, list(table)
    if len(entries) != squares or not all(_is_whole(n) and 0 <= n < squares for n in entries):
        raise ChessError(
            f"a {'mirrored ' * mirrored}king bucket table needs {squares} whole numbers from 0 to "
            f"{squares - 1}, but has {len(entries)}: {entries}"
        )
    buckets = np.array(entries, np.int32).reshape(8, -1)
    count, block = int(buckets.max()) + 1, MERGED_BLOCK if merged_kings else BLOCK
    factors = _merged_factors(buckets) if merged_kings else np.tile(np.arange(BLOCK), count)
    starts = block * buckets
    if mirrored:
        starts = np.hstack([starts, starts[:, ::-1]])

    def side(index: tw.Tensor, king: tw.Tensor) -> tw.Tensor:
        if merged_kings:
            index = tw.where(index >= MERGED_BLOCK, index - BLOCK // 2, index)
        if mirrored:
            index = index ^ (((king >> 2) & 1) * 7)[:, None]
        return index + tw.gather(tw.asarray(starts.ravel()), king)[:, None]

    def indices(board: Board) -> Pair:
        stm, ntm = _piece_squares(board)
        return _padded(board, side(stm, board.king), side(ntm, board.their_king))

    name = f"{'mirrored ' * mirrored}king buckets {[int(n) for n in entries]}"
    name += " with merged kings" * merged_kings
    features = FeatureSet(count * block, indices, name, factors=tuple(factors.tolist()))
    flags = {"mirrored": bool(mirrored), "merged_kings": bool(merged_kings)}
    return built_in(features, "king_buckets", table=buckets.ravel().tolist(), **flags)


def material_count(count: int) -> OutputBuckets:
    """Bucket `(pieces - 2) // ceil(32 / count)`."""
    if not (_is_whole(count) and 1 <= count <= 32):
        raise ChessError(f"there can be 1 to 32 material buckets, not {count!r}")
    step = -(-32 // count)
    return OutputBuckets(count, lambda board: (board.piece_count - 2) // step, "material count")


def _is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral)


def _merged_factors(buckets: Array) -> Array:
    """A king on one of the bucket's squares is the own king, and on any other the opponent's."""
    factors = np.tile(np.arange(MERGED_BLOCK), (buckets.max() + 1, 1))
    factors[:, 64 * KING : 64 * (KING + 1)] += BLOCK // 2
    for bucket in np.unique(buckets):
        ranks, files = np.nonzero(buckets == bucket)
        if max(np.ptp(ranks), np.ptp(files)) > 1:
            raise ChessError(
                f"merged kings could not be told apart: the squares of bucket {bucket} do not all "
                "touch, so both kings can stand in it"
            )
        factors[bucket, 64 * KING + 8 * ranks + files] -= BLOCK // 2
    return factors.ravel()


def _shifted(indices: tw.Tensor, by: int) -> tw.Tensor:
    wide = indices.astype(tw.result_type(indices.dtype, tw.int32))
    return tw.where(wide >= 0, wide + by, -1)


def _piece_squares(board: Board) -> Pair:
    index, theirs = (board.kind << 6) + board.square, board.theirs != 0
    second_half = index + BLOCK // 2
    return tw.where(theirs, second_half, index), tw.where(theirs, index, second_half) ^ 56


def _padded(board: Board, stm: tw.Tensor, ntm: tw.Tensor) -> Pair:
    return tw.where(board.present, stm, -1), tw.where(board.present, ntm, -1)
