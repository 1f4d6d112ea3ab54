"""The mode that updates only the rows that a batch names."""

import numpy as np
import pytest

import tensorweld as tw
from tensorweld import optim

ROWS = 41


def network(device, row, penalty=False):
    b = tw.GraphBuilder()
    table = b.weights("table", (ROWS, *row), tw.init.Normal())
    plain, valued = b.sparse_input("a", ROWS, 3), b.sparse_input("b", ROWS, 2, values=True)
    loss = (tw.tanh(plain @ table + b.weights("bias", row)) * (valued @ table) - 0.5) ** 2
    return b.build(loss + tw.sum(table * table) if penalty else loss, device=device)


def batch(random, size):
    ids = {name: random.integers(-1, ROWS - 5, (size, n)) for name, n in [("a", 3), ("b", 2)]}
    return ids | {"b_values": random.normal(size=(size, 2))}


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("row", [(), (5,), (72,)])
def test_named_rows_follow_adamw_and_the_others_keep_their_bits(device, row):
    graph, oracle = network(device, row), network("reference", row)
    trainer = tw.Trainer(graph, optim.AdamW(0.05, eps=1e-3, weight_decay=0.1, sparse=True))
    start, random = graph.get_weights(), np.random.default_rng(0)
    state = {name: np.stack([w, 0 * w, 0 * w]).astype(float) for name, w in start.items()}
    for t, size in enumerate([4, 1, 700, 3, 9, 2], 1):
        given = batch(random, size)
        oracle.set_weights({name: values[0] for name, values in state.items()})
        named = np.setdiff1d(np.append(given["a"], given["b"]), [-1])
        for name, g in oracle.gradients(given).items():
            w, m, v = state[name]
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            move = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-3)
            rows = np.s_[:, named] if name == "table" else ...
            state[name][rows] = np.stack([w * (1 - 0.005) - 0.05 * move, m, v])[rows]
        trainer.step(given)
    parts = graph.get_weights(), *trainer.get_state().values()
    for name, expected in state.items():
        np.testing.assert_allclose([part[name] for part in parts], expected, rtol=1e-3, atol=1e-5)
    np.testing.assert_array_equal(parts[0]["table"][-5:], start["table"][-5:])


def test_a_refused_or_blank_batch_changes_no_row():
    trainer = tw.Trainer(network("cpu", (5,)), optim.AdamW(sparse=True))
    given = batch(np.random.default_rng(0), 6)
    trainer.step(given)
    before = trainer.graph.get_weights()["table"]
    with pytest.raises(tw.IndexRangeError):
        trainer.step(given | {"b": np.full((6, 2), ROWS, np.int32)})
    trainer.step(given | {"a": np.full((6, 3), -1), "b": np.full((6, 2), -1)})
    np.testing.assert_array_equal(trainer.graph.get_weights()["table"], before)


def test_a_table_that_is_also_used_whole_is_refused():
    optimiser = optim.AdamW(per_tensor={"table": {"sparse": True}})
    with pytest.raises(tw.GraphError, match="'table' cannot have sparse updates"):
        tw.Trainer(network("cpu", (5,), penalty=True), optimiser)
