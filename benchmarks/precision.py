"""Mixed precision against float32: the speed of a step, and the held-out loss after training.

    python benchmarks/precision.py speed [NET ...] [--data FILE]
    python benchmarks/precision.py loss [NET ...] --data FILE --held-out FILE [--steps N]

The files are in bulletformat, and those for `speed` should be shuffled.
"""

from __future__ import annotations

import argparse
import itertools
import tempfile
from functools import partial
from pathlib import Path

import nnue_networks as networks
import numpy as np
from timing import interleaved, machine, ratio

from tensorweld import chess

PRECISIONS = ("float32", "mixed")


def speed(net: str, options: argparse.Namespace) -> None:
    batch = networks.batch(net, options.data)
    steps = {x: partial(networks.trainer(net, precision=x).step, batch) for x in PRECISIONS}
    samples = interleaved(steps, rounds=15)
    print(f"{net:8}{ratio(*samples.values()):.2f}× float32", flush=True)


def loss(net: str, options: argparse.Namespace) -> None:
    network = chess.standard_network(net)
    found: dict[str, list[float]] = {precision: [] for precision in PRECISIONS}
    for seed, precision in itertools.product(range(options.seeds), PRECISIONS):
        recipe = chess.Recipe(
            superbatches=10,
            batches=options.steps // 10,
            batch_size=options.batch_size,
            lr="CosineDecay(0.001, 0.00001, 10)",
            precision=precision,
            seed=seed,
        )
        with tempfile.TemporaryDirectory() as out:
            result = chess.train(
                network, options.data, out, recipe, validation=options.held_out, quiet=True
            )
        found[precision].append(result.log[-1].validation_loss)
    exact, mixed = map(np.array, found.values())
    each = ", ".join(f"{x:+.2%}" for x in mixed / exact - 1)
    print(f"{net:8}held-out losses {exact.round(5)}; in mixed {each}", flush=True)


if __name__ == "__main__":
    cases = {x.__name__: x for x in (speed, loss)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("nets", nargs="*", default=list(networks.LAYERS))
    parser.add_argument("--data", type=Path)
    parser.add_argument("--held-out", type=Path)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=networks.BATCH)
    options = parser.parse_args()
    print(machine())
    for net in options.nets:
        cases[options.case](net, options)
