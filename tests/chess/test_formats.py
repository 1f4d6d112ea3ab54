import hashlib
import json
import os
import subprocess
import sys
from importlib import resources
from pathlib import Path

import numpy as np
import pytest

from tensorweld import chess
from tensorweld.chess import RECORD, ChessError, DataError, Dataset, Filter
from tensorweld.chess._data import bits
from tensorweld.chess._data.readers import fixed
from tensorweld.chess._data.readers import games as game_readers

BINARY = ["bulletformat", "marlinformat", "viriformat", "binpack", "montyformat"]
REAL_FILES = {
    "batch.bf": "bulletformat",
    "viridithas_test.vf": "viriformat",
    "cwtch_a.vf": "viriformat",
    "sf_small.binpack": "binpack",
    "sf_ep1.binpack": "binpack",
    "derived_viridithas.marlin": "marlinformat",
    "derived_viridithas.txt": "text",
    "chessgo_head.epd": "book",
    "derived_cwtch_a.plain": "plain",
}
VECTOR = bytes.fromhex("10000000 00001090 85bd0000 00000000 00000000 00000000 06ff0004 04000000")


def everything(path, **options):
    return Dataset(path, filter=Filter(), **options).records()


@pytest.fixture(params=["numpy", "numba"])
def either_path(request, monkeypatch):
    if request.param == "numba":
        pytest.importorskip("numba")
    monkeypatch.setattr(fixed, "WORTH_NUMBA", 0 if request.param == "numba" else float("inf"))


@pytest.mark.parametrize("name", REAL_FILES)
def test_real_files(shared, name):
    if REAL_FILES[name] in ("viriformat", "binpack"):
        pytest.importorskip("numba")
    expected = json.loads((shared / "expected.json").read_text())[name]
    assert chess.detect_format(shared / name) == REAL_FILES[name]
    assert hashlib.sha256(everything(shared / name).tobytes()).hexdigest() == expected["bf_sha256"]
    data = Dataset(shared / name)
    text = "".join(positions.to_text() for positions in data) if "kept" in expected else ""
    assert data.counts.kept == expected.get("kept", 0) == text.count("\n")
    if REAL_FILES[name] == "binpack":
        assert data.records()["score"].sum() == expected["kept_score_sum"]
    elif REAL_FILES[name] == "viriformat":  # whose scores are White's
        assert (
            sum(int(line.split("|")[1]) for line in text.splitlines()) == expected["kept_score_sum"]
        )


@pytest.mark.parametrize("format", chess.FORMATS)
def test_every_format_gives_the_same_records(games, encoded, write, format):
    expected = np.frombuffer(games.expected, RECORD).copy()
    if format == "book":
        expected["score"] = 0
    path = write(encoded(format))
    assert chess.detect_format(path) == format
    assert everything(path).tobytes() == expected.tobytes()


@pytest.mark.parametrize("format", [*BINARY, "plain", "text", "pgn"])
def test_joined_files_span_many_pieces(games, encoded, write, either_path, format):
    copies = 50 if format in BINARY else 6
    assert everything(write(encoded(format) * copies)).tobytes() == games.expected * copies


@pytest.mark.parametrize("format", ["viriformat", "marlinformat", "montyformat", "pgn"])
def test_chess960(games960, write, format):
    pytest.importorskip("numba")
    assert sum(ply.board.is_castling(ply.move) for ply in games960.plies) > 3
    assert everything(write(games960.encode(format))).tobytes() == games960.expected


@pytest.mark.parametrize("format", ["viriformat", "binpack", "plain", "montyformat", "pgn"])
def test_facts_agree_with_python_chess(games, encoded, write, format):
    facts = {
        "ply": lambda board, move: board.ply(),
        "halfmove_clock": lambda board, move: board.halfmove_clock,
        "black_to_move": lambda board, move: not board.turn,
        "piece_count": lambda board, move: len(board.piece_map()),
        "in_check": lambda board, move: board.is_check(),
        "is_capture": lambda board, move: board.is_capture(move),
        "is_castling": lambda board, move: board.is_castling(move),
        "is_promotion": lambda board, move: bool(move.promotion),
        "promoted_to": lambda board, move: (move.promotion or 1) - 1,
        "move_from": lambda board, move: move.from_square ^ 56 * (not board.turn),
    }
    assert any(ply.board.is_en_passant(ply.move) for ply in games.plies)
    pieces = list(Dataset(write(encoded(format)), filter=Filter()))
    for name, fact in facts.items():
        expected = [fact(ply.board, ply.move) for ply in games.plies]
        assert any(expected), name
        assert np.concatenate([getattr(piece, name) for piece in pieces]).tolist() == expected, name


