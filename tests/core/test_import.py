"""Importing stays quick because the slow libraries wait until they are needed."""

import subprocess
import sys

import pytest


def run(script):
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_slow_libraries_are_not_imported():
    loaded = run("import sys, tensorweld; print(*sys.modules)")
    assert "numpy" in loaded
    assert not {"llvmlite", "ml_dtypes", "numba", "rich", "typer"} & set(loaded)


@pytest.mark.parametrize(
    "source",
    [
        "tw.ones(1, dtype=tw.bfloat16)",
        "tw.ones(1, dtype='bfloat16')",
        "np.ones(1, __import__('ml_dtypes').bfloat16)",
    ],
)
def test_bfloat16_loads_on_first_use(source):
    script = f"import numpy as np, tensorweld as tw; y = tw.jit(lambda x: x / 3)({source})"
    assert run(f"{script}; print(y.dtype, float(y[0]))") == ["bfloat16", "0.333984375"]
