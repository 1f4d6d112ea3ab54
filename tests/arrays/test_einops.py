"""einops' plain functions take tensors."""

import importlib.util
import subprocess
import sys

import numpy as np
import pytest
from arrays.checks import assert_same

import tensorweld as tw

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("einops"), reason="needs einops")

X = np.random.default_rng(0).normal(size=(2, 4, 6))
CALLS = [
    lambda e, x: e.rearrange(x, "b n (h w) -> b h n w", h=2),
    lambda e, x: e.rearrange(x, "b n ... -> (n b) 1 ..."),
    lambda e, x: e.rearrange([x, -x], "two b n w -> b n (w two)"),
    lambda e, x: e.reduce(x, "b (n 2) w -> n b", "max"),
    lambda e, x: e.reduce(x, "b n w -> n", "mean"),
    lambda e, x: e.reduce(x > 0, "b n w -> b", "any"),
    lambda e, x: e.repeat(x, "b n w -> b (n again) w 2", again=3),
    lambda e, x: e.einsum(x, x, "b query w, b key w -> b query key"),
    lambda e, x: e.unpack(*e.pack([x, x[:, 0]], "b * w"), "b * w"),
]


@pytest.mark.parametrize("call", CALLS)
def test_as_with_numpy(call):
    import einops

    x, expected = tw.asarray(X, device="reference"), call(einops, X)
    assert_same(call(einops, x), expected, 1e-12)
    compiled = tw.jit(lambda x: call(einops, x), dynamic_axes={"x": {0: "batch"}})
    assert_same(compiled(x), expected, 1e-12)


@pytest.mark.parametrize(
    "imports",
    [
        "import einops, tensorweld as tw",
        "import sys, tensorweld as tw; assert 'einops' not in sys.modules; import einops",
    ],
)
def test_either_may_be_imported_first(imports):
    script = f"{imports}; print(einops.rearrange(tw.ones((2, 3)), 'a b -> b a').shape)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.strip() == "(3, 2)", result.stderr
