"""Bad input is told in one line, and a fault of ours keeps its traceback."""

import errno
import json
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from tensorweld import TensorweldError, chess
from tensorweld._cli import launcher
from tensorweld._cli.main import app, main
from tensorweld.chess._data.readers import games

HUGE = 10**30
TRAIN = "train games.bf --hidden 8 --batches 1 --batch-size 8 --superbatches 1"
LLAMA = {"model_type": "llama", "hidden_size": 8, "num_attention_heads": 2, "vocab_size": 9}
LLAMA |= {"intermediate_size": 8, "num_hidden_layers": 1}
FILES = {
    "games.txt": "4k3/8/8/8/8/8/4P3/4K2R b - - 3 40 | 1 | 7\n",
    "games.binpack": "BINP\0\0\0\0",
    "taken/quantised.bin": "",
    "taken/small-1/checkpoint.json": "",
    "key.toml": "hiden = 8",
    "cut.toml": "data = [",
    "type.toml": "hidden = 'many'",
    "digits.toml": f"seed = {'9' * 5000}",
    "wide/config.json": json.dumps(LLAMA | {"hidden_size": HUGE}),
    "eps/config.json": json.dumps(LLAMA | {"rms_norm_eps": "1e-5"}),
    "quantised/config.json": json.dumps(LLAMA | {"quantization_config": "awq"}),
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chess.from_fens(["4k3/8/8/8/8/8/4P3/4K2R b"] * 8).tofile("games.bf")
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize(
    ("command", "kind", "message"),
    [
        ("data convert games.bf games.txt", FileExistsError, "already exists"),
        ("data convert games.bf taken", FileExistsError, "is a folder"),
        ("data convert games.binpack out", ImportError, "needs numba"),
        (f"data shuffle games.bf out --memory {HUGE}", ValueError, "at most"),
        ("data interleave games.txt out", ValueError, "line 1"),
        ("data info games.txt", ValueError, "line 1"),
        ("data validate games.bf --format chessbase", ValueError, "unknown format"),
        ("demo --out taken", FileExistsError, "not from an earlier demo"),
        ("eval games.bf startpos", ValueError, "not the size"),
        ("generate wide --prompt a", ValueError, "hidden_size in config.json may be at most"),
        ("generate eps --prompt a", ValueError, "rms_norm_eps in config.json must be"),
        ("generate quantised --prompt a", ValueError, "'awq' is not supported"),
        ("generate owner/model --prompt a", ImportError, "needs huggingface_hub"),
        ("train", ValueError, "name the data files"),
        ("train key.toml cut.toml", ValueError, "one file of settings"),
        ("train key.toml", ValueError, "key.toml: unknown key"),
        ("train cut.toml", ValueError, "cut.toml: Invalid value"),
        ("train type.toml", ValueError, "must be a whole number"),
        ("train digits.toml", ValueError, "thousands of digits"),
        (f"{TRAIN} --optimiser sgd", ValueError, "no optimiser"),
        (f"{TRAIN} --device tpu", ValueError, "no device"),
        (f"{TRAIN} --out taken --device reference", FileExistsError, "earlier run"),
    ],
)
def test_bad_input_is_our_own_error_and_a_built_in(monkeypatch, capsys, command, kind, message):
    monkeypatch.setattr(games, "have_numba", lambda: False)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(kind) as raised:
        app(command.split())
    assert isinstance(raised.value, TensorweldError)
    capsys.readouterr()
    with pytest.raises(SystemExit, match="1"):
        main(command.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert message in line


def test_a_launcher_without_mpi4py_is_told_in_one_line(monkeypatch, capsys):
    monkeypatch.setenv("PMI_SIZE", "2")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(SystemExit, match="1"):
        main(TRAIN.split())
    assert capsys.readouterr().err.startswith("error: training under mpiexec needs mpi4py")


@pytest.mark.parametrize("kind", [ValueError, IndexError, ImportError, OSError])
@pytest.mark.parametrize(
    ("command", "place"),
    [
        ("data convert games.bf out", "chess.convert"),
        ("data validate games.bf", "chess.summarise"),
        ("demo", "chess.load_sample"),
        ("devices", "_cli.devices.survey"),
        ("eval games.bf startpos", "chess.QuantisedNetwork"),
        ("generate eps --prompt a", "models.LanguageModel"),
        ("train key.toml", "_cli.settings._table"),
        (TRAIN, "chess.train"),
    ],
)
def test_a_planted_fault_keeps_its_traceback(monkeypatch, command, place, kind):
    monkeypatch.setattr(f"tensorweld.{place}", Mock(side_effect=(fault := kind("planted"))))
    with pytest.raises(kind) as raised:
        main(command.split())
    assert raised.value is fault


@pytest.mark.parametrize(
    ("error", "start"),
    [
        (ValueError("planted"), "error: Traceback"),
        (chess.ChessError("bad"), "error: bad\n"),
        (OSError(errno.ENOSPC, "No space", "out"), "error: out: No space\n"),
        (MemoryError(), "error: out of memory\n"),
    ],
)
def test_ranks_tell_faults_from_bad_input_too(monkeypatch, capsys, error, start):
    comm = Mock(rank=0, allgather=lambda cause: [cause, cause])
    comm.Dup.return_value = comm
    monkeypatch.setattr(launcher, "_world", lambda: comm)
    monkeypatch.setattr(chess, "train", Mock(side_effect=error))
    with pytest.raises(SystemExit, match="1"):
        main(TRAIN.split())
    assert capsys.readouterr().err.startswith(start)
