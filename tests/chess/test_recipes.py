"""Stages, freezing, averaging, callbacks and starting from another network."""

import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tensorweld as tw
from tensorweld import chess

NETWORK = chess.standard_network("small", 8)
PLAIN = chess.Recipe(superbatches=4, batches=3, batch_size=48, lr=0.01, buffer_size=300)
RANGER = chess.OPTIMISERS["ranger"]


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def same(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[n], second[n]) for n in first)


def in_stages(*stages, **changes):
    return replace(
        PLAIN, superbatches=sum(x.superbatches for x in stages), stages=stages, **changes
    )


def halve_a_bias(event):
    graph = event.model.graph
    graph.set_weights({"l1b": graph.get_weights()["l1b"] / 2})


def sparser(x):
    return x.loss + x.schedules["penalty"] * x.activations["l0"].mean(axis=-1)


@pytest.fixture(scope="module")
def records(sample):
    return sample.training[:70_000:100], sample.training[5:70_000:130]


@pytest.fixture(scope="module")
def run(sample, records, any_device):
    def run(out, recipe=PLAIN, network=NETWORK, data=records[0], **options):
        options = {
            "validation": sample.held_out[:100],
            "quiet": True,
            "device": any_device,
        } | options
        return chess.train(network, data, out, recipe, **options)

    return run


@pytest.fixture(scope="module")
def staged(records):
    """13 steps, in stages that end after 6, 10 and 13."""
    other = chess.Dataset(records[1], filter=chess.Filter(max_eval=400))
    return in_stages(
        chess.Stage(2, lr="Linear(0.02, 0.01)", freeze=["l1b"]),
        chess.Stage(2, data=other, batches=2, batch_size=20, freeze=["l0*"], optimiser=RANGER),
        chess.Stage(1, wdl=1, optimiser=RANGER, objective=sparser, schedules={"penalty": 0.1}),
        average_from=2,
        save_every=1,
        keep_last=2,
        after_superbatch=halve_a_bias,
    )


@pytest.fixture(scope="module")
def alone(run, staged, tmp_path_factory):
    return run(tmp_path_factory.mktemp("alone"), staged).checkpoint.parent


@pytest.mark.thorough
def test_ctrl_c_after_every_step_changes_no_byte(run, staged, alone, tmp_path, monkeypatch):
    step = tw.Trainer.step

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        return step(*arguments)

    monkeypatch.setattr(tw.Trainer, "step", interrupted)
    for steps in range(1, 13):
        with pytest.raises(KeyboardInterrupt):
            run(tmp_path, staged, resume=True)
        assert max(chess.load_checkpoint(x).steps for x in tmp_path.glob("small-*")) == steps
    run(tmp_path, staged, resume=True)
    assert contents(tmp_path) == contents(alone)
    assert sorted(path.name for path in alone.glob("small-*")) == ["small-4", "small-5"]


def test_a_kill_after_any_change_to_the_folder_changes_no_byte(
    run, staged, alone, tmp_path, monkeypatch
):
    out, kills = tmp_path / "out", []

    def copying_after(change):
        def changed(path, target):
            change(path, target)
            if "small-" in Path(path).name + Path(target).name:  # a checkpoint came or went
                kills.append(shutil.copytree(out, tmp_path / f"kill-{len(kills)}"))

        return changed

    with monkeypatch.context() as patch:
        for name in ("rename", "replace"):
            patch.setattr(os, name, copying_after(getattr(os, name)))
        run(out, staged)
    assert len(kills) == 5 + 3
    for folder in kills:
        result = run(folder, staged, resume=True)
        assert contents(folder) == contents(alone)
        assert same(result.model.graph.get_weights(), chess.load_checkpoint(result[0]).weights)


@pytest.mark.parametrize("optimiser", chess.OPTIMISERS.values(), ids=chess.OPTIMISERS)
@pytest.mark.thorough(but="ranger")
def test_stages_that_change_nothing_are_one_run(run, tmp_path, optimiser):
    changes = {"lr": "CosineDecay(0.02, 0.001)", "wdl": "Linear(0, 1)", "optimiser": optimiser}
    whole = run(tmp_path / "whole", replace(PLAIN, **changes))
    parts = run(tmp_path / "parts", in_stages(*map(chess.Stage, (1, 2, 1)), **changes))
    assert parts.log == whole.log
    assert (
        contents(parts.checkpoint)["tensors.safetensors"]
        == contents(whole.checkpoint)["tensors.safetensors"]
    )


