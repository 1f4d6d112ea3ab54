"""Loops against `jax.jit`, each from the same source, and the LSTM against torch's too."""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from timing import interleaved, machine, ratio, report

import tensorweld as tw

OURS = SimpleNamespace(xp=tw, lax=tw, top=tw, sigmoid=tw.nn.sigmoid)
JAX = SimpleNamespace(xp=jax.numpy, lax=jax.lax, top=jax, sigmoid=jax.nn.sigmoid)
RANDOM = np.random.default_rng(0)


def normal(*shape: int, scale: float = 1) -> Any:
    return RANDOM.standard_normal(shape, np.float32) * np.float32(scale)


def lstm(m: Any, weights: Any, xs: Any) -> Any:
    def loss(weights: Any) -> Any:
        inputs, hidden, bias = weights
        size = hidden.shape[1]

        def step(state: Any, x: Any) -> Any:
            gates = x @ inputs.T + state[0] @ hidden.T + bias
            i, f, g, o = (gates[:, n * size : (n + 1) * size] for n in range(4))
            c = m.sigmoid(f) * state[1] + m.sigmoid(i) * m.xp.tanh(g)
            h = m.sigmoid(o) * m.xp.tanh(c)
            return (h, c), h

        zeros = m.xp.zeros((xs.shape[1], size), dtype=xs.dtype)
        return m.xp.mean(m.lax.scan(step, (zeros, zeros), xs)[1] ** 2)

    return m.top.grad(loss)(weights)


def lstm_arguments(batch: int, inputs: int, size: int) -> list[Any]:
    shapes = (4 * size, inputs), (4 * size, size), (4 * size,)
    return [[normal(*x, scale=size**-0.5) for x in shapes], normal(200, batch, inputs)]


def torch_lstm(weights: Any, xs: Any) -> Callable[[], Any]:
    import torch

    layer, given = torch.nn.LSTM(xs.shape[2], weights[1].shape[1]), torch.from_numpy(xs)
    for parameter, values in zip(layer.parameters(), [*weights, weights[2] * 0], strict=True):
        parameter.data = torch.from_numpy(values)
    return lambda: torch.autograd.grad((layer(given)[0] ** 2).mean(), [*layer.parameters()])


def own_lstm(weights: Any, xs: Any) -> Callable[[], Any]:
    layer = tw.nn.LSTM(xs.shape[2], weights[1].shape[1])
    named = dict(zip(tw.nn.named_tensors(layer), [*weights, weights[2] * 0], strict=True))
    layer = tw.eval(tw.nn.with_tensors(layer, named))
    gradient = tw.jit(tw.grad(lambda layer, xs: tw.mean(layer(xs)[0] ** 2)))
    return lambda: gradient(layer, xs)


def conjugate_gradients(m: Any, product: Callable[[Any], Any], b: Any) -> Any:
    def step(state: Any) -> Any:
        x, r, p, squared = state
        q = product(p)
        alpha = squared / m.xp.sum(p * q)
        r = r - alpha * q
        now = m.xp.sum(r * r)
        return x + alpha * p, r, r + now / squared * p, now

    first = m.xp.sum(b * b)
    return m.lax.while_loop(lambda x: x[3] > 1e-8 * first, step, (b * 0, b, b, first))[0]


def dense_solver(m: Any, matrix: Any, b: Any) -> Any:
    return conjugate_gradients(m, lambda p: matrix @ p, b)


def dense_arguments(size: int) -> list[Any]:
    half = normal(size, size, scale=size**-0.5)
    return [half @ half.T + np.eye(size, dtype=np.float32) / 50, normal(size)]


def laplacian(m: Any, u: Any) -> Any:
    p = m.xp.pad(u, 1)
    return p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u


def grid_solver(m: Any, b: Any) -> Any:
    return conjugate_gradients(m, lambda p: p / 100 - laplacian(m, p), b)


