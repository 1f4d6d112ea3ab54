"""Stages and the other parts of a recipe, from a file of settings."""

from pathlib import Path

import numpy as np
import pytest

from tensorweld import chess
from tensorweld._cli.main import main

SETTINGS = """
data = "first.bf"
hidden = 8
batches = 3
batch_size = 32
lr = 0.01
keep_last = 3
average_from = 4

[optimiser]
betas = [0.8, 0.9]
weight-decay = 0.1
per_tensor.l1b = { lr_scale = 0.5 }

[filter]
min_pieces = 6

[[stage]]
superbatches = 2

[[stage]]
superbatches = 2
data = "second.bf"
lr = "Linear(0.004, 0.002)"
freeze = "l0*"
filter.max_eval = 300
optimiser = { weight_decay = 0.2, per_tensor.l1b.eps = 1e-6 }

[[stage]]
superbatches = 1
wdl = 1
batch-size = 16
optimiser = "ranger"
"""


@pytest.fixture
def run(capsys, tmp_path, monkeypatch, sample):
    monkeypatch.chdir(tmp_path)
    sample.training[:50_000:50].tofile("first.bf")
    sample.training[7:50_000:60].tofile("second.bf")

    def run(settings=SETTINGS, flags=""):
        Path("run.toml").write_text(settings)
        with pytest.raises(SystemExit) as exit:
            main(["train", "run.toml", *flags.split()])
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.mark.thorough
def test_each_stage_lays_its_settings_over_the_runs(run):
    code, out, errors = run()
    assert (code, errors) == (0, "")
    assert "5 superbatches in 3 stages" in out
    assert "stage 2/3: 2 superbatches" in out and "frozen: l0b, l0w" in out
    kept = sorted(Path("checkpoints").glob("small-*"))
    assert [path.name for path in kept] == ["small-2", "small-4", "small-5"]
    first, second, third = map(chess.load_checkpoint, kept)
    rows = [(row.positions, row.lr, row.wdl) for row in third.log]
    assert rows[1:] == [(192, 0.01, 0.2), (288, 0.004, 0.2), (384, 0.002, 0.2), (432, 0.01, 1)]
    filters = [x.position["settings"]["filter"]["bulletformat"] for x in (first, second, third)]
    assert filters == [{"min_pieces": 6}, {"min_pieces": 6, "max_eval": 300}, {"min_pieces": 6}]
    expected = {
        "optimiser.weight_decay": "0.1",
        "stage 2: optimiser.weight_decay": "0.2",
        "stage 2: optimiser.betas": "(0.8, 0.9)",
        "stage 2: optimiser.l1b.lr_scale": "0.5",
        "stage 2: optimiser.l1b.eps": "1e-06",
        "stage 3: optimiser": "Ranger",
        "stage 3: optimiser.betas": "(0.99, 0.999)",
    }
    assert expected.items() <= third.settings.items()
    assert "optimiser.l1b.eps" not in third.settings
    assert np.array_equal(first.weights["l0w"], second.weights["l0w"])


def test_flags_override_every_stage_but_for_its_data(run):
    assert run(flags="first.bf --lr 0.003 --batch-size 8")[0] == 0
    last = chess.load_checkpoint("checkpoints/small-5")
    assert [(row.lr, row.positions) for row in last.log] == [(0.003, 24 * n) for n in range(1, 6)]
    sizes = [place["settings"]["files"][0][1] for place in last.stage_positions]
    assert sizes == [Path(name).stat().st_size for name in ("first.bf", "second.bf")]


def test_eval_takes_an_averaged_export_as_its_checkpoints(run, capsys):
    run()
    with pytest.raises(SystemExit):
        main(["eval", "checkpoints/small-5", "startpos"])
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("wdl = 1", "wdl = 2", "stage 3: wdl must be from 0 to 1"),
        ("wdl = 1", "wld = 1", "stage 3: unknown key 'wld'"),
        ("wdl = 1", "hidden = 4", "stage 3: hidden is a setting of the whole run"),
        ("wdl = 1", "lr = 'fast'", "stage 3: lr: cannot read 'fast'"),
        ("superbatches = 1", "", "stage 3: it needs superbatches"),
        ("superbatches = 1", "superbatches = 0", "stage 3: superbatches must be a whole"),
        ("hidden = 8", "superbatches = 10", "superbatches is 10, but the stages add up to 5"),
        ("l0*", "l7w", "stage 2: cannot freeze 'l7w': the weights are l0w, l0b"),
        ('"l0*"', '"*"', "stage 2: every weight is frozen"),
        ('"l0*"', "3", "stage 2: freeze must be a list of names"),
        ("l1b.eps", "l9b.eps", "stage 2: per_tensor names 'l9b'"),
        ("second.bf", "absent.bf", "absent.bf"),
        ("max_eval = 300", "max_eval = -1", "stage 2: max_eval must not be negative"),
        ("max_eval = 300", "min_ply = 3", "second.bf: cannot filter"),
        ("max_eval = 300", "max_eval = 0", "stage 2: no position is left"),
        ('data = "first.bf"', "", "stage 1 has no data"),
        ("[[stage]]", "[[stages]]", "did you mean 'stage'"),
        (SETTINGS[SETTINGS.index("[[stage]]") :], "[stage]", "each headed [[stage]]"),
        ("keep_last = 3", "keep_last = 0", "keep_last must be a whole number from 1 up"),
        ("average_from = 4", "average_decay = 0.9", "average_decay needs average_from"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_in_any_stage_is_named_before_training(run, old, new, message):
    code, _, errors = run(SETTINGS.replace(old, new))
    assert (code, errors.count("\n")) == (1, 1)
    assert message in errors
    assert not Path("checkpoints").exists()


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--three-way --wdl 0.5", "results alone; wdl has no effect"),
        ("--three-way --win-rate", "results alone; win_rate has no effect"),
        ("--three-way --wdl 1", None),
        ("--three-way", None),
        ("--win-rate-scale 300", "win_rate_scale has no effect without win_rate"),
        ("--win-rate --win-rate-offset 300", None),
        ("--average-from 2", "nothing is averaged"),
    ],
)
def test_a_setting_without_effect_is_pointed_out(run, flags, warning, any_device):
    flags += f" --batch-size 64 --device {any_device}"
    code, out, errors = run("data = 'first.bf'\nhidden = 8\nsuperbatches = 1\nbatches = 1", flags)
    assert code == 0
    assert warning in errors if warning else not errors
    assert ("results alone" in out) == ("three-way" in flags)
