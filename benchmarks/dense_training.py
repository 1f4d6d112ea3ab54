"""An AdamW step of an MLP and of a CNN, on 128 pictures of 28×28, against torch.

python benchmarks/dense_training.py [mlp] [cnn] [--peers eager compiled] [--profile]
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable

import numpy as np
from timing import interleaved, machine, report

import tensorweld as tw
from tensorweld import nn, optim

BATCH = 128


def mlp(nn, relu, flatten) -> list:
    return [flatten, nn.Linear(784, 256), relu, nn.Linear(256, 128), relu, nn.Linear(128, 10)]


def cnn(nn, relu, flatten) -> list:
    first = [nn.Conv2d(1, 32, 5, padding=2), relu, nn.MaxPool2d(2)]
    second = [nn.Conv2d(32, 64, 5, padding=2), relu, nn.MaxPool2d(2)]
    return [*first, *second, flatten, nn.Linear(64 * 7 * 7, 10)]


def our_step(model, images, labels, profile: bool, **options) -> Callable[[], float]:
    optimiser = optim.AdamW()

    def loss(model, images, labels):
        return nn.softmax_cross_entropy(model(images), labels).mean()

    @tw.jit(donate_argnums=(0, 1), **options)
    def train(model, state, images, labels):
        return optim.step(optimiser, loss, model, state, images, labels)

    state = optim.init(optimiser, model)
    if profile:
        train.plan(model, state, images[0], labels[0]).profile()

    def step(batch: int) -> float:
        nonlocal model, state
        value, model, state = train(model, state, images[batch], labels[batch])
        return float(value)

    return cycling(step, len(images))


def torch_step(layers, weights, images, labels, compiled: bool) -> Callable[[], float]:
    import torch

    model = torch.nn.Sequential(*layers(torch.nn, torch.nn.ReLU(), torch.nn.Flatten()))
    model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    images, labels = torch.tensor(images), torch.tensor(labels)

    def loss(images, labels):
        return torch.nn.functional.cross_entropy(model(images), labels)

    loss = torch.compile(loss) if compiled else loss

    def step(batch: int) -> float:
        optimiser.zero_grad()
        value = loss(images[batch], labels[batch])
        value.backward()
        optimiser.step()
        return value.item()

    return cycling(step, len(images))


def cycling(step: Callable[[int], float], batches: int) -> Callable[[], float]:
    """On one batch, a network would soon have no gradient left."""
    count = iter(range(2**62))
    return lambda: step(next(count) % batches)


def run(layers, peers: list[str], rounds: int, profile: bool) -> None:
    random = np.random.default_rng(0)
    images = random.random((64, BATCH, 1, 28, 28), np.float32)
    labels = random.integers(0, 10, images.shape[:2])
    model = nn.Sequential(*layers(nn, nn.relu, nn.flatten))
    named = nn.named_tensors(model).items()
    weights = {name.removeprefix("layers."): np.asarray(tensor) for name, tensor in named}
    steps = {"tensorweld": our_step(model, images, labels, profile)}
    for peer in peers:
        name = "torch.compile" if peer == "compiled" else "torch"
        steps[name] = torch_step(layers, weights, images, labels, peer == "compiled")
    losses = [[step() for _ in range(3)] for step in steps.values()]
    np.testing.assert_allclose(losses, [losses[0]] * len(losses), rtol=2e-3)
    samples = interleaved(steps, rounds, seconds=0.2, pause=0.02)
    if peers:
        report(layers.__name__, samples)
    else:
        print(f"{layers.__name__}: {statistics.median(samples['tensorweld']) * 1e3:.2f} ms")


def main() -> None:
    networks, peers = {"mlp": mlp, "cnn": cnn}, ["eager", "compiled"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("networks", nargs="*", help="mlp, cnn or both")
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers, help="may be none")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--profile", action="store_true", help="time each kernel too")
    options = parser.parse_args()
    print(machine())
    for name in options.networks or networks:
        run(networks[name], options.peers, options.rounds, options.profile)


if __name__ == "__main__":
    main()
