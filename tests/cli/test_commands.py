import os
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from tensorweld import chess
from tensorweld._cli.main import main
from tensorweld._cli.messages import describe

FEN = "4k3/8/8/8/8/8/4P3/4K2R b - - 3 40"
TEXT = "".join(f"{FEN} | {score} | 1.0\n" for score in range(50))


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "good.txt").write_text(TEXT)
    (tmp_path / "bad.txt").write_text(f"{TEXT}{FEN} | 1 | 7\n")

    def run(command, *more):
        with pytest.raises(SystemExit) as exit:
            main([*command.split(), *more])
        return exit.value.code, *capsys.readouterr()

    return run


def scores(path):
    return (-np.fromfile(path, chess.RECORD)["score"]).tolist()


def test_convert(run, tmp_path):
    assert run("data convert good.txt good.txt a.bf")[0] == 0
    assert scores("a.bf") == [*range(50)] * 2
    code, out, _ = run("data convert bad.txt b.txt --to text --skip-bad --max-eval 40")
    assert (code, (tmp_path / "b.txt").read_text()) == (0, "".join(TEXT.splitlines(True)[:40]))
    assert "10 dropped: score" in out
    assert "1 skipped as bad: the result" in out


def test_no_filter(run, tmp_path):
    (tmp_path / "a.plain").write_text(f"fen {FEN}\nresult 0\nscore 1\ne\nscore 32002\ne\n")
    assert "2 positions read, 1 kept" in run("data convert a.plain a.bf")[1]
    assert "2 positions read, 2 kept" in run("data convert a.plain a.bf --no-filter --overwrite")[1]


@pytest.mark.parametrize("command", ["shuffle", "interleave"])
def test_mixing(run, command):
    for seed in (1, 2):
        assert run(f"data {command} good.txt good.txt {seed}.bf --seed {seed}")[0] == 0
    assert scores("1.bf") != scores("2.bf")
    assert sorted(scores("1.bf")) == sorted([*range(50)] * 2)


def test_info_and_validate(run):
    code, out, _ = run("data info good.txt")
    assert code == 0
    assert all(part in out for part in ["text", "50 positions", "50 losses", "-49 to 0"])
    assert run("data validate good.txt")[0] == 0
    code, out, err = run("data validate bad.txt good.txt")
    assert (code, out.count("50 sound positions")) == (1, 2)
    assert "bad.txt, line 51: the result" in err
    assert run("data validate bad.txt --skip-bad")[0] == 0


def test_info_says_that_a_file_has_no_results(run, tmp_path):
    (tmp_path / "scores.csv").write_text(f"fen,score\n{FEN},25\n")
    assert "results for the side to move: none\n  scores: -25" in run("data info scores.csv")[1]


def test_info_counts_what_convert_does(run, tmp_path):
    pytest.importorskip("chess.pgn", reason="needs python-chess")
    moves = "1. e4 {book} e5 {book} 2. Nf3 {+0.30/12 0.5s} Nc6 {-0.10/3 1s} 1-0"
    (tmp_path / "a.pgn").write_text(f'[Event "A"]\n[Result "1-0"]\n\n{moves}\n')
    info = run("data info a.pgn")[1]
    assert "1 wins (50.0%)" in info and "mean 10.0" in info
    for out in info, run("data convert a.pgn a.bf --no-filter")[1]:
        assert "4 positions read" in out and "2 dropped: no evaluation" in out


def test_eval(run):
    shapes = {"l0w": (768, 8), "l0b": (8,), "l1w": (16, 1)}
    weights = {name: np.zeros(shape) for name, shape in shapes.items()} | {"l1b": np.array([-0.5])}
    chess.save_quantised("run/quantised.bin", weights, chess.standard_save_list())
    code, out, err = run("eval run/quantised.bin", FEN)
    assert (code, out, err.count("\n")) == (0, "-200\n", 1)
    assert "inferred --hidden 8 --buckets 1" in err
    assert "assumed --activation screlu --qa 255 --qb 64 --scale 400" in err
    given = "--scale 100 --hidden 8 --buckets 1"
    assert run(f"eval run {FEN} startpos {given}") == (0, "-50\n-50\n", "")
    assert "one king" in run("eval run", "8/8/8/8/8/8/8/8 w")[2]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("data convert missing out", "error: missing: "),
        ("data convert bad.txt out", "bad.txt, line 51"),
        ("data convert good.txt good.txt --overwrite", "also an input"),
        ("data convert good.txt bad.txt", "already exists"),
        ("data convert good.txt .", "folder"),
        ("data convert good.txt out --to pgn", "cannot write 'pgn'"),
        ("data convert good.txt out --format marlinformat", "good.txt, byte"),
        ("data info bad.txt", "line 51"),
        ("eval good.txt startpos", "not the size"),
    ],
)
def test_bad_input_gives_one_line(run, tmp_path, command, message):
    code, _, err = run(command)
    assert (code, err.count("\n")) == (1, 1)
    assert err.startswith("error: ")
    assert message in err
    assert {path.name for path in tmp_path.iterdir()} == {"good.txt", "bad.txt"}


