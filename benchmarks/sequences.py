"""Running totals, sorts and searches against NumPy, and `top_k` against torch too."""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from timing import interleaved, machine, report

import tensorweld as tw

Case = tuple[str, Callable[..., Any], dict[str, Callable[..., Any]], list[Any]]


def cases(size: int) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    floats, doubles = rng.standard_normal(size, np.float32), rng.standard_normal(size)
    yield "cumulative_sum", tw.cumulative_sum, {"numpy": np.cumsum}, [floats]
    yield "cumulative_prod", tw.cumulative_prod, {"numpy": np.cumprod}, [1 + floats / 1e4]
    columns = {"numpy": lambda x: np.cumsum(x, 0)}
    yield "down columns", lambda x: tw.cumulative_sum(x, axis=0), columns, [floats.reshape(-1, 500)]
    sorted_inputs = {"float32": floats, "float64": doubles, "rows of 100": floats.reshape(-1, 100)}
    sorted_inputs |= {"16 values": rng.integers(0, 16, size, np.int32), "sorted": np.sort(floats)}
    for name, x in sorted_inputs.items():
        yield f"sort, {name}", tw.sort, {"numpy": np.sort}, [x]
    for x in (floats, doubles):
        yield f"argsort, {x.dtype}", tw.argsort, {"numpy": np.argsort}, [x]
    for name, queries in (("random", floats), ("sorted", np.sort(floats))):
        peers = {"numpy": np.searchsorted}
        yield f"searchsorted, {name}", tw.searchsorted, peers, [np.sort(-floats), queries]
    for x in (floats, doubles):
        yield f"top 50, {x.dtype}", lambda x: tw.top_k(x, 50), top_peers(), [x]


def top_peers() -> dict[str, Callable[..., Any]]:
    import torch

    def numpy(x: Any) -> Any:
        some = np.argpartition(x, -50)[-50:]
        return some[np.argsort(-x[some])]

    return {"numpy": numpy, "torch": lambda x: torch.topk(torch.from_numpy(x), 50)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the names of the cases to run")
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 150_000, 10_000_000])
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    print(f"{machine()}, NumPy {np.__version__}")
    for size in options.sizes:
        print(f"{size:,} elements")
        for name, ours, peers, arrays in cases(size):
            if options.names and not any(part in name for part in options.names):
                continue
            compiled, start = tw.jit(ours, threads=options.threads), time.perf_counter()
            compiled(*arrays)
            title = f"{name} ({time.perf_counter() - start:.1f} s)"
            calls = {
                x: lambda f=f, xs=arrays: f(*xs)
                for x, f in {"tensorweld": compiled, **peers}.items()
            }
            report(f"{title:<30}", interleaved(calls, rounds=3 if size > 2e6 else 7, pause=0.01))


if __name__ == "__main__":
    main()
