"""How fast each data file decodes and streams, and whether memory grows with its size.

    python benchmarks/decoding.py games.binpack games.vf positions.bf

Each file is joined to itself up to `--positions`. Times are CPU time over all threads, the best
of three rounds, beside a peer in the same rounds: NumPy loading the same positions from
bulletformat and shuffling them in memory, unchecked. Exits with 1 if a binary format decodes
under 2 million positions a second or, with `--memory`, if ten times the data needs 10% more.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tensorweld import chess

FLOOR = 2e6
TEXT_FORMATS = ("text", "book", "plain")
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


def measure(source: Path, folder: Path, positions: int, memory: bool) -> bool:
    summary = chess.summarise(source)
    is_text = summary.format in TEXT_FORMATS
    copies = -(-(positions // 50 if is_text else positions) // summary.counts.read)
    joined, flat = join(source, folder / "joined", copies), folder / "flat"
    chess.convert(joined, flat, overwrite=True)

    def decode() -> int:
        return sum(map(len, chess.Dataset(joined, filter=chess.Filter())))

    def stream() -> int:
        return sum(map(len, chess.Stream(joined, loop=False)))

    def peer() -> int:
        records = np.fromfile(flat, "V32")
        return len(records.take(np.random.default_rng(0).permutation(len(records))))

    decoding, streaming, numpy = nanoseconds_each([decode, stream, peer])
    print(
        f"{source.name} ({summary.format}): decodes {1e3 / decoding:.2f} M/s ({decoding:.1f} ns); "
        f"streams at {streaming:.1f} ns a kept position, {streaming / numpy:.2f}x the peer's time"
    )
    passed = is_text or 1e9 / decoding >= FLOOR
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
    parser.add_argument("--without-numba", action="store_true", help="time the core install")
    options = parser.parse_args()
    if options.without_numba:
        sys.modules["numba"] = None
    with tempfile.TemporaryDirectory() as folder:
        passed = [
            measure(f, Path(folder), options.positions, options.memory) for f in options.files
        ]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
