"""Products of int8 into int32 and of bfloat16 into float32, against torch's and our float32.

python benchmarks/narrow_products.py [WORD ...]   runs the cases whose names hold a WORD

torch's bfloat16 product adds up in float32 too, and then rounds its result.
"""

from __future__ import annotations

import sys
from functools import partial

import numpy as np
import torch
from timing import interleaved, machine, ratio, report

import tensorweld as tw

CASES = {  # rows, terms, columns, and whether the second operand is stored transposed
    "square-256": (256, 256, 256, False),
    "square-1024": (1024, 1024, 1024, False),
    "transposed": (1024, 1024, 1024, True),
    "prompt": (64, 2048, 2048, True),
    "row": (1, 4096, 4096, True),
    "tall": (16384, 1024, 16, False),
    "ragged": (501, 499, 503, False),
}


def run(name: str, narrow: str, rows: int, terms: int, columns: int, transposed: bool) -> None:
    random, is_integer = np.random.default_rng(0), narrow == "int8"
    shapes = (rows, terms), (columns, terms) if transposed else (terms, columns)
    a, b = (random.integers(-128, 128, shape).astype(np.float32) for shape in shapes)

    def product(multiply, a, b):
        return multiply(a, b.T if transposed else b)

    def ours(dtype, result):
        compiled = tw.jit(lambda a, b: product(partial(tw.matmul, dtype=result), a, b))
        return partial(compiled, *(tw.asarray(np.asarray(x, dtype)) for x in (a, b)))

    theirs = (torch.tensor(x).to(getattr(torch, narrow)) for x in (a, b))
    contenders = {
        "tensorweld": ours(getattr(tw, narrow), tw.int32 if is_integer else tw.float32),
        "torch": partial(product, torch._int_mm if is_integer else torch.mm, *theirs),
        "float32": ours(tw.float32, None),
    }
    exact = product(np.matmul, a.astype(np.float64), b.astype(np.float64))
    np.testing.assert_allclose(contenders["tensorweld"](), exact, atol=0 if is_integer else 8)
    samples = interleaved(contenders, 7, pause=0.02)
    share = ratio(samples["tensorweld"], samples.pop("float32"))
    report(f"{narrow} {name}", samples)
    print(f"{'':28}{share:.2f} of our float32's time")


if __name__ == "__main__":
    print(machine())
    for narrow in ("int8", "bfloat16"):
        for name, case in CASES.items():
            if any(word in f"{narrow} {name}" for word in sys.argv[1:] or [""]):
                run(name, narrow, *case)
