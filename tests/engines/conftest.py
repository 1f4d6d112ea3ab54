import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tensorweld import chess
from tensorweld._cli import waiting
from tensorweld._cli.main import main


@pytest.fixture(scope="session")
def shared():
    if not (folder := Path(__file__).parents[3] / "shared" / "data").is_dir():
        pytest.skip("the real data files in ../shared/data are absent")
    return folder


@pytest.fixture(scope="session")
def fens(sample):
    """2,000 positions of real games, every other one with Black to move."""
    found = chess.to_fens(sample.training[::83][:2000])
    turned = ("/".join(x.split()[0].split("/")[::-1]).swapcase() + " b - - 0 1" for x in found[::2])
    return [*turned, *found[1::2]]


@pytest.fixture(scope="session")
def compiler():
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")

    def build(source, *flags):
        strict = "-std=c99 -pedantic -Wall -Wextra -Werror -fsanitize=undefined"
        strict += " -fsanitize-undefined-trap-on-error"
        program = source.with_suffix("")
        subprocess.run(["cc", *strict.split(), *flags, source, "-o", program], check=True)
        return program

    return build


@pytest.fixture
def in_c(compiler, tmp_path):
    """What a network's reference C prints for some FENs."""

    def evaluate(network, fens):
        network.save(tmp_path / "c.bin")
        (tmp_path / "evaluate.c").write_text(network.c_source())
        command = [compiler(tmp_path / "evaluate.c"), tmp_path / "c.bin"]
        printed = subprocess.check_output(command, input="\n".join(fens), text=True)
        return np.array([line.split() for line in printed.splitlines()], int).squeeze()

    return evaluate


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """The exit status of a command line, its output and its errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(waiting, "PATIENCE", 3600.0)

    def run(text, *more):
        with pytest.raises(SystemExit) as exit:
            main([*text.split(), *map(str, more)])
        return exit.value.code, *capsys.readouterr()

    return run
