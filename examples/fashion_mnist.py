"""Train an MLP or a CNN on Fashion-MNIST.

The data is four IDX files, gzipped or not: `apt install dataset-fashion-mnist`, or name a folder.
"""

import argparse
import gzip
import math
import sys
import time
import zlib
from pathlib import Path

import numpy as np

import tensorweld as tw
from tensorweld import nn, optim

BATCH = 128


def mlp() -> nn.Module:
    hidden = [nn.Linear(784, 256), nn.relu, nn.Linear(256, 128), nn.relu]
    return nn.Sequential(nn.flatten, *hidden, nn.Linear(128, 10))


def cnn() -> nn.Module:
    first = [nn.Conv2d(1, 32, 5, padding=2), nn.MaxPool2d(2), nn.relu]
    second = [nn.Conv2d(32, 64, 5, padding=2), nn.MaxPool2d(2), nn.relu]
    return nn.Sequential(*first, *second, nn.flatten, nn.Linear(64 * 7 * 7, 10))


NETWORKS = {"mlp": (mlp, 5), "cnn": (cnn, 3)}  # with their epochs


def read_idx(path: Path) -> np.ndarray:
    packed = path.with_name(f"{path.name}.gz")
    if not (path.exists() or packed.exists()):
        sys.exit(f"{packed} is missing; install dataset-fashion-mnist, or give --data FOLDER")
    try:
        data = path.read_bytes() if path.exists() else gzip.decompress(packed.read_bytes())
        shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
        return np.frombuffer(data, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        sys.exit(f"{path} is not a whole IDX file: {error}")


def read(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    images = read_idx(folder / f"{part}-images-idx3-ubyte")
    return images[:, None], read_idx(folder / f"{part}-labels-idx1-ubyte")


def logits(model, images):
    return model((images.astype(tw.float32) - 73) / 90)  # the training set's mean and deviation


def loss(model, images, labels):
    return nn.softmax_cross_entropy(logits(model, images), labels).mean()


@tw.jit
def correct(model, images, labels):
    return (logits(model, images).argmax(-1) == labels).sum()


def accuracy(model, images, labels) -> float:
    parts = [slice(start, start + 500) for start in range(0, len(images), 500)]
    return sum(int(correct(model, images[part], labels[part])) for part in parts) / len(images)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("network", choices=NETWORKS)
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--save", type=Path, help="a safetensors file for the weights")
    options = parser.parse_args()
    (images, labels), test = read(options.data, "train"), read(options.data, "t10k")
    build, epochs = NETWORKS[options.network]
    epochs, batches = options.epochs or epochs, len(images) // BATCH

    model, optimiser = build(), optim.AdamW(lr=2e-3)
    state, random = optim.init(optimiser, model), np.random.default_rng(0)

    @tw.jit(donate_argnames=("model", "state"))
    def train(model, state, images, labels):
        lr = optimiser.lr * (1 + tw.cos(math.pi * state.steps / (epochs * batches))) / 2
        return optim.step(optimiser, loss, model, state, images, labels, lr=lr)

    for epoch in range(1, epochs + 1):
        start, total = time.perf_counter(), 0.0
        for rows in random.permutation(len(images))[: batches * BATCH].reshape(batches, BATCH):
            value, model, state = train(model, state, images[rows], labels[rows])
            total += float(value)
        seconds = time.perf_counter() - start
        print(
            f"epoch {epoch}: loss {total / batches:.3f}, {seconds:.1f} s, "
            f"test accuracy {accuracy(model, *test):.2%}",
            flush=True,
        )
    if options.save:
        nn.save(model, options.save)


if __name__ == "__main__":
    main()
