"""Whole-file jobs in bounded memory: convert, rescore, shuffle, interleave and summarise."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, BinaryIO

import numpy as np

from tensorweld._errors import OutputExistsError
from tensorweld._files import PathLike, atomic_output
from tensorweld._flags import check_flags

from .._errors import ChessError, DataError
from .filters import Counts, Filter, default_filter
from .positions import Positions
from .readers.base import ERRORS_KEPT
from .readers.detect import open_reader
from .readers.fixed import ArrayReader
from .reading import Dataset, Progress, Sources, as_dataset
from .records import OPAQUE, RECORD, Array
from .rules import FILLER_SCORE
from .sieve import Sieve
from .writers import GAME_OUTPUTS, check_writable, encoded

DEFAULT_MEMORY = 128 << 20
BYTES_IN_FLIGHT = 80  # for each record being shuffled: itself, its copy and two indices


def convert(
    data: Dataset | Sources,
    output: PathLike,
    *,
    to: str = "bulletformat",
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Counts:
    """Write the kept positions, in order, as bulletformat, text, viriformat or binpack.

    `output` appears only when whole. It may never be an input, and replaces another file only with
    `overwrite`. `progress` is called with the work done and the total. The last two formats are
    filtered when they are read, so for them, sources that are no `Dataset` get no filter here.
    """
    check_flags("convert", overwrite=overwrite)
    return _rewrite(data, lambda positions: positions, output, to, overwrite, progress)


def rescore(
    data: Dataset | Sources,
    evaluate: Callable[[Array], Array],
    output: PathLike,
    *,
    to: str = "bulletformat",
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Counts:
    """`convert`, with the scores that `evaluate` gives, such as a `QuantisedNetwork`'s.

    It takes an array of `RECORD`, and returns each one's score for the side to move. Those are
    rounded and limited to ±32,000. Filters see the old scores, and Stockfish's fillers stay.
    """
    check_flags("rescore", overwrite=overwrite)

    def relabelled(positions: Positions) -> Positions:
        records = positions.records.view(OPAQUE).copy().view(RECORD)
        scores = np.asarray(evaluate(positions.records))
        if scores.shape != records.shape or not np.isfinite(scores).all():
            raise ChessError(
                f"evaluate must return {len(records)} finite scores, one for each position, "
                f"but gave {np.isfinite(scores).sum()} in the shape {scores.shape}"
            )
        fillers = default_filter(positions.format).filter_filler & (positions.score == FILLER_SCORE)
        records["score"] = np.where(fillers, FILLER_SCORE, np.rint(scores).clip(-32_000, 32_000))
        return Positions(records, positions.format, positions._details)

    return _rewrite(data, relabelled, output, to, overwrite, progress)


def _rewrite(
    data: Dataset | Sources,
    change: Callable[[Positions], Positions],
    output: PathLike,
    to: str,
    overwrite: bool,
    progress: Progress | None,
) -> Counts:
    if not isinstance(data, Dataset):
        data = Dataset(data, filter=Filter() if to in GAME_OUTPUTS else None)
    check_writable(to, readers := data._readers)
    with _output(data, output, overwrite) as file:
        pieces = ((readers[index], change(piece)) for index, piece in data._in_order(progress))
        file.writelines(encoded(pieces, to))
    return data.counts


def shuffle(
    data: Dataset | Sources,
    output: PathLike,
    *,
    memory: int = DEFAULT_MEMORY,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Counts:
    """Write the kept positions as bulletformat in a uniformly random order, as `convert` would.

    It uses about `memory` bytes, and a temporary file beside `output` and as large.
    """
    check_flags("shuffle", overwrite=overwrite)
    if memory < 1 << 20:
        raise ChessError(f"shuffling needs at least 1 MiB of memory, not {memory} bytes")
    if memory > 1 << 50:
        raise ChessError("shuffling can use at most 1 PiB of memory")
    data, size = as_dataset(data), memory // BYTES_IN_FLIGHT
    random = np.random.default_rng(data.seed)
    with _output(data, output, overwrite) as file, _spool(output) as spool:
        runs = []
        for run in _regrouped(data, size, _first_half(progress)):
            spool.write(_bytes(run.take(random.permutation(len(run)))))
            runs.append(len(run))
        for block, _ in _random_shares(spool, runs, size, random, progress):
            file.write(_bytes(block.take(random.permutation(len(block)))))
    return data.counts


def interleave(
    data: Dataset | Sources,
    output: PathLike,
    *,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Counts:
    """Merge the files at random into one bulletformat file, keeping the order within each.

    Shuffled inputs give a shuffled output. It uses a temporary file beside `output` and as large.
    """
    check_flags("interleave", overwrite=overwrite)
    data = as_dataset(data)
    random = np.random.default_rng(data.seed)
    with _output(data, output, overwrite) as file, _spool(output) as spool:
        runs = [0] * len(data.formats)
        for index, positions in data._in_order(_first_half(progress)):
            spool.write(_bytes(positions.records))
            runs[index] += len(positions)
        for block, shares in _random_shares(spool, runs, 1 << 18, random, progress):
            owners = random.permutation(np.repeat(np.arange(len(runs)), shares))
            merged = np.empty_like(block)
            merged[np.argsort(owners, kind="stable")] = block
            file.write(_bytes(merged))
    return data.counts


@dataclass
class Summary:
    """What a file holds. The figures cover its `described` positions, filtered or not."""

    path: str
    format: str
    size: int
    counts: Counts = field(default_factory=Counts)
    """With the format's default filter."""
    errors: list[DataError] = field(default_factory=list)
    """The first ten faults; `counts.bad` counts them all."""
    losses: int = 0
    draws: int = 0
    wins: int = 0
    """For the side to move, as the scores are. All three are 0 if the file has no results."""
    lowest_score: int = 32_767
    highest_score: int = -32_768
    score_sum: int = 0
    piece_sum: int = 0
    described: int = 0
    """The sound positions, less those that no filter could keep, as when a PGN has no score."""


