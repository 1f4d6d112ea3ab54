"""Checkpoints' tensors, against the safetensors library, and the memory that they take."""

import hashlib
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

import tensorweld as tw
from tensorweld import chess, init
from tensorweld.chess._training import display
from tensorweld.chess._training.tensor_file import stored_tensors, write_tensors


def test_the_library_and_we_read_each_others_files(tmp_path):
    random = np.random.default_rng(0)
    kinds = {'a/é"': ((3,), "f2"), "b": ((1100, 1000), "f4"), "c": ((), "f8"), "d": ((5, 1), "f4")}
    tensors = {name: np.array(random.normal(size=x), kind) for name, (x, kind) in kinds.items()}
    seen, ours, theirs = [], tmp_path / "ours", tmp_path / "theirs"
    digest = write_tensors(ours, tensors, lambda *counts: seen.append(counts))
    assert digest == hashlib.sha256(ours.read_bytes()).hexdigest()
    assert len(seen) > len(tensors) and seen[-1] == (4_400_034, 4_400_034)
    safetensors.numpy.save_file(tensors, theirs)
    for found in safetensors.numpy.load_file(ours), stored_tensors(theirs):
        assert found.keys() == tensors.keys()
        for name, tensor in found.items():
            np.testing.assert_array_equal(np.asarray(tensor), tensors[name], strict=True)


def test_bfloat16_keeps_its_bits(tmp_path):
    values = np.array([1.5, -3e20, 0.007], tw.bfloat16)
    write_tensors(tmp_path / "file", {"x": values}, None)
    assert np.asarray(stored_tensors(tmp_path / "file")["x"]).tobytes() == values.tobytes()
    assert tw.nn.load_tensors(tmp_path / "file")["x"].dtype == tw.bfloat16


@pytest.mark.parametrize("bullet_state", [False, True])
def test_a_large_checkpoint_shows_progress_and_is_never_whole_in_memory(
    sample, tmp_path, monkeypatch, capsys, bullet_state
):
    def forward(b, board):
        tables = [b.weights(f"t{n}", (1 << 18, 4), init.Normal(0, 0.1)) for n in range(3)]
        return sum(tw.gather(table, board.king) for table in tables).sum(axis=1, keepdims=True)

    monkeypatch.setattr(display, "LARGE_BYTES", 10**7)
    monkeypatch.setattr(display, "SAVING_SECONDS", 0)
    network = chess.Network("large", forward, [chess.SaveEntry("t0", "i8")])
    recipe, data = chess.Recipe(superbatches=1, batches=1, buffer_size=0), sample.held_out[:99]
    chess.train(network, data, tmp_path, recipe, quiet=True)
    tracemalloc.start()  # which does not see the graph's own arrays, since they are mapped
    try:
        longer = replace(recipe, superbatches=2)
        path = chess.train(network, data, tmp_path, longer, resume=True, bullet_state=bullet_state)[
            0
        ]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.6 * (path / "tensors.safetensors").stat().st_size
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("saving")]
    assert (lines[0], lines[-1]) == ("saving large-2: 4 of 38 MB", "saving large-2: 38 of 38 MB")
