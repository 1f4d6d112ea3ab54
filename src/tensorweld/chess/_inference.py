"""An engine's integer inference for (768 → hidden)×2 → 1, with optional output buckets."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ._errors import ChessError, DataError
from ._export import padding
from ._fen import from_fens
from ._files import PathLike
from ._records import THEIRS, Array, as_records, piece_count, to_boards
from ._validity import CAUSES, fault_codes

INPUTS = 768
ACTIVATIONS = ("screlu", "crelu")
USUAL_BUCKETS = (1, 2, 4, 8, 16, 32)


class QuantisedNetwork:
    """A `quantised.bin` in the layout of `standard_save_list`.

    `hidden` and `buckets` (output buckets by material) are worked out from the file's length and
    padding unless given. The file records none of the other settings.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        hidden: int | None = None,
        buckets: int | None = None,
        activation: str = "screlu",
        qa: int = 255,
        qb: int = 64,
        scale: int = 400,
    ) -> None:
        if activation not in ACTIVATIONS:
            raise ChessError(f"activation {activation!r} is not one of {', '.join(ACTIVATIONS)}")
        sizes = {"hidden": hidden, "buckets": buckets, "qa": qa, "qb": qb, "scale": scale}
        for name, value in sizes.items():
            if value is not None and not 1 <= value <= 32_767:
                raise ChessError(f"{name} must be from 1 to 32767, not {value}")
        data = Path(path).read_bytes()
        self.hidden, self.buckets = hidden, buckets = _layout(path, data, hidden, buckets)
        self.activation, self.qa, self.qb, self.scale = activation, qa, qb, scale
        values = np.frombuffer(data, "<i2", _value_count(hidden, buckets))
        table, self._bias, output, self._output_bias = np.split(
            values, np.cumsum([INPUTS * hidden, hidden, 2 * hidden * buckets])
        )
        # An extra row of zeros stands for an empty square.
        self._table = np.append(table, np.zeros(hidden, np.int16)).reshape(-1, hidden)
        self._output = output.reshape(buckets, 2 * hidden)

    def evaluate(self, positions: str | Sequence[str] | Array) -> Array:
        """Centipawns for the side to move, one int32 for each FEN or bulletformat record.

        Accumulators wrap at 16 bits and the output at 32, as an engine's do.
        """
        records = positions if isinstance(positions, np.ndarray) else from_fens(positions)
        records = as_records(records)
        codes = fault_codes(records)
        for index in np.flatnonzero(codes):
            raise ChessError(f"record {index}: {CAUSES[codes[index]]}")
        scores = np.empty(len(records), np.int32)
        for start in range(0, len(records), 1024):
            scores[start : start + 1024] = self._scores(records[start : start + 1024])
        return scores

    def _scores(self, records: Array) -> Array:
        boards, square = to_boards(records).astype(np.intp), np.arange(64)
        theirs, kind = boards // THEIRS, boards % THEIRS
        sides = 384 * theirs + 64 * kind + square, 384 * (1 - theirs) + 64 * kind + (square ^ 56)
        sums = [self._accumulate(np.where(boards < 0, INPUTS, side)) for side in sides]
        active = np.clip(np.concatenate(sums, axis=1), 0, self.qa).astype(np.int32)
        squared = self.activation == "screlu"
        bucket = (piece_count(records) - 2) // -(-32 // self.buckets)
        products = (active * active if squared else active) * self._output[bucket]
        total = products.sum(axis=1, dtype=np.int32)
        total = (_divide(total, self.qa) if squared else total) + self._output_bias[bucket]
        return _divide(total * np.int32(self.scale), self.qa * self.qb)

    def _accumulate(self, features: Array) -> Array:
        accumulator = np.tile(self._bias, (len(features), 1))
        for column in features.T:
            accumulator += self._table[column]
        return accumulator


def _divide(numerator: Array, denominator: int) -> Array:
    """Division as C and Rust do it, towards zero."""
    quotient: Array = (numerator - np.fmod(numerator, denominator)) // denominator
    return quotient


def _value_count(hidden: int, buckets: int) -> int:
    return (INPUTS + 1) * hidden + buckets * (2 * hidden + 1)


def _layout(
    path: PathLike, data: bytes, hidden: int | None, buckets: int | None
) -> tuple[int, int]:
    """The hidden size and bucket count that account for every byte of the file."""
    if not data:
        raise DataError(path, "the file is empty")
    fits = []
    for count in [buckets] if buckets else USUAL_BUCKETS:
        width = hidden or (len(data) // 2 - count) // (INPUTS + 1 + 2 * count)
        size = 2 * _value_count(width, count)
        fillers = [padding(size)]
        if count == (buckets or 1):  # older exports pad with zeros, too weak a sign to guess from
            fillers += [bytes(len(padding(size))), b""]
        if width > 0 and size <= len(data) and data[size:] in fillers:
            fits.append((width, count))
    if len(fits) > 1:
        choices = " or ".join(f"hidden {width} with {count} buckets" for width, count in fits)
        raise DataError(path, f"the length fits {choices}; say which")
    if not fits:
        raise DataError(
            path,
            f"{len(data):,} bytes is not the size of an i16 (768→{hidden or 'N'})×2→{buckets or 1} "
            "network: the file is cut, or has king buckets, more layers or other sizes",
        )
    return fits[0]
