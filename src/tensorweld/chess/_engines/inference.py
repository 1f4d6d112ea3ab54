"""An engine's integer inference for (768 → hidden)×2 → 1, with optional output buckets."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tensorweld._files import PathLike

from .._data.bitboards import to_boards
from .._data.records import THEIRS, Array, piece_count
from .._errors import ChessError
from .._networks.active import sound_records
from .layouts import INPUTS, find_layout

ACTIVATIONS = ("screlu", "crelu")


class QuantisedNetwork:
    """A `quantised.bin` in the layout of `standard_save_list`.

    `hidden` and `buckets` (output buckets by material) are worked out from the file's length and
    padding unless given, and a file that another layout fits as well is refused. The file records
    none of the other settings.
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
        layout = find_layout(path, data, hidden, buckets)
        self.hidden, self.buckets = hidden, buckets = layout.hidden, layout.buckets
        self.activation, self.qa, self.qb, self.scale = activation, qa, qb, scale
        values = np.frombuffer(data, "<i2", layout.size // 2)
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
        records = sound_records(positions)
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