@pytest.mark.skipif(os.name == "nt", reason="Windows ends a process without asking")
@pytest.mark.parametrize("command", ["convert", "shuffle", "interleave"])
def test_sigterm_cleans_up(run, tmp_path, monkeypatch, command):
    def terminate(_):
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(os, "fsync", terminate)
    assert run(f"data {command} good.txt out.bf")[0] == 143
    assert {path.name for path in tmp_path.iterdir()} == {"good.txt", "bad.txt"}
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_messages():
    assert describe(MemoryError()) == "out of memory"
    assert describe(ValueError("first\n  second\n")) == "first; second"


def test_help_imports_no_decoder():
    command = [sys.executable, "-X", "importtime", "-m", "tensorweld", "--help"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "eval" in run.stdout
    assert "numba" not in run.stderr
    assert "tensorweld.chess" not in run.stderr


def test_convert_warns_of_binary_under_a_text_name(run):
    assert "--to text" in run("data convert good.txt a.txt")[2]
    assert run("data convert good.txt b.txt --to text")[2] == ""


GAME = "".join(
    f"fen {fen}\nmove {move}\nscore {score}\nply {ply}\nresult {result}\ne\n"
    for fen, move, score, ply, result in [
        ("4k3/8/8/8/8/8/4P3/4K2R b K - 3 40", "e8d7", -250, 79, -1),
        ("8/3k4/8/8/8/8/4P3/4K2R w K - 4 41", "e1g1", 270, 80, 1),
    ]
)


def test_games_are_written_whole(run, tmp_path):
    pytest.importorskip("numba")
    (tmp_path / "a.plain").write_text(GAME)
    assert run("data convert a.plain a.binpack --to binpack")[0] == 0
    assert (tmp_path / "a.binpack").read_bytes() == bytes.fromhex(
        "42494e50 24000000 10000000 00001090 daf00000 00000000 00000000 00000000 3ccc01f3 "
        "404f0003 00012604"
    )
    assert "2 kept" in run("data convert a.binpack a.vf --to viriformat")[1]
    _, out, err = run("data convert a.binpack b.vf")
    assert "1 dropped: castling" in out
    assert "--to viriformat writes" in err
    assert "no filter 'best'; choose" in run("data shuffle a.vf b.bf --filter-preset best")[2]


def test_rescore(run, tmp_path):
    weights = np.random.default_rng(0).integers(-60, 60, 771 * 8 + 1, "<i2")
    (tmp_path / "net.bin").write_bytes(weights.tobytes())
    code, _, err = run("data rescore good.txt a.bf --net net.bin --scale 4000")
    expected = int(run("eval net.bin --scale 4000", FEN)[1])
    assert (code, scores("a.bf")) == (0, [-expected] * 50)
    assert expected != 0
    assert "inferred --hidden 8" in err
    code, _, err = run("data rescore bad.txt b.bf --net net.bin")
    assert (code, "bad.txt, line 51" in err, (tmp_path / "b.bf").exists()) == (1, True, False)


def test_train_takes_weights_presets_and_loader_threads(run, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(chess, "train", lambda *given, **named: calls.append((given, named)))
    (tmp_path / "run.toml").write_text(
        'data = ["good.txt", "bad.txt"]\ndata_weights = [3, 0.5]\nfilter_preset = "nnue-pytorch"\n'
        'validation = "good.txt"\nfilter = { max_exchange = 0, wdl_model = "viriformat" }\n'
        '[[stage]]\nsuperbatches = 1\ndata = "good.txt"\nno_filter = true\n'
    )
    assert run("train run.toml --loader-threads 3")[0] == 0
    ((_, data, _, recipe), named), own = calls[0], {"max_exchange": 0, "wdl_model": "viriformat"}
    assert (data.weights, data.threads, named["validation"].weights) == ((3, 0.5), 3, None)
    assert data._sieve.filters["text"] == replace(chess.FILTERS["nnue-pytorch"], **own)
    staged = recipe.stages[0].data
    assert (staged.weights, staged._sieve.filters["binpack"]) == (None, chess.Filter(**own))
    assert "a weight for each of the 1 files" in run("train good.txt" + " --data-weights 1" * 2)[2]
    assert "from 1 to 256" in run("train good.txt --loader-threads 0")[2]


@pytest.mark.parametrize(
    ("written", "given", "weights"),
    [
        ("data = ['good.txt', 'bad.txt']", "bad.txt good.txt", [None, None]),
        ("data = ['good.txt', 'bad.txt']", "good.txt bad.txt", [(3, 1), (1, 2)]),
        ("data = ['good.txt', 'bad.txt']", "good.txt --data-weights 5", [(5,), (5,)]),
        ("", "bad.txt good.txt", [(3, 1), (1, 2)]),
    ],
)
def test_weights_go_with_their_files(run, tmp_path, monkeypatch, written, given, weights):
    calls = []
    monkeypatch.setattr(chess, "train", lambda *given, **named: calls.append(given))
    (tmp_path / "run.toml").write_text(
        f"{written}\ndata_weights = [3, 1]\n"
        "[[stage]]\nsuperbatches = 1\ndata_weights = [1, 2]\nfilter_preset = 'pawnocchio'\n"
        "[[stage]]\nsuperbatches = 1\ndata = 'good.txt'\ndata_weights = [7]\n"
    )
    assert run(f"train run.toml {given} --no-filter")[0] == 0
    _, data, _, recipe = calls[0]
    first, second = (stage.data or data for stage in recipe.stages)
    assert [data.weights, first.weights, second.weights] == [*weights, (7,)]
    assert first._sieve.filters["text"] == chess.Filter()
