"""What data-parallel training keeps of independent runs' speed, and a model of larger jobs.

    mpiexec -n 2 python benchmarks/ranks.py [wide small deep]

Each rank has one thread. In turns, the ranks share one batch, and each trains alone on a whole
batch while the others do the same. The model is fed with the parts of the shared step.
"""

from __future__ import annotations

import argparse
import itertools
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import nnue_networks as networks
import numpy as np
from mpi4py import MPI
from timing import Samples, machine, ratio

import tensorweld as tw
from tensorweld import chess

COMM = MPI.COMM_WORLD
SMALL_SHARE = 256


class Link(NamedTuple):
    latency: float  # seconds for a message
    bandwidth: float  # bytes a second, in each direction, for each rank


ASSUMED = {"100 Gbit/s, 2 µs": Link(2e-6, 12.5e9), "10 Gbit/s, 30 µs": Link(30e-6, 1.25e9)}


class Parts(NamedTuple):
    """Seconds, as measured."""

    alone: float  # one process's step on the whole batch
    per_sample: float  # of the forward and backward passes
    fixed: float  # what every rank does whatever its share, the optimiser included
    loading: float  # of the whole batch, which each rank's loader thread does beside the step
    size: int  # bytes that are all-reduced

    def speedup(self, ranks: int, link: Link) -> float:
        """With a reduce-scatter by halving and an all-gather by doubling."""
        talk = 2 * math.ceil(math.log2(ranks)) * link.latency
        talk += 2 * (1 - 1 / ranks) * self.size / link.bandwidth
        step = self.per_sample * networks.BATCH / ranks + self.fixed + talk
        return self.alone / max(step, self.loading)


def in_turns(contenders: Mapping[str, Callable[[], object]], rounds: int) -> Samples:
    """`timing.interleaved` for collective calls: the ranks must agree on how many to make."""

    def timed(call: Callable[[], object], count: int) -> float:
        COMM.Barrier()
        start = time.perf_counter()
        for _ in range(count):
            call()
        return statistics.harmonic_mean(COMM.allgather((time.perf_counter() - start) / count))

    counts = {}
    for name, call in contenders.items():
        call()  # compiles
        counts[name] = min(max(2, round(0.08 / timed(call, 1))), 200)
    samples: Samples = {name: [] for name in contenders}
    for _, name in itertools.product(range(rounds), contenders):
        samples[name].append(timed(contenders[name], counts[name]))
    return samples


def loading_time() -> float:
    """Seconds to read, filter and shuffle a batch of bulletformat."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "positions.bf")
        np.resize(chess.load_sample().training, 2_000_000).tofile(path)
        with chess.Stream(path, networks.BATCH) as stream:
            next(stream)
            start = time.perf_counter()
            count = sum(1 for _ in itertools.islice(stream, 500))
            return (time.perf_counter() - start) / count


def measure(net: str, rounds: int, loading: float) -> tuple[Parts, Link]:
    batch, alone = networks.batch(net), networks.trainer(net, threads=1)
    shared = tw.Trainer(networks.graph(net, threads=1), alone.optimiser, comm=COMM)
    exchange, share, one = shared._exchange, networks.BATCH // COMM.size, np.zeros(1, np.float32)
    few, zeros = networks.batch(net, size=SMALL_SHARE * COMM.size), np.zeros_like(exchange.flat)
    samples = in_turns(
        {
            "alone": lambda: alone.step(batch),
            "shared": lambda: shared.step(batch),
            "few": lambda: shared.step(few),
            "buffer": lambda: COMM.Allreduce(MPI.IN_PLACE, zeros),
            "number": lambda: COMM.Allreduce(MPI.IN_PLACE, one),
        },
        rounds,
    )
    median = {name: statistics.median(times) for name, times in samples.items()}
    per_sample = (median["shared"] - median["few"]) / (share - SMALL_SHARE)
    fixed = median["few"] - per_sample * SMALL_SHARE - median["buffer"]
    say(
        f"{net}: {COMM.size} ranks reach "
        f"{ratio(samples['alone'], samples['shared']) / COMM.size:.0%} of independent runs; "
        f"a step takes {median['alone'] * 1e3:.1f} ms alone and {median['shared'] * 1e3:.1f} ms "
        f"shared\n  {per_sample * 1e6:.2f} µs a sample, {fixed * 1e3:.2f} ms fixed, "
        f"{median['buffer'] * 1e3:.2f} ms to all-reduce {zeros.nbytes / 1e6:.1f} MB and "
        f"{median['number'] * 1e6:.1f} µs for one number"
    )
    latency = median["number"] / (2 * math.ceil(math.log2(COMM.size)))
    link = Link(latency, 2 * (1 - 1 / COMM.size) * zeros.nbytes / median["buffer"])
    return Parts(median["alone"], per_sample, fixed, loading, zeros.nbytes), link


def predict(parts: Parts, links: Mapping[str, Link]) -> None:
    for name, link in links.items():
        counts = (2**n for n in itertools.count())
        last = next(n for n in counts if parts.speedup(2 * n, link) < n)
        say(
            f"  model, {name}: {parts.speedup(8, link):.1f}× on 8 ranks, "
            f"{parts.speedup(64, link):.1f}× on 64; at least half efficient up to {last}"
        )


def say(text: str) -> None:
    if COMM.rank == 0:
        print(text, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=["wide"])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    if COMM.size < 2:
        parser.error("run this under mpiexec, with 2 ranks or more")
    loading = loading_time()
    say(f"{machine()}, {MPI.get_vendor()[0]}; loading a batch takes {loading * 1e3:.2f} ms")
    for net in options.nets:
        parts, link = measure(net, options.rounds, loading)
        predict(parts, {f"this link ({link.bandwidth / 1e9:.1f} GB/s)": link} | ASSUMED)


if __name__ == "__main__":
    main()
