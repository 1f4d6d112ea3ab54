"""Products of narrow numbers, by this processor's dot instructions and by the others' layouts."""

from dataclasses import replace

import numpy as np
import pytest
from fuzz.guards import guarded_buffers

import tensorweld as tw
from tensorweld._backends.cpu import host
from tensorweld._schedule.target import DOTS


@pytest.fixture(params=[None, tuple(DOTS), ("dot_uint8_int8",)], ids=["own", "all", "unsigned"])
def dots(request, monkeypatch, tmp_path):
    """An instruction that this processor lacks is spelled out, on the same words."""
    processor = host.processor()
    if request.param:
        assert processor.instructions is not None  # it is kept from now on
        target = host.Processor.target
        monkeypatch.setattr(
            host.Processor, "target", lambda *x: replace(target(*x), dots=request.param)
        )
        monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path))
    return processor.target(1).dots


def extreme(shape, dtype, seed):
    random, limits = np.random.default_rng(seed), np.iinfo(dtype)
    values = random.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    values[:2], values[2:4] = limits.min, limits.max
    values[..., :2], values[..., -2:] = limits.min, limits.max
    return values


@pytest.mark.parametrize(
    ("left", "right"), [("int8", "int8"), ("int8", "uint8"), ("uint8", "int16"), ("int16", "int16")]
)
def test_integers_give_numpys_product_to_the_last_bit(left, right, dots):
    a, b = extreme((70, 131), left, 0), extreme((45, 131), right, 1)
    product = tw.jit(lambda a, b: tw.matmul(a, b.T, dtype=tw.int32) + 1, threads=2)
    with guarded_buffers("cpu", at_end=True, separate=True):
        found = np.asarray(product(a, b))
    np.testing.assert_array_equal(found, np.matmul(a, b.T, dtype=np.int32) + 1, strict=True)
    if "dot_int16" in dots or (left == "int8" and "dot_uint8_int8" in dots):
        assert "Dots(" in str(product.plan(a, b))


def test_sums_whose_length_is_known_only_at_run_time(dots):
    axes = {"a": {0: "terms"}, "b": {0: "terms"}}
    product = tw.jit(lambda a, b: tw.matmul(a.T, b, dtype=tw.int32), dynamic_axes=axes, threads=2)
    for terms in (1, 2, 3, 4, 5, 64, 3001):
        a, b = extreme((terms, 20), "int8", terms), extreme((terms, 33), "int8", 1)
        np.testing.assert_array_equal(product(a, b), np.matmul(a.T, b, dtype=np.int32))


def test_bfloat16_adds_up_in_float32_and_keeps_special_values_where_they_are(dots):
    random = np.random.default_rng(0)
    a, b = (random.normal(size=shape).astype(tw.bfloat16) for shape in [(40, 777), (777, 50)])
    a[3, -1], b[0, 7] = np.inf, np.nan  # the last word's padding must not meet the infinity
    found = tw.jit(lambda a, b: tw.matmul(a, b, dtype=tw.float32))(a, b)
    assert found.dtype == tw.float32
    with np.errstate(invalid="ignore"):
        expected = a.astype(np.float64) @ b.astype(np.float64)
    np.testing.assert_allclose(found, expected, atol=2e-4)


def test_no_wide_copy_is_made():
    a = np.zeros((512, 512), np.int8)
    plan = tw.jit(lambda a, b: tw.matmul(a, b, dtype=tw.int32), threads=1).plan(a[:1], a)
    assert plan.scratch_bytes + plan.workspace_bytes < a.nbytes


def test_a_dtype_that_would_cut_off_fractions_is_refused():
    with pytest.raises(tw.DTypeError, match="fractions of float32"):
        tw.matmul(np.ones((2, 2), np.float32), np.ones((2, 2), np.int8), dtype=tw.int32)
