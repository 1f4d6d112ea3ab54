"""Count what a training step of the chess networks would do on an NVIDIA GPU, without one.

    python benchmarks/gpu_counts.py [small wide deep threats] [--batch 1024] [--precision mixed]

One step runs on the tests' CUDA shim. Its traffic is the 32-byte sectors of global memory that each
warp's requests move. The distinct traffic counts a sector once a launch if it is read, and once if
it is written: what would reach DRAM if a cache held everything within a launch.

The least traffic comes from the network and the batch alone, in float32 at any precision:

- each active feature's row, once in the gather and once in the scatter;
- the first layer's output, written once and read once;
- the inputs, once;
- for every weight, its value and two moments read and written, and its gradient cleared and read.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import nnue_networks as networks
import pytest

TARGET = 1.3  # times the least traffic
ARCHITECTURES = 90, 75
FLOAT, ACCESSES_OF_A_WEIGHT = 4, 8


def least_traffic(weights: networks.Arrays, batch: networks.Arrays) -> int:
    row = FLOAT * weights["l0w"].shape[1]
    active = sum(int((x >= 0).sum()) for name, x in batch.items() if name[:3] in ("stm", "ntm"))
    outputs = 2 * len(batch["target"])  # a row for each side
    inputs = sum(x.nbytes for x in batch.values())
    updates = FLOAT * ACCESSES_OF_A_WEIGHT * sum(x.size for x in weights.values())
    return 2 * row * (active + outputs) + inputs + updates


def count(net: str, options: argparse.Namespace) -> None:
    from gpu import counting, machines

    device = machines.fresh_shim(capacity=16 << 30, architecture=options.architecture)[0]
    settings: dict[str, Any] = {"precision": options.precision} if options.precision else {}
    settings |= {"deterministic": True} if options.deterministic else {}
    trainer = networks.trainer(net, device=device, **settings)
    batch = networks.batch(net, options.data, options.batch)
    least, plan = least_traffic(trainer.graph.get_weights(), batch), trainer.plan(batch)
    launches = counting.counted(device, lambda: trainer.step(batch), plan)
    needs = [counting.resources_of(launches, x) for x in ARCHITECTURES]
    total = counting.total(launches)

    print(f"\n{net}, {options.batch:,} positions, scheduled for sm_{options.architecture}")
    print(f"{'MB':^40}{'thousands':^22}{' / '.join(f'sm_{x}' for x in ARCHITECTURES):^33}")
    print(f"{'loads':>10}{'stores':>10}{'atomics':>10}{'distinct':>10}", end="")
    print(f"{'atomics':>11}{'conflicts':>11}{'registers':>11}{'spill B':>9}{'shared B':>13}")
    for launch, *found in zip(launches, *needs, strict=True):
        registers, spills, shared = (
            "/".join(str(x[n]) if x else "-" for x in found) for n in range(3)
        )
        print(f"{columns(launch.counts)}{registers:>11}{spills:>9}{shared:>13}  {launch.name}")
    print(f"{columns(total)}{'':33}  total")
    print(f"{len(launches)} launches, {plan.scratch_bytes / 1e6:,.1f} MB of scratch", end="")
    print(f", {plan.workspace_bytes / 1e6:,.1f} MB of workspace")
    print(f"   least {least / 1e6:10,.1f} MB")
    print(
        f" traffic {total.traffic / 1e6:10,.1f} MB, {total.traffic / least:.2f}× (target {TARGET}×)"
    )
    distinct = total.distinct_traffic
    print(f"distinct {distinct / 1e6:10,.1f} MB, {distinct / least:.2f}×", flush=True)


def columns(counts: Any) -> str:
    from gpu.shim import SECTOR

    sectors = counts.load_sectors, counts.store_sectors, counts.atomic_sectors
    sizes = *(SECTOR * n for n in sectors), counts.distinct_traffic
    text = "".join(f"{size / 1e6:10,.1f}" for size in sizes)
    return text + "".join(f"{n / 1e3:11,.1f}" for n in (counts.atomics, counts.bank_conflicts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("nets", nargs="*", default=list(networks.LAYERS))
    parser.add_argument("--batch", type=int, default=networks.BATCH)
    parser.add_argument("--precision", choices=["mixed"])
    parser.add_argument("--architecture", type=int, default=90, help="the card to schedule for")
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--data", type=Path, help="a bulletformat file; else the demo's sample")
    options = parser.parse_args()
    # The gpu.py here would shadow the tests' package of that name, so their folder replaces this.
    here = Path(__file__).resolve().parent
    sys.path[:] = [str(here.with_name("tests")), *(x for x in sys.path if Path(x) != here)]
    try:
        for net in options.nets:
            count(net, options)
    except pytest.skip.Exception as lack:
        sys.exit(f"error: {lack}")


if __name__ == "__main__":
    main()
