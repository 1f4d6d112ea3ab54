"""Whole runs: their files, their checkpoints, and what stops them."""

import csv
import errno
import json
import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import tensorweld as tw
from tensorweld import chess

FIXTURE = Path(__file__).parent / "checkpoint_v1"
NETWORK = chess.standard_network("small", 8)
RECIPE = chess.Recipe(
    superbatches=4,
    batches=5,
    batch_size=96,
    lr="Warmup(Step(0.02, 0.5, 2), 7)",
    optimiser=chess.OPTIMISERS["ranger"],
    buffer_size=300,
    save_every=1,
)


@pytest.fixture(scope="module")
def run(sample):
    def run(out, recipe=RECIPE, network=NETWORK, data=sample.training[:70_000:100], **options):
        options = {"validation": sample.held_out[:200], "quiet": True} | options
        return chess.train(network, data, out, recipe, **options)

    return run


@pytest.fixture(scope="module")
def finished(run, tmp_path_factory):
    return run(tmp_path_factory.mktemp("finished")).checkpoint.parent


@pytest.fixture
def halfway(finished, tmp_path):
    ignored = shutil.ignore_patterns("small-3", "small-4")
    return shutil.copytree(finished, tmp_path / "run", ignore=ignored)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def on_call(monkeypatch, owner, name, number, action):
    """Run `action` just before the call of that number, counting from 0."""
    original, calls = getattr(owner, name), iter(range(10**6))

    def counted(*arguments, **options):
        if next(calls) == number:
            action(*arguments)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, counted)


def test_a_run_leaves_checkpoints_a_log_and_a_plot(run, finished, sample):
    rows = list(csv.DictReader((finished / "small.log.csv").read_text().splitlines()))
    assert [int(row["positions"]) for row in rows] == [480, 960, 1440, 1920]
    assert [float(row["lr"]) for row in rows] == pytest.approx([0.02 * 5 / 7, 0.02, 0.01, 0.01])
    weights, model = chess.load_checkpoint(finished / "small-4").weights, chess.Model(NETWORK)
    model.graph.set_weights(weights)
    loss = model.graph.loss(model.batch(sample.held_out[:200]))
    assert float(rows[-1]["validation_loss"]) == pytest.approx(loss)
    assert contents(finished)["small-4/quantised.bin"] == chess.quantise(weights, NETWORK.save_list)
    lines = ElementTree.parse(finished / "small.loss.svg").findall("{*}polyline")
    assert [len(line.get("points").split()) for line in lines] == [4, 4]


