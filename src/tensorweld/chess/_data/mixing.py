"""Which file a stream reads next."""

from __future__ import annotations

import heapq
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._errors import DataError
from .filters import Counts
from .readers.base import Cursor
from .reading import Dataset, Sifted


class Spot(NamedTuple):
    """Where a piece begins. What the piece holds depends on nothing else."""

    file: int
    lap: int  # how often the file has been read through
    cursor: Cursor


@dataclass(frozen=True)
class Mark:
    """Where a buffer begins."""

    epoch: int
    buffer: int  # counts within the epoch
    cursors: tuple[Cursor, ...]
    counts: Counts
    laps: tuple[int, ...] = ()  # of each file, if they have weights
    drawn: tuple[int, ...] = ()  # the positions that each has given, likewise


def first_mark(data: Dataset) -> Mark:
    zeros = (0,) * len(data.weights or ())
    return Mark(0, 0, tuple(reader.start for reader in data._readers), Counts(), zeros, zeros)


class Mixer:
    """Reads the files side by side, so that all of them end together with the epoch.

    `lengths` are the bytes that each is expected to hold.
    """

    def __init__(self, data: Dataset, start: Mark, lengths: Sequence[int]) -> None:
        self.data, self.start, self.lengths = data, start, lengths
        self.cursors, self.counts = list(start.cursors), start.counts.copy()
        self.laps = list(start.laps or [start.epoch] * len(lengths))
        self.waiting: list[tuple[float, int, int]] = []  # a heap of turns, ties and files
        for file in range(len(self.cursors)):
            self._offer(file)

    def turn(self, file: int) -> float:
        """The file with the least goes next."""
        return float(self.cursors[file][0] / self.lengths[file])

    def turn_per_byte(self, file: int) -> float:
        return 1 / self.lengths[file]

    def spot(self, file: int) -> Spot:
        return Spot(file, self.laps[file], tuple(self.cursors[file]))

    @property
    def next_spot(self) -> Spot:
        return self.spot(self.waiting[0][-1])

    @property
    def epoch_is_over(self) -> bool:
        return not self.waiting

    def advance(self, piece: Sifted) -> None:
        """Go past the piece at `next_spot`."""
        file = heapq.heappop(self.waiting)[-1]
        self.counts.add(piece.counts)
        self._move(file, piece)
        self._offer(file)

    def mark(self) -> Mark:
        """Where the following buffer begins."""
        if self.epoch_is_over:
            return Mark(self.start.epoch + 1, 0, first_mark(self.data).cursors, self.counts)
        return Mark(self.start.epoch, self.start.buffer + 1, tuple(self.cursors), self.counts)

    def _move(self, file: int, piece: Sifted) -> None:
        self.cursors[file] = piece.cursor

    def _offer(self, file: int) -> None:
        """Ties go in an order new to each epoch."""
        if self.data._readers[file].has_more(self.cursors[file]):
            tie = zlib.crc32(b"%d %d %d" % (self.data.seed, self.start.epoch, file))
            heapq.heappush(self.waiting, (self.turn(file), tie * 0x9E3779B1 % 2**32, file))


class WeightedMixer(Mixer):
    """Gives each file its share of the positions, going round it as often as that takes.

    An epoch is over when the last of the files has been read through once more.
    """

    def __init__(self, data: Dataset, start: Mark, lengths: Sequence[int]) -> None:
        self.weights, self.drawn = data.weights or (), list(start.drawn)
        self._unfinished = start.laps.count(start.epoch)
        super().__init__(data, start, lengths)

    def turn(self, file: int) -> float:
        return self.drawn[file] / self.weights[file]

    def turn_per_byte(self, file: int) -> float:
        read = self.laps[file] * self.lengths[file] + self.cursors[file][0]
        return float((self.drawn[file] + 1) / (read + 32) / self.weights[file])

    @property
    def epoch_is_over(self) -> bool:
        return not self._unfinished

    def mark(self) -> Mark:
        epoch, buffer = self.start.epoch, self.start.buffer + 1
        if self.epoch_is_over:
            epoch, buffer = epoch + 1, 0
        return Mark(epoch, buffer, (*self.cursors,), self.counts, (*self.laps,), (*self.drawn,))

    def _move(self, file: int, piece: Sifted) -> None:
        reader = self.data._readers[file]
        self.cursors[file] = piece.cursor
        self.drawn[file] += piece.counts.kept
        if not reader.has_more(piece.cursor):
            if not self.drawn[file]:
                raise DataError(reader.path, "it has a weight, but none of its positions is kept")
            self._unfinished -= self.laps[file] == self.start.epoch
            self.cursors[file], self.laps[file] = reader.start, self.laps[file] + 1
