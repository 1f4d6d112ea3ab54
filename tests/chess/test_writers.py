"""The writers against the independent encoders of conftest.py, and against real files."""

import numpy as np
import pytest

from tensorweld import chess
from tensorweld.chess import ChessError, DataError, Dataset, Filter
from tensorweld.chess._data import writers

pytest.importorskip("numba")

SOURCES = ["viriformat", "binpack", "montyformat", "plain", "pgn"]


def facts(data):
    names = "ply halfmove_clock black_to_move move_from is_capture is_castling promoted_to"
    pieces = list(data if isinstance(data, Dataset) else Dataset(data, filter=Filter()))
    found = {name: np.concatenate([getattr(p, name) for p in pieces]) for name in names.split()}
    found["records"] = np.concatenate([piece.records for piece in pieces])
    return {name: values.tobytes() for name, values in found.items()}


def chains(data):
    """The payloads of a binpack's chunks."""
    while data:
        assert data[:4] == b"BINP"
        size = int.from_bytes(data[4:8], "little")
        yield data[8 : 8 + size]
        data = data[8 + size :]


@pytest.mark.parametrize("source", SOURCES)
def test_binpack_is_what_an_independent_encoder_writes(encoded, write, tmp_path, source):
    chess.convert(write(encoded(source)), tmp_path / "out", to="binpack")
    assert list(chains((tmp_path / "out").read_bytes())) == [b"".join(chains(encoded("binpack")))]


@pytest.mark.parametrize("source", ["viriformat", "montyformat", "pgn"])
@pytest.mark.parametrize("kind", ["games", "games960"])
def test_viriformat_is_too(request, write, tmp_path, source, kind):
    games = request.getfixturevalue(kind)
    chess.convert(write(games.encode(source)), tmp_path / "out", to="viriformat")
    written, expected = bytearray((tmp_path / "out").read_bytes()), games.encode("viriformat")
    at = 0
    for game in games.games:  # a header's score is unused, and a FEN omits an idle en passant
        unused = slice(at + 28, at + 30)
        assert written[unused] == bytes(2)
        written[unused] = expected[unused]
        if source == "pgn" and not game[0].board.has_legal_en_passant():
            written[at + 24] = expected[at + 24]
        at += 36 + 4 * len(game)
    assert written == expected


@pytest.mark.parametrize("to", writers.GAME_OUTPUTS)
@pytest.mark.parametrize("source", ["viriformat", "binpack", "plain"])
def test_dropped_positions_break_a_game_and_nothing_else(encoded, write, tmp_path, source, to):
    data = Dataset(write(encoded(source) * 3), filter=Filter(random_fen_skip_probability=0.3))
    chess.convert(data, tmp_path / "out", to=to)
    assert facts(tmp_path / "out") == facts(data)


def test_chunks_close_once_they_are_full(encoded, write, tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "CHUNK", 50_000)
    path = write(encoded("viriformat") * 40)
    chess.convert(path, tmp_path / "out", to="binpack")
    *full, last = map(len, chains((tmp_path / "out").read_bytes()))
    assert len(full) > 3
    assert all(50_000 <= size < 51_000 for size in full)
    assert 0 < last < 51_000
    assert facts(tmp_path / "out") == facts(path)


@pytest.mark.parametrize(
    "name", ["sf_small.binpack", "sf_ep1.binpack", "cwtch_a.vf", "viridithas_test.vf"]
)
def test_real_files_come_back_byte_for_byte(shared, tmp_path, name):
    chess.convert(shared / name, tmp_path / "out", to=chess.detect_format(shared / name))
    assert (tmp_path / "out").read_bytes() == (shared / name).read_bytes()


def test_a_real_binpack_survives_viriformat(shared, tmp_path):
    chess.convert(shared / "sf_small.binpack", tmp_path / "games", to="viriformat")
    there, here = facts(tmp_path / "games"), facts(shared / "sf_small.binpack")
    assert [name for name in here if here[name] != there[name]] == []


def test_what_a_format_cannot_hold_is_refused(games960, sample, write, tmp_path):
    moveless = write("fen 4k3/8/8/8/8/8/4P3/4K2R w K - 0 9\nscore 5\nresult 1\ne\n", "moveless")
    for source, to, cause in [
        (sample.held_out, "binpack", "bulletformat does not store moves"),
        (write(games960.encode("viriformat")), "binpack", "data: .*Chess960: .*/"),
        (moveless, "viriformat", "moveless: .*move is missing.*: 4k3/"),
    ]:
        with pytest.raises(DataError, match=cause):
            chess.convert(source, tmp_path / "out", to=to)
        assert not (tmp_path / "out").exists()
    chess.convert(moveless, tmp_path / "out", to="binpack")
    assert facts(tmp_path / "out") == facts(moveless)


@pytest.mark.parametrize("to", writers.OUTPUT_FORMATS)
def test_rescoring_changes_only_the_scores(encoded, write, tmp_path, to):
    def evaluate(records):
        return 2100.4 * (chess.Positions(records).piece_count - 16)

    data = Dataset(write(encoded("binpack")), filter=Filter())
    expected = data.records()
    fillers = expected["score"] == 32_002
    assert fillers.any()
    expected["score"] = np.where(fillers, 32_002, np.minimum(evaluate(expected).round(), 32_000))
    chess.rescore(data, evaluate, tmp_path / "out", to=to)
    assert Dataset(tmp_path / "out", filter=Filter()).records().tobytes() == expected.tobytes()
    for wrong in (lambda records: evaluate(records)[:, None], lambda r: evaluate(r) * np.nan):
        with pytest.raises(ChessError, match="finite scores"):
            chess.rescore(data, wrong, tmp_path / "other", to=to)
