"""Usual chess networks, each as a training step in tensorweld, hand-fused C and PyTorch.

`threats`, with 77 million weights, is run only when it is named, and has no hand-fused C.
"""

from __future__ import annotations

import ctypes
import platform
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import tensorweld as tw
from tensorweld import chess, nn

Arrays = dict[str, np.ndarray]
Step = Callable[[], float]

BATCH, LIMIT = 16_384, 1.98
LAYERS = {
    "small": {"l0": (768, 128), "l1": (256, 1)},
    "wide": {"l0": (768, 1024), "l1": (2048, 8)},
    "deep": {"l0": (7680, 1024), "l1": (1024, 128), "l2": (16, 256), "l3": (32, 8)},
}
KING_BUCKETS = np.array([0, 1, 2, 3, 4, 4, 5, 5] + [6] * 4 + [7] * 4 + [8] * 8 + [9] * 8)
THREAT_BUCKETS = [*range(8), *[8, 9, 10, 11] * 2, *[12, 12, 13, 13] * 2, *[14, 14, 15, 15] * 2]
# For each table of `threats`: what its inputs' names end in, its rows, and its slots.
THREAT_TABLES = {"l0w": ("", 11_264, 32), "l0w2": ("_threats", 64_368, 128)}


def batch(net: str, path: Path | None = None, size: int = BATCH) -> Arrays:
    """The first positions of a bulletformat file, or random ones of the demo's sample."""
    if path:
        records = np.resize(np.fromfile(path, chess.RECORD, count=size), size)
    else:
        records = np.random.default_rng(0).choice(chess.load_sample().training, size)
    raw = records.view(np.uint8).reshape(size, 32)
    occupied = np.unpackbits(raw[:, :8], axis=1, bitorder="little")
    count = occupied.sum(1, dtype=np.int32)
    square = np.argsort(occupied == 0, axis=1, kind="stable")[:, :32].astype(np.int32)
    piece = np.stack([raw[:, 8:24] & 15, raw[:, 8:24] >> 4], -1).reshape(size, 32).astype(np.int32)
    theirs, kind = piece >> 3, piece & 7
    sides = {
        "stm": (384 * theirs + 64 * kind + square, raw[:, 27:28]),
        "ntm": (384 * (1 - theirs) + 64 * kind + (square ^ 56), raw[:, 28:29]),
    }
    inputs: Arrays = {} if net == "small" else {"bucket": (count - 2) // 4}
    for name, (feature, king) in sides.items():
        if net == "deep":
            rank, file = np.divmod(king, 8)
            bucket = KING_BUCKETS[4 * rank + np.minimum(file, 7 - file)]
            feature = 768 * bucket + (feature ^ (7 * (file > 3)))
        inputs[name] = np.where(np.arange(32) < count[:, None], feature, -1).astype(np.int32)
    if net == "threats":
        inputs |= threat_inputs(records)
    score = raw[:, 24:26].copy().view("<i2")
    target = 0.1 * raw[:, 26:27] + 0.8 / (1 + np.exp(-score / 400))
    return inputs | {"target": target.astype(np.float32)}


def threat_inputs(records: np.ndarray) -> Arrays:
    squares = chess.king_buckets(THREAT_BUCKETS, mirrored=True, merged_kings=True)
    sets, inputs = (squares, chess.pawn_pairs() + chess.threats()), {}
    for features, (ending, _, slots) in zip(sets, THREAT_TABLES.values(), strict=True):
        for side, ids in zip(("stm", "ntm"), chess.active_features(features, records), strict=True):
            padding = (0, 0), (0, slots - ids.shape[1])
            inputs[side + ending] = np.pad(ids, padding, constant_values=-1)
    return inputs


def threat_graph(hidden: int = 1024, **options: Any) -> tw.Graph:
    """The network of `tensorweld train --net threats`, without its factoriser."""
    b, sums = tw.GraphBuilder(seed=0), {"stm": [], "ntm": []}
    for name, (ending, size, slots) in THREAT_TABLES.items():
        table = b.weights(name, (size, hidden), tw.init.Normal(0, 1 / 8))
        for side, parts in sums.items():
            parts.append(b.sparse_input(side + ending, size=size, nnz=slots) @ table)
    bias, bucket = b.weights("l0b", hidden), b.dense_input("bucket", (), dtype=tw.int32)

    def layer(name: str, x: tw.Tensor, width: int) -> tw.Tensor:
        return nn.select(b.affine(name, x.shape[-1], 8 * width)(x), bucket, buckets=8)

    halves = [nn.pairwise_mul(nn.crelu(first + second + bias)) for first, second in sums.values()]
    z = layer("l1", tw.concat(halves, axis=-1), 32)
    both = nn.crelu(tw.concat([z, z * z], axis=-1))
    x = layer("l3", nn.crelu(layer("l2", both, 64)) + both, 1)
    return b.build((nn.sigmoid(x) - b.dense_input("target", (1,))) ** 2, **options)


def graph(net: str, **options: Any) -> tw.Graph:
    if net == "threats":
        return threat_graph(**options)
    b = tw.GraphBuilder(seed=0)
    layers = {
        name: b.affine(name, *shape, effective_inputs=32 if shape[0] == 7680 else None)
        for name, shape in LAYERS[net].items()
    }
    l0 = layers["l0"]
    sides = [b.sparse_input(name, size=l0.weights.shape[0], nnz=32) for name in ("stm", "ntm")]
    if net == "deep":
        table = l0.weights + tw.tile(b.weights("l0f", (768, 1024)), (10, 1))
        halves = [nn.pairwise_mul(nn.crelu(side @ table + l0.bias)) for side in sides]
    else:
        halves = [nn.screlu(l0(side)) for side in sides]
    bucket = None if net == "small" else b.dense_input("bucket", (), dtype=tw.int32)
    x = tw.concat(halves, axis=-1)
    for depth, name in enumerate(list(layers)[1:]):
        x = layers[name](nn.screlu(x) if depth else x)
        x = x if bucket is None else nn.select(x, bucket, buckets=8)
    return b.build((nn.sigmoid(x) - b.dense_input("target", (1,))) ** 2, **options)


def trainer(net: str, **options: Any) -> tw.Trainer:
    """With bullet's AdamW, which the two peers below spell out."""
    optimiser = tw.optim.AdamW(bias_correction=False, weight_limits=(-LIMIT, LIMIT))
    return tw.Trainer(graph(net, **options), optimiser)


def fused_step(net: str, weights: Arrays, inputs: Arrays) -> Step:
    """Builds fused.c with the system's C compiler."""
    flags = "-O3 -march=native -ffp-contract=fast -fno-math-errno -fno-trapping-math -fopenmp"
    flags += " -fassociative-math -fno-signed-zeros -ffinite-math-only -shared -fPIC -DTILE=256"
    flags += f" -DSLAB_COLUMNS=64 -DNET={list(LAYERS).index(net)}"
    flags += " -mprefer-vector-width=512" * (platform.machine() == "x86_64")
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("fused.c"), f"{folder}/fused.so"
        subprocess.run(["cc", *flags.split(), source, "-o", library, "-lm"], check=True)
        step = ctypes.CDLL(library).step
    step.restype = ctypes.c_float
    parts = [weights[name] for name in ("l0w", "l0f", "l0b") if name in weights]
    for name in list(LAYERS[net])[1:]:
        parts += [weights[name + "w"].T, weights[name + "b"]]
    parts.append(np.zeros(8 * (512 + 32 + 32 + 1), np.float32))  # the layers that only deep has
    arrays = [
        np.concatenate([part.ravel() for part in parts]),
        np.stack([inputs["stm"], inputs["ntm"]], 1),
        inputs.get("bucket", np.zeros(1, np.int32)),
        inputs["target"],
    ]
    return lambda: step(*(ctypes.c_void_p(x.ctypes.data) for x in arrays), len(arrays[-1]))


def torch_step(
    net: str, weights: Arrays, inputs: Arrays, compiled: bool, device: str = "cpu"
) -> Step:
    import torch

    p = {
        name: torch.tensor(value, device=device, requires_grad=True)
        for name, value in weights.items()
    }
    x = {name: torch.tensor(value, device=device) for name, value in inputs.items()}
    lists = [x["stm"], x["ntm"]]
    if net == "threats":  # one call for both sides makes one gradient of each large table
        lists = [torch.cat(lists), torch.cat([x["stm_threats"], x["ntm_threats"]])]
    bags = []
    for ids in lists:  # ragged lists are embedding_bag's fastest form
        counts = (ids >= 0).sum(1)
        bags.append((ids[ids >= 0].long(), counts.cumsum(0) - counts))

    def chosen(name: str, h: Any) -> Any:
        every = torch.addmm(p[name + "b"], h, p[name + "w"]).view(len(h), 8, -1)
        return every[torch.arange(len(h), device=device), x["bucket"].long()]

    def threat_loss() -> Any:
        first, second = (
            torch.nn.functional.embedding_bag(ids, p[name], at, mode="sum")
            for name, (ids, at) in zip(THREAT_TABLES, bags, strict=True)
        )
        left, right = (first + second + p["l0b"]).clip(0, 1).chunk(2, dim=1)
        z = chosen("l1", torch.cat((left * right).chunk(2), 1))
        both = torch.cat([z, z * z], 1).clip(0, 1)
        h = chosen("l3", chosen("l2", both).clip(0, 1) + both)
        return ((h.sigmoid() - x["target"]) ** 2).mean()

    def loss_of() -> Any:
        table = p["l0w"] + p["l0f"].tile((10, 1)) if net == "deep" else p["l0w"]
        sums = [torch.nn.functional.embedding_bag(i, table, at, mode="sum") for i, at in bags]
        sides = [(side + p["l0b"]).clip(0, 1) for side in sums]
        h = torch.cat([s[:, :512] * s[:, 512:] if net == "deep" else s * s for s in sides], 1)
        for depth, name in enumerate(list(LAYERS[net])[1:]):
            h = (h.clip(0, 1) ** 2 if depth else h) @ p[name + "w"] + p[name + "b"]
            if net != "small":
                h = h.view(len(h), 8, -1)[torch.arange(len(h), device=device), x["bucket"].long()]
        return ((h.sigmoid() - x["target"]) ** 2).mean()

    forward = threat_loss if net == "threats" else loss_of
    forward = torch.compile(forward) if compiled else forward
    moments = [(torch.zeros_like(value), torch.zeros_like(value)) for value in p.values()]

    def step() -> float:
        loss = forward()
        gradients = torch.autograd.grad(loss, list(p.values()))
        with torch.no_grad():
            for value, gradient, (m, v) in zip(p.values(), gradients, moments, strict=True):
                m.lerp_(gradient, 0.1)
                v.mul_(0.999).addcmul_(gradient, gradient, value=0.001)
                value.mul_(1 - 1e-5).addcdiv_(m, v.sqrt().add_(1e-8), value=-1e-3)
                value.clamp_(-LIMIT, LIMIT)
        return float(loss.detach())

    return step
