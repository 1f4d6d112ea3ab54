"""How much of the bare step's speed a whole run of the threat network keeps.

    python benchmarks/threat_training.py [FILE]

The bare step has no factoriser, and trains on one shuffled batch whose features are already in
memory. The run reads, filters, shuffles and computes features as well. The two take turns of a
few batches, since a step is too slow for whole runs to be interleaved. It needs about 3 GB.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import nnue_networks as networks
import numpy as np
from timing import machine

from tensorweld import chess


def turns(
    data: chess.Dataset, options: argparse.Namespace, folder: Path
) -> list[tuple[float, ...]]:
    """The seconds of each turn of the run, and of the bare turn after it."""
    with chess.Stream(data, networks.BATCH) as stream:
        next(stream).tofile(folder / "batch.bf")
    bare = networks.trainer("threats", hidden=options.hidden)
    batch, marks = networks.batch("threats", folder / "batch.bf"), []
    last = (options.rounds + 1) * options.batches  # the first turns compile

    def rate(at: chess.schedules.Moment) -> float:
        """The schedule is asked before every batch, so the bare step takes its turns here."""
        if 0 < at.batch <= last and at.batch % options.batches == 0:
            start = time.perf_counter()
            for _ in range(options.batches):
                bare.step(batch)
            marks.append((start, time.perf_counter()))
        return 1e-3

    recipe = chess.Recipe(superbatches=1, batches=last + 2, lr=rate)
    chess.train(chess.standard_network("threats", options.hidden), data, folder, recipe, quiet=True)
    return [tuple(x) for x in np.diff(np.ravel(marks)[1:]).reshape(-1, 2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="any format; else the demo's sample")
    parser.add_argument("--hidden", type=int, default=1024)
    parser.add_argument("--batches", type=int, default=4, help="in a turn")
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    data = chess.Dataset(options.file or chess.load_sample().training)
    with tempfile.TemporaryDirectory() as folder:
        pairs = turns(data, options, Path(folder))
    run, bare = len(pairs) * options.batches * networks.BATCH / np.sum(pairs, axis=0)
    low, median, high = statistics.quantiles(theirs / ours for ours, theirs in pairs)
    print(machine())
    print(
        f"{run:,.0f} positions/s against {bare:,.0f} bare; keeps {run / bare:.1%} "
        f"(the rounds' median is {median:.1%}, and half lie from {low:.1%} to {high:.1%})"
    )


if __name__ == "__main__":
    main()
