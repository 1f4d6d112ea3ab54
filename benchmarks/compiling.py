"""The time to a first result from a cold cache, against `jax.jit`, and how it grows.

    python benchmarks/compiling.py [transformer growth] [--rounds 3]

Each measurement has a process of its own, in which a tiny function has already started the
compiler. It counts tracing, differentiation, compilation and the first call.
"""

from __future__ import annotations

import argparse
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from timing import machine, ratio

Case = tuple[Callable[..., Any], tuple[Any, ...]]


def transformer(library: Any, xp: Any, layers: int, width: int = 128, length: int = 64) -> Case:
    """An AdamW step of a causal language model. The same source serves both libraries."""
    random, heads, words, batch = np.random.default_rng(0), 4, 1000, 4

    def matrix(rows: int, columns: int) -> np.ndarray:
        return random.standard_normal((rows, columns), np.float32) / math.sqrt(rows)

    def affine(rows: int, columns: int) -> list[np.ndarray]:
        return [matrix(rows, columns), np.zeros(columns, np.float32)]

    def block() -> dict[str, Any]:
        norms = {n: [np.ones(width, np.float32), np.zeros(width, np.float32)] for n in "ab"}
        square = {name: affine(width, width) for name in "qkvo"}
        return norms | square | {"up": affine(width, 4 * width), "down": affine(4 * width, width)}

    def norm(x: Any, scale: Any, shift: Any) -> Any:
        x = x - x.mean(-1, keepdims=True)
        return x / xp.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * scale + shift

    def dense(x: Any, weights: Any, bias: Any) -> Any:
        return x @ weights + bias

    def loss(model: Any, ids: Any, targets: Any) -> Any:
        x = xp.take(model["words"], ids, axis=0) + model["places"]
        earlier = xp.arange(length)[:, None] >= xp.arange(length)
        for p in model["blocks"]:
            h = norm(x, *p["a"])
            split = (dense(h, *p[n]).reshape((batch, length, heads, -1)) for n in "qkv")
            q, k, v = (xp.permute_dims(part, (0, 2, 1, 3)) for part in split)
            scores = xp.where(earlier, q @ k.mT / math.sqrt(width // heads), -1e9)
            weights = xp.exp(scores - scores.max(-1, keepdims=True))
            mixed = weights / weights.sum(-1, keepdims=True) @ v
            x = x + dense(xp.permute_dims(mixed, (0, 2, 1, 3)).reshape(x.shape), *p["o"])
            h = dense(norm(x, *p["b"]), *p["up"])
            x = x + dense(h * (1 + xp.tanh(0.8 * (h + 0.0447 * h * h * h))) / 2, *p["down"])
        logits = x @ model["words"].T
        logits = logits - logits.max(-1, keepdims=True)
        chosen = xp.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]
        return (xp.log(xp.exp(logits).sum(-1)) - chosen).mean()

    def step(model: Any, first: Any, second: Any, ids: Any, targets: Any) -> Any:
        value, slopes = library.value_and_grad(loss)(model, ids, targets)
        each = library.tree.map
        first = each(lambda m, g: 0.9 * m + 0.1 * g, first, slopes)
        second = each(lambda v, g: 0.999 * v + 0.001 * g * g, second, slopes)
        model = each(
            lambda w, m, v: 0.9999 * w - 1e-3 * m / (xp.sqrt(v) + 1e-8), model, first, second
        )
        return value, model, first, second

    model = {
        "words": matrix(words, width),
        "places": matrix(length, width),
        "blocks": [block() for _ in range(layers)],
    }
    zeros = library.tree.map(np.zeros_like, model)
    return step, (model, zeros, zeros, *random.integers(0, words, (2, batch, length), np.int32))


def unrolled(library: Any, xp: Any, steps: int) -> Case:
    """The loss and gradient of a recurrent network, whose loop is Python's."""
    random = np.random.default_rng(0)

    def loss(weights: Any, state: Any) -> Any:
        for _ in range(steps):
            state = xp.tanh(state @ weights)
        return (state * state).mean()

    arguments = random.random((32, 32), np.float32) / 8, random.random((16, 32), np.float32)
    return library.value_and_grad(loss), arguments


def measure(name: str, case: str, size: int) -> None:
    if name == "jax":
        import jax as library
        import jax.numpy as xp
    else:
        import tensorweld as library
        import tensorweld as xp
    np.asarray(library.jit(lambda x: x * 3)(np.ones(3, np.float32)))
    function, arguments = {"transformer": transformer, "unrolled": unrolled}[case](
        library, xp, size
    )
    start = time.perf_counter()
    value = float(library.jit(function)(*arguments)[0])
    print(time.perf_counter() - start, value)


def cold(name: str, case: str, size: int) -> tuple[float, float]:
    """Seconds to the first result, and that result."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--measure", name, case, str(size)]
        text = subprocess.check_output(command, env=os.environ | {"TENSORWELD_CACHE_DIR": folder})
    seconds, value = map(float, text.split())
    return seconds, value


def against_jax(case: str, size: int, rounds: int) -> None:
    runs = [[cold(name, case, size) for name in ("ours", "jax")] for _ in range(rounds)]
    np.testing.assert_allclose(runs[0][0][1], runs[0][1][1], rtol=1e-4)
    ours, theirs = ([run[n][0] for run in runs] for n in (0, 1))
    print(
        f"{case} of {size}: {statistics.median(ours):.2f} s, "
        f"JAX {statistics.median(theirs):.2f} s, {ratio(ours, theirs):.2f} of its time",
        flush=True,
    )


def growth(case: str, size: int, rounds: int) -> None:
    runs = [[cold("ours", case, n)[0] for n in (size, 10 * size)] for _ in range(rounds)]
    short, long = zip(*runs, strict=True)
    print(
        f"{case} of {size}: {statistics.median(short):.2f} s, of {10 * size}: "
        f"{statistics.median(long):.2f} s, {ratio(long, short):.1f} times as long",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["transformer", "growth"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(options.measure[0], options.measure[1], int(options.measure[2]))
        sys.exit()
    print(machine())
    if "transformer" in options.parts:
        against_jax("transformer", 12, options.rounds)
        against_jax("unrolled", 100, options.rounds)
    if "growth" in options.parts:
        growth("transformer", 12, options.rounds)
        growth("unrolled", 100, options.rounds)
