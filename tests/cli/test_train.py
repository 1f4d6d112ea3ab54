import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tensorweld import chess
from tensorweld._cli.main import main

TINY = "--hidden 8 --batches 4 --batch-size 64 --superbatches 2"
SETTINGS = """
data = ["../games.bf"]   # relative to this file
out = "runs"
hidden = 8
batches = 4
batch-size = 64
superbatches = 2
lr = "Step(0.01, 0.5, 1)"
wdl = 1

[optimiser]
kind = "radam"
betas = [0.8, 0.9]
per_tensor.l1b = { weight_limits = [0, 0] }

[filter]
max_eval = 300
"""


@pytest.fixture(scope="module")
def records(sample):
    return sample.training[:50_000:50].copy()


@pytest.fixture
def run(capsys, tmp_path, monkeypatch, records):
    monkeypatch.chdir(tmp_path)
    records.tofile("games.bf")
    Path("settings").mkdir()

    def run(command):
        with pytest.raises(SystemExit) as exit:
            main(command.split())
        return exit.value.code, *capsys.readouterr()

    return run


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.mark.parametrize("net", chess.NETWORKS)
@pytest.mark.thorough(every=2)
def test_each_network_trains_and_exports(run, net, any_device):
    # Other tests train the rest in generated code.
    flags = f"{TINY} --device {'cpu' if net in ('small', 'kings') else any_device}"
    code, out, errors = run(f"train games.bf --net {net} {flags} --validation games.bf --out runs")
    assert (code, errors) == (0, "")
    assert all(word in out for word in ("held-out loss", "positions/s", "left", "limit:"))
    assert "\x1b" not in out
    export = Path(f"runs/{net}-2/quantised.bin").read_bytes()
    header = {"threats": b"CBNF", "stockfish": bytes.fromhex("202ff37a")}.get(net)
    assert export.startswith(header) if header else len(export) % 64 == 0


def test_the_length_of_a_superbatch_follows_the_data(run):
    out = run("train games.bf --hidden 8 --batch-size 20 --superbatches 1")[1]
    assert "50 batches (from the data's size)" in out
    assert run("eval checkpoints/small-1 startpos")[0] == 0


def test_eval_uses_the_activation_and_scale_of_the_checkpoint(run):
    run(f"train games.bf {TINY} --activation crelu --eval-scale 900")
    export, fen = Path("checkpoints/small-2/quantised.bin"), "4k3/8/8/8/8/8/4P3/4K2R w"
    (trained,) = chess.QuantisedNetwork(export, activation="crelu", scale=900).evaluate(fen)
    (usual,) = chess.QuantisedNetwork(export).evaluate(fen)
    assert int(run(f"eval {export} {fen}")[1]) == trained != usual
    assert int(run(f"eval {export} {fen} --activation screlu --scale 400")[1]) == usual


@pytest.mark.parametrize("file", ["quantised.bin", "checkpoint.json", "tensors.safetensors"])
def test_eval_refuses_a_damaged_checkpoint(run, file):
    run(f"train games.bf {TINY} --activation crelu")
    assert run("eval checkpoints/small-2 startpos")[::2] == (0, "")
    path = Path("checkpoints/small-2", file)
    data = path.read_bytes()
    path.write_bytes(data.replace(b'"crelu', b'"screlu') if "json" in file else data[::-1])
    code, out, errors = run("eval checkpoints/small-2 startpos")
    assert (code, out) == (1, "")
    assert f"{file}: its checksum is wrong" in errors


@pytest.mark.parametrize(
    ("design", "message"),
    [
        ({"features": chess.king_buckets([0] * 32, mirrored=True)}, "king buckets"),
        ({"buckets": chess.OutputBuckets(2, lambda board: board.king % 2)}, "not by material"),
        ({"layers": (4,)}, "more layers"),
        ({"three_way": True, "qb": 32}, "three outputs"),
        ({"qa": 181}, "warning: net-1/quantised.bin is not its checkpoint's weights"),
        ({"buckets": chess.material_count(3), "factorised": True}, None),
    ],
)
@pytest.mark.thorough(every=2)
def test_eval_knows_the_design_from_the_checkpoint(run, records, design, message, any_device):
    recipe = chess.Recipe(superbatches=1, batches=1, batch_size=8)
    network = chess.perspective_network("net", 8, **design)
    chess.train(network, records, ".", recipe, device=any_device, quiet=True)
    assert run("eval net-1 startpos")[::2] == (0, "")
    Path("net-1/quantised.json").unlink()  # as in a checkpoint of the first format
    code, _, errors = run("eval net-1 startpos")
    assert message in errors.replace(os.sep, "/") if message else (code, errors) == (0, "")
    if "qa" in design:
        assert run("eval net-1 startpos --qa 181")[::2] == (0, "")


