import copy
import pickle

import numpy as np
import pytest

import tensorweld as tw
from tensorweld import nn


def network(device="cpu", **options):
    b = tw.GraphBuilder(seed=3)
    hidden = nn.screlu(b.affine("l0", 11, 6)(b.sparse_input("ids", size=11, nnz=3)))
    out = nn.select(b.affine("l1", 6, 4)(hidden), b.dense_input("bucket", (), tw.int32), buckets=4)
    loss = (out - b.dense_input("target", (1,))) ** 2
    return b.build(loss, outputs={"out": out}, device=device, **options)


def batch(size=5):
    random = np.random.default_rng(size)
    return {
        "ids": random.integers(-1, 11, (size, 3), np.int32),
        "bucket": random.integers(0, 4, size, np.int32),
        "target": random.random((size, 1), np.float32),
    }


@pytest.fixture(scope="module", params=["cpu", "reference"])
def trainer(request):
    return tw.Trainer(network(request.param))


def with_last(name, value, dtype=np.int32):
    array = batch()[name].astype(dtype)
    array.flat[-1] = value
    return {name: array}


BAD_BATCHES = [
    (with_last("ids", 11), tw.IndexRangeError, "input 'ids': index 11 .* -1 to 10"),
    (with_last("ids", -2), tw.IndexRangeError, "input 'ids': index -2"),
    (with_last("ids", 2**32 + 1, np.int64), tw.IndexRangeError, "input 'ids': index 4294967297"),
    (with_last("ids", 2**64 - 1, np.uint64), tw.IndexRangeError, "input 'ids'"),
    (with_last("bucket", 4), tw.IndexRangeError, "input 'bucket': index 4 .* 0 to 3"),
    (with_last("bucket", -1), tw.IndexRangeError, "input 'bucket': index -1"),
    (with_last("bucket", 2**32, np.int64), tw.IndexRangeError, "input 'bucket'"),
    (with_last("ids", 1, np.float32), tw.DTypeError, "'ids' must hold integers .* not float32"),
    (with_last("target", 1, np.int32), tw.DTypeError, "'target' must hold floats"),
    ({"target": [["a"]] * 5}, tw.DTypeError, "'target' must hold floats"),
    ({"target": np.zeros(5)}, tw.ShapeError, r"'target' must have shape \(batch, 1\), not \(5,\)"),
    ({"bucket": 1}, tw.ShapeError, "'bucket' must have shape"),
    ({"ids": [[1, 2, 3], [1]]}, tw.ShapeError, "'ids' is not a rectangular array"),
    ({"target": np.zeros((4, 1))}, tw.ShapeError, "'bucket' has 5, 'target' has 4"),
    ({"targets": np.zeros((5, 1))}, tw.InputError, "unknown input 'targets'.* 'target'"),
    ({"target": None}, tw.InputError, r"lacks input 'target' \(f32\[batch, 1\]\)"),
    (batch(0), tw.ShapeError, "empty"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD_BATCHES)
def test_a_refused_batch_is_named_and_changes_nothing(trainer, change, error, message):
    trainer.step(batch())
    before = trainer.graph.get_weights(), trainer.get_state(), trainer.steps
    with pytest.raises(error, match=message):
        trainer.step({name: x for name, x in (batch() | change).items() if x is not None})
    np.testing.assert_equal(
        (trainer.graph.get_weights(), trainer.get_state(), trainer.steps), before
    )


def test_arrays_in_any_layout_give_the_same_loss(trainer):
    given, graph = batch(), trainer.graph
    unaligned = np.zeros(21, np.uint8)[1:].view(np.float32).reshape(5, 1)
    unaligned[...] = given["target"]
    for change in [
        {"ids": np.asfortranarray(given["ids"]), "target": unaligned},
        {"ids": given["ids"].astype(">i4"), "target": given["target"].astype(np.float64)},
        {"ids": given["ids"].tolist(), "bucket": np.repeat(given["bucket"], 2)[::2]},
    ]:
        assert graph.loss(given | change) == graph.loss(given)


def test_forward_needs_only_what_it_reads_and_results_stay_put(trainer):
    first = trainer.graph.forward({name: batch()[name] for name in ("ids", "bucket")})["out"]
    kept = first.copy()
    trainer.graph.forward(batch() | {"bucket": np.zeros(5, int)})
    np.testing.assert_array_equal(first, kept)
    assert trainer.graph.forward(batch(0))["out"].shape == (0, 1)


def test_weights_are_copied_both_ways_and_set_all_or_none():
    graph = network()
    loss, bias = graph.loss(batch()), np.ones(4, np.float32)
    graph.get_weights()["l1w"][...] = 7
    assert not graph.get_weights(copy=False)["l1w"].flags.writeable
    for bad, error in [
        ({"l1w": np.zeros((4, 6))}, tw.ShapeError),
        ({"l1w": np.zeros((6, 4), int)}, tw.DTypeError),
        ({"l2w": np.zeros((6, 4))}, tw.InputError),
    ]:
        with pytest.raises(error, match=next(iter(bad))):
            graph.set_weights({"l1b": bias} | bad)
    assert graph.loss(batch()) == loss
    graph.set_weights({"l1b": bias})
    bias[...] = 9
    assert graph.get_weights()["l1b"].tolist() == [1] * 4
    assert graph.loss(batch()) != loss


def test_sum_is_the_mean_times_the_batch_size():
    assert network(reduce="sum").loss(batch(7)) == pytest.approx(7 * network().loss(batch(7)), 1e-5)


def first_weights(declare, seed=0):
    b = tw.GraphBuilder(seed=seed)
    declare(b)
    return b.build(outputs={"x": b.dense_input("x")}).get_weights()


@pytest.mark.parametrize(
    ("options", "variance", "bias"),
    [({}, 2 / 200, (300,)), ({"effective_inputs": 32}, 2 / 32, (300,)),
     ({"bias_columns": 4}, 2 / 800, (4, 300))],
)  # fmt: skip
def test_affine_initialisation(options, variance, bias):
    weights = first_weights(lambda b: b.affine("l", 200, 300, **options))
    assert (weights["lw"].shape, weights["lw"].dtype) == ((200, 300), np.float32)
    assert weights["lw"].var() == pytest.approx(variance, rel=0.03)
    np.testing.assert_array_equal(weights["lb"], np.zeros(bias, np.float32), strict=True)


def test_initialisers_and_seeds():
    def declare(b):
        b.weights("normal", 50_000, tw.init.Normal(3, 0.5))
        b.weights("uniform", 50_000, tw.init.Uniform(-2, 1))

    weights = first_weights(declare)
    assert (weights["normal"].mean(), weights["normal"].std()) == pytest.approx((3, 0.5), abs=0.01)
    assert (weights["uniform"].min(), weights["uniform"].max()) == pytest.approx((-2, 1), abs=0.01)
    later = first_weights(lambda b: (b.affine("earlier", 3, 3), declare(b)))
    np.testing.assert_array_equal(later["normal"], weights["normal"])
    assert not np.array_equal(first_weights(declare, seed=1)["normal"], weights["normal"])


def test_bias_columns_share_weights_for_dense_and_sparse_inputs():
    b = tw.GraphBuilder()
    layer = b.affine("l", 5, 3, bias_columns=2)
    sparse = b.sparse_input("ids", size=5, nnz=2, columns=2)
    graph = b.build(outputs={"dense": layer(b.dense_input("x", (2, 5))), "sparse": layer(sparse)})
    graph.set_weights({"lb": np.arange(6.0).reshape(2, 3)})
    ids = np.array([[[0, 4], [-1, 2]], [[3, 3], [-1, -1]], [[1, 0], [4, -1]]])
    x, weights = (ids[..., None] == np.arange(5)).sum(2).astype(float), graph.get_weights()
    for found in graph.forward({"ids": ids, "x": x}).values():
        np.testing.assert_allclose(found, x @ weights["lw"] + weights["lb"], rtol=1e-5)


def test_frozen_weights_and_constants_do_not_train():
    b = tw.GraphBuilder()
    x = b.affine("frozen", 2, 2, trainable=False)(b.dense_input("x", (2,)) * b.constant([1.0, 2.0]))
    graph = b.build(b.affine("free", 2, 1)(x) ** 2)
    given, before = {"x": np.ones((3, 2))}, graph.get_weights()
    assert list(graph.gradients(given)) == ["freew", "freeb"]
    tw.Trainer(graph).step(given)
    changed = [name for name, w in graph.get_weights().items() if (w != before[name]).any()]
    assert changed == ["freew", "freeb"]


MISTAKES = [
    (lambda b, x: b.dense_input("x"), tw.GraphError, "duplicate name 'x'"),
    (lambda b, x: b.weights("x", 1), tw.GraphError, "duplicate name 'x'"),
    (lambda b, x: [b.affine("l", 1, 1) for _ in "12"], tw.GraphError, "duplicate name 'lw'"),
    (lambda b, x: b.affine("l", 3, 2)(x), tw.ShapeError, r"'l' .* \(3,\), not \(batch, 4\)"),
    (lambda b, x: b.affine("l", 0, 2), tw.ShapeError, "'l': inputs"),
    (lambda b, x: b.dense_input("y", (-1, 2)), tw.ShapeError, "'y'"),
    (
        lambda b, x: b.sparse_input("s", 5, 2) @ b.weights("w", (4, 2)),
        tw.ShapeError,
        "'s' has size 5",
    ),
    (lambda b, x: b.weights("w", 2, dtype=tw.int32), tw.DTypeError, "'w'"),
    (lambda b, x: b.weights("w", 2, tw.init.Zeros), tw.GraphError, "'w'"),
    (lambda b, x: tw.init.Uniform(1, 0), tw.GraphError, "low"),
    (lambda b, x: nn.select(x, b.dense_input("k", (), tw.int32), 3), tw.ShapeError, "3 equal"),
    (lambda b, x: nn.select(x, b.dense_input("k"), 2), tw.DTypeError, "integer"),
    (lambda b, x: nn.pairwise_mul(x[:, :3]), tw.ShapeError, "even"),
    (lambda b, x: b.build(x, reduce="max"), tw.GraphError, "reduce"),
    (lambda b, x: b.build(x, device="tpu"), tw.DeviceError, "tpu"),
    (lambda b, x: b.build(x, threads=0), tw.GraphError, "threads"),
    (lambda b, x: b.build(tw.sum(x, axis=0)), tw.ShapeError, r"f32\[4\]"),
    (lambda b, x: b.build(x > 0), tw.DTypeError, "loss"),
    (lambda b, x: tw.GraphBuilder().build(x), tw.GraphError, "'x', which is not from this builder"),
    (lambda b, x: tw.Trainer(b.build(x)), tw.GraphError, "no trainable weights"),
    (lambda b, x: tw.Trainer(b.build(outputs={"x": x})), tw.GraphError, "no loss"),
]


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES)
def test_mistakes_are_refused_as_the_graph_is_written(mistake, error, message):
    b = tw.GraphBuilder()
    with pytest.raises(error, match=message):
        mistake(b, b.dense_input("x", (4,)))


