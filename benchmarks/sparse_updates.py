"""How a step's time grows with its table, with and without `sparse=True`.

python benchmarks/sparse_updates.py
"""

from __future__ import annotations

import statistics
import time

import numpy as np

import tensorweld as tw
from tensorweld import nn

BATCH, NNZ, WIDTH = 1024, 16, 32
TABLES = (200_000, 2_000_000)


def make_trainer(rows: int, sparse: bool) -> tw.Trainer:
    b = tw.GraphBuilder()
    words = b.sparse_input("words", size=rows, nnz=NNZ)
    hidden = nn.relu(b.affine("table", rows, WIDTH, effective_inputs=NNZ)(words))
    loss = (b.affine("out", WIDTH, 1)(hidden) - b.dense_input("target", (1,))) ** 2
    return tw.Trainer(b.build(loss), tw.optim.AdamW(sparse=sparse))


def step_seconds(trainer: tw.Trainer, rows: int, random: np.random.Generator) -> float:
    """Of a batch of new rows, so that none of them is in the cache."""
    batch = {
        "words": random.integers(0, rows, (BATCH, NNZ), np.int32),
        "target": random.random((BATCH, 1), np.float32),
    }
    start = time.perf_counter()
    trainer.step(batch)
    return time.perf_counter() - start


def main() -> None:
    random = np.random.default_rng(0)
    for sparse, rounds in ((True, 200), (False, 10)):
        trainers = {rows: make_trainer(rows, sparse) for rows in TABLES}
        times = [[step_seconds(t, n, random) for n, t in trainers.items()] for _ in range(rounds)]
        small, large = (statistics.median(column) for column in zip(*times, strict=True))
        print(
            f"sparse={sparse}: {1e3 * small:.2f} ms with {TABLES[0]:,} rows, {1e3 * large:.2f} ms "
            f"with {TABLES[1]:,}: {large / small:.2f} times as long"
        )


if __name__ == "__main__":
    main()
