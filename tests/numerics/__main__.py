"""Print the table of errors in docs/numerics.md: `PYTHONPATH=tests python -m numerics`."""

import sys

from numerics.accuracy import BOUNDS, RANGES, arguments, bound_of, errors, exact, op_of
from numerics.running import IS_X86, run, run_on_sse2

from tensorweld._core.dtypes import float32, float64


def cell(name, dtype):
    operands = arguments(name, dtype, 5000 if (name, dtype) == ("erf", float64) else 200_000)
    wanted = exact(name, *operands)
    ours = BOUNDS.get(name, (None, None))[dtype == float64]
    worst = max(
        errors(runner(lambda *x: [op_of(name)(*x)], *operands)[0], wanted).max()
        for runner in ([run, run_on_sse2] if IS_X86 and ours else [run])
    )
    return f"{worst:.2f} | {bound_of(name, dtype) if ours else 'library'}"


for name in sys.argv[1:] or RANGES:
    print(f"| `{name}` | {cell(name, float32)} | {cell(name, float64)} |", flush=True)
