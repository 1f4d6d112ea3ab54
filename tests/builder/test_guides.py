"""The guide's file of settings works as it is printed."""

import re
from pathlib import Path

import pytest

from tensorweld import chess
from tensorweld._cli.main import main

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)
    assert found
    return found


def test_the_file_of_settings(tmp_path):
    (tmp_path / "run.toml").write_text(blocks("chess-training.md", "toml")[0])
    chess.load_sample().held_out.tofile(tmp_path / "a.bf")
    small = ["--hidden", "8", "--superbatches", "1", "--batch-size", "8", "--batches", "2"]
    with pytest.raises(SystemExit) as exit:
        main(["train", str(tmp_path / "run.toml"), str(tmp_path / "a.bf"), *small])
    assert exit.value.code == 0
    assert chess.load_checkpoint(tmp_path / "runs" / "kings-1").settings["optimiser"] == "Ranger"
