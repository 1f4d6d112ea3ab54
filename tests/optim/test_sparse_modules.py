"""Sparse updates through `optim.step`, for modules and other trees."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensorweld as tw
from tensorweld import nn, optim

ROWS, WIDTH = 30, 5
TABLE = np.random.default_rng(0).standard_normal((ROWS, WIDTH), np.float32)
BATCHES = [np.random.default_rng(n).integers(0, ROWS - 4, (n, 3)) for n in (4, 1, 20, 4, 2)]


def loss(table, ids):
    return (tw.tanh(nn.embedding(ids, table).sum(1)) * table[ids[:, 0]]).mean()


def trained(optimiser, transform=tw.jit, loss=loss):
    step = transform(lambda table, state, ids: optim.step(optimiser, loss, table, state, ids))
    table, state = tw.asarray(TABLE), optim.init(optimiser, TABLE)
    for ids in BATCHES:
        _, table, state = step(table, state, ids)
    return np.asarray(table)


WAYS = {
    "lazy": lambda step: step,
    "compiled": tw.jit(donate_argnums=(0, 1), dynamic_axes={"ids": {0: "batch"}}),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["SparseAdam", "SGD"])
def test_they_follow_torchs_sparse_optimisers(name, way):
    torch = pytest.importorskip("torch", reason="torch is the oracle")
    peer = torch.nn.Embedding.from_pretrained(torch.tensor(TABLE), freeze=False, sparse=True)
    # SparseAdam adds eps before the bias correction, so it is made too small to count.
    settings = {"lr": 0.1, "eps": 1e-12} if name == "SparseAdam" else {"lr": 0.1}
    theirs = getattr(torch.optim, name)(peer.parameters(), **settings)
    for ids in map(torch.tensor, BATCHES):
        theirs.zero_grad()
        (peer(ids).sum(1).tanh() * peer(ids[:, 0])).mean().backward()
        theirs.step()
    got = trained(getattr(optim, name.removeprefix("Sparse"))(**settings, sparse=True), WAYS[way])
    assert_allclose(got, peer.weight.detach(), atol=2e-5)


def test_they_agree_with_the_trainers_and_spare_other_rows():
    optimiser = optim.AdamW(0.1, eps=1e-3, weight_decay=0.5, clip_norm=0.1, sparse=True)
    b = tw.GraphBuilder()
    graph = b.build(loss(b.weights("table", TABLE.shape), b.dense_input("ids", 3, tw.int64)))
    graph.set_weights({"table": TABLE})
    trainer = tw.Trainer(graph, optimiser)
    for ids in BATCHES:
        trainer.step({"ids": ids})
    got = trained(optimiser)
    assert_allclose(got, graph.get_weights()["table"], atol=1e-6)
    assert set(np.flatnonzero((got != TABLE).any(1))) == {n for ids in BATCHES for n in ids.flat}


def test_a_donated_table_is_never_visited_whole():
    optimiser = optim.AdamW(sparse=True)
    model = nn.Sequential(nn.Embedding(20_000, 64, init=tw.init.Zeros()), nn.Linear(64, 1))

    @tw.jit(donate_argnums=(0, 1))
    def step(model, state, ids):
        return optim.step(optimiser, lambda model: model(ids).mean(), model, state)

    plan = step.plan(model, optim.init(optimiser, model), BATCHES[0])
    assert plan.scratch_bytes + plan.workspace_bytes < model[0].weight.size
    assert not [k for k in plan.kernels if k.operations > 20_000 * 8]
    assert sum(k.traffic for k in plan.kernels if k.name == "copy") <= 8  # the count of steps


def test_a_table_that_is_also_used_whole_is_updated_whole_or_refused():
    def penalised(weights, ids):
        return loss(weights["table"], ids) + (weights["table"] ** 2).sum()

    def step(optimiser):
        weights = {"table": TABLE}
        state = optim.init(optimiser, weights)
        return optim.step(optimiser, penalised, weights, state, BATCHES[0])[1]["table"]

    assert (step(optim.Adam(sparse=True)) != TABLE).all()
    with pytest.raises(tw.GraphError, match="'table' cannot have sparse updates"):
        step(optim.Adam(per_tensor={"table": {"sparse": True}}))


def test_a_shared_step_without_ranks_is_the_compiled_step():
    optimiser = optim.Adam(0.1, sparse=True)
    step = tw.SharedStep(optimiser, loss)
    got = trained(optimiser, lambda _: lambda *xs: step(*xs, samples=len(xs[-1])))
    assert_allclose(got, trained(optimiser), atol=1e-6)
    with pytest.raises(tw.TraceError, match="outside jit"):
        trained(optimiser, lambda _: tw.jit(lambda *xs: step(*xs, samples=1)))


@pytest.mark.parametrize("slots", [1, 80])
def test_scratch_follows_the_entries_or_the_rows_whichever_are_fewer(slots):
    rows, width, size = 4096, 128, 256
    b = tw.GraphBuilder()
    hidden = b.affine("table", rows, width)(b.sparse_input("ids", size=rows, nnz=slots))
    graph = b.build(b.affine("out", width, 1)(nn.relu(hidden)) ** 2, threads=1)
    plan = tw.Trainer(graph, optim.AdamW(sparse=True)).plan(size)
    touched = 4 * width * min(rows, size * slots)
    assert plan.scratch_bytes + plan.workspace_bytes < 2.5 * touched + 2**20
