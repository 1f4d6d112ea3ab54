"""Compiled code must load wherever the system happens to have room for it."""

import subprocess
import sys

import pytest

# Just before each link, the only nearby room is one page, and the rest is 5 GiB away.
SCATTERED = """
import mmap
import numpy as np
import tensorweld as tw
from tensorweld._backends.cpu import native

load, kept = native.load, []

def load_into_holes(*arguments):
    pages = [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(4000)]
    kept.append((pages, mmap.mmap(-1, 5 << 30, mmap.MAP_PRIVATE, 0)))
    kept.append([mmap.mmap(-1, mmap.PAGESIZE) for _ in range(1000)])
    pages[2000].close()
    return load(*arguments)

native.load = load_into_holes
for scale in (1.0, 2.0, 3.0):
    kept.append(tw.jit(lambda x: tw.exp(x) * scale))
    np.testing.assert_allclose(kept[-1](np.ones(9, np.float32)), np.e * scale, rtol=1e-6)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="relies on where Linux puts mappings")
def test_code_finds_its_constants_in_a_fragmented_address_space():
    result = subprocess.run([sys.executable, "-c", SCATTERED], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
