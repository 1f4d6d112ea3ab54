"""Mixed precision rounds what the manual says that it rounds, and nothing else."""

import numpy as np
import pytest
from cpu.test_schedules import FEATURES, batch, network

import tensorweld as tw
from tensorweld import nn, optim
from tensorweld._runtime import devices
from tensorweld._schedule.policy.cpu import columns, lists

RANDOM = np.random.default_rng(0)
TABLE = RANDOM.normal(size=(50, 150)).astype(np.float32)
IDS = RANDOM.integers(0, 50, (40, 9), np.int32)
ROWS = RANDOM.normal(size=(40, 150)).astype(np.float32)


def rounded(x):
    return np.asarray(x, np.float32).astype(tw.bfloat16).astype(np.float64)


def mixed(function, **options):
    return tw.jit(function, precision="mixed", **options)


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_bag_adds_rounded_rows_in_float32(device):
    found = mixed(lambda table, ids: table[ids].sum(axis=1), device=device)(TABLE, IDS)
    assert found.dtype == tw.float32
    np.testing.assert_allclose(found, rounded(TABLE)[IDS].sum(axis=1), atol=2e-6)


def test_a_weighted_bag_keeps_its_weights():
    weights = RANDOM.normal(size=(*IDS.shape, 1)).astype(np.float32)
    found = mixed(lambda table, ids, x: (table[ids] * x).sum(axis=1))(TABLE, IDS, weights)
    np.testing.assert_allclose(found, (rounded(TABLE)[IDS] * weights).sum(axis=1), atol=4e-6)


def test_a_tables_gradient_adds_rounded_rows_in_float32():
    slope = tw.grad(lambda table, ids, x: (table[ids].sum(axis=1) * (x * 3)).sum())
    expected = np.zeros(TABLE.shape)
    np.add.at(expected, IDS, rounded(ROWS * np.float32(3))[:, None])
    np.testing.assert_allclose(mixed(slope)(TABLE, IDS, ROWS), expected, atol=1e-5)


def test_an_update_of_rows_and_a_bag_from_a_huge_table_stay_exact():
    def update(table, ids, rows):
        bag = table[ids[:2, :3]].sum(axis=1)
        return tw.scatter_add(table, ids[:, 0], table[ids[:, 0]] * 0.1 + rows), bag

    for found, exact in zip(*(x(update)(TABLE, IDS, ROWS) for x in (mixed, tw.jit)), strict=True):
        np.testing.assert_array_equal(found, exact)


def test_the_range_is_float32s_and_what_is_not_finite_stays_so():
    table = np.tile(np.float32([1e37, -1e-35, np.inf, np.nan]), (50, 16))
    table.view(np.uint32)[:, 3] = 0x7FFFFFFF  # rounding must not carry this NaN into the sign
    found = mixed(lambda table, ids: table[ids].sum(axis=1))(table, IDS)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(found, table[IDS].sum(axis=1), rtol=2**-8)


@pytest.mark.parametrize("faster", [False, True])
def test_large_products_are_rounded_only_where_that_is_faster(faster, monkeypatch):
    monkeypatch.setattr(devices, "has_narrow_products", lambda device: faster)
    large, small = mixed(lambda x, y: (x @ y.T, x @ y[:8].T))(ROWS, TABLE)
    seen = rounded if faster else np.float64
    np.testing.assert_allclose(large, seen(ROWS) @ seen(TABLE).T, atol=5e-5)
    np.testing.assert_allclose(small, np.float64(ROWS) @ TABLE[:8].T, atol=5e-5)


@pytest.mark.parametrize("by_columns", [False, True])
@pytest.mark.parametrize(("width", "threads"), [(512, 1), (421, 3)])
@pytest.mark.thorough(every=3)
def test_gradients_stay_near_float32s(width, by_columns, threads, monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path))  # its key cannot know of the patch
    monkeypatch.setattr(columns, "_LEAST_BYTES", 1 if by_columns else 1 << 40)
    monkeypatch.setattr(columns, "_ROWS_TO_TRIM", FEATURES)
    monkeypatch.setattr(lists, "_STRIP_ROWS", 64)
    graph, exact = network(width, threads=threads, precision="mixed"), network(width)
    trainer, before = tw.Trainer(graph, optim.SGD(1.0)), exact.get_weights()
    text = str(trainer.plan())
    assert "mixed_precision" in text and ("Columns(tables" in text) == by_columns
    trainer.step(batch(300))
    oracle = network(width, device="reference", precision="mixed").gradients(batch(300))
    for name, expected in exact.gradients(batch(300)).items():
        found, size = before[name] - graph.get_weights()[name], np.linalg.norm(expected)
        assert np.linalg.norm(found - oracle[name]) < 1e-3 * size, name
        # Most of this comes from the few activations that rounding moves across a kink.
        assert 0 < np.linalg.norm(found - expected) < 0.1 * size, name


def test_steps_too_small_for_16_bits_still_move_the_weights():
    b = tw.GraphBuilder()
    table = b.weights("table", (4, 64), tw.init.Zeros())
    graph = b.build(nn.relu(b.sparse_input("x", size=4, nnz=2) @ table), precision="mixed")
    graph.set_weights({"table": np.ones((4, 64), np.float32)})
    trainer = tw.Trainer(graph, optim.SGD(2.0**-20))
    for _ in range(4):
        trainer.step({"x": np.int32([[0, 1]])})
    assert graph.get_weights()["table"][:, 0].tolist() == [1 - 2.0**-18] * 2 + [1, 1]


@pytest.mark.parametrize("given", ["bf16", "MIXED", True, None])
def test_another_precision_is_refused(given):
    with pytest.raises(tw.InputError, match="precision must be 'float32' or 'mixed'"):
        tw.jit(abs, precision=given)
