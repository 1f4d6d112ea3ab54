"""Compression, padding, descriptions, and what is refused."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from engines.networks import exported, random_weights

from tensorweld import chess

ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
WIDE = chess.standard_network("wide", 16)
START = "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w"


def leb128(value):
    low, rest = value & 127, value >> 7
    return bytes([low]) if rest == -(low >> 6) else bytes([low | 128]) + leb128(rest)


@pytest.mark.parametrize("dtype", ["i8", "i16", "i32"])
def test_compression_is_signed_leb128(dtype):
    most = 2 ** (int(dtype[1:]) - 1)
    values = [x for n in range(24) for x in (2**n, 2**n - 1, -(2**n), -(2**n) - 1) if abs(x) < most]
    values.append(-most)
    entry = chess.SaveEntry("x", dtype, compress=True)
    body = b"".join(map(leb128, values))
    expected = b"COMPRESSED_LEB128" + len(body).to_bytes(4, "little") + body
    assert chess.quantise({"x": np.float32(values)}, [entry, chess.NO_PADDING]) == expected


@pytest.mark.parametrize("padding", [False, True])
def test_compressed_files_evaluate_alike(padding, fens, in_c, tmp_path):
    loaded = exported(WIDE, tmp_path)
    smaller = loaded.stored_as(padding=padding, compress=["l1w", "l0w"])
    np.testing.assert_array_equal(in_c(smaller, fens), loaded.evaluate(fens))
    entries = [replace(x, compress=x.name[-1] == "w") for x in WIDE.save_list]
    network = replace(WIDE, save_list=entries + [chess.NO_PADDING] * (not padding))
    data = (tmp_path / "c.bin").read_bytes()
    assert data == chess.quantise(loaded.weights, network.save_list)
    for again in (chess.load_network(tmp_path / "c.bin", x) for x in (None, network)):
        again.stored_as(padding=True, compress=[]).save(tmp_path / "plain.bin")
        assert (tmp_path / "plain.bin").read_bytes() == (tmp_path / "net.bin").read_bytes()
    (tmp_path / "c.bin").write_bytes(data[:5000])
    with pytest.raises(chess.DataError, match=r"expected .* or more, but found 5,000; it is cut"):
        chess.load_network(tmp_path / "c.bin")
    assert subprocess.run([tmp_path / "evaluate", tmp_path / "c.bin", START]).returncode == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x[:-100], "expected 25,136 bytes for wide, but found 25,052; it is cut"),
        (lambda x: x + bytes(64), "expected 25,136 bytes for wide, but found 25,216"),
        (lambda x: bytes([x[0] ^ 1]) + x[1:], r"expected the SHA-256 \w+… .* but found \w+"),
        (lambda x: b"", "the file is empty"),
    ],
)
def test_a_file_that_is_not_its_descriptions_is_refused(change, cause, tmp_path):
    exported(WIDE, tmp_path).save(path := tmp_path / "x.bin")
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(chess.DataError, match=cause):
        chess.load_network(path)


@pytest.mark.parametrize("net", ["threats", "stockfish"])
def test_an_engines_file_that_is_cut_or_of_another_design_is_refused(net, tmp_path):
    network = chess.standard_network(net, 4)
    data = chess.quantise(random_weights(network), network.save_list)
    for wrong, cause in [
        (data[:7], "expected a header of .* but found 7"),
        (data[:-9], r"expected [\d,]+ bytes for .* but found"),
        (data[:4] + b"\x07" + data[5:], "expected .* but found (07|0x1c102e07)"),
    ]:
        (tmp_path / "x.nnue").write_bytes(wrong)
        with pytest.raises(chess.DataError, match=cause):
            chess.load_network(tmp_path / "x.nnue")


def test_stormphraxs_file_may_be_compressed_and_have_any_name(tmp_path):
    zstd = pytest.importorskip(ZSTD)
    network = chess.standard_network("threats", 4, name="released")
    data = chess.quantise(random_weights(network), network.save_list)
    (tmp_path / "x.nnue").write_bytes(data[:6] + b"\x0f" + data[7:64] + zstd.compress(data[64:]))
    for definition in (None, chess.standard_network("threats", 4)):
        loaded = chess.load_network(tmp_path / "x.nnue", definition)
        assert chess.quantise(loaded.weights, loaded.network.save_list) == data


def test_a_definition_takes_the_scale_of_the_description(tmp_path):
    exported(WIDE, tmp_path)
    (own := chess.load_network(tmp_path / "net.bin", WIDE, scale=1000)).save(tmp_path / "x.bin")
    assert chess.load_network(tmp_path / "x.bin", WIDE).evaluate(START) == own.evaluate(START)
    assert own.evaluate(START) != chess.load_network(tmp_path / "net.bin", WIDE).evaluate(START)


def test_nothing_is_guessed(tmp_path):
    exported(WIDE, tmp_path)
    (tmp_path / "net.json").write_text('{"made by": "somebody else"}')
    with pytest.raises(FileExistsError, match=r"net\.json is in the way"):
        exported(WIDE, tmp_path).save(tmp_path / "net.bin")
    with pytest.raises(chess.DataError, match=r"expected a description beside it, net\.json"):
        chess.load_network(tmp_path / "net.bin")
    with pytest.raises(chess.DataError, match="expected 24,674 bytes for small, but found 25,152"):
        chess.load_network(tmp_path / "net.bin", chess.standard_network("small", 16))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "has format 2, not 1; upgrade"),
        ('"op": "clamp"', '"op": "exec"', "not a network's description: Invalid enum value 'exec'"),
        ('"offset": 0', '"offset": 9999', "do not lie within the file"),
        ('"inputs": ["l0_stm"]', '"inputs": ["nothing"]', "do not fit together.*nothing"),
        ('"width": 32', '"width": 33', "do not fit together.* 32 wide, not 33"),
        ('"op": "floor_divide"', '"op": "system"', "do not fit together.*system"),
        ("\n}", "", "not a network's description"),
    ],
)
def test_a_damaged_description_is_refused(old, new, cause, tmp_path):
    exported(WIDE, tmp_path).save(tmp_path / "x.bin")
    notes = tmp_path / "x.json"
    notes.write_text(notes.read_text().replace(old, new, 1))
    with pytest.raises(chess.ChessError, match=cause):
        chess.load_network(tmp_path / "x.bin")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_description_that_an_editor_saved_again_still_opens(encoding, tmp_path):
    (loaded := exported(WIDE, tmp_path)).save(tmp_path / "x.bin")
    text = json.dumps(loaded.description, indent=4, sort_keys=True)
    (tmp_path / "x.json").write_text(text, encoding, newline="\r\n")
    assert chess.load_network(tmp_path / "x.bin").evaluate(START) == loaded.evaluate(START)


def test_a_description_of_the_first_format_still_opens(fens, tmp_path):
    """Its inputs are stored as operations, whose names and settings must keep their meaning."""
    folder = shutil.copytree(Path(__file__).with_name("description_v1"), tmp_path / "stored")
    expected = json.loads((folder / "expected.json").read_text())
    assert chess.load_network(folder / "own.bin").evaluate(fens[::100]).tolist() == expected
