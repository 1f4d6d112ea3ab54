"""Tables that are worked through a slab of columns at a time."""

import numpy as np
import pytest
from cpu.test_schedules import FEATURES, batch, network
from fuzz.choices import Drawer, drawn_choices
from fuzz.guards import guarded_buffers

import tensorweld as tw
from tensorweld import nn, optim
from tensorweld._schedule import choices
from tensorweld._schedule.policy.cpu import columns, lists


def assert_trains_like_the_reference(trainer, width, sizes):
    oracle = tw.Trainer(network(width, device="reference"), trainer.optimiser)
    for size in sizes:
        assert trainer.step(batch(size)) == pytest.approx(oracle.step(batch(size)), rel=1e-4)
    found = trainer.graph.get_weights()
    for name, expected in oracle.graph.get_weights().items():
        np.testing.assert_allclose(found[name], expected, atol=2e-6, err_msg=name)


OPTIMISERS = {
    "dense": optim.SGD(0.01, 0.5),
    "sparse": optim.Adam(eps=1e-2, weight_decay=0.1, sparse=True),
    "clipped": optim.SGD(0.01, clip_norm=0.1),
    "row-wise": optim.Adagrad(eps=1e-1, row_wise=True, sparse=True),
}


@pytest.mark.parametrize("optimiser", OPTIMISERS)
@pytest.mark.parametrize(("width", "threads"), [(256, 2), (261, 3)])
@pytest.mark.thorough(but="261-3-sparse")
def test_the_cost_models_slabs_give_the_references_weights(
    optimiser, width, threads, monkeypatch, tmp_path
):
    monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path))  # its key cannot know of the patch
    monkeypatch.setattr(columns, "_LEAST_BYTES", 1)
    monkeypatch.setattr(columns, "_ROWS_TO_TRIM", FEATURES)
    monkeypatch.setattr(lists, "_STRIP_ROWS", 64)
    trainer = tw.Trainer(network(width, threads=threads), OPTIMISERS[optimiser])
    assert "Columns(" in str(trainer.plan())
    assert_trains_like_the_reference(trainer, width, [1, 64, 7, 200])


def test_a_schedule_by_columns_can_be_tuned(monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(columns, "_LEAST_BYTES", 1)
    trainer = tw.Trainer(network(256, threads=2), OPTIMISERS["dense"])
    assert "Columns(" in str(trainer.plan())
    trainer.tune(batch(200), seconds=0.1)
    assert_trains_like_the_reference(trainer, 256, [200])


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.thorough(but="2|3")
def test_any_schedule_by_columns_gives_the_references_weights(seed, monkeypatch):
    def every_table(self, question):
        return choices.Columns(self.subset(range(len(question.tables)), 0.9))

    monkeypatch.setattr(Drawer, "columns", every_table)
    trainer = tw.Trainer(network(21, threads=3), [*OPTIMISERS.values()][seed % len(OPTIMISERS)])
    with guarded_buffers("cpu", at_end=True, separate=seed % 3 != 0):
        assert trainer.set_choices(drawn_choices(trainer._step._executable, seed).to_json())
        assert_trains_like_the_reference(trainer, 21, [5, 1, 50])


def large(rows, width=1024, slots=128):
    b = tw.GraphBuilder()
    table = b.weights("table", (rows, width), tw.init.Zeros())
    sides = [nn.crelu(b.sparse_input(name, size=rows, nnz=slots) @ table) for name in "xy"]
    return b.build(b.affine("out", 2 * width, 1)(tw.concat(sides, axis=-1)) ** 2, threads=2)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_large_tables_gradient_never_exists_whole(sparse):
    rows, size = 60_000, 1024
    plan = tw.Trainer(large(rows), optim.AdamW(sparse=sparse)).plan(size)
    assert plan.scratch_bytes + plan.workspace_bytes < 4 * rows * 1024 / 5


def test_evaluating_keeps_no_batch_of_activations():
    plan = large(60_000).plan(16_384)
    assert plan.scratch_bytes + plan.workspace_bytes < 4 * 16_384 * 1024 / 10


def test_a_batch_too_large_to_wait_goes_by_rows_with_the_same_result(monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(columns, "_LEAST_BYTES", 1)
    monkeypatch.setattr(columns, "_WAITING_BYTES", 1)
    trainer = tw.Trainer(network(256, threads=2), optim.SGD(0.01))
    assert ["Columns(" in str(trainer.plan(size)) for size in (64, 1100)] == [True, False]
    assert_trains_like_the_reference(trainer, 256, [64, 1100, 64])
