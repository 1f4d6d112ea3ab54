"""The tests that the onnx package ships for its operators."""

import re
import warnings
import zlib

import numpy as np
import pytest
from onnx_models.graphs import onnx, oracle

import tensorweld.onnx

# These spell out a formula that rounds the expected digits away, in the types that they name.
ROUNDED = re.compile(
    r"(_small_log_probability_|_small_loss_|_4d_causal_fp16).*expanded|causal_fp16$"
)


def array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def check(run, case):
    for inputs, outputs in case.data_sets:
        feeds = {
            port.name: array(x) for port, x in zip(case.model.graph.input, inputs, strict=True)
        }
        for found, wanted in zip(run(None, feeds), map(array, outputs), strict=True):
            assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), case.name
            relative, absolute = case.rtol, case.atol
            if wanted.dtype.name == "bfloat16":
                found, wanted, relative = found.astype("f4"), wanted.astype("f4"), 2**-6
            if ROUNDED.search(case.name):
                absolute = 4 * np.finfo(wanted.dtype).eps
            np.testing.assert_allclose(found, wanted, relative, absolute, err_msg=case.name)


def is_plain(model):
    ports = [*model.graph.input, *model.graph.output]
    numbers = all(0 < x.type.tensor_type.elem_type != onnx.TensorProto.STRING for x in ports)
    return numbers and all(x.domain in ("", "ai.onnx") for x in model.opset_import)


def runtime_passes(case):
    try:
        check(oracle(case.model).run, case)
    except Exception:
        return False
    return True


@pytest.mark.filterwarnings("ignore:the model runs in pieces")
def test_nine_in_ten_pass_and_the_rest_are_refused_at_loading(request):
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    passed, refused = [], []
    for case in cases:
        # Compiling them all takes minutes, so most run on the reference device.
        share = 12 if request.config.option.thorough else 96 if "expanded" in case.name else 24
        device = "cpu" if zlib.crc32(case.name.encode()) % share == 0 else "reference"
        try:
            model = tensorweld.onnx.load(case.model, device=device)
        except tensorweld.onnx.ModelError:
            refused.append(case)
        else:
            check(model.run, case)
            passed.append(case)
    missed = [case.name for case in refused if is_plain(case.model) and runtime_passes(case)]
    assert len(passed) > 1000
    assert len(missed) < 0.05 * len(passed), missed
