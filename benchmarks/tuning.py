"""What the search gains over the cost model, and which choices it changes.

python benchmarks/tuning.py [WORD ...] [--seconds 30]   the cases of revision.py that hold a WORD
"""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from functools import partial

from revision import CASES
from timing import interleaved, machine, ratio


def changed_choices(step: partial) -> list[str]:
    owner = step.func if hasattr(step.func, "plan") else step.func.__self__
    return [line for line in str(owner.plan(*step.args)).splitlines() if line.startswith("*")]


def compare(name: str, seconds: float) -> None:
    steps = {"model": CASES[name]({}), "searched": CASES[name]({"tune": seconds})}
    start = time.perf_counter()
    steps["searched"]()
    spent = time.perf_counter() - start
    samples = interleaved(steps, rounds=15, seconds=0.05)
    gain = ratio(samples["model"], samples["searched"])
    print(f"{name:26}{gain:5.2f}× the model's speed; the first call took {spent:.0f} s", flush=True)
    for line in (
        changed_choices(steps["searched"]) if isinstance(steps["searched"], partial) else ()
    ):
        print(f"    {line}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--seconds", type=float, default=30)
    options = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as os.environ["TENSORWELD_CACHE_DIR"]:
        for case in CASES:
            if case != "decoding" and any(word in case for word in options.words or [""]):
                compare(case, options.seconds)