def test_stages_are_their_streams_through_their_trainers(run, records, tmp_path):
    recipe = in_stages(
        chess.Stage(1),
        chess.Stage(2, data=records[1], lr="Linear(0.004, 0.002)", wdl=1, optimiser=RANGER),
        chess.Stage(1, batch_size=48, optimiser=RANGER),
    )
    found = run(tmp_path, recipe, device="cpu").model.graph.get_weights()
    first, second = (chess.Stream(part, 48, buffer_size=300) for part in records)
    adam, ranger = chess.Model(NETWORK), chess.Model(NETWORK, replace(PLAIN, optimiser=RANGER))
    with first, second:
        for _ in range(3):
            adam.trainer.step(adam.batch(next(first), 0.2), 0.01)
        ranger.graph.set_weights(adam.graph.get_weights())
        for stream, wdl, lr in [(second, 1, 0.004), (second, 1, 0.002), (first, 0.2, 0.01)]:
            for _ in range(3):
                ranger.trainer.step(ranger.batch(next(stream), wdl), lr)
    assert same(found, ranger.graph.get_weights())


def test_a_finished_run_takes_more_stages_and_later_ones_may_change(run, records, tmp_path):
    recipe = in_stages(chess.Stage(4, lr=0.01), chess.Stage(1, data=records[1]), chess.Stage(1))
    expected = contents(run(tmp_path / "alone", recipe).checkpoint)
    run(tmp_path / "added")
    assert contents(run(tmp_path / "added", recipe, resume=True).checkpoint) == expected
    other = replace(recipe, stages=[*recipe.stages[:2], chess.Stage(1, lr=0.5, freeze=["l0w"])])
    shutil.rmtree(run(tmp_path / "changed", other).checkpoint)
    assert contents(run(tmp_path / "changed", recipe, resume=True).checkpoint) == expected


@pytest.mark.parametrize(
    ("stage", "change", "message"),
    [
        (0, {"superbatches": 3}, "superbatches was 2 and is now 3"),
        (0, {"data": chess.from_fens(["4k3/8/8/8/8/8/4P3/4K3 w"])}, "stage 1: .*not the data file"),
        (1, {"freeze": ["l0w"]}, "stage 2: freeze was"),
        (1, {"data": None}, "stage 2: cannot resume"),
        (2, {"schedules": {"penalty": 0.2}}, "stage 3: schedules.penalty was 0.1 and is now 0.2"),
        (2, None, "it is in stage 3, and there are now 2"),
    ],
)
def test_a_stage_that_has_begun_may_not_change(
    run, staged, alone, tmp_path, stage, change, message
):
    stages = list(staged.stages)
    stages[stage : stage + 1] = [replace(stages[stage], **change)] if change else []
    out = shutil.copytree(alone, tmp_path / "out")
    with pytest.raises(chess.ChessError, match=message):
        run(out, replace(staged, superbatches=10, stages=stages), resume=True)
    assert contents(out) == contents(alone)


def test_frozen_weights_stay_and_have_no_moments(run, tmp_path):
    network = chess.standard_network("kings", 4)  # whose frozen table has limits of its own
    recipe = replace(PLAIN, superbatches=1, freeze=["l0[wf]"], optimiser=RANGER)
    path = run(tmp_path, recipe, network, bullet_state=True).checkpoint
    before, after = chess.Model(network).graph.get_weights(), chess.load_checkpoint(path)
    moved = {name for name in before if not np.array_equal(before[name], after.weights[name])}
    assert moved == set(after.state["momentum"]) == {"l0b", "l1w", "l1b"}
    bullets = chess.load_optimiser_state(path)
    assert not bullets.momentum["l0w"].any()
    assert np.array_equal(bullets.slow["l0w"], before["l0w"].ravel())