def test_the_run_is_the_stream_through_the_trainer(run, sample, tmp_path):
    recipe = replace(RECIPE, lr=0.01, wdl="Linear(0, 0.75)", save_every=3, seed=5)
    result, model = run(tmp_path, recipe), chess.Model(NETWORK, recipe)
    with chess.Stream(
        chess.Dataset(sample.training[:70_000:100], seed=5), 96, buffer_size=300
    ) as s:
        losses = [model.trainer.step(model.batch(next(s), n // 5 / 4), 0.01) for n in range(20)]
    assert [row.loss for row in result.log] == pytest.approx(np.reshape(losses, (4, 5)).mean(1))
    assert sorted(path.name for path in tmp_path.glob("small-*")) == ["small-3", "small-4"]


def test_a_run_in_mixed_precision_resumes_exactly(run, tmp_path):
    recipe, network = replace(RECIPE, precision="mixed"), chess.standard_network("small", 32)
    exact = run(tmp_path / "exact", network=network).checkpoint
    whole = run(tmp_path / "whole", recipe, network).checkpoint
    shutil.copytree(whole.parent, tmp_path / "cut", ignore=shutil.ignore_patterns("small-[34]"))
    run(tmp_path / "cut", recipe, network, resume=True)
    assert contents(tmp_path / "cut") == contents(whole.parent)
    first, second = (chess.load_checkpoint(x).weights["l0w"] for x in (whole, exact))
    assert 0 < np.linalg.norm(first - second) < 0.05 * np.linalg.norm(second)


@pytest.mark.parametrize("step", [0, 4, 7, 18])
def test_ctrl_c_saves_and_the_resumed_run_has_the_same_bytes(
    run, finished, tmp_path, monkeypatch, step
):
    on_call(monkeypatch, tw.Trainer, "step", step, lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, resume=True)
    assert max(chess.load_checkpoint(path).steps for path in tmp_path.glob("small-*")) == step + 1
    run(tmp_path, resume=True)
    assert contents(tmp_path) == contents(finished)


@pytest.mark.parametrize("write", range(6))
def test_a_full_disk_loses_nothing(run, finished, halfway, monkeypatch, write):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    on_call(monkeypatch, os, "replace", write, full)
    with pytest.raises(OSError, match="No space"):
        run(halfway, resume=True)
    saved = {name: data for name, data in contents(halfway).items() if "/" in name}
    assert saved.items() <= contents(finished).items()
    assert len(saved) == (10 if write < 3 else 15)
    run(halfway, resume=True)
    assert contents(halfway) == contents(finished)


@pytest.mark.parametrize(
    "file", ["checkpoint.json", "tensors.safetensors", "quantised.bin", "choices.json"]
)
@pytest.mark.parametrize("damage", [lambda x: x[:-9], lambda x: x.replace(b"1", b"2")])
def test_a_damaged_checkpoint_is_passed_over_and_kept(run, finished, halfway, file, damage):
    path = halfway / "small-2" / file
    data = path.read_bytes()
    path.write_bytes(damage(data[:-20]) + data[-20:] if b"1" in data[:-20] else data[:-1])
    with pytest.raises(chess.DataError, match=file):
        chess.load_checkpoint(path.parent)
    with pytest.warns(chess.TrainingWarning, match="small-2"):
        run(halfway, resume=True)
    shutil.rmtree(halfway / "damaged-1.small-2")
    assert contents(halfway) == contents(finished)


def test_a_write_that_the_system_refuses_loses_nothing(run, halfway):
    resource = pytest.importorskip("resource", reason="needs a limit on the size of files")
    before, limits = contents(halfway / "small-2"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))  # half of the tensors
    try:
        with pytest.raises(OSError, match=r"too large.*small-3"):
            run(halfway, resume=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(halfway / "small-2") == before
    assert not list(halfway.glob("*small-3*"))


def test_a_checkpoint_of_a_later_version_stops_the_run(run, halfway):
    index = halfway / "small-2" / "checkpoint.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"version": 3}))
    with pytest.raises(chess.ChessError, match="version 3"):
        run(halfway, resume=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"recipe": replace(RECIPE, batch_size=64)}, "batch_size was 96 and is now 64"),
        ({"recipe": replace(RECIPE, lr=0.5)}, "lr was Warmup"),
        ({"recipe": replace(RECIPE, seed=1)}, "seed was 0"),
        ({"recipe": replace(RECIPE, precision="mixed")}, "precision was .?float32"),
        ({"recipe": replace(RECIPE, superbatches=3)}, "superbatches was 4"),
        ({"recipe": replace(RECIPE, optimiser=replace(RECIPE.optimiser, k=3))}, "optimiser.k"),
        ({"network": chess.standard_network("small", 16)}, "hidden was 8 and is now 16$"),
        ({"data": chess.from_fens(["4k3/8/8/8/8/8/4P3/4K3 w - - 0 1"])}, "not the data file"),
        ({"validation": None}, "validation was 200 positions"),
    ],
)
def test_changed_settings_are_refused_by_name(run, halfway, change, message):
    before = contents(halfway)
    with pytest.raises(chess.ChessError, match=message):
        run(halfway, resume=True, **change)
    assert contents(halfway) == before


def test_a_finished_run_can_be_left_or_lengthened(run, finished, tmp_path):
    run(tmp_path, replace(RECIPE, superbatches=2))
    before = contents(tmp_path)
    run(tmp_path, replace(RECIPE, superbatches=2), resume=True, device="reference", threads=1)
    assert contents(tmp_path) == before
    run(tmp_path, resume=True)
    assert contents(tmp_path / "small-4") == contents(finished / "small-4")


def test_an_earlier_run_goes_only_when_asked(run, halfway):
    before, short = contents(halfway), replace(RECIPE, superbatches=1)
    with pytest.raises(FileExistsError, match="--overwrite"):
        run(halfway, short)
    with pytest.raises(FileNotFoundError):
        run(halfway, short, overwrite=True, start_from=halfway / "absent")
    run(halfway, short, replace(NETWORK, name="small-2"))
    assert before.items() < contents(halfway).items()
    (halfway / "small-9" / "notes").mkdir(parents=True)
    run(halfway, short, overwrite=True)
    assert sorted(path.name for path in halfway.glob("small-*/")) == [
        "small-1",
        "small-2-1",
        "small-9",
    ]


def test_a_kill_at_any_point_of_overwriting_leaves_a_whole_run(
    run, finished, tmp_path, monkeypatch
):
    second = replace(RECIPE, superbatches=2, lr=0.003)
    alone = contents(run(tmp_path / "alone", second).checkpoint.parent)
    out, kills = shutil.copytree(finished, tmp_path / "out"), []

    def copying_after(change):
        def changed(path, *arguments, **options):
            change(path, *arguments, **options)
            if out in Path(path).parents:  # what a kill would leave, with nothing cleaned up
                kills.append(shutil.copytree(out, tmp_path / f"kill-{len(kills)}"))

        return changed

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink"):
            patch.setattr(os, name, copying_after(getattr(os, name)))
        run(out, second, overwrite=True)
    assert contents(out) == alone
    assert len(kills) > 10
    old = {name: data for name, data in contents(finished).items() if "/" in name}
    for folder in kills:
        new = [x for x in folder.glob("small-1*") if chess.load_checkpoint(x).log[0].lr == 0.003]
        assert new or old.items() <= contents(folder).items()
        run(folder, second, resume=True)
        assert contents(folder) == alone


