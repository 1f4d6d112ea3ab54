"""Random networks: cpu against reference, and both against plain NumPy and its differences."""

import numpy as np
import pytest

import tensorweld as tw
from tensorweld import nn

ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "crelu": lambda x: np.clip(x, 0, 1),
    "screlu": lambda x: np.clip(x, 0, 1) ** 2,
    "sqrrelu": lambda x: np.maximum(x, 0) ** 2,
    "sigmoid": lambda x: 0.5 + 0.5 * np.tanh(x / 2),
}
WIDTHS = [1, 2, 3, 6, 7, 8, 10, 17, 24, 33, 66, 130]


class Network:
    """One random design, written twice: with the builder, and in float64 NumPy on dense inputs."""

    def __init__(self, seed):
        random = self.random = np.random.default_rng(seed)

        def choose(options):
            return list(options)[random.integers(len(options))]

        self.tables = [
            (int(random.integers(1, 15)), choose([1, 1, 3]), choose(WIDTHS))
            for _ in range(random.integers(1, 3))
        ]
        self.sparse = [
            (choose(range(len(self.tables))), choose([1, 3, 5, 32]), choose([False, True]))
            for _ in range(random.integers(1, 4))
        ]
        self.first = choose(ACTIVATIONS)
        self.pairwise, self.dense = choose([False, True]), choose([0, 0, 5])
        self.layers = [
            (choose(WIDTHS[:8]), choose([1, 1, 3]), choose(ACTIVATIONS))
            for _ in range(random.integers(0, 3))
        ]
        self.classes, self.reduce = choose([1, 1, 3]), choose(["mean", "sum"])

    def build(self, **options):
        b = tw.GraphBuilder(seed=1)
        tables = []
        for n, (block, blocks, width) in enumerate(self.tables):
            layer = b.affine(f"t{n}", block * blocks, width, effective_inputs=16)
            shared = b.weights(f"f{n}", (block, width), tw.init.Uniform(-0.1, 0.1))
            table = layer.weights + tw.tile(shared, (blocks, 1)) if blocks > 1 else layer.weights
            tables.append((table, layer.bias))
        parts = [b.dense_input("dense", (self.dense,))] if self.dense else []
        for n, (which, nnz, values) in enumerate(self.sparse):
            table, bias = tables[which]
            x = b.sparse_input(f"s{n}", size=table.shape[0], nnz=nnz, values=values) @ table + bias
            x = getattr(nn, self.first)(x)
            parts.append(nn.pairwise_mul(x) if self.pairwise and x.shape[1] % 2 == 0 else x)
        x, bucket = tw.concat(parts, axis=1), b.dense_input("bucket", (), tw.int32)
        for n, (width, buckets, activation) in enumerate(self.layers):
            x = b.affine(f"h{n}", x.shape[1], width * buckets)(x)
            x = getattr(nn, activation)(nn.select(x, bucket, buckets) if buckets > 1 else x)
        out = b.affine("out", x.shape[1], self.classes)(x)
        target = b.dense_input("target", (self.classes,))
        if self.classes > 1:
            loss = nn.softmax_cross_entropy(out, target)
        else:
            loss = (nn.sigmoid(out) - target) ** 2
        graph = b.build(loss, {"out": out}, reduce=self.reduce, **options)
        random = np.random.default_rng(0)  # zero biases would put empty samples on the kinks
        shapes = {name: shape for name, shape in graph.weight_shapes.items() if name[-1] == "b"}
        graph.set_weights({name: random.normal(0.1, 0.2, shape) for name, shape in shapes.items()})
        return graph

    def batch(self, size):
        random = self.random
        batch = {
            "bucket": random.integers(0, 3, size),
            "target": random.random((size, self.classes)),
        }
        if self.dense:
            batch["dense"] = random.normal(size=(size, self.dense))
        for n, (which, nnz, values) in enumerate(self.sparse):
            ids = random.integers(0, self.tables[which][0] * self.tables[which][1], (size, nnz))
            batch[f"s{n}"] = np.where(random.random(ids.shape) < 0.4, -1, ids)
            if values:
                batch[f"s{n}_values"] = np.where(
                    batch[f"s{n}"] < 0, np.nan, random.random(ids.shape)
                )
        return batch

    def in_numpy(self, w, batch):
        parts = [batch["dense"]] if self.dense else []
        for n, (which, _, _) in enumerate(self.sparse):
            table, blocks = w[f"t{which}w"], self.tables[which][1]
            table = table + np.tile(w[f"f{which}"], (blocks, 1)) * (blocks > 1)
            ids = batch[f"s{n}"]
            values = np.nan_to_num(batch.get(f"s{n}_values", np.ones(ids.shape)))
            dense = ((ids[..., None] == np.arange(len(table))) * values[..., None]).sum(1)
            x = ACTIVATIONS[self.first](dense @ table + w[f"t{which}b"])
            paired = self.pairwise and x.shape[1] % 2 == 0
            parts.append(np.multiply(*np.split(x, 2, axis=1)) if paired else x)
        x = np.concatenate(parts, axis=1)
        for n, (width, buckets, activation) in enumerate(self.layers):
            x = (x @ w[f"h{n}w"] + w[f"h{n}b"]).reshape(len(x), buckets, width)
            x = ACTIVATIONS[activation](x[np.arange(len(x)), batch["bucket"] % buckets])
        out = x @ w["outw"] + w["outb"]
        if self.classes > 1:
            losses = batch["target"] * (np.logaddexp.reduce(out, axis=1, keepdims=True) - out)
        else:
            losses = (ACTIVATIONS["sigmoid"](out) - batch["target"]) ** 2
        return out, losses.sum() / (len(out) if self.reduce == "mean" else 1)


