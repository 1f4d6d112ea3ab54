"""How much of the bare step's speed a whole training run keeps.

    python benchmarks/chess_training.py [FILE...]

Each file is joined to itself until it holds many shuffle buffers' worth of positions; the bundled
sample stands in if none is given. The bare step trains `small` on one batch whose features are
already in memory. The run reads, filters, shuffles and computes features as well. The step
that computes its features from one batch of records shows how much of the difference is theirs.
"""

from __future__ import annotations

import argparse
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import tensorweld as tw
from tensorweld import chess, nn

BATCH = 16_384


def bare_step(records: np.ndarray) -> Callable[[], float]:
    b = tw.GraphBuilder()
    board = chess.Board(b)
    stm, ntm = chess.chess768().indices(board)
    target = nn.sigmoid(board.score.astype(tw.float32) / 400)[:, None]
    features = b.build(outputs={"stm": stm, "ntm": ntm, "target": target})
    batch = features.forward(board.inputs(np.resize(records, BATCH)))

    b = tw.GraphBuilder()
    first = b.affine("l0", 768, 128)
    sides = [nn.screlu(first(b.sparse_input(name, size=768, nnz=32))) for name in ("stm", "ntm")]
    out = b.affine("l1", 256, 1)(tw.concat(sides, axis=-1))
    graph = b.build((nn.sigmoid(out) - b.dense_input("target", (1,))) ** 2)
    trainer = tw.Trainer(graph, chess.OPTIMISERS["adamw"])
    return lambda: trainer.step(batch)


def step_from_records(records: np.ndarray) -> Callable[[], float]:
    model = chess.Model(chess.standard_network("small"))
    batch = np.resize(records, BATCH)
    return lambda: model.trainer.step(model.batch(batch))


def speed(step: Callable[[], float], batches: int) -> float:
    step()
    start = time.perf_counter()
    for _ in range(batches):
        step()
    return batches * BATCH / (time.perf_counter() - start)


def training_speed(path: Path, batches: int) -> float:
    """Timed through the schedule, which is asked before every batch."""
    lead = 20  # batches for compiling and for filling the first buffer
    times = {}

    def rate(at: chess.schedules.Moment) -> float:
        times[at.batch] = time.perf_counter()
        return 1e-3

    recipe = chess.Recipe(superbatches=1, batches=lead + batches + 2, batch_size=BATCH, lr=rate)
    network = chess.standard_network("small")
    chess.train(network, path, path.parent, recipe, overwrite=True, quiet=True)
    return batches * BATCH / (times[lead + batches] - times[lead])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--batches", type=int, default=400, help="timed in each round")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    sources = {path.name: path.read_bytes() for path in options.files}
    for name, data in (sources or {"sample": chess.load_sample().training.tobytes()}).items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / name
            path.write_bytes(data)
            records = np.random.default_rng(0).permutation(chess.Dataset(path).records())
            with path.open("ab") as file:
                for _ in range(math.ceil(10 * chess.Recipe().buffer_size / len(records))):
                    file.write(data)
            steps = bare_step(records), step_from_records(records)
            rounds = [
                (training_speed(path, options.batches), *(speed(s, options.batches) for s in steps))
                for _ in range(options.rounds)
            ]
        run, bare, _ = map(statistics.median, zip(*rounds, strict=True))
        shares = sorted(ours / theirs for ours, theirs, _ in rounds)
        unloaded = statistics.median(ours / theirs for _, theirs, ours in rounds)
        print(
            f"{name}: {run:,.0f} positions/s against {bare:,.0f} bare; keeps "
            f"{statistics.median(shares):.0%} (from {shares[0]:.0%} to {shares[-1]:.0%}), "
            f"and {unloaded:.0%} with features but no loading"
        )


if __name__ == "__main__":
    main()
