"""Small models from ONNX's text format, and onnxruntime as their oracle."""

import numpy as np
import pytest

onnx = pytest.importorskip("onnx", reason="it is in the onnx extra")
runtime = pytest.importorskip("onnxruntime", reason="it is the oracle")
runtime.set_default_logger_severity(4)


def parsed(text, version=18, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {version}]>\n{text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in weights.items())
    return model


def oracle(model):
    return runtime.InferenceSession(model.SerializeToString() if hasattr(model, "graph") else model)


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def assert_alike(found, wanted, tolerance=1e-5):
    assert [(x.dtype, x.shape) for x in found] == [(x.dtype, x.shape) for x in wanted]
    for x, y in zip(found, wanted, strict=True):
        np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance)