def collatz(m: Any, numbers: Any) -> Any:
    def step(state: Any) -> Any:
        n, count = state
        return m.xp.where(n % 2 == 0, n // 2, 3 * n + 1), count + 1

    return m.top.vmap(lambda n: m.lax.while_loop(lambda x: x[0] != 1, step, (n, n * 0))[1])(numbers)


def waves(m: Any, speed: Any, start: Any) -> Any:
    def loss(speed: Any) -> Any:
        def step(state: Any, _: None) -> Any:
            u, v = state
            v = v + 0.1 * (speed * laplacian(m, u) - u * u * u)
            return (u + 0.1 * v, v), None

        stretch = m.top.checkpoint(lambda state, _: m.lax.scan(step, state, length=32))
        return m.xp.mean(m.lax.scan(stretch, (start, start * 0), length=32)[0][0] ** 2)

    return m.top.grad(loss)(speed)


def smoothing(m: Any, xs: Any) -> Any:
    return m.lax.scan(lambda mean, x: (mean * 0.9 + x,) * 2, xs[0], xs)[1]


CASES: dict[str, tuple[Callable[..., Any], Callable[[], list[Any]]]] = {
    "lstm 32×128×256": (lstm, lambda: lstm_arguments(32, 128, 256)),
    "lstm 16×32×64": (lstm, lambda: lstm_arguments(16, 32, 64)),
    "lstm 1×64×128": (lstm, lambda: lstm_arguments(1, 64, 128)),
    "solver, dense 1,000": (dense_solver, lambda: dense_arguments(1000)),
    "solver, dense 100": (dense_solver, lambda: dense_arguments(100)),
    "solver, grid 256²": (grid_solver, lambda: [normal(256, 256)]),
    "collatz 100,000": (collatz, lambda: [np.arange(1, 100_001, dtype=np.int32)]),
    "collatz 1,000": (collatz, lambda: [np.arange(1, 1001, dtype=np.int32)]),
    "smoothing 100,000": (smoothing, lambda: [normal(100_000)]),
    "waves 128²": (waves, lambda: [1 + normal(128, 128, scale=0.1), normal(128, 128, scale=0.1)]),
    "waves 32²": (waves, lambda: [1 + normal(32, 32, scale=0.1), normal(32, 32, scale=0.1)]),
}


def compare(name: str) -> None:
    function, make = CASES[name]
    arrays = make()
    ours, theirs = tw.jit(partial(function, OURS)), jax.jit(partial(function, JAX))
    own, placed = tw.tree.map(tw.asarray, arrays), jax.device_put(arrays)
    start = time.perf_counter()
    found = ours(*own)
    first = time.perf_counter() - start
    for x, y in zip(tw.tree.leaves(found), jax.tree.leaves(theirs(*placed)), strict=True):
        np.testing.assert_allclose(x, y, atol=2e-3 * float(abs(y).max()))
    calls = {
        "tensorweld": lambda: ours(*own),
        "jax": lambda: jax.block_until_ready(theirs(*placed)),
    }
    if function is lstm:
        calls["torch"] = torch_lstm(*arrays)
        calls["nn.LSTM"] = own_lstm(*own)
    samples = interleaved(calls, seconds=0.1, pause=0.05)
    module = samples.pop("nn.LSTM", None)
    report(f"{name} ({first:.1f} s)", samples)
    if module:
        print(f"  {ratio(samples['tensorweld'], samples['jax']):.2f} of jax's time; ", end="")
        print(f"nn.LSTM takes {ratio(module, samples['torch']):.2f} of torch's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the names of the cases to run")
    names = parser.parse_args().names
    print(f"{machine()}, JAX {jax.__version__}; in brackets, our first call with no cached code")
    with tempfile.TemporaryDirectory() as os.environ["TENSORWELD_CACHE_DIR"]:
        for name in CASES:
            if not names or any(part in name for part in names):
                compare(name)


if __name__ == "__main__":
    main()
