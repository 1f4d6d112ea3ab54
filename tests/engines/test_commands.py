"""From `train` to `eval`, `export` and `check`, as a user goes."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tensorweld import chess

STOCKFISH = shutil.which("stockfish") or shutil.which("/usr/games/stockfish")
ENDING = "4k3/8/8/8/8/8/4P3/4K2R b"
TRAIN = "train games.bf --superbatches 1 --batches 4 --batch-size 256 --quiet"


@pytest.fixture
def train(command, sample):
    sample.training[:50_000:20].tofile("games.bf")
    return lambda flags: command(f"{TRAIN} {flags}")


def test_a_checkpoint_goes_to_c_with_every_option(train, command, compiler, fens):
    assert train("--net deep --hidden 16 --eval-scale 300")[0] == 0
    expected = chess.load_network("checkpoints/deep-1").evaluate(fens).tolist()
    flags = "--no-padding --compress l0w --sort-neurons --data games.bf"
    code, out, _ = command(f"export checkpoints/deep-1 --c engine {flags}")
    assert code == 0 and "groups of four zeros" in out
    assert Path("engine/quantised.bin").read_bytes().startswith(b"COMPRESSED_LEB128")
    program = [compiler(Path("engine/evaluate.c").resolve()), "engine/quantised.bin", *fens]
    assert [*map(int, subprocess.check_output(program).split())] == expected
    assert command("eval engine", fens[0])[1:] == (f"{expected[0]}\n", "")
    assert "--overwrite" in command("export checkpoints/deep-1 --c engine")[2]
    assert "belongs to a checkpoint" in command("export engine --c checkpoints/deep-1")[2]

    error = re.search(
        r"checkpoint's floats:\n.* mean size ([\d.]+)", command("check checkpoints/deep-1")[1]
    )
    assert 0 < float(error[1]) < 5

    shutil.copy("checkpoints/deep-1/quantised.bin", "bare.bin")
    by_name = command("eval bare.bin --net deep --hidden 16 --scale 300", fens[0])
    assert by_name[1:] == (f"{expected[0]}\n", "")
    for gone in ("quantised.json", "quantised.bin"):  # as in an older one, or once it is moved
        Path("checkpoints/deep-1", gone).unlink()
        assert chess.load_network("checkpoints/deep-1").evaluate(fens).tolist() == expected


def test_the_trace_has_the_inputs_and_every_step(train, command):
    train("--net wide --hidden 8")
    lines = command("eval checkpoints/wide-1 --trace", ENDING)[1].splitlines()
    assert "stm (4 active): 324 436 639 764" in lines and "bucket: 0" in lines
    (sums,) = (line.split(": ")[1] for line in lines if line.startswith("l0_stm (i16, 1 is 255)"))
    weights = chess.load_network("checkpoints/wide-1").weights
    expected = 255 * (weights["l0w"][[324, 436, 639, 764]].sum(axis=0) + weights["l0b"])
    assert [*map(int, sums.split())] == np.rint(expected).tolist()
    assert lines[-1].split()[-1] == command("eval checkpoints/wide-1", ENDING)[1].strip()


def test_a_network_without_an_integer_form_still_trains(train, command):
    Path("own.py").write_text(
        "from dataclasses import replace\nimport tensorweld as tw\nfrom tensorweld import chess\n"
        "usual = chess.standard_network('small', 8)\n"
        "net = replace(usual, forward=lambda b, board: tw.sin(usual.forward(b, board)))\n"
    )
    assert train("--net own.py:net") == (0, "", "")
    assert "no counterpart of sin" in command("eval checkpoints/small-1 startpos")[2]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    if not STOCKFISH:
        pytest.skip("needs Debian's stockfish")
    folder = tmp_path_factory.mktemp("stockfish")
    said = subprocess.check_output([STOCKFISH], input=b"export_net nn.nnue\nquit\n", cwd=folder)
    if b"Stockfish 15.1" not in said:
        pytest.skip("needs Stockfish 15.1")
    return folder / "nn.nnue"


def test_stockfishs_network_gives_its_printed_evaluations(released, shared):
    cases = json.loads((shared / "stockfish15_evals.json").read_text())["positions"]
    found = chess.load_network(released).evaluate([x["fen"] for x in cases])
    for case, value in zip(cases, found, strict=True):
        sign = 1 if case["fen"].split()[1] == "w" else -1
        assert round(sign * value / 361, 2) == case["nnue_pawns"]


def test_stockfishs_network_comes_in_and_goes_out_unchanged(released):
    loaded = chess.load_network(released)
    assert loaded.evaluate(["rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w", ENDING]).tolist() == [
        69,
        -1943,
    ]
    assert chess.quantise(loaded.weights, loaded.network.save_list) == released.read_bytes()


def test_stockfish_loads_its_fine_tuned_network_and_agrees(released, train, command, fens):
    assert train(f"--net stockfish --start-from {released} --lr 0.002")[0] == 0
    tuned = Path("checkpoints/stockfish-1/quantised.bin").resolve()
    before, after = (chess.load_network(x).evaluate(fens) for x in (released, tuned))
    assert 0 < np.abs(after - before).mean() < 0.5 * before.std()
    check = f"check {tuned} --positions 500 --engine {STOCKFISH}"
    code, out, _ = command(check, f"--option=EvalFile={tuned}")
    assert code == 0 and "Stockfish 15.1 agrees on all 500 positions" in out
    assert command(check)[0] == 1  # it then has its own network


def test_another_save_list_exports_a_checkpoint_anew_but_is_not_taken_for_its_file(train, command):
    train("--hidden 8")
    Path("own.py").write_text(
        "from tensorweld import chess\nnet = chess.standard_network('small', 8, qa=181)\n"
    )
    assert "makes other bytes" in command("eval checkpoints/small-1 --net own.py:net startpos")[2]
    assert command("export checkpoints/small-1 --net own.py:net --out new.bin")[0] == 0
    assert chess.load_network("new.bin").description["tensors"][0]["scale"] == 181
