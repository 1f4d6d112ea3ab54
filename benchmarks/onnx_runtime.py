"""Real ONNX models against onnxruntime, whose outputs ours must match first.

python benchmarks/onnx_runtime.py [minilm] [resnet] [whisper] [--folder FOLDER] [--profile]
"""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime
from timing import interleaved, machine, report

import tensorweld.onnx

Cases = Iterator[tuple[str, Path, list[np.ndarray]]]
RANDOM = np.random.default_rng(0)


def exported(folder: Path, network: str, inputs: list[np.ndarray]) -> Path:
    path = folder / f"{network}-{len(inputs[0])}.onnx"
    if not path.exists():
        import torch
        import torch_networks

        model = getattr(torch_networks, network)().eval()
        torch.onnx.export(model, tuple(map(torch.from_numpy, inputs)), path, verbose=False)
    return path


def minilm(folder: Path) -> Cases:
    from huggingface_hub import hf_hub_download

    path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    for shape in (1, 16), (1, 128), (16, 64):
        ids = RANDOM.integers(1000, 30_000, shape)
        yield f"MiniLM, {shape[0]}×{shape[1]}", path, [ids, np.ones_like(ids), np.zeros_like(ids)]


def resnet(folder: Path) -> Cases:
    for batch in 1, 8:
        inputs = [RANDOM.standard_normal((batch, 3, 224, 224), np.float32)]
        yield f"ResNet-18, batch of {batch}", exported(folder, "resnet18", inputs), inputs


def whisper(folder: Path) -> Cases:
    inputs = [RANDOM.standard_normal((1, 80, 3000), np.float32), RANDOM.integers(0, 5000, (1, 32))]
    yield "Whisper-tiny, 32 tokens", exported(folder, "whisper", inputs), inputs


def compare(title: str, path: Path, inputs: list[np.ndarray], rounds: int, profile: bool) -> None:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = len(os.sched_getaffinity(0))
    theirs = onnxruntime.InferenceSession(path, settings)
    feeds = {port.name: x for port, x in zip(theirs.get_inputs(), inputs, strict=True)}
    start = time.perf_counter()
    ours = tensorweld.onnx.load(path)
    found = ours.run(None, feeds)
    first = time.perf_counter() - start
    for x, y in zip(found, theirs.run(None, feeds), strict=True):
        np.testing.assert_allclose(x, y, rtol=0, atol=2e-4 * abs(y).max())
    if profile:
        ours.plan(feeds).profile()
    calls = {"tensorweld": ours, "onnxruntime": theirs}
    calls = {name: lambda x=x: x.run(None, feeds) for name, x in calls.items()}
    # onnxruntime's threads spin for long after a call.
    report(title, interleaved(calls, rounds, seconds=0.3, pause=0.15))
    print(f"  loading and first call: {first:.1f} s")


def main() -> None:
    models = {x.__name__: x for x in (minilm, resnet, whisper)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=", ".join(models))
    parser.add_argument("--folder", type=Path, help="keeps the models that torch exports")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--profile", action="store_true", help="time each kernel too")
    options = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as temporary:
        for name in options.models or models:
            for case in models[name](options.folder or Path(temporary)):
                compare(*case, options.rounds, options.profile)


if __name__ == "__main__":
    main()
