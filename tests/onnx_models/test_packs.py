"""Weights are put into a kernel's order once, and not for every call."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx_models.graphs import assert_alike, floats, oracle, parsed

import tensorweld as tw
import tensorweld.onnx

# The part of `w` that is read depends on a run-time size.
TEXT = """g (float[n, 256] x, int64[1] id) => (float[n, 512] y, float[n, n] z) {
    zero = Constant<value_ints = [0]>()
    one = Constant<value_ints = [1]>()
    n = Shape<end = 1>(x)
    part = Slice(w, zero, n, one)
    z = MatMul(x, part)
    bias = Gather(w, id)
    product = Gemm(x, w, bias)
    %s
}"""
ENDS = ["y = Relu(product)", "axis = Constant<value_int = 1>() y = CumSum(product, axis)"]


def feeds(rows, id=3):
    return {"x": floats(rows, 256), "id": np.array([id])}


@pytest.mark.parametrize("end", ENDS, ids=["straight", "in stretches"])
def test_packs_outlast_calls_sizes_errors_and_races(end):
    weight = floats(256, 512) / 16
    source = parsed(TEXT % end, w=weight)
    model, theirs = tensorweld.onnx.load(source), oracle(source)
    with pytest.raises(tw.IndexRangeError):
        model.run(None, feeds(48, id=256))
    calls = [feeds(rows) for rows in (48, 48, 48, 20, 300, 64, 20)]
    with ThreadPoolExecutor(3) as pool:
        for given, found in zip(calls, pool.map(lambda x: model.run(None, x), calls), strict=True):
            assert_alike(found, theirs.run(None, given), 1e-3)
    timings = model.plan(feeds(48)).profile()
    spared = [x.kernel for x in timings if x.kernel.name == "pack" and x.seconds == 0]
    assert sum(x.traffic for x in spared) >= 2 * weight.nbytes
    other = model.with_weights({"w": -weight}).run(None, calls[0])
    assert_alike(other, oracle(parsed(TEXT % end, w=-weight)).run(None, calls[0]), 1e-3)
