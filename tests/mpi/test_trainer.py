import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from mpi import on_ranks

import tensorweld as tw
from tensorweld import _ops as ops
from tensorweld._core.errors import DeviceError
from tensorweld._graph.node import Type
from tensorweld._runtime import devices
from tensorweld._train import placement
from tensorweld._train.shares import loss_of_share


@pytest.fixture(scope="module", params=[2, pytest.param(3, marks=pytest.mark.thorough)])
def job(request, mpiexec, tmp_path_factory, any_device):
    folder = tmp_path_factory.mktemp("outcomes")
    return request.param, folder, mpiexec(request.param, on_ranks.__file__, folder, any_device)[2]


@pytest.mark.parametrize("name", on_ranks.CHECKS)
def test_on_ranks(job, name):
    ranks, folder, errors = job
    assert (folder / name).exists(), f"the job ended here or earlier:\n{errors}"
    outcomes = json.loads((folder / name).read_text())
    if outcomes[0].startswith("skipped"):
        pytest.skip(outcomes[0])
    assert outcomes == ["passed"] * ranks


def test_the_manuals_examples_run_on_two_ranks(mpiexec):
    page = (Path(__file__).parents[2] / "docs" / "mpi.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```(?:python|text)\n(.*?)```", page, re.DOTALL)
    assert len(blocks) == 4
    for script, output in (blocks[:2], blocks[2:]):
        assert mpiexec(2, "-c", script) == (0, output, "")


def test_an_uncaught_error_on_one_rank_ends_the_job(mpiexec):
    script = """
import numpy as np, tensorweld as tw
from mpi4py import MPI
b = tw.GraphBuilder()
trainer = tw.Trainer(b.build(b.dense_input("x") * b.weights("w", ())), comm=MPI.COMM_WORLD)
if MPI.COMM_WORLD.rank == 1:
    raise OSError("the disk has gone")
trainer.step({"x": np.ones(4)})
"""
    code, _, errors = mpiexec(2, "-c", script)
    assert code != 0
    assert "the disk has gone" in errors


@pytest.mark.parametrize(
    ("finish", "reason"),
    [
        (lambda x: x - x.mean(axis=0), "a total of the whole batch"),
        (lambda x: tw.sqrt(x.mean()), "a total of the whole batch"),
        (lambda x: x[:, 0].sum() / x[:, 1].sum(), "a total of the whole batch"),
        (lambda x: x.sum() * x.sum(), "a total of the whole batch"),
        (lambda x: x.max(), "other than by adding"),
        (lambda x: x[0].sum(), "other than by adding"),
        (lambda x: x @ x.T @ x, "pairs them up"),
        (lambda x: x * x[::-1], "order of the samples"),
        (lambda x: tw.cumulative_sum(x, axis=0), "order of the samples"),
        (lambda x: tw.sort(x, axis=0), "order of the samples"),
        (lambda x: tw.scan(lambda c, row: (row, c), tw.zeros(2, dtype=x.dtype), x)[1], "in order"),
        (lambda x: tw.fori_loop(0, 2, lambda _, v: v - v.mean(), x), "inside a loop"),
        (lambda x: tw.cond(x.sum() > 0, lambda: x, lambda: -x), "a total of the whole batch"),
        (lambda x: tw.pure_callback(np.flipud, x, x), "many samples at once"),
        (lambda x: x[1:].sum(), "order of the samples"),
        (lambda x: x.reshape(2, -1)[0], "order of the samples"),
        (lambda x: x[:, 0] * tw.arange(x.shape[0]).astype(x.dtype), "order of the samples"),
    ],
)
def test_a_loss_that_ties_samples_together_is_refused(finish, reason):
    graph = on_ranks.network(finish=lambda loss, _: finish(loss))
    with pytest.raises(tw.GraphError, match=reason):
        loss_of_share(graph._loss, ops.parameter("total", Type(np.dtype("f4"), ())))


def test_a_callback_for_each_sample_can_be_shared():
    graph = on_ranks.network(finish=lambda x, _: tw.vmap(lambda y: tw.pure_callback(abs, y, y))(x))
    total = ops.parameter("total", Type(np.dtype("f4"), ()))
    assert loss_of_share(graph._loss, total).shape == ()


@pytest.mark.parametrize(
    ("gpus", "expected"), [(1, [0, 0, 0, 0, 0]), (2, [0, 1, 0, 1, 0]), (8, [0, 1, 2, 3, 4])]
)
def test_ranks_take_the_gpus_in_turn(monkeypatch, gpus, expected):
    def checked(device):
        if int(device[5:]) >= gpus:
            raise DeviceError(device)

    monkeypatch.setattr(devices, "checked", checked)
    assert [placement.cuda_device(n) for n in range(5)] == [f"cuda:{n}" for n in expected]


def test_a_graph_that_moves_keeps_its_weights():
    graph, batch = on_ranks.network(), on_ranks.batch(5)
    graph.set_weights({"l1b": np.ones(4)})
    loss = graph.loss(batch)
    graph._move(on_ranks.network(device="reference")._options)
    assert graph.loss(batch) == pytest.approx(loss)
    assert {kernel.schedule for kernel in graph.plan().kernels} == {"NumPy"}


def test_comm_must_be_a_communicator():
    with pytest.raises(tw.InputError, match="comm must be an mpi4py communicator"):
        tw.Trainer(on_ranks.network(), comm=2)


def test_one_process_never_imports_mpi4py(tmp_path):
    script = (
        "import sys; from tensorweld import chess; "
        "chess.train(chess.standard_network('small', hidden=8), chess.load_sample().training, "
        "sys.argv[1], chess.Recipe(superbatches=1, batches=1), quiet=True); "
        "print('mpi4py' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path]).strip() == b"False"
