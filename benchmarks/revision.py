"""This checkout's speed against another revision's, on the work of all the other benchmarks.

    python benchmarks/revision.py REVISION [WORD ...] [--threads N]   the cases that hold a WORD

Each side has a process of its own, and they take turns. Where a process's pages happen to lie can
change its speed by a tenth, so every case starts several pairs of them.
"""

from __future__ import annotations

import argparse
import inspect
import io
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import compiling
import dense_training
import elementwise
import nnue_networks
import numpy as np
import products
import sparse_models
from timing import machine, ratio

import tensorweld as tw
from tensorweld import nn

Step = Callable[[], object]
Options = dict[str, object]  # for `jit` or `build`
ROOT, TURN = Path(__file__).parents[1], 0.1
BATCHES = "BENCHMARK_BATCHES"  # names a folder, since an older revision cannot work out threats


def normal(*shape: int) -> tw.Tensor:
    return tw.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))


def chess_step(net: str, options: Options, **settings: object) -> Step:
    """A revision that lacks mixed precision runs in float32."""
    if "precision" not in inspect.signature(tw.GraphBuilder.build).parameters:
        settings.pop("precision", None)
    saved = Path(os.environ.get(BATCHES, ""), f"{net}.npz")
    batch = dict(np.load(saved)) if BATCHES in os.environ else nnue_networks.batch(net)
    return partial(nnue_networks.trainer(net, **options, **settings).step, batch)


def sparse_step(name: str, options: Options) -> Step:
    model = sparse_models.MODELS[name](**options)
    return partial(tw.Trainer(model.graph).step, model.batch)


def dense_step(layers: Callable[..., list], options: Options) -> Step:
    random = np.random.default_rng(0)
    images = random.random((8, dense_training.BATCH, 1, 28, 28), np.float32)
    model = nn.Sequential(*layers(nn, nn.relu, nn.flatten))
    return dense_training.our_step(
        model, images, random.integers(0, 10, images.shape[:2]), False, **options
    )


def product(case: products.Case, options: Options) -> Step:
    flips = ["a" in case.transposed, "b" in case.transposed]
    shapes = zip(((case.m, case.k), (case.k, case.n)), flips, strict=True)
    a, b = (normal(*case.batch, *(shape[::-1] if flip else shape)) for shape, flip in shapes)
    run = tw.jit(lambda a, b: (a.mT if flips[0] else a) @ (b.mT if flips[1] else b), **options)
    return partial(run, a, b)


def kernel(function: Callable[..., object], options: Options) -> Step:
    run = tw.jit(lambda *arrays: function(tw, *arrays), **options)
    return partial(run, normal(4096, 4096), normal(4096), normal(4096))


def transformer(length: int, options: Options) -> Step:
    step, arguments = compiling.transformer(tw, tw, 3, 256, length)
    return partial(tw.jit(step, **options), *tw.tree.map(tw.asarray, arguments))


def attention(length: int, options: Options) -> Step:
    slopes = tw.grad(lambda *x: nn.attention(*x, causal=True).sum(), argnums=(0, 1, 2))
    return partial(tw.jit(slopes, **options), *[normal(1, 8, length, 64)] * 3)


def decoding(options: Options) -> Step:
    """A short prompt and 16 tokens. The model is downloaded on its first use."""
    from tensorweld.models import LanguageModel

    model = LanguageModel("HuggingFaceTB/SmolLM2-135M-Instruct", threads=options.get("threads"))
    return lambda: list(model.tokens(model.encode("The history of chess begins"), 16))


def tiny_call(options: Options) -> Step:
    return partial(tw.jit(lambda x: x * 2 + 1, **options), normal(8))


CASES: dict[str, Callable[[Options], Step]] = {
    **{net: partial(chess_step, net) for net in nnue_networks.LAYERS},
    **{name: partial(sparse_step, name) for name in sparse_models.MODELS},
    **{x.__name__: partial(dense_step, x) for x in (dense_training.mlp, dense_training.cnn)},
    **{f"product-{name}": partial(product, case) for name, case in products.CASES.items()},
    **{f"kernel-{name}": partial(kernel, x) for name, x in elementwise.KERNELS.items()},
    **{f"transformer-{n}": partial(transformer, n) for n in (64, 256, 512)},
    **{f"attention-{n}": partial(attention, n) for n in (256, 512, 1024, 2048)},
    "call": tiny_call,
    "decoding": decoding,
}
LARGE: dict[str, Callable[[Options], Step]] = {  # run only when a word names them
    **{f"threats-{n}": partial(chess_step, "threats", hidden=n) for n in (512, 1024, 1536)},
    "threats-mixed": partial(chess_step, "threats", precision="mixed"),
}


def serve(threads: int | None) -> None:
    """Answer each case's name with its seconds a call. An empty line asks for another turn."""
    for line in sys.stdin:
        if line.strip():
            step = None  # its memory is freed first
            step = (CASES | LARGE)[line.strip()]({"threads": threads})
        step()
        start, calls = time.perf_counter(), 0
        while not calls or time.perf_counter() - start < TURN:
            step()
            calls += 1
        print((time.perf_counter() - start) / calls, flush=True)


def compare(names: list[str], other: Path, options: argparse.Namespace) -> None:
    command = [
        sys.executable,
        __file__,
        "--serve",
        *["--threads", str(options.threads)] * bool(options.threads),
    ]
    samples: dict[str, list[list[float]]] = {name: [[], []] for name in names}

    def ask(side: subprocess.Popen, line: str) -> float:
        print(line, file=side.stdin, flush=True)
        return float(side.stdout.readline())

    for _ in range(options.pairs):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        sides = [
            subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(root / "src")}, **pipes)
            for root in (ROOT, other)
        ]
        for name in names:
            for side in sides:
                ask(side, name)
            for turn in range(options.turns):
                for n in (turn % 2, 1 - turn % 2):
                    samples[name][n].append(ask(sides[n], ""))
        for side in sides:
            side.communicate()
    for name, (ours, theirs) in samples.items():
        milliseconds = statistics.median(ours) * 1e3
        print(f"{name:26}{milliseconds:10.3f} ms {ratio(ours, theirs):6.2f} of its time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision", nargs="?")
    parser.add_argument("words", nargs="*")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--data", type=Path, help="shuffled positions, in bulletformat")
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.threads)
        sys.exit()
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", options.revision, "src"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        named = [x for x in CASES | LARGE if any(word in x for word in options.words)]
        chosen = named if options.words else list(CASES)
        os.environ[BATCHES] = folder
        for net in (*nnue_networks.LAYERS, "threats"):
            np.savez(f"{folder}/{net}.npz", **nnue_networks.batch(net, options.data))
        compare(chosen, Path(folder), options)
