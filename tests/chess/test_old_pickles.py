"""`pickled_v1.pickle` was written by version 0.1.0, whose classes were in other modules."""

import pickle
from pathlib import Path

import pytest

from tensorweld import chess

FEN = "4k3/8/8/8/8/8/4P3/4K2R w - - 0 1"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The pickle knows these files' sizes, which Windows' line ends would change.
    Path("a.txt").write_text(f"{FEN} | 25 | 1.0\n", newline="\n")
    Path("a.plain").write_text(f"fen {FEN}\nscore 7\nresult 1\ne\n", newline="\n")
    return pickle.loads(Path(__file__).with_name("pickled_v1.pickle").read_bytes())


def test_every_public_class_and_function_is_found(stored):
    assert len(stored["public"]) > 40
    assert stored["public"] == {name: getattr(chess, name) for name in stored["public"]}


def test_objects_still_work(stored):
    assert stored["filter"] == chess.Filter(min_ply=3)
    assert stored["recipe"] == chess.Recipe(lr="CosineDecay(1e-3, 1e-5)")
    assert stored["positions"].to_text() == f"{FEN} | 0 | 0.5\n"
    assert stored["dataset"].records()["score"].tolist() == [25, 7, 0]
