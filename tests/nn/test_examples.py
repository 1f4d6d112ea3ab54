"""The example scripts. Their accuracy on the real data takes minutes, so it is not tested here."""

import gzip
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from tensorweld import nn

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_linear_regression_finds_least_squares(monkeypatch, capsys):
    run(monkeypatch, "linear_regression.py")
    assert float(capsys.readouterr().out.split()[-1]) < 1e-4


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


@pytest.mark.parametrize("network", ["mlp", "cnn"])
@pytest.mark.thorough(but="mlp")
def test_fashion_mnist_learns_stripes(network, tmp_path, monkeypatch, capsys):
    labels = (np.arange(256) % 10).astype(np.uint8)
    images = np.random.default_rng(0).integers(0, 100, (256, 28, 28), np.uint8)
    images[np.arange(256), 2 * labels + 4] = 255
    for kind, array in {"images-idx3-ubyte": images, "labels-idx1-ubyte": labels}.items():
        (tmp_path / f"train-{kind}").write_bytes(idx(array))
        (tmp_path / f"t10k-{kind}.gz").write_bytes(gzip.compress(idx(array[:20])))
    options = ["--data", tmp_path, "--epochs", 5, "--save", tmp_path / "weights"]
    run(monkeypatch, "fashion_mnist.py", network, *options)
    assert float(capsys.readouterr().out.split()[-1].rstrip("%")) >= 80
    assert len(nn.load_tensors(tmp_path / "weights")) == 6


def test_fashion_mnist_says_what_is_missing(tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match="install dataset-fashion-mnist"):
        run(monkeypatch, "fashion_mnist.py", "mlp", "--data", tmp_path)
