"""What small operations cost outside `jit`, beside JAX.

    python benchmarks/small_arrays.py

Each is timed until its result is ready. Exits with 1 if one takes longer than JAX's, or if an
expression at a new shape takes 5 ms.
"""

from __future__ import annotations

import statistics
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from timing import interleaved, machine, report

import tensorweld as tw

NEW_SHAPE_LIMIT = 5e-3
HOST = np.random.default_rng(0).random((8, 16), np.float32)


def softmax(xp, x):
    powers = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
    return powers / xp.sum(powers, axis=-1, keepdims=True)


def calls(xp, nn, ready):
    """The same calls for either library. `ready` waits for one result."""
    x, y, w = map(xp.asarray, (HOST, HOST + 1, HOST.T.copy()))
    return {
        "x + y": lambda: ready(x + y),
        "x * 2.5": lambda: ready(x * 2.5),
        "exp(x)": lambda: ready(xp.exp(x)),
        "x.sum()": lambda: ready(x.sum()),
        "x @ w": lambda: ready(x @ w),
        "x[3]": lambda: ready(x[3]),
        "a softmax in five calls": lambda: ready(softmax(xp, x)),
        "nn.softmax(x)": lambda: ready(nn.softmax(x)),
    }


def at_new_shapes(xp) -> float:
    """The median seconds of a softmax at a shape that has not been seen."""
    seconds = []
    for columns in range(17, 37):
        start = time.perf_counter()
        np.asarray(softmax(xp, xp.asarray(np.ones((8, columns), np.float32))))
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def main() -> int:
    print(f"{machine()}, JAX {jax.__version__}")
    ours = calls(tw, tw.nn, tw.eval)
    theirs = calls(jnp, jax.nn, lambda result: result.block_until_ready())
    passed = True
    for title in ours:
        np.testing.assert_allclose(ours[title](), theirs[title](), rtol=1e-5)
        samples = interleaved({"tensorweld": ours[title], "jax": theirs[title]}, seconds=0.03)
        passed &= report(title, samples) <= 1
    new, peer = at_new_shapes(tw), at_new_shapes(jnp)
    print(f"a softmax at a new shape: {new * 1e3:.2f} ms; JAX {peer * 1e3:.0f} ms")
    return 0 if passed and new < NEW_SHAPE_LIMIT else 1


if __name__ == "__main__":
    sys.exit(main())