@pytest.mark.parametrize(
    ("format", "data", "scores"),
    [
        (
            "viriformat",
            "90100000 00000010 65d00000 00000000 00000000 00000000 c0032800 00000200 fc0c38ff "
            "c4815dff 00000000",
            (-200, -163),
        ),
        (
            "binpack",
            "42494e50 24000000 10000000 00001090 daf00000 00000000 00000000 00000000 3ccc01f3 "
            "404f0003 00012604",
            (250, 270),
        ),
        (
            "montyformat",
            "00000000 00000010 90000000 00000010 10000000 00000010 00100000 00000000 01000403 "
            "28000007 000702 30f338ff 62105dff 00000000",
            (-200, -163),
        ),
    ],
)
def test_known_vectors(write, format, data, scores):
    pytest.importorskip("numba")
    dataset = Dataset(write(bytes.fromhex(data)), filter=Filter())
    assert dataset.formats == [format]
    assert next(iter(dataset)).to_text().splitlines() == [
        f"4k3/8/8/8/8/8/4P3/4K2R b - - 3 40 | {scores[0]} | 1.0",
        f"8/3k4/8/8/8/8/4P3/4K2R w - - 4 41 | {scores[1]} | 1.0",
    ]


def test_known_record(write):
    assert everything(write("4k3/8/8/8/8/8/4P3/4K2R b K - 3 40 | 250 | 1.0\n")).tobytes() == VECTOR
    mapped = chess.open_bulletformat(write(VECTOR))
    assert isinstance(mapped, np.memmap)
    assert chess.to_fens(mapped) == ["4k2r/4p3/8/8/8/8/8/4K3 w - - 0 1"]


@pytest.mark.parametrize(
    ("at", "replacement", "cause"),
    [
        (0, b"\xff" * 5, "more than 32 pieces"),
        (8, b"\x86", "piece code"),
        (8, b"\x84", "one king"),
        (8, b"\x55", "one king"),
        (27, b"\x05", "king squares"),
        (28, b"\x44", "king squares"),
        (9, b"\x8d", "pawn on the first or last rank"),
        (26, b"\x03", "result"),
    ],
)
def test_impossible_records(write, either_path, at, replacement, cause):
    bad = VECTOR[:at] + replacement + VECTOR[at + len(replacement) :]
    path = write(VECTOR * 3 + bad + VECTOR)
    with pytest.raises(DataError, match=f"byte 96: .*{cause}") as caught:
        chess.open_bulletformat(path)
    assert (caught.value.path, caught.value.offset) == (str(path), 96)
    data = Dataset(path, skip_bad=True)
    for _ in range(2):  # what the first pass learnt must not let the record through
        assert data.records().tobytes() == VECTOR * 4
        assert data.counts.bad.total() == 1


