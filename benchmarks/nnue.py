"""Training speed of the chess networks, against hand-fused C and PyTorch.

    python benchmarks/nnue.py [small wide deep threats] [--peers fused torch.compile] [--profile]

Each peer's first ten losses must agree with ours before it is timed.
"""

from __future__ import annotations

import argparse
import statistics
from functools import partial
from pathlib import Path

import nnue_networks as networks
import numpy as np
from timing import interleaved, machine, ratio

PEERS = {
    "fused": networks.fused_step,
    "torch": partial(networks.torch_step, compiled=False),
    "torch.compile": partial(networks.torch_step, compiled=True),
}


def compare(net: str, peers: list[str], data: Path | None, profile: bool) -> None:
    trainer, batch = networks.trainer(net), networks.batch(net, data)
    peers = [name for name in peers if name != "fused" or net in networks.LAYERS]
    steps = {name: PEERS[name](net, trainer.graph.get_weights(), batch) for name in peers}
    losses = [trainer.step(batch) for _ in range(10)]
    for name, step in steps.items():
        np.testing.assert_allclose([step() for _ in losses], losses, rtol=5e-4, err_msg=name)
    samples = interleaved(steps | {"ours": lambda: trainer.step(batch)}, seconds=0.4, pause=0.05)
    rate = networks.BATCH / statistics.median(samples["ours"])
    ratios = (f"{ratio(samples[name], samples['ours']):.2f}× {name}" for name in peers)
    print(f"{net:8}{rate:12,.0f} positions/s", *ratios, sep="   ", flush=True)
    if profile:
        trainer.plan(batch).profile()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=list(networks.LAYERS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=["fused", "torch.compile"])
    parser.add_argument("--data", type=Path, help="a bulletformat file; else the demo's sample")
    parser.add_argument("--profile", action="store_true", help="also time each kernel")
    options = parser.parse_args()
    print(machine())
    for net in options.nets:
        compare(net, options.peers, options.data, options.profile)
