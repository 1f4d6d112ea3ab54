"""float32 matrix products against NumPy and torch.

python benchmarks/products.py [--profile] [WORD ...]   runs the cases whose names hold a WORD
"""

from __future__ import annotations

import argparse
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from timing import interleaved, machine, report

import tensorweld as tw


class Case(NamedTuple):
    m: int
    k: int
    n: int
    batch: tuple[int, ...] = ()
    transposed: str = ""  # which of a and b are stored transposed


COPIES = 7
CASES = {
    "square-128": Case(128, 128, 128),
    "square-512": Case(512, 512, 512),
    "square-1024": Case(1024, 1024, 1024),
    "square-2048": Case(2048, 2048, 2048),
    "skinny-tall": Case(16384, 1024, 16),
    "skinny-wide": Case(16, 1024, 4096),
    "skinny-deep": Case(64, 16384, 64),
    "skinny-shallow": Case(2048, 32, 2048),
    "skinny-row": Case(1, 2048, 2048),
    "skinny-column": Case(2048, 2048, 1),
    "batched-small": Case(32, 32, 32, (512,)),
    "batched-heads": Case(197, 64, 197, (12,), "b"),
    "batched-large": Case(256, 256, 256, (16,)),
    "transposed-a": Case(1024, 1024, 1024, (), "a"),
    "transposed-b": Case(1024, 1024, 1024, (), "b"),
    "transposed-both": Case(1024, 1024, 1024, (), "ab"),
    "ragged-small": Case(127, 251, 61),
    "ragged-large": Case(1001, 997, 1003),
}


def run(name: str, case: Case, rounds: int, profile: bool) -> None:
    random = np.random.default_rng(0)
    flip_a, flip_b = "a" in case.transposed, "b" in case.transposed
    a, b = (
        random.standard_normal((*case.batch, *(shape[::-1] if flip else shape)), np.float32)
        for shape, flip in (((case.m, case.k), flip_a), ((case.k, case.n), flip_b))
    )

    def product(a, b):
        return (a.mT if flip_a else a) @ (b.mT if flip_b else b)

    compiled = tw.jit(product)
    np.testing.assert_allclose(np.asarray(compiled(a, b)), product(a, b), atol=1e-4 * case.k**0.5)
    # Where its pages happen to lie changes the time to read a large matrix by a quarter, so every
    # contender gets several copies.
    copies = [
        {
            "tensorweld": partial(compiled, tw.asarray(a), tw.asarray(b)),
            "numpy": partial(product, a.copy(), b.copy()),
            "torch": partial(product, torch.tensor(a), torch.tensor(b)),
        }
        for _ in range(COPIES)
    ]
    # OpenBLAS's threads spin for a tenth of a second after a call.
    samples = [interleaved(contenders, rounds, pause=0.12) for contenders in copies]
    report(name, {key: [time for part in samples for time in part[key]] for key in samples[0]})
    if profile:
        compiled.plan(a, b).profile()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help=f"parts of {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=3, help="on each copy of the operands")
    parser.add_argument("--profile", action="store_true", help="time each kernel too")
    options = parser.parse_args()
    print(machine())
    for name, case in CASES.items():
        if any(word in name for word in options.words or [""]):
            run(name, case, options.rounds, options.profile)


if __name__ == "__main__":
    main()