def test_numbers_and_paths_as_people_write_them(run):
    text = "data = 'games.bf'\nhidden = 8.0\nbatches = 1\nbatch_size = 1e2\nsuperbatches = 1\n"
    Path("run.toml").write_text(text + "eval_scale = 300\roptimiser = 'Ranger'\nlr = 1.0")
    assert run("train run.toml")[0] == 0
    settings = chess.load_checkpoint("checkpoints/small-1").settings
    names = "hidden", "batch_size", "eval_scale", "optimiser", "lr"
    assert [settings[name] for name in names] == ["8", "100", "300.0", "Ranger", "1.0"]


def test_resuming_with_nothing_to_resume_says_so(run):
    assert "no checkpoint of small; starting afresh" in run(f"train games.bf {TINY} --resume")[1]
    assert "afresh" not in run(f"train games.bf {TINY} --resume")[1]


def test_a_book_trains_on_results_alone(run):
    Path("book.epd").write_text("4k3/8/8/8/8/8/4P3/4K2R b - - 3 40 [1.0]\n" * 9)
    assert "wdl 1.0" in run(f"train book.epd {TINY}")[1]
    assert run(f"train book.epd {TINY} --wdl 0.5 --overwrite")[2].startswith("warning: a book")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_of_settings_under_flags(run, records, encoding):
    Path("settings/run.toml").write_text(SETTINGS, encoding, newline="\r\n")
    code, out, _ = run("train settings/run.toml --superbatches 3")
    assert code == 0
    assert "dropped: score of ±300" in out
    checkpoint = chess.load_checkpoint("settings/runs/small-3")
    assert [(row.lr, row.wdl) for row in checkpoint.log] == [(0.01, 1), (0.005, 1), (0.0025, 1)]
    assert (checkpoint.settings["optimiser"], checkpoint.weights["l1b"]) == ("RAdam", 0)
    assert "nothing to do" in run("train --config settings/run.toml --superbatches 3 --resume")[1]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("hidden", "hiden", "unknown key 'hiden'; did you mean 'hidden'?"),
        ("betas", "momentum", "unknown key 'optimiser.momentum'"),
        ("max_eval", "max_score", "unknown key 'filter.max_score'"),
        ("weight_limits", "limits", "unknown key 'optimiser.per_tensor.l1b.limits'"),
        ("hidden = 8", "hidden = true", "hidden must be a whole number"),
        ("hidden = 8", "hidden = 8,0", "line 4"),
        ("hidden = 8", "batch_size = 8", "batch_size is given twice"),
        ("[0.8, 0.9]", "0.8", "optimiser.betas must be a list of numbers"),
        ('"runs"', r'"new\top"', "single quotes"),
        ("radam", "sgd", "no optimiser 'sgd'"),
        ("[0.8, 0.9]", "[0.8, true]", "optimiser.betas must be a list of numbers"),
        ("hidden = 8", "hidden = 8.5", "hidden must be a whole number"),
        ("hidden = 8", "hidden = 8\x0c", r"'hidden = 8\x0c'"),
        ('"runs"', "3", "out must be a path"),
        ("wdl = 1", "wdl = 1  # größer", "line 9 is not UTF-8 text; save the file as UTF-8"),
        ("hidden = 8", "hidden = " + "[" * 5000 + "]" * 5000, "nested more than 32"),
        ("hidden", "a." * 100_000 + "a", "nested more than 32"),
        ("relative", " " * (4 << 20), "at most 4 MiB"),
    ],
    ids=lambda text: text[:20],
)
def test_mistakes_in_the_file_are_named(run, old, new, message):
    Path("settings/run.toml").write_text(SETTINGS.replace(old, new), "cp1252")
    code, _, errors = run("train settings/run.toml")
    assert (code, errors.count("\n")) == (1, 1)
    assert "run.toml" in errors
    assert message in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "name the data files"),
        ("absent.bf", "absent.bf"),
        ("empty.bf", "empty.bf"),
        ("cut.bf", "cut.bf"),
        ("games.bf --validation cut.bf", "cut.bf"),
        ("games.bf --net huge", "small, wide"),
        ("games.bf --net deep --hidden 7", "even"),
        ("games.bf --name ../up", "file names"),
        ("games.bf --batch-size 0", "batch_size"),
        (f"games.bf --hidden {10**30}", "hidden, and each"),
        (f"games.bf --superbatches {10**30}", "superbatches may be at most"),
        (f"games.bf --batch-size {10**30}", "batch_size may be at most"),
        (f"games.bf --buffer-size {10**30}", "buffer_size may be at most"),
        ("games.bf --eval-scale 1e-300", "eval_scale"),
        ("games.bf --lr quick", "lr: cannot read 'quick'"),
        ("games.bf --wdl Linear(0,2)", "wdl must be from 0 to 1"),
        ("games.bf --device tpu", "tpu"),
        ("games.bf --threads 0", "threads"),
        ("games.bf --out games.bf", "is a file"),
        ("games.bf --resume --overwrite", "choose one"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(run, records, arguments, message):
    Path("empty.bf").touch()
    Path("cut.bf").write_bytes(records.tobytes()[:-5])
    code, _, errors = run(f"train {arguments}")
    assert (code, errors.count("\n")) == (1, 1)
    assert message in errors
    assert not Path("checkpoints").exists()


@pytest.mark.thorough
def test_a_crowded_position_stops_a_run_that_loses_nothing(run, records):
    crowded = records.copy()
    crowded[330] = chess.from_fens("8/1QqQqQq1/1qQqQqQ1/1QqQqQq1/1qQqQqQ1/1QqQqQq1/8/K6k w")[0]
    crowded.tofile("crowded.bf")
    options = f"{TINY} --net threats --hidden 4 --buffer-size 0"
    code, out, errors = run(f"train crowded.bf {options} --out hit")
    assert (code, "only 128 slots" in errors, "threats-1+1; --resume" in out) == (1, True, True)
    assert run(f"train crowded.bf {options} --out hit --resume --slots 256")[0] == 0
    assert run(f"train crowded.bf {options} --out alone --slots 256")[0] == 0
    assert contents("hit") == contents("alone")
    code, _, errors = run(f"train games.bf {options} --out held --validation crowded.bf")
    assert (code, "validation: position 330 has" in errors, contents("held")) == (1, True, {})
    assert "slots is a setting of threats" in run("train games.bf --slots 256")[2]


def test_corrupt_data_stops_a_run_that_loses_nothing(run, records):
    Path("bad.bf").write_bytes(records.tobytes() * 70 + b"\xff" * 32 + records.tobytes())
    command = "train bad.bf --hidden 8 --batches 4 --batch-size 6000 --superbatches 3"
    command += " --buffer-size 1"
    code, out, errors = run(f"{command} --out hit")
    assert (code, "bad.bf" in errors, "--resume --skip-bad" in out) == (1, True, True)
    assert "resuming from" in run(f"{command} --out hit --resume --skip-bad")[1]
    assert run(f"{command} --out alone --skip-bad")[0] == 0
    assert contents("hit") == contents("alone")
    assert run(f"{command} --out hit --overwrite")[0] == 1
    assert [path.name for path in Path("hit").glob("small-*")] == ["small-3"]


def test_a_run_that_is_killed_and_interrupted_ends_with_the_same_bytes(run):
    command = (
        "train games.bf --hidden 8 --batches 7 --batch-size 64 --superbatches 40 --save-every 1"
    )
    assert run(f"{command} --out alone")[0] == 0
    stops = ["kill", "kill"] if os.name == "nt" else ["kill", "interrupt", "kill"]
    for number, stop in enumerate(stops):
        words = [sys.executable, "-m", "tensorweld", *command.split(), "--out", "hit", "--resume"]
        with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            next((line for line in process.stdout if line.startswith(b"superbatch")), None)
            time.sleep(0.002 * number)
            process.kill() if stop == "kill" else process.send_signal(signal.SIGINT)
            assert b"Traceback" not in process.communicate()[1]
    assert run(f"{command} --out hit --resume")[0] == 0
    assert contents("hit") == contents("alone")


def test_the_demo_learns_and_spares_other_files(run):
    Path("quantised.bin").write_text("mine")
    assert (run("demo --out .")[0], Path("quantised.bin").read_text()) == (1, "mine")
    assert run("demo --out demo")[0] == 0
    log = chess.load_checkpoint(next(Path("demo").glob("demo-*"))).log
    assert log[-1].loss < 0.7 * log[0].loss
    assert log[-1].validation_loss < 0.8 * log[0].validation_loss
    assert Path("demo/graph.dot").read_text().startswith("digraph")
    queen_up = "rnb1kbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w KQkq - 0 1"
    assert chess.QuantisedNetwork("demo/quantised.bin").evaluate(queen_up)[0] > 200
