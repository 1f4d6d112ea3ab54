"""`tensorweld check`, alone and against an engine with planted faults."""

import os
import re
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from engines.networks import exported, random_weights

from tensorweld import chess

KINGS = chess.king_buckets([n // 8 for n in range(32)], mirrored=True)
NETWORK = chess.perspective_network("toy", 16, features=KINGS, buckets=chess.material_count(8))


@pytest.fixture(scope="module")
def engine(compiler, tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    exported(NETWORK, folder).save(folder / "toy.bin")
    source = shutil.copy(Path(__file__).with_name("engine.c"), folder / "engine.c")
    return compiler(source, "-Wno-parentheses")


@pytest.fixture
def check(command, engine):
    def run(fault, *more):
        file = engine.with_name("toy.bin")
        options = "--engine", f"{engine} {fault}", "--option", f"EvalFile={file}"
        return command("check --positions 500", file, *options, *more)

    return run


def test_a_right_engine_agrees(check):
    code, out, _ = check("")
    assert code == 0 and "Toy 1 agrees on all 500 positions" in out


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("swapped", "sides swapped: the opponent's"),
        ("white-first", "sides swapped: White's"),
        ("mirror", "a mirror missed: .* files e to h"),
        ("scale", r"a scale: .* as if 1 were 3(39|40)"),
        ("transposed", r"a transposed layer: l1w is read as \[inputs\]\[buckets\]"),
        ("bucket", r"the output bucket: with \d+ pieces the engine takes"),
        ("kings", "the king bucket"),
        ("white", "the point of view"),
    ],
)
def test_each_planted_fault_is_named(check, fault, cause):
    code, out, _ = check(fault)
    assert code == 1 and re.search(f"Likely cause: {cause}", out), out


def test_another_network_is_not_blamed_on_a_usual_cause(command, engine, tmp_path):
    exported(NETWORK, tmp_path, random_weights(NETWORK, seed=1)).save("other.bin")
    option = f"--option=EvalFile={engine.with_name('toy.bin')}"
    code, out, _ = command("check other.bin --positions 500 --engine", engine, option)
    assert code == 1 and "none of the usual ones" in out


def test_reading_the_reply_is_a_setting(check):
    assert "expected one number" in check("wordy")[2]
    assert check("wordy", "--eval-pattern", r"static: (\S+)", "--eval-unit", 100)[0] == 0
    assert check("fish")[0] == 0
    assert check("white", "--eval-side", "White")[0] == 0


@pytest.mark.parametrize(
    ("fault", "more", "message"),
    [
        (
            "hangs",
            ["--timeout=1.5"],
            r"the engine hangs: no readyok came within 1.5 s of 'position",
        ),
        ("dies", [], "the engine died of signal 6 after 'position fen"),
        ("", ["--option=EvalFile=missing"], "ended with status 3 .* 'no such network'"),
        ("", ["--option=Hash=1"], "no option 'Hash'; it has EvalFile"),
        ("", ["--option=EvalFile=a\nquit"], "must be one line"),
        ("", ["--option=EvalFile"], "takes NAME=VALUE"),
        ("", ["--eval-pattern=eval"], "needs brackets"),
        ("", ["--engine=./nothing"], "cannot start the engine './nothing'"),
    ],
)
def test_an_engine_that_cannot_answer_gets_a_clear_error(check, fault, more, message):
    code, _, error = check(fault, *more)
    assert code == 1 and re.search(message, error), error


def test_an_engines_command_may_have_quoted_words(command, tmp_path):
    exported(NETWORK, tmp_path).save("toy.bin")
    Path("my engine.py").write_text("raise SystemExit(7)")
    engine = f'"{sys.executable}" "my engine.py"'
    assert "ended with status 7" in command("check toy.bin --positions 9 --engine", engine)[2]


def test_the_report_finds_what_was_planted(command, tmp_path, fens):
    weights = random_weights(NETWORK)
    weights["l0b"][:5] = -9, -9, -9, 9, 9
    weights["l0w"][:, 5] = 4.2  # 31 or 32 of them outgrow 16 bits
    weights["l0b"][5] = 0
    loaded = exported(NETWORK, tmp_path, weights)
    name = "a&b.bin" if os.name == "nt" else "<a&b>.bin"
    loaded.save(name)
    code, out, _ = command("check", name)
    rows = {line.split()[0]: line for line in out.splitlines() if line}
    assert code == 0 and rows["l0_stm_clamped"].split()[1:4] == ["16", "3", "2"]
    assert re.search(r"i16 .* to 34,272 .* to 34,272 +OVERFLOWS", rows["l0_stm"])
    assert rows["l1_sum"].endswith("safe")
    assert f"{name}: quantisation error" in "".join(
        ElementTree.parse(f"{name}.check.svg").getroot().itertext()
    )


@pytest.mark.parametrize("net", chess.NETWORKS)
@pytest.mark.thorough(but="small|deep|stockfish")
def test_no_position_leaves_the_worst_case(net, fens, tmp_path):
    from tensorweld.chess._engines.ranges import worst_cases

    loaded = exported(chess.standard_network(net, 8), tmp_path)
    worst, values = worst_cases(loaded._description, loaded._opened.integers), loaded.trace(fens)
    for step in (x for x in loaded._description.steps if x.op not in ("rescale", "cut")):
        low, high = worst[step.name]
        assert np.all((low - 1e-9 <= values[step.name]) & (values[step.name] <= high + 1e-9)), step
