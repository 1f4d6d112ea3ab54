"""Feature sets and output buckets."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

import tensorweld as tw
from tensorweld import nn
from tensorweld._flags import check_flags

from .._data.filters import name_of
from .._errors import ChessError
from .board import Board

BLOCK = 768
Pair = tuple[tw.Tensor, tw.Tensor]


@dataclass(frozen=True)
class FeatureSet:
    """`size` inputs, of which `indices(board)` lists the active ones, padded with -1.

    It returns two `[batch, slots]` integer tensors: for the side to move, and for its opponent.
    A resumed run is checked against `name`, which is the function's by default.
    """

    size: int
    indices: Callable[[Board], Pair]
    name: str = ""

    def __call__(self, board: Board) -> tuple[nn.SparseTensor, nn.SparseTensor]:
        """The two perspectives, ready for a layer."""
        sides = self.indices(board)
        if not isinstance(sides, tuple) or len(sides) != 2:
            raise ChessError(f"{self} must return a tuple of two arrays, one for each perspective")
        stm, ntm = sides
        return (
            nn.SparseTensor(stm, self.size, name=f"{self} stm"),
            nn.SparseTensor(ntm, self.size, name=f"{self} ntm"),
        )

    def __str__(self) -> str:
        return self.name or name_of(self.indices)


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
    return FeatureSet(BLOCK, lambda board: _padded(board, *_piece_squares(board)), "chess768")


def king_buckets(table: Sequence[int], *, mirrored: bool = False) -> FeatureSet:
    """A block of `chess768` for each bucket; each side uses the one that its king stands in.

    `table` gives the bucket of each of 64 squares, a1 first. If `mirrored`, it has 32 entries, for
    files a to d, and a side whose king is on another file sees the board flipped left to right.
    """
    check_flags("king_buckets", mirrored=mirrored)
    squares, entries = 32 if mirrored else 64, list(table)
    if len(entries) != squares or not all(_is_whole(n) and 0 <= n < squares for n in entries):
        raise ChessError(
            f"a {'mirrored ' * mirrored}king bucket table needs {squares} whole numbers from 0 to "
            f"{squares - 1}, but has {len(entries)}: {entries}"
        )
    starts = BLOCK * np.array(entries, np.int32).reshape(8, -1)
    if mirrored:
        starts = np.hstack([starts, starts[:, ::-1]])

    def side(index: tw.Tensor, king: tw.Tensor) -> tw.Tensor:
        if mirrored:
            index = index ^ (((king >> 2) & 1) * 7)[:, None]
        return index + tw.gather(tw.asarray(starts.ravel()), king)[:, None]

    def indices(board: Board) -> Pair:
        stm, ntm = _piece_squares(board)
        return _padded(board, side(stm, board.king), side(ntm, board.their_king))

    name = f"{'mirrored ' * mirrored}king buckets {[int(n) for n in entries]}"
    return FeatureSet(int(starts.max()) + BLOCK, indices, name)


def material_count(count: int) -> OutputBuckets:
    """Bucket `(pieces - 2) // ceil(32 / count)`."""
    if not (_is_whole(count) and 1 <= count <= 32):
        raise ChessError(f"there can be 1 to 32 material buckets, not {count!r}")
    step = -(-32 // count)
    return OutputBuckets(count, lambda board: (board.piece_count - 2) // step, "material count")


def _is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral)


def _piece_squares(board: Board) -> Pair:
    index, theirs = (board.kind << 6) + board.square, board.theirs != 0
    second_half = index + BLOCK // 2
    return tw.where(theirs, second_half, index), tw.where(theirs, index, second_half) ^ 56


def _padded(board: Board, stm: tw.Tensor, ntm: tw.Tensor) -> Pair:
    return tw.where(board.present, stm, -1), tw.where(board.present, ntm, -1)
