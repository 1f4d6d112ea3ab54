"""How fast each data file decodes and streams, and whether memory grows with its size.

    python benchmarks/decoding.py games.binpack games.vf positions.bf

Each file is joined to itself up to `--positions`. Times are CPU time over all threads, the best
of three rounds, beside a peer in the same rounds: NumPy loading the same positions from
bulletformat and shuffling them in memory, unchecked. Game formats are then streamed on one
thread through each of the usual filters, and converted to each game format.

Exits with 1 if an uncompressed binary format decodes under 2 million positions a second, if a
filter neither keeps that many nor reads 10 million, or, with `--memory`, if ten times the data
needs 10% more.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from timing import interleaved, ratio

from tensorweld import chess

FLOOR, READING_FLOOR = 2e6, 10e6
TEXT_FORMATS = ("text", "book", "plain", "pgn")
GAME_FORMATS = ("viriformat", "binpack")
PEAK_MEMORY = """
import sys
from tensorweld import chess
for _ in chess.Stream(sys.argv[1], loop=False): pass
print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""


def join(source: Path, target: Path, copies: int) -> Path:
    data = source.read_bytes()
    with target.open("wb") as file:
        for _ in range(copies):
            file.write(data)
    return target


def nanoseconds_each(jobs: list[Callable[[], int]]) -> list[float]:
    best = [np.inf] * len(jobs)
    for _ in range(3):
        for index, job in enumerate(jobs):
            began = time.process_time()
            count = job()
            best[index] = min(best[index], 1e9 * (time.process_time() - began) / count)
    return best


def peak_megabytes(path: Path) -> float:
    return int(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, path])) / 1024


def one_epoch(data: chess.Dataset) -> chess.Counts:
    with chess.Stream(data, loop=False) as stream:
        for _ in stream:
            pass
        return stream.counts


def measure_filters(path: Path, format: str) -> bool:
    usual, passed = chess.default_filter(format), True
    filters = {
        "bullet's": usual,
        "with wdl_filtered": replace(usual, wdl_filtered=True),
        "with max_exchange": replace(usual, filter_tactical=False, max_exchange=0),
        **chess.FILTERS,
    }
    for name, filter in filters.items():
        data = chess.Dataset(path, filter=filter, threads=1)
        counts = one_epoch(data)
        (each,) = nanoseconds_each([lambda data=data: one_epoch(data).read])
        reads = 1e9 / each
        keeps = reads * counts.kept / counts.read
        print(f"  {name:<18} reads {reads / 1e6:5.1f} M/s, keeps {keeps / 1e6:5.2f} M/s")
        passed &= keeps >= FLOOR or reads >= READING_FLOOR
    return passed


def measure_converting(path: Path, target: Path) -> None:
    for format in GAME_FORMATS:
        convert = partial(chess.convert, path, target, to=format, overwrite=True)
        (each,) = nanoseconds_each([lambda convert=convert: convert().read])
        print(f"  converts to {format} at {1e3 / each:.1f} M/s")


def measure_threads(path: Path, threads: int) -> None:
    """By the clock, so this needs idle cores."""
    data = {
        "1 thread": chess.Dataset(path, threads=1),
        "many": chess.Dataset(path, threads=threads),
    }
    times = interleaved({name: partial(one_epoch, data[name]) for name in data}, rounds=5)
    print(f"  {threads} threads stream {ratio(*times.values()):.2f}x as fast as one")


def measure(source: Path, folder: Path, positions: int, memory: bool, threads: int) -> bool:
    summary = chess.summarise(source)
    is_text = summary.format in TEXT_FORMATS
    copies = -(-(positions // 50 if is_text else positions) // summary.counts.read)
    joined, flat = join(source, folder / "joined", copies), folder / "flat"
    chess.convert(joined, flat, overwrite=True)

    def decode() -> int:
        return sum(map(len, chess.Dataset(joined, filter=chess.Filter())))

    def stream() -> int:
        return sum(map(len, chess.Stream(chess.Dataset(joined, threads=1), loop=False)))

    def peer() -> int:
        records = np.fromfile(flat, "V32")
        return len(records.take(np.random.default_rng(0).permutation(len(records))))

    decoding, streaming, numpy = nanoseconds_each([decode, stream, peer])
    print(
        f"{source.name} ({summary.format}): decodes {1e3 / decoding:.2f} M/s ({decoding:.1f} ns); "
        f"streams at {streaming:.1f} ns a kept position, {streaming / numpy:.2f}x the peer's time"
    )
    passed = is_text or source.suffix in (".gz", ".xz", ".zst", ".bz2") or 1e9 / decoding >= FLOOR
    if summary.format in GAME_FORMATS:
        passed &= measure_filters(joined, summary.format)
        measure_converting(joined, folder / "converted")
    if threads > 1:
        measure_threads(joined, threads)
    if memory and not is_text:
        small, large = peak_megabytes(joined), peak_megabytes(join(joined, flat, 10))
        print(f"  peak memory {small:.0f} MiB, and {large:.0f} MiB with ten times the data")
        passed &= large < 1.1 * small
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--positions", type=int, default=8_000_000)
    parser.add_argument("--memory", action="store_true", help="also measure memory (Linux)")
    parser.add_argument("--threads", type=int, default=1, help="also compare this many with one")
    parser.add_argument("--without-numba", action="store_true", help="time the core install")
    options = parser.parse_args()
    if options.without_numba:
        sys.modules["numba"] = None
    with tempfile.TemporaryDirectory() as folder:
        passed = [
            measure(f, Path(folder), options.positions, options.memory, options.threads)
            for f in options.files
        ]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