@pytest.mark.parametrize("differing", ["recipe", "data", "length", "nothing"])
def test_after_a_failed_overwrite_either_run_can_be_resumed(
    run, finished, sample, tmp_path, monkeypatch, differing
):
    change = {
        "recipe": {"recipe": replace(RECIPE, seed=1)},
        "data": {"data": sample.training[:900]},
        "length": {"recipe": replace(RECIPE, superbatches=2)},
        "nothing": {"start_from": finished / "small-4"},
    }[differing]
    out = shutil.copytree(finished, tmp_path / "out")
    with monkeypatch.context() as patch:
        on_call(patch, tw.Trainer, "step", 3, lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run(out, overwrite=True, **change)
    earlier = shutil.copytree(out, tmp_path / "earlier")
    run(out, resume=True, **change)
    assert contents(out) == contents(run(tmp_path / "alone", **change).checkpoint.parent)
    run(earlier, resume=True)
    assert contents(earlier) == contents(finished)


def test_going_further_never_guesses_which_run_is_meant(run, finished, tmp_path, monkeypatch):
    out = shutil.copytree(finished, tmp_path / "out")
    with monkeypatch.context() as patch:
        on_call(patch, tw.Trainer, "step", 3, lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run(out, replace(RECIPE, superbatches=2), overwrite=True)
    before = contents(out)
    with pytest.raises(chess.ChessError, match=r"delete .*replacing\.json"):
        run(out, replace(RECIPE, superbatches=6), resume=True)
    assert contents(out) == before


def test_two_runs_cannot_share_a_name_and_a_folder_at_once(run, tmp_path, monkeypatch):
    on_call(monkeypatch, tw.Trainer, "step", 2, lambda *_: run(tmp_path, resume=True))
    with pytest.raises(chess.ChessError, match="another process"):
        run(tmp_path)


@pytest.mark.parametrize("part", ["loss", "velocity"])
def test_what_is_not_finite_stops_the_run_and_is_never_saved(run, halfway, monkeypatch, part):
    def poison(trainer, *_):
        state = trainer.get_state()
        state["velocity"]["l1b"][...] = np.inf
        trainer.set_state(state, trainer.steps)
        if part == "loss":
            trainer.graph.set_weights({"l1b": [np.nan]})

    on_call(monkeypatch, tw.Trainer, "step", 2, poison)
    with pytest.raises(chess.DivergedError, match=f"{part} .*not finite.*superbatch 3.*small-2"):
        run(halfway, resume=True)
    assert not (halfway / "small-3").exists()


def test_an_overflow_is_foreseen_and_named_and_the_run_goes_on(run, tmp_path):
    network = replace(NETWORK, save_list=[chess.SaveEntry("l1w", "i8", 10_000)])
    with (
        pytest.warns(chess.QuantisationWarning, match="l1w may overflow"),
        pytest.warns(chess.TrainingWarning, match="cannot export l1w"),
    ):
        last = run(tmp_path, network=network).checkpoint
    assert chess.load_checkpoint(last).steps == 20
    assert not (last / "quantised.bin").exists()


def test_a_run_starts_from_our_checkpoint_or_bullets_alike(run, finished, tmp_path):
    short = replace(RECIPE, superbatches=1)
    first = run(tmp_path / "first", short, bullet_state=True).checkpoint
    ours = run(tmp_path / "ours", short, start_from=first).checkpoint
    theirs = run(tmp_path / "theirs", short, start_from=first / "optimiser_state").checkpoint
    assert contents(ours) == contents(theirs)
    assert chess.load_checkpoint(ours).optimiser_steps == 10


def test_a_checkpoint_of_the_first_format_still_resumes(tmp_path):
    out = shutil.copytree(FIXTURE, tmp_path / "run")
    network = chess.standard_network("small", 1, name="tiny")
    recipe = chess.Recipe(superbatches=2, batches=3, batch_size=16)
    resumed = chess.train(network, out / "data.bf", out, recipe, resume=True, quiet=True)
    fresh = chess.train(network, out / "data.bf", tmp_path / "fresh", recipe, quiet=True)
    assert resumed.model.trainer.steps == 6
    assert resumed.log[0] == chess.load_checkpoint(FIXTURE / "tiny-1").log[0]
    assert resumed.log[1].loss == pytest.approx(fresh.log[1].loss, rel=1e-3)
