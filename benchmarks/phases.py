"""Where a chess training step spends its time, and how far each phase is from the core's limit.

    python benchmarks/phases.py [small wide deep] [--data FILE]

The step runs on one thread, in turn with limits.c. A memory phase is compared with a sequential
pass over an array as large as the one that it works on; it beats that where its hot rows stay in a
nearer cache. Dense layers are compared with multiply-adds in registers.
"""

from __future__ import annotations

import argparse
import ctypes
import io
import statistics
import subprocess
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import nnue_networks as networks
import numpy as np
from timing import machine


def limits() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("limits.c"), f"{folder}/limits.so"
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, source, "-o", library], check=True)
        return ctypes.CDLL(library)


def floats_a_second(function: Any, floats: int) -> float:
    data = np.ones(floats + 128, np.float32)
    address, passes = data.ctypes.data + 63 & -64, max(2, 50_000_000 // floats)
    start = time.perf_counter()
    function(ctypes.c_void_p(address), ctypes.c_long(floats), ctypes.c_long(passes))
    return floats * passes / (time.perf_counter() - start)


def phase_of(kernel: Any, entries: int) -> str:
    if kernel.preparation:
        return "lists, packs, checks"
    if "sqrt" in kernel.formula:
        return "optimiser"
    terms = kernel.formula.partition(" for entry")[0]
    if "entry" in kernel.formula and kernel.operations >= entries and " * " not in terms:
        return "scatter" if kernel.name == "scatter_add" else "gather"
    return "dense layers"


def show(net: str, data: Path | None, library: Any) -> None:
    trainer, batch = networks.trainer(net, threads=1), networks.batch(net, data)
    plan, layers = trainer.plan(batch), list(networks.LAYERS[net].values())
    (features, width), buckets = layers[0], 1 if net == "small" else 8
    moved = sum(int((batch[side] >= 0).sum()) for side in ("stm", "ntm")) * width
    weights = sum(int(np.prod(shape)) for shape in trainer.graph.weight_shapes.values())
    products = 3 * networks.BATCH * sum(m * n // buckets for m, n in layers[1:])
    work = {  # floats, the loop that does no more than that, and over how many it runs
        "gather": (moved, library.read_all, features * width),
        "scatter": (moved, library.add_to_all, features * width),
        "dense layers": (products, library.multiply_add, 96),
        "optimiser": (4 * weights, library.add_to_all, 4 * weights),
    }
    times, shares = defaultdict(list), defaultdict(list)
    for _ in range(5):
        spent: Counter[str] = Counter()
        for kernel, seconds, *_ in plan.profile(runs=1, file=io.StringIO()):
            spent[phase_of(kernel, networks.BATCH * width)] += seconds
        for phase, seconds in spent.items():
            times[phase].append(seconds)
            if phase in work:
                floats, function, size = work[phase]
                shares[phase].append(floats / floats_a_second(function, size) / seconds)
    for phase, seconds in times.items():
        share = f"{statistics.median(shares[phase]):5.0%} of the limit" if phase in work else ""
        print(f"{net:6}{phase:22}{statistics.median(seconds) * 1e3:8.2f} ms  {share}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=list(networks.LAYERS))
    parser.add_argument("--data", type=Path, help="a bulletformat file; else the demo's sample")
    options = parser.parse_args()
    print(machine())
    for net in options.nets:
        show(net, options.data, limits())
