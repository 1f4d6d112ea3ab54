"""Each way of laying a stage over threads is chosen where it should be, and is right."""

import numpy as np
import pytest
from gpu.machines import fresh_shim, opened, restricted, usable

import tensorweld as tw
from tensorweld import nn
from tensorweld._backends.webgpu.device import WebGpu, _adapters
from tensorweld._runtime import devices

RANDOM = np.random.default_rng(0)


def whole(*shape, dtype=np.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return RANDOM.integers(-3, 4, shape).astype(dtype)


def schedules(device, function, *arrays, **options):
    """Check `function` against the reference, and return how its kernels were laid out."""
    compiled = tw.jit(function, device=device, **options)
    expected = tw.jit(function, device="reference")(*arrays)
    for found, value in zip(*map(tw.tree.leaves, (compiled(*arrays), expected)), strict=True):
        np.testing.assert_array_equal(np.asarray(found), np.asarray(value), strict=True)
    return [line for x in compiled.plan(*arrays).kernels for line in x.schedule.splitlines()]


def test_a_product_is_one_tiled_kernel_with_its_epilogue(any_device):
    (found,) = schedules(
        any_device, lambda x, w, b: nn.relu(x @ w + b), whole(70, 37), whole(37, 90), whole(90)
    )
    assert "tiles of 64×64" in found


def test_products_of_every_form(device):
    def products(x, y, ids, wide):
        both = tw.concat([x[0], x[1]], axis=1) @ wide
        return x @ y, y.mT @ x.mT, both, ids @ ids.T

    arrays = whole(3, 33, 20), whole(3, 20, 9), whole(17, 40, dtype=np.int32), whole(40, 24)
    assert all("tiles" in found for found in schedules(device, products, *arrays))


def test_a_product_over_the_batch_is_shared_among_workgroups(any_device):
    rows = {0: {0: "batch"}, 1: {0: "batch"}}
    found = schedules(
        any_device, lambda x, y: x.T @ y, whole(777, 24), whole(777, 40), dynamic_axes=rows
    )
    assert "tiles" in found[-1] and "atomics" in found[-1]


def test_large_products_take_larger_tiles(device):
    (found,) = schedules(device, tw.matmul, whole(1500, 9), whole(9, 1410))
    assert "tiles of 128×128" in found


def test_rows_are_reduced_by_workgroups_and_columns_by_threads(device):
    found = schedules(device, lambda x, y: (x.sum(1), y.max(0)), whole(37, 1001), whole(20, 300))
    assert sorted("share a sum" in text for text in found) == [False, True]


def test_sums_longer_than_a_loop_may_be(any_device):
    def sums(x, counts):
        return x.sum(1), x.min(), counts.sum(), (counts > 0).any(), counts.max()

    schedules(any_device, sums, whole(64, 70_001, dtype=np.int8), whole(200_003, dtype=np.int64))


def test_more_workgroups_than_one_dimension_holds():
    count = 65_536 * 256 + 77
    found = tw.arange(count, dtype=tw.int32, device=opened("webgpu")) + 1
    np.testing.assert_array_equal(np.asarray(found), np.arange(1, count + 1, dtype=np.int32))


def test_gathers_and_scatters(any_device):
    def gradients(table, heads, ids, bucket, weights):
        def loss(table, heads):
            return (tw.take(table, ids, axis=0).sum(1) * heads[bucket] * weights).sum()

        return tw.value_and_grad(loss, argnums=(0, 1))(table, heads)

    ids, bucket = RANDOM.integers(0, 50, (90, 7), np.int32), RANDOM.integers(0, 3, 90)
    schedules(any_device, gradients, whole(50, 128), whole(3, 128), ids, bucket, whole(90, 128))


def test_the_last_of_equal_ids_wins(device):
    def assign(table, ids, rows):
        table[ids] = rows
        return table

    schedules(device, assign, whole(9, 5), RANDOM.integers(0, 7, 900), whole(900, 5))


def test_more_buffers_than_a_kernel_can_bind():
    def sums(xs):
        return sum(xs), sum(xs).sum(0), [x + xs[0] for x in xs[:9]]

    schedules(opened("least"), sums, [whole(6, 5) for _ in range(20)])


def test_tensor_cores_are_used_only_where_allowed():
    x, w = (RANDOM.normal(size=shape).astype(np.float32) for shape in ((70, 45), (45, 100)))
    exact = x.astype(np.float64) @ w
    for device, allowed, used in [
        (opened("shim"), True, True),
        (opened("shim"), False, False),
        (fresh_shim(architecture=75)[0], True, False),
    ]:
        product = tw.jit(tw.matmul, device=device, fast_math=allowed)
        error = abs(np.asarray(product(x, w)) - exact).max()
        assert ("tensor cores" in product.plan(x, w).kernels[0].schedule) == used
        assert 1e-4 < error < 2e-2 if used else error < 2e-5


@pytest.mark.parametrize("kind", ["shim", "cuda"])
def test_tensor_cores_are_exact_on_short_numbers(kind):
    arrays = whole(1500, 40), whole(40, 1410), whole(1410)
    schedules(opened(kind), lambda x, w, b: x @ w + b, *arrays, fast_math=True)


@pytest.mark.parametrize("kind", ["shim", "cuda"])
def test_products_of_bfloat16_take_tensor_cores_and_are_exact(kind):
    def products(x, w):
        wide = x.astype(tw.float32) @ w.astype(tw.float32)
        return wide, w.T @ x.T

    arrays = whole(70, 45, dtype=tw.bfloat16), whole(45, 100, dtype=tw.bfloat16)
    assert all("in bfloat16" in text for text in schedules(opened(kind), products, *arrays))


def test_mixed_precision_asks_for_tensor_cores():
    x, w = (RANDOM.normal(size=shape).astype(np.float32) for shape in ((70, 45), (45, 100)))
    product = tw.jit(tw.matmul, device=opened("shim"), precision="mixed")
    rounded = [array.astype(tw.bfloat16).astype(np.float64) for array in (x, w)]
    np.testing.assert_allclose(np.asarray(product(x, w)), np.matmul(*rounded), atol=1e-5)
    assert "in bfloat16" in product.plan(x, w).kernels[-1].schedule


def test_a_table_beyond_one_binding_is_bound_in_pieces():
    def step(table, marks, ids):
        slope = tw.grad(lambda table: (table[ids].sum(1) ** 2).sum())(table)
        return table - slope, marks + 1, marks[ids]

    usable("webgpu")
    devices._opened["least999"] = WebGpu("least999", _adapters()[0], binding_bytes=4096)
    ids = RANDOM.integers(0, 70, (9, 5), np.int32)
    schedules("least999", step, whole(70, 32), whole(70, 67, dtype=np.int8), ids)
    with pytest.raises(MemoryError, match="has a run-time size"):
        tw.jit(tw.abs, device="least999", dynamic_axes={0: {0: "rows"}})(whole(2000))


def test_indices_of_64_bits(monkeypatch):
    monkeypatch.setattr("tensorweld._backends.gpu.compile._NARROW", 100)

    arrays = whole(20, 40), RANDOM.permutation(20).astype(np.int32)[:1]
    schedules(opened("shim"), lambda x, ids: (x[ids], x @ x.T, x.sum(1)), *arrays)
    assert "const i64" in tw.jit(tw.abs, device=opened("shim")).plan(arrays[0]).kernels[0].source
    with pytest.raises(tw.DeviceError, match="cannot count"):
        tw.jit(tw.abs, device=opened("webgpu"))(arrays[0])


def test_what_an_adapter_lacks_is_a_clear_error():
    bare, least = restricted([]), opened("least")
    schedules(bare, lambda x, i: (x @ x.T)[i].sum(0), whole(9, 9), np.int32([1, 1, 4]))
    with pytest.raises(tw.DTypeError, match=r"has no int64; convert the tensors to int32"):
        tw.jit(tw.abs, device=bare)(np.arange(3))
    with pytest.raises(tw.DTypeError, match=r"has no float64; convert the tensors to float32"):
        tw.jit(tw.abs, device=least)(np.ones(3))


def test_without_float64_python_floats_are_float32():
    device, info = opened("least"), tw.__array_namespace_info__()
    made = [
        tw.asarray([1.0, 1.0], device=device),
        tw.ones(2, device=device),
        tw.full(2, 1.0, device=device),
        tw.arange(1.0, 1.2, 0.1, device=device)[:1],
        tw.linspace(1, 1, 2, device=device),
        tw.eye(1, device=device)[0],
        tw.zeros(2, device=device) + 1,
        tw.jit(lambda x, a: x * (a * 4))(tw.ones(2, device=device), 0.25),
    ]
    for tensor in made:
        assert tensor.dtype == info.default_dtypes(device=device)["real floating"] == tw.float32
        assert set((tensor * 3).tolist()) == {3}
    assert "float64" not in info.dtypes(device=device)
