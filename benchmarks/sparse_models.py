"""Three sparse networks that are nothing like the chess ones, against PyTorch.

    python benchmarks/sparse_models.py [clicks words ragged] [--profile]

Both sides start from the same weights and use dense AdamW, PyTorch's with `fused=True`. Their
first losses must agree before they are timed. Ids follow Zipf's law, as real ones roughly do.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from timing import interleaved, machine, ratio
from torch.nn import functional

import tensorweld as tw
from tensorweld import nn

BATCH = 8192
random = np.random.default_rng(0)


class Model(NamedTuple):
    graph: tw.Graph
    batch: dict[str, np.ndarray]
    torch_loss: Callable[[dict[str, Any], dict[str, Any]], Any]


def ids(size: int, nnz: int) -> np.ndarray:
    """Between a quarter of the slots and all of them are used."""
    ranks = np.exp(random.uniform(0, np.log(size), (BATCH, nnz))).astype(int) - 1
    used = np.arange(nnz) < random.integers(max(nnz // 4, 1), nnz + 1, (BATCH, 1))
    return np.where(used, random.permutation(size)[ranks], -1).astype(np.int32)


def bag(p: Any, x: Any, layer: str, name: str) -> Any:
    flat, starts, values = x[name]
    rows = functional.embedding_bag(
        flat, p[layer + "w"], starts, mode="sum", per_sample_weights=values
    )
    return rows + p[layer + "b"]


def dense(p: Any, layer: str, h: Any) -> Any:
    return torch.addmm(p[layer + "b"], h, p[layer + "w"])


def clicks(**options: Any) -> Model:
    """Click-through: five tables with weighted features, 13 dense ones, and a small MLP."""
    fields = {"user": (50_000, 4), "item": (20_000, 8), "tags": (5000, 20)}
    fields |= {"history": (20_000, 50), "place": (300, 2)}
    b, batch = tw.GraphBuilder(seed=0), {}
    parts = [b.dense_input("counts", (13,))]
    for name, (size, nnz) in fields.items():
        features = b.sparse_input(name, size=size, nnz=nnz, values=True)
        parts.append(b.affine(f"{name}_", size, 32, effective_inputs=8 * nnz)(features))
        batch[name] = ids(size, nnz)
        batch[f"{name}_values"] = random.random((BATCH, nnz), np.float32)
    h = nn.relu(b.affine("a", 13 + 5 * 32, 64)(tw.concat(parts, axis=-1)))
    logit = b.affine("c", 32, 1)(nn.relu(b.affine("b", 64, 32)(h)))
    loss = tw.logaddexp(logit, tw.zeros_like(logit)) - logit * b.dense_input("clicked", (1,))
    batch["counts"] = random.standard_normal((BATCH, 13), np.float32)
    batch["clicked"] = (random.random((BATCH, 1)) < 0.2).astype(np.float32)

    def torch_loss(p: Any, x: Any) -> Any:
        h = torch.cat([x["counts"], *(bag(p, x, f"{name}_", name) for name in fields)], 1)
        logit = dense(p, "c", dense(p, "b", dense(p, "a", h).relu()).relu())
        return functional.binary_cross_entropy_with_logits(logit, x["clicked"])

    return Model(b.build(loss, **options), batch, torch_loss)


def words(**options: Any) -> Model:
    """Bag of words: 100,000 features, up to 128 a document, 64 hidden units and 20 classes."""
    b = tw.GraphBuilder(seed=0)
    text = b.sparse_input("text", size=100_000, nnz=128)
    h = tw.tanh(b.affine("a", 100_000, 64, effective_inputs=512)(text))
    label = b.dense_input("label", (), dtype=tw.int64)
    loss = nn.softmax_cross_entropy(b.affine("b", 64, 20)(h), label)
    batch = {"text": ids(100_000, 128), "label": random.integers(0, 20, BATCH)}

    def torch_loss(p: Any, x: Any) -> Any:
        return functional.cross_entropy(dense(p, "b", bag(p, x, "a", "text").tanh()), x["label"])

    return Model(b.build(loss, **options), batch, torch_loss)


def ragged(**options: Any) -> Model:
    """Five output buckets, and no width that is a multiple of 8: 3001 → 333 → 21 → 3."""
    b = tw.GraphBuilder(seed=0)
    features = b.sparse_input("features", size=3001, nnz=45)
    bucket = b.dense_input("bucket", (), dtype=tw.int64)
    h = nn.sqrrelu(b.affine("a", 3001, 333, effective_inputs=450)(features))
    h = tw.tanh(nn.select(b.affine("b", 333, 5 * 21)(h), bucket, buckets=5))
    out = nn.select(b.affine("c", 21, 5 * 3)(h), bucket, buckets=5)
    loss = tw.mean((out - b.dense_input("target", (3,))) ** 2, axis=-1)
    batch = {"features": ids(3001, 45), "bucket": random.integers(0, 5, BATCH)}
    batch["target"] = random.standard_normal((BATCH, 3), np.float32)

    def torch_loss(p: Any, x: Any) -> Any:
        def pick(h: Any) -> Any:
            return h.view(BATCH, 5, -1)[torch.arange(BATCH), x["bucket"]]

        h = pick(dense(p, "b", bag(p, x, "a", "features").relu() ** 2)).tanh()
        return functional.mse_loss(pick(dense(p, "c", h)), x["target"])

    return Model(b.build(loss, **options), batch, torch_loss)


def torch_step(model: Model, compiled: bool) -> Callable[[], float]:
    p = {k: torch.tensor(v, requires_grad=True) for k, v in model.graph.get_weights().items()}
    x: dict[str, Any] = {name: torch.tensor(value) for name, value in model.batch.items()}
    for name in [name for name, value in x.items() if value.dtype == torch.int32]:
        used = x[name] >= 0  # ragged lists are embedding_bag's fastest form; making them is free
        values = x[f"{name}_values"][used] if f"{name}_values" in x else None
        x[name] = x[name][used].long(), used.sum(1).cumsum(0) - used.sum(1), values
    optimiser = torch.optim.AdamW(p.values(), fused=True)
    forward = torch.compile(model.torch_loss) if compiled else model.torch_loss

    def step() -> float:
        optimiser.zero_grad()
        loss = forward(p, x)
        loss.backward()
        optimiser.step()
        return float(loss.detach())

    return step


def compare(name: str, model: Model, profile: bool) -> None:
    peers = {"torch": torch_step(model, False), "torch.compile": torch_step(model, True)}
    trainer = tw.Trainer(model.graph)
    losses = [trainer.step(model.batch) for _ in range(5)]
    for peer, step in peers.items():
        np.testing.assert_allclose([step() for _ in losses], losses, rtol=1e-3, err_msg=peer)
    steps = peers | {"ours": lambda: trainer.step(model.batch)}
    samples = interleaved(steps, seconds=0.25, pause=0.05)
    ratios = (f"{ratio(samples[peer], samples['ours']):.2f}× {peer}" for peer in peers)
    print(f"{name:8}{np.median(samples['ours']) * 1e3:7.2f} ms a step", *ratios, sep="   ")
    if profile:
        trainer.plan(model.batch).profile()


MODELS = {"clicks": clicks, "words": words, "ragged": ragged}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--profile", action="store_true", help="also time each kernel")
    options = parser.parse_args()
    print(machine())
    for name in options.models:
        compare(name, MODELS[name](), options.profile)
