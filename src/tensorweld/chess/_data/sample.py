"""The positions that come with the package. `scripts/make_sample.py` makes them."""

from __future__ import annotations

from importlib import resources
from typing import NamedTuple

import numpy as np

from .._errors import DataError
from .bitboards import from_squares, played_record
from .records import Array, from_columns

VERSION = 1
HELD_OUT_EVERY = 10


class Sample(NamedTuple):
    """Bulletformat records in game order. No game has positions in both parts."""

    training: Array
    held_out: Array


def load_sample() -> Sample:
    """About 200,000 quiet positions of Stockfish self-play, with every tenth game held out."""
    source = resources.files(__package__) / "sample.npz"
    with source.open("rb") as file, np.load(file) as stored:
        if stored["version"] != VERSION:
            raise DataError(source, f"version {stored['version']} is not {VERSION}; reinstall")
        changes = stored["changes"].view(np.uint64)
        boards = np.bitwise_xor.accumulate(changes, axis=0).view(np.int8) - 1
        lengths = stored["game_length"]
        game = np.repeat(np.arange(len(lengths)), lengths)
        labels = stored["black_to_move"], stored["score"], stored["game_result"][game]
    records = from_columns(played_record(from_squares(boards), *np.array(labels, np.int64)))
    held_out = game % HELD_OUT_EVERY == 0
    return Sample(records[~held_out], records[held_out])
