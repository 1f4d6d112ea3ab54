"""Four memory-bound kernels, beside `jax.jit` and `torch.compile`.

    python benchmarks/elementwise.py [--size 4096] [--only softmax] [--peers jax]

tensorweld and JAX get the formula as written here. PyTorch gets its own softmax and layer norm.
Every call allocates its result, and the results are compared first. `torch.compile` needs a C++
compiler. Exits with 1 if a kernel is slower than the faster peer's.
"""

from __future__ import annotations

import argparse
import sys

import numpy as np
from timing import interleaved, machine, report

import tensorweld as tw


def chain(xp, x, gain, bias):
    return xp.tanh(x * 0.5 + 1) * x + xp.exp(-x * x)


def softmax(xp, x, gain, bias):
    e = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
    return e / xp.sum(e, axis=-1, keepdims=True)


def layer_norm(xp, x, gain, bias):
    centred = x - xp.mean(x, axis=-1, keepdims=True)
    variance = xp.mean(centred * centred, axis=-1, keepdims=True)
    return centred / xp.sqrt(variance + 1e-5) * gain + bias


def row_reduction(xp, x, gain, bias):
    return xp.sum(x * x, axis=-1)


KERNELS = {f.__name__: f for f in (chain, softmax, layer_norm, row_reduction)}


def with_tensorweld(kernel, arrays):
    f, tensors = tw.jit(lambda *args: kernel(tw, *args)), [tw.asarray(x) for x in arrays]
    return lambda: f(*tensors)


def with_jax(kernel, arrays):
    import jax

    f, tensors = jax.jit(lambda *args: kernel(jax.numpy, *args)), jax.device_put(arrays)
    return lambda: f(*tensors).block_until_ready()


def with_torch(kernel, arrays):
    import torch

    native = {
        softmax: lambda x, gain, bias: torch.softmax(x, -1),
        layer_norm: lambda x, gain, bias: torch.layer_norm(x, gain.shape, gain, bias, 1e-5),
    }
    f = torch.compile(native.get(kernel, lambda *args: kernel(torch, *args)), dynamic=False)
    tensors = [torch.tensor(x) for x in arrays]
    return lambda: f(*tensors)


PEERS = {"jax": with_jax, "torch": with_torch}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", nargs="+", choices=KERNELS, default=list(KERNELS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    options = parser.parse_args()
    generator, size = np.random.default_rng(0), options.size
    arrays = [generator.standard_normal(shape, np.float32) for shape in ((size, size), size, size)]
    print(f"{machine()}; float32, {size}×{size}")
    passed = True
    for name in options.only:
        makers = {"tensorweld": with_tensorweld} | {peer: PEERS[peer] for peer in options.peers}
        contenders = {title: make(KERNELS[name], arrays) for title, make in makers.items()}
        expected = KERNELS[name](np, *arrays)
        for title, call in contenders.items():
            error = np.abs(np.asarray(call()) - expected).max() / np.abs(expected).max()
            if not error < 1e-5:
                sys.exit(f"{title}'s {name} is wrong by {error:.1e} of the largest value")
        passed &= report(name, interleaved(contenders, options.rounds, 0.1, pause=0.03)) <= 1
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
