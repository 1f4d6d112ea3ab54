"""The back end of `torch.compile`, against eager torch and inductor.

python benchmarks/torch_compile.py [WORK ...] [--peers eager inductor]

A training step is the loss, its gradients and torch's fused AdamW.
"""

from __future__ import annotations

import argparse
import copy
import time
from collections.abc import Callable

import torch
import torch_networks as networks
from timing import interleaved, machine, report
from torch.nn.functional import cross_entropy, mse_loss


def bags():
    ids = torch.randint(768, (2, 16_384, 32))
    ids = ids.masked_fill(torch.arange(32) >= torch.randint(12, 33, (16_384, 1)), 768)
    return networks.Bags(768, 256), [*ids], mse_loss, torch.rand(16_384, 1)


def fields():
    offsets = torch.randint(8192 * 20, (4, 8192)).sort().values
    offsets[:, 0] = 0
    inputs = [torch.randint(10_000, (4, 8192 * 20)), offsets]
    return networks.Fields(4, 10_000, 64), inputs, mse_loss, torch.rand(8192, 1)


def resnet():
    labels = torch.randint(1000, (8,))
    return networks.resnet18(), [torch.randn(8, 3, 224, 224)], cross_entropy, labels


def transformer():
    def loss(logits, labels):
        return cross_entropy(logits.flatten(0, 1), labels.flatten())

    ids = torch.randint(2048, (8, 129))
    return networks.transformer(), [ids[:, :-1].clone()], loss, ids[:, 1:].clone()


def contender(name: str, training: bool, model, inputs, loss, target) -> Callable[[], float]:
    model = copy.deepcopy(model).train(training)
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def function(*inputs):
        return loss(model(*inputs), target)

    if name != "eager":
        options = {"strict": True} if name == "tensorweld" else None
        function = torch.compile(function, backend=name, options=options, dynamic=False)

    def step() -> float:
        with torch.set_grad_enabled(training):
            value = function(*inputs)
        if training:
            optimiser.zero_grad()
            value.backward()
            optimiser.step()
        return value.item()

    return step


def run(title: str, peers: list[str], rounds: int) -> None:
    torch.compiler.reset()
    torch.manual_seed(0)
    work, _, kind = title.partition("-")
    given = globals()[work]()
    steps = {name: contender(name, kind == "training", *given) for name in ("tensorweld", *peers)}
    losses, firsts = [], []
    for name, step in steps.items():
        start = time.perf_counter()
        losses.append([step()])
        firsts.append(f"{name} {time.perf_counter() - start:.1f} s")
        losses[-1] += [step(), step()]
    torch.testing.assert_close(losses, [losses[0]] * len(losses), rtol=2e-3, atol=0)
    report(title, interleaved(steps, rounds, seconds=0.4, pause=0.05))
    print(f"  first call: {', '.join(firsts)}")


def main() -> None:
    works = ["bags-training", "fields-training"]
    works += [
        f"{x}-{kind}" for x in ("resnet", "transformer") for kind in ("inference", "training")
    ]
    peers = ["eager", "inductor"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("works", nargs="*", help=", ".join(works))
    parser.add_argument("--peers", nargs="+", choices=peers, default=peers)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(machine())
    for title in options.works or works:
        run(title, options.peers, options.rounds)


if __name__ == "__main__":
    main()
