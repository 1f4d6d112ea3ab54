"""How the time to optimise grows with the graph: `python benchmarks/optimiser.py`.

Each shape of graph is built at about 10,000 and 100,000 nodes, and the two are timed in turn.
"""

from __future__ import annotations

import argparse
import gc
import time
from collections.abc import Callable

import numpy as np

import tensorweld as tw
from tensorweld._graph.node import Node, Type
from tensorweld._graph.walk import ordered
from tensorweld._ops import parameter
from tensorweld._rewrite.optimise import optimise

Step = Callable[[tw.Tensor, tw.Tensor, int], tw.Tensor]

STEPS: dict[str, tuple[Step, bool]] = {
    "no rule fires": (lambda x, y, n: tw.abs(x + y), False),
    "rules at every step": (lambda x, y, n: (x.T.T * 1 + -1 * (x * y)) ** 2, False),
    "diamonds": (lambda x, y, n: x * 0.5 + tw.flip(x) * 0.5, False),
    "one sum, fast_math": (lambda x, y, n: (x + tw.abs(y + n) * 3) * -1, True),
}


def graph(step: Step, nodes: int) -> Node:
    def chain(links: int) -> Node:
        # Work on small stored arrays would be done at once, and leave no graph.
        x, y = (tw.Tensor(parameter(name, Type(tw.float32, (4, 4)))) for name in "xy")
        for link in range(links):
            x = step(x, y, link)
        return x._node

    each = (len(ordered([chain(20)])) - len(ordered([chain(10)]))) / 10
    return chain(round(nodes / each))


def seconds(root: Node, fast_math: bool) -> float:
    gc.collect()
    start = time.perf_counter()
    optimise([root], fast_math=fast_math)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="the least time is reported")
    runs = parser.parse_args().runs
    print(f"{'graph':22}{'10,000':>10}{'100,000':>10}{'ratio':>8}")
    for name, (step, fast_math) in STEPS.items():
        # Only one graph is alive at a time, or the small one would pay to collect the large one.
        samples = [
            [seconds(graph(step, nodes), fast_math) for nodes in (10_000, 100_000)]
            for _ in range(runs)
        ]
        small, large = np.min(samples, axis=0)
        print(f"{name:22}{small:9.2f}s{large:9.2f}s{large / small:8.1f}")


if __name__ == "__main__":
    main()
