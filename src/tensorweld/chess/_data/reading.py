"""Reading files of any format in order, through the filters."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorweld._files import PathLike
from tensorweld._flags import check_flags

from .._errors import ChessError, DataError
from .filters import Counts, Filters, Keep
from .positions import Positions
from .readers.base import Cursor, Reader
from .readers.detect import open_reader
from .readers.fixed import ArrayReader
from .records import OPAQUE, RECORD, Array, as_records
from .sieve import Sieve

MOST_THREADS = 256

Source = PathLike | Array
Sources = Source | Sequence[Source]
Progress = Callable[[int, int], None]


class Sifted(NamedTuple):
    """A piece of a file, with the indices that the filters keep (None for all)."""

    positions: Positions
    kept: Array | None
    cursor: Cursor
    counts: Counts
    choice: Array | None  # `kept`, as it was before any compacting

    def compacted(self) -> Sifted:
        """Without the dropped positions, which need not take up memory while it waits."""
        if self.kept is None:
            return self
        return self._replace(positions=self.positions[self.kept], kept=None)


class Dataset:
    """Files of any formats, or arrays of records, and the rules for reading them.

    Iterating gives `Positions`, some tens of thousands at a time, in file order.

    Args:
        sources: a path or an array of `RECORD`, or a sequence of them.
        format: one of `FORMATS` for every file; by default each is detected from its content.
        filter: a `Filter` for all files, or a mapping from format to `Filter`. Formats that it
            leaves out get their `default_filter`; `Filter()` keeps every record.
        keep: functions from `Positions` to a boolean array that is true for those to keep. They
            see every sound position, and must depend on nothing else if a stream is to resume.
        skip_bad: count corrupt records, lines and games and go on, instead of raising `DataError`.
        seed: for the random filters and for shuffling.
        weights: each source's share of a stream's positions, in any unit. A file is read again as
            often as its share takes. By default each is read once in an epoch.
        threads: how many decode and filter for a stream, which does not affect its batches. By
            default one for every four cores, up to 8, or just one if there are `keep` functions.
    """

    weights: tuple[float, ...] | None = None
    threads: int | None = None

    def __init__(
        self,
        sources: Sources,
        *,
        format: str | None = None,
        filter: Filters = None,
        keep: Keep | Sequence[Keep] = (),
        skip_bad: bool = False,
        seed: int = 0,
        weights: Sequence[float] | None = None,
        threads: int | None = None,
    ) -> None:
        check_flags("Dataset", skip_bad=skip_bad)
        if seed < 0:
            raise ChessError(f"the seed must not be negative, but is {seed}")
        if threads is not None and threads not in range(1, MOST_THREADS + 1):
            raise ChessError(
                f"a loader's threads must be from 1 to {MOST_THREADS}, not {threads!r}"
            )
        listed = [sources] if isinstance(sources, str | os.PathLike | np.ndarray) else list(sources)
        if not listed:
            raise ChessError("no data files were given")
        self.skip_bad, self.seed, self.threads = skip_bad, int(seed), threads and int(threads)
        self.weights = None if weights is None else _checked_weights(weights, len(listed))
        self.counts = Counts()
        """What the latest iteration has read, dropped and skipped so far."""
        self._sieve = Sieve(filter, keep)
        self._readers = [_reader(source, index, format) for index, source in enumerate(listed)]
        self._note_missing_results()
        for reader in [] if skip_bad else self._readers:
            reader.glance()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_without_results" not in state:  # pickled by version 0.1.0, whose readers knew less
            for reader in self._readers:
                if not isinstance(reader, ArrayReader):
                    fresh = type(reader)(reader._absolute_path, reader.size)
                    vars(reader).update(vars(fresh), path=reader.path)
            self._note_missing_results()

    def _note_missing_results(self) -> None:
        self._results_unused = False  # known of a training run's data, once that is checked
        self._without_results = [reader.path for reader in self._readers if not reader.has_results]

    @property
    def formats(self) -> list[str]:
        """The format of each source. A book has no scores, so its positions score 0."""
        return [reader.format for reader in self._readers]

    def __iter__(self) -> Iterator[Positions]:
        self._warn_of_missing_results()
        return (positions for _, positions in self._in_order())

    def records(self) -> Array:
        """Every kept record, in one array in memory."""
        pieces = [np.array(positions.records.view(OPAQUE)) for positions in self]
        return np.concatenate([np.empty(0, OPAQUE), *pieces]).view(RECORD)

    def _require_results(self, reason: str) -> None:
        for path in self._without_results:
            raise DataError(path, f"its header names no column result or wdl, but {reason}")

    def _warn_of_missing_results(self) -> None:
        for path in [] if self._results_unused else self._without_results:
            message = f"{path} has no column of results, so its records all hold a draw"
            warnings.warn(message, stacklevel=3)

    def _in_order(self, progress: Progress | None = None) -> Iterator[tuple[int, Positions]]:
        self.counts = counts = Counts()
        done, total = 0, sum(reader.length for reader in self._readers)
        for index, reader in enumerate(self._readers):
            cursor, read_before = reader.start, counts.read
            while reader.has_more(cursor):
                piece = self._sift(index, cursor, lap=0).compacted()
                cursor = piece.cursor
                counts.add(piece.counts)
                if progress:
                    progress(done + reader.progress(cursor), total)
                if len(piece.positions):
                    yield index, piece.positions
            if counts.read == read_before and not self.skip_bad:
                raise DataError(reader.path, reader.nothing_found)
            done += reader.length

    def _sift(self, index: int, cursor: Cursor, lap: int, seams: bool = False) -> Sifted:
        """Any thread may call this, and the same arguments always give the same piece."""
        reader = self._readers[index]
        rules = self._sieve.for_decoder(reader.format)
        piece = reader.read_piece(cursor, rules, seams)
        if piece.errors and not self.skip_bad:
            raise piece.errors[0]
        counts = piece.counts()
        seed = self.seed, lap, index, cursor[0]
        try:
            kept = self._sieve.apply(piece.positions, counts, seed, rules)
        except ChessError as error:
            raise DataError(reader.path, f"cannot filter: {error}") from error
        return Sifted(piece.positions, kept, piece.cursor, counts, kept)


def _checked_weights(weights: Sequence[float], sources: int) -> tuple[float, ...]:
    if len(weights) != sources:
        raise ChessError(f"give a weight for each of the {sources} files, not {len(weights)}")
    for weight in weights:
        if isinstance(weight, str) or not 0 < weight < math.inf:
            raise ChessError(f"a file's weight must be a number above 0, not {weight!r}")
    if max(weights) > 1e9 * min(weights):
        raise ChessError("a file's weight may be at most a billion times another's")
    return tuple(map(float, weights))


def as_dataset(data: Dataset | Sources) -> Dataset:
    return data if isinstance(data, Dataset) else Dataset(data)


def _reader(source: Source, index: int, format: str | None) -> Reader:
    if not isinstance(source, np.ndarray):
        return open_reader(source, format)
    if not len(records := as_records(source)):
        raise ChessError(f"array {index} holds no positions")
    return ArrayReader(f"array {index}", records)


def open_bulletformat(path: PathLike) -> Array:
    """A bulletformat file as a read-only, memory-mapped array of `RECORD`.

    Every record is checked first; an empty or cut file or an impossible record raises `DataError`.
    """
    data = Dataset(path, format="bulletformat")
    if data._readers[0].packed:
        raise DataError(path, "a compressed file cannot be mapped; read it with a Dataset")
    for _ in data:
        pass
    return np.memmap(path, RECORD, mode="r")
