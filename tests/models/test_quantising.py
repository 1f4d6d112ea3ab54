"""Checkpoints whose weights are rounded once, and kept."""

import numpy as np
import pytest
import safetensors.numpy

import tensorweld as tw
from tensorweld import nn
from tensorweld.models import LanguageModel, _quantised

IDS = list(range(5, 14))


@pytest.fixture
def kept(tmp_path, monkeypatch):
    monkeypatch.setattr(_quantised, "cache_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache" / "models"


def logits(folder, kind=None):
    return np.asarray(LanguageModel(folder, quantise=kind).logits(IDS))


def test_rounded_once_and_again_when_files_change(checkpoint, tmp_path, kept, monkeypatch):
    weights = checkpoint(num_hidden_layers=1, tie_word_embeddings=True)
    exact, first = logits(tmp_path), logits(tmp_path, "int8")
    assert 0 < abs(first - exact).mean() < 0.03 * abs(exact).mean()
    with monkeypatch.context() as patch:
        patch.setattr(nn, "quantise", lambda *_: pytest.fail("rounded again"))
        np.testing.assert_array_equal(logits(tmp_path, "int8"), first)
    (file,) = kept.iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    np.testing.assert_array_equal(logits(tmp_path, "int8"), first)
    weights["model.layers.0.mlp.down_proj.weight"] *= -1
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    exact = logits(tmp_path)
    assert abs(logits(tmp_path, "int8") - exact).mean() < 0.03 * abs(exact).mean()
    assert len(list(kept.iterdir())) == 1


def test_four_bits_leave_eight_to_the_tokens(checkpoint, tmp_path, kept):
    checkpoint(num_hidden_layers=1)
    kept.parent.write_text("a file is in the way")
    with pytest.warns(UserWarning, match="cannot be kept"):
        decoder = LanguageModel(tmp_path, quantise="int4")._programs.decoder
    bits = [x.bits for x in decoder.modules() if isinstance(x, nn.BlockMatrix)]
    assert sorted(bits) == [4] * 7 + [8] * 2
    with pytest.raises(tw.InputError, match="'int8', 'int4' or None, not 'q4'"):
        LanguageModel(tmp_path, quantise="q4")
