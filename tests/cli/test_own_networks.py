"""`tensorweld train --net file.py:name`."""

import sys
from pathlib import Path

import pytest

from tensorweld import chess
from tensorweld._cli.main import main

NETS = """
from tensorweld import chess

fixed = chess.perspective_network("fixed", 4)
number = 3


def sized(hidden=4):
    return chess.perspective_network("sized", hidden)


def forward(b, board):
    pass


if __name__ == "__main__":
    raise SystemExit("this is for running it as a script")
"""
RECIPE = """
recipe = chess.Recipe(
    superbatches=2, batches=2, batch_size=32, lr=0.25, seed=5, optimiser=chess.OPTIMISERS["radam"]
)
"""
SHORT = "--superbatches 1 --batches 1 --batch-size 32"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch, sample):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    sample.training[:500].tofile("games.bf")
    Path("own").mkdir()
    Path("own/nets.py").write_text(NETS)

    def run(arguments):
        with pytest.raises(SystemExit) as exit:
            main(["train", "--quiet", *arguments.split()])
        return exit.value.code, capsys.readouterr().err

    return run


def settings(name, *keys):
    found = chess.load_checkpoint(f"checkpoints/{name}").settings
    return [found[key] for key in keys]


def test_a_network_or_a_function_of_the_flags(run):
    assert run(f"games.bf --net own/nets.py:fixed {SHORT}") == (0, "")
    assert settings("fixed-1", "shape of l0w", "optimiser") == ["(768, 4)", "AdamW"]
    assert run(f"games.bf --net own/nets.py:sized --hidden 8 --name mine {SHORT}") == (0, "")
    assert settings("mine-1", "shape of l0w") == ["(768, 8)"]


def test_a_standard_name_in_any_letter_case(run):
    assert run(f"games.bf --net Small --hidden 4 {SHORT}") == (0, "")
    assert settings("small-1", "shape of l0w") == ["(768, 4)"]


def test_the_files_recipe_trains_as_it_does_in_python(run):
    Path("own/nets.py").write_text(NETS + RECIPE)
    assert run("games.bf --net own/nets.py:fixed") == (0, "")
    names = {}
    exec(NETS + RECIPE, names)
    result = chess.train(names["fixed"], "games.bf", "python", names["recipe"], quiet=True)
    for name in ("tensors.safetensors", "checkpoint.json"):
        ours = Path("checkpoints/fixed-2", name).read_bytes()
        assert ours == (result.checkpoint / name).read_bytes()


def test_flags_win_over_the_settings_and_those_over_the_recipe(run):
    Path("own/widths.py").write_text("WIDTH = 4")
    Path("own/nets.py").write_text(f"from widths import WIDTH\n{NETS}{RECIPE}")
    Path("own/run.toml").write_text('net = "nets.py:fixed"\nbatches = 3\nbatch_size = 8')
    assert run("games.bf own/run.toml --batch-size 16") == (0, "")
    del sys.modules["widths"]
    found = settings("fixed-2", "batches", "batch_size", "optimiser", "seed")
    assert found == ["3", "16", "RAdam", "5"]
    assert run("games.bf own/run.toml --optimiser adamw --name other") == (0, "")
    assert settings("other-2", "optimiser") == ["AdamW"]
    del sys.modules["widths"]


def test_a_flag_reaches_the_recipes_stages(run):
    stages = '[chess.Stage(1, data="games.bf", lr=lr, wdl=lr) for lr in (0.5, 0.25)]'
    recipe = f"recipe = chess.Recipe(batches=1, batch_size=32, stages={stages})"
    Path("own/nets.py").write_text(NETS + recipe)
    assert run("--net own/nets.py:fixed --lr 0.125") == (0, "")
    log = chess.load_checkpoint("checkpoints/fixed-2").log
    assert [(row.lr, row.wdl) for row in log] == [(0.125, 0.5), (0.125, 0.25)]


def test_flags_say_how_a_stages_own_files_are_read(run):
    recipe = 'recipe = chess.Recipe(batches=1, batch_size=32, stages=[chess.Stage(1, data="a.bf")])'
    Path("own/nets.py").write_text(NETS + recipe)
    Path("a.bf").write_bytes(Path("games.bf").read_bytes() + bytes(32))
    assert run("--net own/nets.py:fixed")[0] == 1
    assert run("--net own/nets.py:fixed --skip-bad --overwrite")[0] == 0


def test_stages_in_the_settings_replace_the_recipes_length(run):
    Path("own/nets.py").write_text(NETS + RECIPE)
    Path("own/run.toml").write_text('net = "nets.py:fixed"\n[[stage]]\nsuperbatches = 1')
    for number in (chess.Recipe.superbatches, 2):
        code, message = run(f"games.bf own/run.toml --superbatches {number}")
        assert code == 1 and f"is {number}, but the stages add up to 1" in message
    assert run("games.bf own/run.toml") == (0, "")
    assert len(chess.load_checkpoint("checkpoints/fixed-1").log) == 1


@pytest.mark.parametrize(
    ("net", "message"),
    [
        ("own/absent.py:fixed", "absent.py: No such file"),
        ("own/nets.py", "needs a name"),
        ("own/nets.py:fixd", "has no 'fixd'; it has fixed, sized, forward"),
        ("own/nets.py:number", "must be a chess.Network or a function that returns one, not int"),
        ("own/nets.py:forward", "cannot make a chess.Network from no arguments"),
        ("own/nets.py:fixed --hidden 8", "cannot be given hidden"),
        ("own/nets.py:sized --three-way", "from three_way"),
        ("threat", "stockfish or file.py:name"),
    ],
)
def test_mistakes_are_named(run, net, message):
    code, errors = run(f"games.bf --net {net}")
    assert code == 1
    assert message in errors
    assert not Path("checkpoints").exists()
