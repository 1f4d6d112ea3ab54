"""The GPU tests, and then a training step of the three chess networks against torch.compile.

    python benchmarks/gpu.py --test [small wide deep] [--device cuda]

The peer's first ten losses must agree with ours before it is timed. Our step includes the upload
of its batch; the peer's batch is on the GPU already.
"""

from __future__ import annotations

import argparse
import io
import statistics
import subprocess
import sys
from pathlib import Path

import nnue_networks as networks
import numpy as np
from timing import interleaved, ratio

import tensorweld as tw
from tensorweld._runtime import devices

TARGET = 3  # times torch.compile


def torch_device(device: str) -> str | None:
    """Where PyTorch can run on the same GPU, if it can."""
    try:
        import torch
    except ImportError:
        return None
    if device.startswith("cuda"):
        return device if torch.cuda.is_available() else None
    return "mps" if torch.backends.mps.is_available() else None


def compare(net: str, options: argparse.Namespace) -> None:
    trainer = networks.trainer(net, device=options.device, fast_math=options.fast_math)
    batch, weights = networks.batch(net, options.data, options.batch), trainer.graph.get_weights()
    steps = {"ours": lambda: trainer.step(batch)}
    if peer := torch_device(options.device):
        steps["peer"] = networks.torch_step(net, weights, batch, compiled=True, device=peer)
        losses = [[step() for _ in range(10)] for step in steps.values()]
        np.testing.assert_allclose(*losses, rtol=5e-4)
    samples = interleaved(steps, options.rounds, seconds=0.4, pause=0.05)
    seconds = statistics.median(samples["ours"])
    verdict = "no peer: PyTorch cannot use this GPU"
    if peer:
        verdict = f"{ratio(samples['peer'], samples['ours']):.2f}× torch.compile (target {TARGET}×)"
    rate = options.batch / seconds
    print(f"\n{net}: {seconds * 1e3:.3f} ms a step, {rate:,.0f} positions/s, {verdict}")
    print_kernels(trainer.plan(batch), getattr(devices.gpu(options.device), "bandwidth", None))


def print_kernels(plan: tw.Plan, bandwidth: float | None) -> None:
    """A kernel's bytes are those that it must move at least once."""
    print(f"{'µs':>10}{'GB/s':>9}{'of peak':>9}  kernel")
    for kernel, seconds, rate, _ in plan.profile(file=io.StringIO()):
        share = f"{rate * 1e9 / bandwidth:.0%}" if bandwidth else "?"
        print(f"{seconds * 1e6:10.1f}{rate:9.1f}{share:>9}  {kernel.name}: {kernel.schedule}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("nets", nargs="*", default=list(networks.LAYERS))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--test", action="store_true", help="run tests/gpu first")
    parser.add_argument("--batch", type=int, default=networks.BATCH)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--fast-math", action="store_true", help="allow tensor cores")
    parser.add_argument("--data", type=Path, help="a bulletformat file; else the demo's sample")
    options = parser.parse_args()
    try:  # without the device its tests would be skipped, and seem to pass
        print(devices.gpu(devices.checked(options.device)).description, flush=True)
    except tw.DeviceError as error:
        sys.exit(f"error: {error}")
    command = [sys.executable, "-m", "pytest", "tests/gpu"]
    if options.test and (status := subprocess.call(command, cwd=Path(__file__).parents[1])):
        sys.exit(status)
    for net in options.nets:
        compare(net, options)


if __name__ == "__main__":
    main()