@pytest.mark.parametrize(("decay", "shares"), [(1, [1 / 3] * 3), (0.4, [0.16, 0.24, 0.6])])
def test_the_export_and_the_held_out_loss_are_the_averages(run, sample, tmp_path, decay, shares):
    plain = run(tmp_path / "plain", replace(PLAIN, save_every=1))
    averaged = run(tmp_path / "averaged", replace(PLAIN, average_from=2, average_decay=decay))
    ends = [chess.load_checkpoint(tmp_path / f"plain/small-{n}").weights for n in (2, 3, 4)]
    found = chess.load_checkpoint(averaged.checkpoint)
    assert same(found.weights, ends[-1])
    for name, mean in found.average.items():
        expected = np.average([end[name] for end in ends], 0, shares)
        np.testing.assert_allclose(mean, expected, atol=1e-7)
    export = chess.quantise(found.average, NETWORK.save_list)
    assert contents(averaged.checkpoint)["quantised.bin"] == export
    plain.model.graph.set_weights(found.average)
    loss = plain.model.graph.loss(plain.model.batch(sample.held_out[:100]))
    assert averaged.log[-1].validation_loss == pytest.approx(loss)
    assert loss != pytest.approx(plain.log[-1].validation_loss)


def test_callbacks_see_each_superbatch_and_each_checkpoint(run, tmp_path):
    seen = []
    callbacks = {
        "after_superbatch": lambda event: seen.append((event.row.superbatch, event.stage)),
        "after_save": lambda path: seen.append(chess.load_checkpoint(path).steps),
    }
    run(tmp_path, in_stages(chess.Stage(2), chess.Stage(1), **callbacks))
    assert seen == [(1, 1), (2, 1), 6, (3, 2), 9]


def test_a_callback_that_fails_costs_no_training(run, tmp_path):
    with pytest.raises(ZeroDivisionError):
        run(tmp_path, replace(PLAIN, after_superbatch=lambda event: 1 / (event.row.superbatch - 2)))
    assert chess.load_checkpoint(tmp_path / "small-2").steps == 6
    resumed = run(tmp_path, replace(PLAIN, keep_last=1), resume=True)
    assert [path.name for path in tmp_path.glob("small-*")] == ["small-4"]
    assert contents(resumed.checkpoint) == contents(run(tmp_path / "alone").checkpoint)


@pytest.mark.parametrize("folder", ["", "optimiser_state"])
def test_a_run_takes_what_fits_of_another_network_and_says_so(run, tmp_path, folder):
    source = chess.perspective_network("old", 8, factorised=True)
    path = run(tmp_path, network=source, bullet_state=True).checkpoint
    old = chess.load_checkpoint(path)
    network = chess.perspective_network("new", 8, layers=(4,))
    still = replace(PLAIN, superbatches=1, lr=0, optimiser=RANGER)  # lookahead is due at step 18
    words = r"took l0w, l0b; starting afresh: l1w \(it is \(16,.*\), l2w, l2b; not used: l0f$"
    with pytest.warns(chess.TrainingWarning, match=words):
        new = run(tmp_path, replace(still, batches=6), network, start_from=path / folder).model
    expected = chess.Model(network).graph.get_weights() | {
        n: old.weights[n] for n in ("l0w", "l0b")
    }
    for name, array in new.graph.get_weights().items():
        np.testing.assert_allclose(array, np.clip(expected[name], -1.98, 1.98), atol=1e-7)


def test_a_checkpoint_of_which_nothing_fits_is_refused(run, alone, tmp_path):
    network = chess.standard_network("wide", 4)
    with pytest.raises(chess.ChessError, match=r"no tensor .* fits.*l0w \(it is \(768, 8\) there"):
        run(tmp_path, network=network, start_from=alone / "small-5")


def test_a_checkpoint_of_the_second_format_still_resumes(tmp_path):
    fixture, data = Path(__file__).with_name("checkpoint_v2"), "checkpoint_v1/data.bf"
    network, data = chess.standard_network("small", 1, name="tiny"), fixture.parent / data
    stages = [chess.Stage(1), chess.Stage(2, freeze=["l0w"])]
    recipe = chess.Recipe(stages=stages, batches=3, batch_size=16, average_from=1)
    out = shutil.copytree(fixture, tmp_path / "run")
    resumed = chess.train(network, data, out, recipe, resume=True, quiet=True)
    fresh = chess.train(network, data, tmp_path / "fresh", recipe, quiet=True)
    assert not (out / "tiny-1").exists()  # which starting afresh would have saved
    found, expected = (chess.load_checkpoint(x.checkpoint).average for x in (resumed, fresh))
    for name, mean in expected.items():
        np.testing.assert_allclose(found[name], mean, atol=1e-5)
