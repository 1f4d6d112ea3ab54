"""`train --tune`, and the schedule choices that a checkpoint records."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from tensorweld import chess
from tensorweld._backends import tuning
from tensorweld._cli.main import main

TRAIN = "train games.bf --hidden 16 --batches 3 --batch-size 512 --save-every 1 --threads 2"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path / "cache"))
    chess.load_sample().training[:50_000:20].tofile("games.bf")

    def run(flags):
        with pytest.raises(SystemExit) as exit:
            main(f"{TRAIN} {flags}".split())
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def budgets(monkeypatch):
    """Stands in for the search, whose result follows the clock, and notes each one's seconds."""
    budgets = []

    def search(build, target, seconds):
        budgets.append(seconds)
        return replace(build(None).choices, searched=True)

    monkeypatch.setattr(tuning, "search", search)
    return budgets


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def searched(folder):
    return json.loads(chess.load_checkpoint(folder).choices)["searched"]


def test_a_tuned_run_resumes_exactly_without_its_cache(run, request):
    code, out, _ = run("--superbatches 2 --tune-seconds 1 --out alone")
    assert (code, out.count("searching"), searched("alone/small-1")) == (0, 1, True)
    budgets = request.getfixturevalue("budgets")
    for flags in ("--tune-seconds 1", ""):
        shutil.rmtree("cache")
        shutil.copytree("alone/small-1", f"halves{len(flags)}/small-1")
        code, out, _ = run(f"--superbatches 2 --out halves{len(flags)} --resume {flags}")
        assert (code, budgets, "choices" in out) == (0, [], False)
        assert contents(f"halves{len(flags)}/small-2") == contents("alone/small-2")


def test_a_resumed_run_says_when_its_schedule_changes(run, budgets):
    run("--superbatches 1")
    assert "were not searched; searching" in run("--superbatches 2 --resume --tune")[1]
    out = run("--superbatches 3 --resume --threads 1")[1]
    assert "no longer apply" in out and "searching" not in out
    assert [searched(f"checkpoints/small-{n}") for n in (1, 2, 3)] == [False, True, False]
    assert budgets == [30]


@pytest.mark.thorough
def test_stages_search_only_for_another_step(run, budgets):
    stages = "".join(
        f"[[stage]]\nsuperbatches = 1\n{x}\n" for x in ("", "lr = 0.1", "freeze = 'l0w'")
    )
    Path("run.toml").write_text(f"tune = 7\n{stages}")
    code, out, _ = run("run.toml")
    assert (code, out.count("searching"), "no longer" in out, budgets) == (0, 2, False, [7, 7])
    assert all(searched(f"checkpoints/small-{n}") for n in (1, 2, 3))


@pytest.mark.parametrize(
    ("setting", "flags", "said"),
    [
        ("tune = true", "", "warning: tune has no effect"),
        ("tune-seconds = 5", "--no-tune", ""),
        ("tune = false", "--tune-seconds 5", "no effect on reference"),
        ("", "--no-tune --tune-seconds 5", "contradict"),
        ("", "--tune-seconds -1", "tune must be a number from 0 to 86400"),
        ("tune = 'yes'", "", "tune must be true or false or a number"),
    ],
)
def test_the_setting_is_checked_and_needs_a_schedule(run, setting, flags, said):
    Path("run.toml").write_text(setting)
    errors = run(f"run.toml --superbatches 1 --device reference {flags}")[2]
    assert said in errors if said else not errors


def test_choices_that_this_version_cannot_read_no_longer_apply(run, monkeypatch):
    with monkeypatch.context() as patch:
        written = tuning.TunableRunner.choices
        patch.setattr(tuning.TunableRunner, "choices", lambda x: written(x).replace("Blocks", "B"))
        run("--superbatches 1")
    code, out, _ = run("--superbatches 2 --resume")
    assert (code, "no longer apply" in out) == (0, True)
