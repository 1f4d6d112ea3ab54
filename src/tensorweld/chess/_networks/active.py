"""Which inputs a position has, for comparing with an engine."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

import tensorweld as tw

from .._data.fen import from_fens
from .._data.records import Array, as_records
from .._data.validity import CAUSES, fault_codes
from .._errors import ChessError
from .board import Board
from .features import FeatureSet

_CHUNK = 16_384


def sound_records(positions: str | Sequence[str] | Array) -> Array:
    """FENs or records as records, of which none is impossible."""
    is_records = isinstance(positions, np.ndarray | np.void) and positions.dtype.kind != "U"
    records = as_records(positions if is_records else from_fens(positions))  # type: ignore[arg-type]
    codes = fault_codes(records)
    for index in np.flatnonzero(codes):
        raise ChessError(f"record {index}: {CAUSES[codes[index]]}")
    return records


def active_features(
    feature_set: FeatureSet, positions: str | Sequence[str] | Array, *, device: str = "cpu"
) -> tuple[Array, Array]:
    """The active inputs of FENs or records, for the side to move and for its opponent.

    Each array has a row for each position: its indices in ascending order, and then -1 up to the
    length of the longest. They come from the code that training runs.
    """
    if not isinstance(feature_set, FeatureSet):
        raise ChessError(f"expected a FeatureSet, such as chess.threats(), not {feature_set!r}")
    records, b = sound_records(positions), tw.GraphBuilder()
    board = Board(b)
    stm, ntm = (side.indices for side in feature_set(board))
    graph = b.build(outputs={"stm": stm, "ntm": ntm}, device=device)
    chunks = []
    for start in range(0, len(records), _CHUNK):
        batch = board.inputs(records[start : start + _CHUNK])
        with board.naming_positions(batch, first=start):
            chunks.append([_sorted(x) for x in graph.forward(batch).values()])
    width = max((x.shape[1] for chunk in chunks for x in chunk), default=0)
    found = np.full((2, len(records), width), -1, np.result_type(stm.dtype, ntm.dtype))
    for number, chunk in enumerate(chunks):
        for side, x in zip(found, chunk, strict=True):
            side[number * _CHUNK : (number + 1) * _CHUNK, : x.shape[1]] = x
    return found[0], found[1]


def _sorted(indices: Array) -> Array:
    rows = indices.reshape(len(indices), -1)
    ordered = np.sort(rows.view(f"u{rows.itemsize}"), axis=1).view(rows.dtype)  # -1 comes last
    return ordered[:, : (rows >= 0).sum(axis=1).max()].copy()
