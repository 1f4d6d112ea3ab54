"""Steps that update only the rows of a batch, against PyTorch's sparse gradients and optimisers.

    python benchmarks/sparse_updates.py [rows recommender] [--profile]

Every step gets a batch of new rows, so that it finds few of them in a cache. Both sides start from
the same weights, and their first losses must agree before they are timed.
"""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from timing import interleaved, machine, ratio
from torch.nn import functional

import tensorweld as tw
from tensorweld import nn, optim

RATE, BATCHES = 1e-3, 64
# SparseAdam adds eps before the bias correction, so it is made too small to count.
OPTIMISERS = {
    "SGD": (optim.SGD, torch.optim.SGD, {}),
    "Adam": (optim.Adam, torch.optim.SparseAdam, {"eps": 1e-12}),
    "Adagrad": (optim.Adagrad, torch.optim.Adagrad, {}),
}
FIELDS = {"user": 1, "item": 1, "tags": 8, "history": 30}  # each has a table, and so many slots
random = np.random.default_rng(0)


def compare(title: str, steps: dict[str, Callable[[int], float]]) -> None:
    """Each step takes the number of a batch, and gives its loss."""
    losses = {name: [step(n) for n in range(4)] for name, step in steps.items()}
    np.testing.assert_allclose(losses["ours"], losses["torch"], rtol=1e-3, err_msg=title)

    def cycling(step: Callable[[int], float]) -> Callable[[], float]:
        numbers = itertools.cycle(range(BATCHES))
        for _ in range(BATCHES):  # the optimiser's pages are mapped on their first use
            step(next(numbers))
        return lambda: step(next(numbers))

    samples = interleaved({name: cycling(x) for name, x in steps.items()}, seconds=0.2, pause=0.05)
    times = f"{np.median(samples['ours']) * 1e3:7.2f} ms a step"
    print(f"{title:24}{times}   {ratio(samples['torch'], samples['ours']):.2f}× torch", flush=True)


def torch_stepper(loss: Callable[[int], Any], optimisers: Sequence[Any]) -> Callable[[int], float]:
    def step(number: int) -> float:
        for optimiser in optimisers:
            optimiser.zero_grad()
        value = loss(number)
        value.backward()
        for optimiser in optimisers:
            optimiser.step()
        return float(value.detach())

    return step


def rows(kind: str, profile: bool, size: int = 4_000_000, width: int = 64) -> None:
    """A module under `jit`, on 2,048 rows of a table of 4 million."""
    own, peer, settings = OPTIMISERS[kind]
    start, ids = random.random((size, width), np.float32), random.integers(0, size, (BATCHES, 2048))
    optimiser, model = own(RATE, **settings, sparse=True), nn.Embedding(1, width)
    model.weight = tw.asarray(start)
    held = [model, optim.init(optimiser, model)]

    @tw.jit(donate_argnums=(0, 1))
    def update(model: nn.Embedding, state: optim.State, ids: tw.Tensor) -> Any:
        return optim.step(optimiser, lambda model: (model(ids) ** 2).sum(), model, state)

    def ours(number: int) -> float:
        loss, *held[:] = update(*held, ids[number])
        return float(loss)

    table = torch.nn.Embedding.from_pretrained(torch.from_numpy(start), False, sparse=True)
    theirs = torch_stepper(
        lambda number: (table(torch.from_numpy(ids[number])) ** 2).sum(),
        [peer(table.parameters(), RATE, **settings)],
    )
    compare(f"2,048 rows, {kind}", {"ours": ours, "torch": theirs})
    if profile:
        update.plan(*held, ids[0]).profile()


def skewed(size: int, samples: int, slots: int) -> np.ndarray:
    """Ids by Zipf's law, for every batch. Between a quarter of the slots and all are used."""
    shape = BATCHES, samples, slots
    ranks = np.exp(random.uniform(0, np.log(size), shape)).astype(int) - 1
    used = np.arange(slots) < random.integers(max(slots // 4, 1), slots + 1, (*shape[:2], 1))
    return np.where(used, random.permutation(size)[ranks], -1).astype(np.int32)


def recommender(kind: str, profile: bool, size: int = 1_000_000, samples: int = 4096) -> None:
    """Four tables of a million rows of 64, summed by field, and a small network on top."""
    own, peer, settings = OPTIMISERS[kind]
    b, inputs = tw.GraphBuilder(seed=0), {}
    parts = []
    for name, slots in FIELDS.items():
        table = b.weights(f"{name}_table", (size, 64), tw.init.Normal(0, 0.1))
        parts.append(b.sparse_input(name, size=size, nnz=slots) @ table)
        inputs[name] = skewed(size, samples, slots)
    hidden = nn.relu(b.affine("a", 64 * len(parts), 64)(tw.concat(parts, axis=-1)))
    logit = b.affine("b", 64, 1)(hidden)
    loss = tw.logaddexp(logit, tw.zeros_like(logit)) - logit * b.dense_input("clicked", (1,))
    inputs["clicked"] = (random.random((BATCHES, samples, 1)) < 0.2).astype(np.float32)
    trainer = tw.Trainer(b.build(loss), own(RATE, **settings, sparse=True))
    batches = [{name: x[n] for name, x in inputs.items()} for n in range(BATCHES)]

    p = {
        name: torch.from_numpy(x).requires_grad_()
        for name, x in trainer.graph.get_weights().items()
    }
    bags = [[_bag(batch[name]) for name in FIELDS] for batch in batches]
    tables = [p.pop(f"{name}_table") for name in FIELDS]

    def torch_loss(number: int) -> Any:
        sums = [
            functional.embedding_bag(ids, table, starts, mode="sum", sparse=True)
            for table, (ids, starts) in zip(tables, bags[number], strict=True)
        ]
        hidden = torch.addmm(p["ab"], torch.cat(sums, 1), p["aw"]).relu()
        clicked = torch.from_numpy(batches[number]["clicked"])
        return functional.binary_cross_entropy_with_logits(hidden @ p["bw"] + p["bb"], clicked)

    dense = getattr(torch.optim, kind)(p.values(), RATE, **settings)
    theirs = torch_stepper(torch_loss, [peer(tables, RATE, **settings), dense])
    compare(f"recommender, {kind}", {"ours": lambda n: trainer.step(batches[n]), "torch": theirs})
    if profile:
        trainer.plan(batches[0]).profile()


def _bag(ids: np.ndarray) -> tuple[Any, Any]:
    """Ragged lists are embedding_bag's fastest form, and making them is not timed."""
    used = torch.from_numpy(ids >= 0)
    return torch.from_numpy(ids)[used].long(), used.sum(1).cumsum(0) - used.sum(1)


if __name__ == "__main__":
    cases = {x.__name__: x for x in (rows, recommender)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases))
    parser.add_argument("--optimisers", nargs="+", default=list(OPTIMISERS))
    parser.add_argument("--profile", action="store_true", help="also time each kernel")
    options = parser.parse_args()
    print(machine())
    for case, kind in itertools.product(options.cases, options.optimisers):
        cases[case](kind, options.profile)
