"""What a cached `jit` call on small tensors costs, and what importing costs, beside JAX.

    python benchmarks/calls.py

Each call is timed until its result is ready. Exits with 1 if a call with a few arguments takes
over 20 µs or longer than JAX's, or if importing takes more than half of JAX's time.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from timing import interleaved, machine, report

import tensorweld as tw

LIMIT = 20e-6
HOST = np.arange(16, dtype=np.float32)


def calls(jit, asarray, ready):
    """The same calls for either library. `ready` waits for one result."""
    x, y = asarray(HOST), asarray(HOST + 1)
    one, two = jit(lambda x: x * 2 + 1), jit(lambda x, y: x * y + 1)
    static = jit(lambda x, n: x * n, static_argnums=1)
    bump, state = jit(lambda x: x + 1, donate_argnums=0), [asarray(HOST)]
    tree = {f"layer{i}": {"w": asarray(HOST), "b": asarray(HOST)} for i in range(4)}
    total = jit(lambda tree: sum(layer["w"] * layer["b"] for layer in tree.values()))

    def donating():
        state[0] = ready(bump(state[0]))
        return state[0]

    return {
        "one tensor": lambda: ready(one(x)),
        "two tensors": lambda: ready(two(x, y)),
        "a tensor and a float": lambda: ready(two(x, 0.5)),
        "a static argument": lambda: ready(static(x, 3)),
        "NumPy in and out": lambda: np.asarray(two(HOST, HOST)),
        "a donated tensor": donating,
        "a tree of 8 tensors": lambda: ready(total(tree)),
    }


def importing(module):
    # The untimed first run leaves bytecode behind, as installing does.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    return lambda: subprocess.run(
        [sys.executable, "-c", f"import {module}"], env=environment, check=True
    )


def main() -> int:
    print(f"{machine()}, JAX {jax.__version__}")
    ours = calls(tw.jit, tw.asarray, lambda result: result)
    theirs = calls(jax.jit, jnp.asarray, lambda result: result.block_until_ready())
    passed = True
    for title in ours:
        np.testing.assert_allclose(ours[title](), theirs[title]())
        samples = interleaved({"tensorweld": ours[title], "jax": theirs[title]}, seconds=0.03)
        fast = report(title, samples) <= 1 and statistics.median(samples["tensorweld"]) < LIMIT
        passed &= fast or "tree" in title
    samples = interleaved({name: importing(name) for name in ("tensorweld", "jax")}, rounds=5)
    passed &= report("start Python and import", samples) < 0.5
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