def test_a_graph_can_be_read_drawn_and_planned(trainer):
    graph = trainer.graph
    assert "f32[11, 6] = parameter 'l0w'" in str(graph)
    assert graph.dot().startswith("digraph")
    assert "l0w" in graph.dot()
    assert len(trainer.plan(64).kernels) >= len(graph.plan(batch()).kernels) > 0


def test_activations_have_no_gradient_at_their_kinks():
    b = tw.GraphBuilder()
    w = b.weights("w", (4, 5))
    parts = [f(w[n]) for n, f in enumerate([nn.relu, nn.crelu, nn.screlu, nn.sigmoid])]
    graph = b.build(tw.sum(tw.concat(parts)))
    graph.set_weights({"w": np.array([[-1, 0, 0.5, 1, 2]] * 3 + [[-1e4, -100, 0, 100, 1e4]])})
    expected = [[0, 0, 1, 1, 1], [0, 0, 1, 0, 0], [0, 0, 1, 0, 0], [0, 0, 0.25, 0, 0]]
    np.testing.assert_allclose(graph.gradients({})["w"], expected, atol=1e-30)


def test_cross_entropy_takes_classes_or_probabilities_and_extreme_logits():
    b = tw.GraphBuilder()
    logits, label = b.dense_input("logits", (3,)), b.dense_input("label", (), tw.int64)
    targets = {"label": label, "one_hot": b.dense_input("one_hot", (3,))}
    graph = b.build(outputs={k: nn.softmax_cross_entropy(logits, t) for k, t in targets.items()})
    values, labels = np.array([[1000, 0, -1000], [0, 0, -np.inf], [1, 2, 3]]), np.array([2, 0, 1])
    given = {"logits": values, "label": labels, "one_hot": np.eye(3)[labels]}
    for found in graph.forward(given).values():
        np.testing.assert_allclose(found, [2000, np.log(2), 1.40760596], rtol=1e-6)
    with pytest.raises(tw.IndexRangeError, match="'label'"):
        graph.forward(given | {"label": labels + 1})


def test_matmul_takes_a_sparse_input():
    builder = tw.GraphBuilder()
    table = builder.constant([[1.0], [10.0], [100.0]])
    graph = builder.build(outputs={"y": tw.matmul(builder.sparse_input("ids", 3, 2), table)})
    assert graph.forward({"ids": np.array([[0, 2], [1, -1]])})["y"].tolist() == [[101], [10]]


def test_a_deep_copy_keeps_its_weights_and_pickling_says_what_to_do():
    graph = network()
    trainer = tw.Trainer(graph)
    trainer.step(batch())
    twin, loss = copy.deepcopy(graph), graph.loss(batch())
    trainer.step(batch())
    assert twin.loss(batch()) == loss != graph.loss(batch())
    with pytest.raises(tw.GraphError, match="get_weights"):
        pickle.dumps(graph)