def test_validity_agrees_with_looking_at_the_board(games, write, either_path):
    random = np.random.default_rng(0)
    raw = np.frombuffer(games.expected * 4, np.uint8).reshape(-1, 32).copy()
    raw[np.arange(len(raw)), random.integers(32, size=len(raw))] ^= (
        1 << random.integers(8, size=len(raw))
    ).astype(np.uint8)

    def sound(data):
        squares = [s for s in range(64) if data[s // 8] >> s % 8 & 1]
        if len(squares) > 32:
            return False
        board = {s: data[8 + i // 2] >> 4 * (i % 2) & 15 for i, s in enumerate(squares)}
        kings = [[s for s in board if board[s] == king] for king in (5, 13)]
        pieces = all(c % 8 < 6 and (c % 8 or 8 <= s < 56) for s, c in board.items())
        return pieces and kings == [[data[27]], [data[28] ^ 56]] and data[26] <= 2

    expected = b"".join(filter(sound, map(bytes, raw)))
    assert 0.2 < len(expected) / raw.size < 0.8
    assert everything(write(raw), format="bulletformat", skip_bad=True).tobytes() == expected


@pytest.mark.parametrize("format", BINARY)
@pytest.mark.parametrize("missing", [1, 4, 13, 45])
def test_cut_files(games, encoded, write, format, missing):
    path = write(encoded(format)[:-missing])
    with pytest.raises(DataError, match=r"byte \d+: the file is cut"):
        everything(path)
    data = Dataset(path, filter=Filter(), skip_bad=True)
    salvaged = data.records().tobytes()
    assert games.expected.startswith(salvaged)
    assert 0 < len(games.expected) - len(salvaged) <= 32 * 300
    assert data.counts.bad.total() == 1


@pytest.mark.parametrize("format", ["viriformat", "binpack", "montyformat"])
def test_skipping_finds_the_next_game(games, encoded, write, format):
    whole = encoded(format)
    path = write(whole + b"\xff" * 77 + whole)
    with pytest.raises(DataError, match=f"byte {len(whole)}: "):
        everything(path)
    assert everything(path, skip_bad=True).tobytes() == games.expected * 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\x01\x02", "cut"),
        (bytes(4096), "does not start like"),
        (b"\x1f\x8b\x08" + bytes(range(99)), "gzip"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
    ],
)
def test_other_files_are_named(write, content, cause):
    with pytest.raises(DataError, match=cause):
        Dataset(write(content))


def test_wrong_arguments(write, tmp_path):
    with pytest.raises(DataError, match="folder"):
        Dataset(tmp_path)
    with pytest.raises(ChessError, match="unknown format 'cbh'"):
        Dataset(write(VECTOR), format="cbh")
    with pytest.raises(ChessError, match="RECORD"):
        Dataset(np.zeros(32, np.uint8))


def test_without_numba_only_game_formats_are_refused(games, write, monkeypatch):
    for module in (fixed, game_readers):
        monkeypatch.setattr(module, "have_numba", lambda: False)
    monkeypatch.setattr(fixed, "WORTH_NUMBA", 0)
    assert everything(write(games.encode("marlinformat"))).tobytes() == games.expected
    for format in ("viriformat", "binpack"):
        with pytest.raises(ImportError, match=f"is {format}.*chess extra"):
            Dataset(write(games.encode(format)))


def test_without_numba_the_compiled_check_refuses_what_numpy_does(sample, write, monkeypatch):
    def verdict(data):
        try:
            return len(Dataset(write(data), format="bulletformat").records())
        except chess.DataError as error:
            return str(error)

    monkeypatch.setattr(fixed, "have_numba", lambda: False)
    verdicts = set()
    for bit in range(512):
        data = bytearray(sample.training[bit : bit + 37].tobytes())
        data[32 * (bit % 37) + bit % 256 // 8] ^= 1 << bit % 8
        monkeypatch.setattr(fixed, "WORTH_NUMBA", float("inf"))
        expected = verdict(data)
        monkeypatch.setattr(fixed, "WORTH_NUMBA", 0)
        assert verdict(data) == expected
        verdicts.add(type(expected))
    assert verdicts == {int, str}


def test_fuzzed_files_with_bounds_checks_on_a_generic_cpu(games, encoded, write, tmp_path):
    """The generic CPU also runs the stand-ins for the bit instructions that ARM lacks."""
    for format in chess.FORMATS:
        write(encoded(format), format)
    settings = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CPU_NAME": "generic"}
    settings["NUMBA_CACHE_DIR"] = str(tmp_path / "cache")
    command = [sys.executable, Path(__file__).with_name("fuzz.py"), tmp_path, "150"]
    run = subprocess.run(command, env=os.environ | settings, timeout=900, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()


def test_sample(sample):
    assert 190_000 < len(sample.training) + len(sample.held_out) < 210_000
    assert 0.05 < len(sample.held_out) / len(sample.training) < 0.2
    assert len((resources.files(chess) / "_data/sample.npz").read_bytes()) < 3_000_000
    assert len(Dataset(sample).records()) == len(sample.training) + len(sample.held_out)
    held_out = chess.Positions(sample.held_out)
    assert not held_out.in_check.any()
    values = np.array([1, 3, 3, 5, 9, 0, 0, 0, -1, -3, -3, -5, -9, 0, 0, 0])
    assert np.corrcoef(values[held_out.boards].sum(axis=1), held_out.score)[0, 1] > 0.4
    assert np.corrcoef(held_out.result, held_out.score)[0, 1] > 0.4


def test_numpy_moves_bits_as_a_loop_over_them_does():
    random = np.random.default_rng(0)
    values, masks = random.integers(-(2**63), 2**63, (2, 300))
    masks[:100] &= np.roll(masks, 1)[:100]
    masks[:3] = 0, -1, -(2**63)
    selected = bits.selection(masks)
    found = bits.extract(values, selected), bits.deposit(values, selected), bits.lowest(masks)
    for value, mask, *results in np.array([values, masks, *found]).view(np.uint64).T.tolist():
        places = [place for place in range(64) if mask >> place & 1]
        packed = sum((value >> place & 1) << n for n, place in enumerate(places))
        spread = sum((value >> n & 1) << place for n, place in enumerate(places))
        assert results == [packed, spread, [*places, 64][0]]
