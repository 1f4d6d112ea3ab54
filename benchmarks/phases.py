"""Where a chess training step spends its time, and how far each phase is from the core's limit.

    python benchmarks/phases.py [small wide deep threats] [--data FILE]

The step runs on one thread, in turn with limits.c, whose best rate counts. No gather or scatter
adds faster than a loop over the first-level cache, and no dense layer multiplies faster than one
in registers. The optimiser is held against a pass that updates as much memory.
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

FIRST_CACHE, SECOND_CACHE = 4096, 49_152  # floats that fit each of them, and nothing nearer


def limits() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("limits.c"), f"{folder}/limits.so"
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, source, "-o", library], check=True)
        return ctypes.CDLL(library)


def floats_a_second(function: Any, floats: int) -> float:
    data = np.ones(floats + 256, np.float32)
    address, passes = data.ctypes.data + 63 & -64, max(2, 50_000_000 // floats)
    start = time.perf_counter()
    function(ctypes.c_void_p(address), ctypes.c_long(floats), ctypes.c_long(passes))
    return floats * passes / (time.perf_counter() - start)


def phase_of(kernel: Any, entries: int) -> str:
    if "sqrt" in kernel.formula:
        return "optimiser"
    terms = kernel.formula.partition(" for entry")[0]
    if kernel.preparation or kernel.name in ("fill", "add"):
        return "lists, copies, checks"
    if "entry" in kernel.formula and kernel.operations >= entries and " * " not in terms:
        return "scatter" if kernel.name == "scatter_add" else "gather"
    return "dense layers"


def show(net: str, data: Path | None, library: Any) -> None:
    trainer, batch = networks.trainer(net, threads=1), networks.batch(net, data)
    plan, shapes = trainer.plan(batch), trainer.graph.weight_shapes
    width, buckets = shapes["l0w"][1], 1 if net == "small" else 8
    moved = width * sum(int((x >= 0).sum()) for name, x in batch.items() if "tm" in name)
    sizes = {name: int(np.prod(shape)) for name, shape in shapes.items()}
    matrices = sum(sizes.get(name, 0) for name in ("l1w", "l2w", "l3w"))
    work = {  # floats, the loop that does no more than that, and over how many it runs
        "gather": (moved, library.read_all, FIRST_CACHE),
        "scatter": (moved, library.read_all, FIRST_CACHE),
        "dense layers": (3 * networks.BATCH * matrices // buckets, library.multiply_add, 192),
        "optimiser": (3 * sum(sizes.values()), library.update_all, 3 * sum(sizes.values())),
    }
    times, rates, second = defaultdict(list), defaultdict(list), []
    for _ in range(5):
        spent: Counter[str] = Counter()
        for kernel, seconds, *_ in plan.profile(runs=1, file=io.StringIO()):
            spent[phase_of(kernel, networks.BATCH * width)] += seconds
        second.append(floats_a_second(library.read_all, SECOND_CACHE))
        for phase, seconds in spent.items():
            times[phase].append(seconds)
            if phase in work:
                rates[phase].append(floats_a_second(*work[phase][1:]))
    for phase, found in times.items():
        seconds, share = statistics.median(found), ""
        if phase in work:
            share = f"{work[phase][0] / max(rates[phase]) / seconds:5.0%} of the limit"
        print(f"{net:8}{phase:22}{seconds * 1e3:8.2f} ms  {share}")
    print(f"{net:8}the second-level cache allows {max(second) / max(rates['gather']):.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=list(networks.LAYERS))
    parser.add_argument("--data", type=Path, help="a bulletformat file; else the demo's sample")
    options = parser.parse_args()
    print(machine())
    for net in options.nets:
        show(net, options.data, limits())