def assert_close(found, expected, name=""):
    scale = np.abs(expected).max() + 1e-6
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=3e-5 * scale, err_msg=name)


@pytest.mark.parametrize("seed", range(40))
def test_reference_equals_numpy_and_its_finite_differences(seed):
    network = Network(seed)
    graph, batch = network.build(device="reference"), network.batch(9)
    weights = {name: w.astype(np.float64) for name, w in graph.get_weights().items()}
    out, loss = network.in_numpy(weights, batch)
    assert_close(graph.forward(batch)["out"], out)
    assert_close(graph.loss(batch), loss)
    for name, gradient in graph.gradients(batch).items():
        nudge = 1e-7 * network.random.normal(size=gradient.shape)
        above, below = (
            network.in_numpy(weights | {name: weights[name] + sign * nudge}, batch)[1]
            for sign in (1, -1)
        )
        terms = gradient * nudge
        assert abs(terms.sum() - (above - below) / 2) <= 1e-4 * np.abs(terms).sum() + 1e-12, name


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.thorough(every=5)
def test_cpu_equals_reference_at_every_batch_size(seed):
    network = Network(seed)
    cpu, reference = network.build(threads=1 + seed % 3), network.build(device="reference")
    for size in (1, 7, 300, 1031):
        batch = network.batch(size)
        assert_close(cpu.forward(batch)["out"], reference.forward(batch)["out"])
        found = cpu.gradients(batch)
        for name, expected in reference.gradients(batch).items():
            assert_close(found[name], expected, name)


@pytest.mark.parametrize("seed", range(12, 20))
@pytest.mark.thorough(every=4)
def test_cpu_trains_as_reference_does(seed):
    network = Network(seed)
    # A large eps keeps Adam from magnifying the rounding in gradients that are nearly zero.
    optimiser = tw.optim.AdamW(lr=0.01, eps=1e-2)
    cpu, reference = (tw.Trainer(network.build(device=d), optimiser) for d in ("cpu", "reference"))
    for size in (513, 5, 64):
        batch = network.batch(size)
        assert_close(cpu.step(batch), reference.step(batch))
    found = cpu.graph.get_weights()
    for name, expected in reference.graph.get_weights().items():
        assert_close(found[name], expected, name)
