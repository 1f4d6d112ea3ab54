"""`mpiexec -n N tensorweld train`, against the same command in one process."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tensorweld import chess
from tensorweld._cli.main import main

# Neither 2 nor 3 divides the batch.
TRAIN = "train games.bf --hidden 8 --batches 3 --batch-size 101 --save-every 1 --lr 0.001"
ENDLESS = f"{TRAIN} --superbatches 5000"
# The command, with a fault in one rank's fifth step, which follows the first checkpoint.
FAULTY = """
import os, signal, sys
from tensorweld import Trainer
from tensorweld._cli.main import main
step = Trainer.step_share
def faulty(self, *arguments):
    if self.steps == 4 and os.environ["PMI_RANK"] == "1":
        {fault}
    return step(self, *arguments)
Trainer.step_share = faulty
main()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, sample):
    monkeypatch.chdir(tmp_path)
    sample.training[:50_000:10].tofile("games.bf")


@pytest.fixture
def tensorweld(mpiexec):
    return lambda ranks, command: mpiexec(ranks, "-m", "tensorweld", *command.split())


def alone(command):
    with pytest.raises(SystemExit) as exit:
        main(command.split())
    assert exit.value.code == 0


def assert_agree(path, expected_path):
    found, expected = chess.load_checkpoint(path), chess.load_checkpoint(expected_path)
    assert (found.position, found.optimiser_steps) == (expected.position, expected.optimiser_steps)
    np.testing.assert_allclose(np.array(found.log, float), np.array(expected.log, float), 1e-5)
    for name, weights in expected.weights.items():
        np.testing.assert_allclose(found.weights[name], weights, atol=2e-5)


def saved():
    return sorted(path.name for path in Path("checkpoints").glob("small-*"))


def test_ranks_train_and_resume_as_one_process_does(tensorweld):
    command = f"{TRAIN} --validation games.bf --resume"
    alone(f"{command} --superbatches 3 --out alone")
    code, out, errors = tensorweld(2, f"{command} --superbatches 1")
    assert (code, errors) == (0, "")
    assert [out.count(words) for words in ("2 ranks", "superbatch 1/1", "saved")] == [1, 1, 1]
    code, out, errors = tensorweld(3, f"{command} --superbatches 2")
    assert (code, errors, out.count("resuming")) == (0, "", 1)
    alone(f"{command} --superbatches 3")
    for name in ("small-1", "small-2", "small-3"):
        assert_agree(f"checkpoints/{name}", f"alone/{name}")


def test_ranks_start_from_a_checkpoint_and_overwrite_a_run(tensorweld):
    alone(f"{TRAIN} --superbatches 2 --seed 1 --out earlier")
    alone(f"{TRAIN} --superbatches 2")
    command = f"{TRAIN} --superbatches 1 --start-from earlier/small-2 --overwrite"
    alone(f"{command} --out alone")
    assert tensorweld(2, command)[0] == 0
    assert saved() == ["small-1"]
    assert_agree("checkpoints/small-1", "alone/small-1")


@pytest.mark.parametrize(
    ("command", "message"),
    [("train absent.bf", "absent.bf"), (f"{TRAIN} --out games.bf", "games.bf is a file")],
)
def test_a_mistake_is_reported_once(tensorweld, command, message):
    code, _, errors = tensorweld(2, command)
    assert (code, errors.count("\n")) == (1, 1)
    assert errors.startswith("error: ")
    assert message in errors


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "signal 9"),
        ("raise OSError(5, 'the disk has gone')", "error on rank 1: the disk has gone"),
    ],
    ids=["death", "error"],
)
@pytest.mark.thorough(but="error")
def test_one_ranks_fault_ends_the_job_and_leaves_the_checkpoint(mpiexec, fault, message):
    code, out, errors = mpiexec(3, "-c", FAULTY.format(fault=fault), *ENDLESS.split())
    assert code != 0
    assert message in out + errors
    assert saved() == ["small-1"]
    alone(f"{TRAIN} --superbatches 1 --out alone")
    assert_agree("checkpoints/small-1", "alone/small-1")


def test_a_signal_to_one_rank_stops_all_at_the_same_batch(mpiexec, tensorweld):
    script, command = FAULTY.format(fault="signal.raise_signal(15)"), f"{TRAIN} --superbatches 2"
    code, _, errors = mpiexec(2, "-c", script, *command.split())
    assert (code, errors, saved()) == (130, "", ["small-1", "small-1+2"])
    assert tensorweld(3, f"{command} --resume")[0] == 0
    alone(f"{command} --out alone")
    assert_agree("checkpoints/small-2", "alone/small-2")


def test_ctrl_c_at_the_launcher_saves(start):
    job = start(2, "-m", "tensorweld", *ENDLESS.split())
    assert any(line.startswith("saved") for line in job.stdout)
    job.send_signal(signal.SIGINT)
    out, errors = job.communicate(timeout=60)
    assert (out.count("interrupted;"), errors) == (1, "")
    assert all(chess.load_checkpoint(f"checkpoints/{name}").steps for name in saved())


@pytest.mark.parametrize("prefix", ["PMI", "OMPI_COMM_WORLD"])
@pytest.mark.thorough(but="PMI")
def test_without_the_extra_rank_0_says_what_to_install(prefix):
    script = "import sys, tensorweld._cli.main as m; sys.modules['mpi4py'] = None; m.main()"
    for rank in (0, 1):
        environment = os.environ | {f"{prefix}_SIZE": "2", f"{prefix}_RANK": str(rank)}
        command = [sys.executable, "-c", script, *TRAIN.split()]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == (rank == 0)
        assert result.stderr.count("pip install 'tensorweld[mpi]'") == (rank == 0)
    assert not Path("checkpoints").exists()


@pytest.mark.thorough
def test_ranks_go_through_stages_as_one_process_does(tensorweld, any_device):
    stages = "[[stage]]\nsuperbatches = 2\nfreeze = 'l1b'\n[[stage]]\noptimiser = 'ranger'\n"
    command = f"{TRAIN} run.toml --validation games.bf --average-from 2 --resume"
    Path("run.toml").write_text(f"{stages}superbatches = 1")
    code, out, errors = tensorweld(2, f"{command} --tune-seconds 0.1")
    assert (code, out.count("searching")) == (0, 2), errors
    Path("run.toml").write_text(f"{stages}superbatches = 2")
    code, out, errors = tensorweld(2, command)
    assert (code, "choices" in out) == (0, False), errors
    alone(f"{command} --out alone --device {any_device}")
    assert_agree("checkpoints/small-4", "alone/small-4")