def summarise(
    path: PathLike, *, format: str | None = None, progress: Progress | None = None
) -> Summary:
    """Read a whole file, going on past any faults, and say what is in it."""
    reader, sieve = open_reader(path, format), Sieve(None, ())
    summary, cursor = Summary(reader.path, reader.format, reader.stored_size), reader.start
    while reader.has_more(cursor):
        piece = reader.read_piece(cursor)
        positions, cursor = piece.positions, piece.cursor
        summary.errors = (summary.errors + piece.errors)[:ERRORS_KEPT]
        summary.counts.add(piece.counts())
        summary.described += len(positions)
        sieve.apply(positions, summary.counts, ())
        results = positions.result if reader.has_results else np.empty(0, int)
        losses, draws, wins = np.bincount(results, minlength=3).tolist()
        summary.losses += losses
        summary.draws += draws
        summary.wins += wins
        summary.lowest_score = int(positions.score.min(initial=summary.lowest_score))
        summary.highest_score = int(positions.score.max(initial=summary.highest_score))
        summary.score_sum += int(positions.score.sum())
        summary.piece_sum += int(positions.piece_count.sum())
        if progress:
            progress(reader.progress(cursor), reader.length)
    if not summary.described and not summary.errors:
        raise DataError(path, reader.nothing_found)
    return summary


def _bytes(records: Array) -> memoryview:
    return records.view(np.uint8).data


@contextmanager
def _output(data: Dataset, path: PathLike, overwrite: bool) -> Iterator[BinaryIO]:
    data._require_results(f"{path} would have to store one for each position")
    for reader in data._readers if os.path.exists(path) else ():
        if not isinstance(reader, ArrayReader) and os.path.samefile(reader._absolute_path, path):
            raise ChessError(f"{path} is also an input; choose another name for the output")

    def check_vacant() -> None:
        if os.path.isfile(path) and not overwrite:
            raise OutputExistsError(f"{path} already exists; pass --overwrite to replace it")

    check_vacant()
    with atomic_output(path) as file:
        yield file
        if data.counts.kept == 0:
            raise ChessError(f"{path} was not written, as no position was kept: {data.counts}")
        check_vacant()  # another job may have written it in the hours that this one took


def _spool(output: PathLike) -> IO[bytes]:
    """Beside the output, because the system's temporary folder is often small or in memory."""
    return tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(output)))


def _first_half(progress: Progress | None) -> Progress | None:
    return None if progress is None else lambda done, total: progress(done, 2 * total)


def _regrouped(data: Dataset, size: int, progress: Progress | None) -> Iterator[Array]:
    """The kept records, `size` at a time, in storage that is used again."""
    run, filled = np.empty(size, OPAQUE), 0
    for _, positions in data._in_order(progress):
        records = positions.records.view(OPAQUE)
        while len(records):
            part, records = records[: size - filled], records[size - filled :]
            run[filled : filled + len(part)] = part
            filled += len(part)
            if filled == size:
                yield run
                filled = 0
    yield run[:filled].copy()


def _random_shares(
    spool: IO[bytes],
    runs: list[int],
    size: int,
    random: np.random.Generator,
    progress: Progress | None,
) -> Iterator[tuple[Array, Array]]:
    """Blocks of about `size` records made of the next few of each run, and how many of each.

    The shares fall as they would if every record chose its block independently, so shuffled runs
    and shuffled blocks make an exactly uniform shuffle.
    """
    left = np.array(runs, np.int64)
    ends, blocks = np.cumsum(left), -(-sum(runs) // size)
    for done in range(blocks):
        shares = random.binomial(left, 1 / (blocks - done))
        block, filled = np.empty(shares.sum(), OPAQUE), 0
        for start, share in zip((ends - left).tolist(), shares.tolist(), strict=True):
            spool.seek(32 * start)
            block[filled : filled + share] = np.frombuffer(spool.read(32 * share), OPAQUE)
            filled += share
        left -= shares
        yield block, shares
        if progress:
            progress(blocks + done + 1, 2 * blocks)
