"""Features, losses and the standard networks, against plain NumPy and against bullet."""

from dataclasses import replace

import numpy as np
import pytest

import tensorweld as tw
from tensorweld import chess, nn

TABLE = np.array([0, 1, 2, 3, 4, 4, 5, 5] + [6] * 4 + [7] * 4 + [8] * 8 + [9] * 8)
# Ten steps of bullet's CPU back end (commit feab644), from the weights and batch made below.
BULLET_LOSSES = {
    "small": [0.082546115, 0.08032286, 0.07721039, 0.073254846, 0.06844744,
              0.0630461, 0.057549022, 0.05209837, 0.04704535, 0.042549357],
    "wide": [0.08267085, 0.07788766, 0.070480935, 0.06215945, 0.05149647,
             0.04175482, 0.03234344, 0.02630433, 0.021516457, 0.018726695],
    "deep": [0.083452076, 0.079518855, 0.073476166, 0.06576127, 0.055396996,
             0.043502547, 0.033678275, 0.026444618, 0.022352282, 0.01727107],
}  # fmt: skip


@pytest.fixture(scope="module")
def records(sample):
    return sample.training[::601].copy()


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def expected_features(records, table=None):
    """The specification, one piece at a time."""
    sides = np.full((2, len(records), 32), -1)
    for row, board in enumerate(chess.to_boards(records).tolist()):
        pieces = [(square, *divmod(code, 8)) for square, code in enumerate(board) if code >= 0]
        for side, field in enumerate(["king", "their_king"]):
            king = int(records[field][row])
            flip = 7 * (table is not None and len(table) == 32 and king % 8 >= 4)
            bucket = (
                0 if table is None else table[len(table) // 8 * (king // 8) + (king % 8 ^ flip)]
            )
            for slot, (square, theirs, kind) in enumerate(pieces):
                index = 384 * (theirs ^ side) + 64 * kind + (square ^ 56 * side)
                sides[side, row, slot] = 768 * bucket + (index ^ flip)
    return sides


def computed(function, records):
    b = tw.GraphBuilder()
    board = chess.Board(b)
    outputs = {str(n): x for n, x in enumerate(function(board))}
    return list(b.build(outputs=outputs).forward(board.inputs(records)).values())


@pytest.mark.parametrize("table", [None, TABLE, np.arange(64) % 13])
def test_features_follow_the_specification(records, table):
    features = (
        chess.chess768() if table is None else chess.king_buckets(table, mirrored=len(table) == 32)
    )
    np.testing.assert_array_equal(
        computed(features.indices, records), expected_features(records, table)
    )
    assert features.size == 768 * (1 if table is None else table.max() + 1)


def test_the_specifications_example():
    record = bytes.fromhex("100000000000109085bd000000000000000000000000000006ff000404000000")
    stm, ntm = computed(chess.chess768().indices, np.frombuffer(record, chess.RECORD))
    assert stm[0, :5].tolist() == [324, 436, 764, 639, -1]
    assert ntm[0, :5].tolist() == [764, 12, 324, 199, -1]


def test_squares_of_any_occupancy_and_labels_of_any_sign():
    random = np.random.default_rng(0)
    records = random.integers(0, 256, (500, 32), np.uint8).view(chess.RECORD)[:, 0]
    lists = [np.sort(random.permutation(64)[: random.integers(33)]).tolist() for _ in records]
    records["occupied"] = np.array([sum(1 << square for square in row) for row in lists], np.uint64)
    square, present, score = computed(lambda b: (b.square, b.present, b.score), records)
    assert [row[used].tolist() for row, used in zip(square, present, strict=True)] == lists
    np.testing.assert_array_equal(score, records["score"])


@pytest.mark.parametrize(("count", "step"), [(1, 32), (3, 11), (8, 4)])
def test_material_buckets(records, count, step):
    (found,) = computed(lambda board: [chess.material_count(count).bucket(board)], records)
    np.testing.assert_array_equal(found, ((chess.to_boards(records) >= 0).sum(1) - 2) // step)


def test_numpy_functions_train_as_compiled_ones_do(records, any_device):
    features = chess.from_numpy(lambda positions: tuple(expected_features(positions.records)))
    bucket = chess.from_numpy(lambda positions: (positions.piece_count - 2) // 4)
    weight = chess.from_numpy(lambda positions: np.abs(positions.score) < 300)
    designs = [
        (chess.FeatureSet(768, features), chess.OutputBuckets(8, bucket), weight),
        (chess.chess768(), chess.material_count(8), lambda board: abs(board.score) < 300),
    ]
    losses = []
    for features, buckets, weight in designs:
        network = chess.perspective_network("own", 8, features=features, buckets=buckets)
        model = chess.Model(network, chess.Recipe(position_weight=weight), device=any_device)
        losses.append([model.trainer.step(model.batch(records)) for _ in range(3)])
    np.testing.assert_allclose(*losses, rtol=1e-5)


def test_a_feature_out_of_range_is_named(records):
    features = chess.FeatureSet(700, chess.chess768().indices, "mine")
    model = chess.Model(chess.perspective_network("own", 8, features=features))
    with pytest.raises(IndexError, match=r"mine [sn]tm.*-1 to 699"):
        model.trainer.step(model.batch(records))


@pytest.mark.parametrize("kind", ["scaled", "win rate", "three-way", "weighted", "own loss"])
def test_losses(records, kind, any_device):
    settings = {
        "scaled": {"eval_scale": 250},
        "win rate": {"win_rate": True},
        "weighted": {"position_weight": lambda board: board.piece_count},
        "own loss": {"loss": lambda output, target: abs(nn.sigmoid(output) - target) ** 2.5},
    }
    network = chess.standard_network("small", 8, three_way=kind == "three-way")
    model = chess.Model(network, chess.Recipe(**settings.get(kind, {})), device=any_device)
    batch, score = model.batch(records, wdl=0.3), records["score"].astype(float)
    output = model.graph.forward(batch)["output"]
    expected = sigmoid(score / (250 if kind == "scaled" else 400))
    if kind == "win rate":
        expected = (1 + sigmoid((score - 270) / 380) - sigmoid((-score - 270) / 380)) / 2
    error = np.abs(sigmoid(output[:, 0]) - 0.3 * records["result"] / 2 - 0.7 * expected)
    losses = {
        "weighted": error**2 * np.bitwise_count(records["occupied"]),
        "own loss": error**2.5,
        "three-way": np.log(np.exp(output).sum(1))
        - np.choose(records["result"], output.T, mode="clip"),
    }
    assert model.graph.loss(batch) == pytest.approx(losses.get(kind, error**2).mean(), rel=1e-5)


@pytest.mark.parametrize("net", ["small", "wide"])
def test_quantisation_aware_training_sees_what_the_engine_does(records, tmp_path, net):
    network = chess.standard_network(net, 16, quantisation_aware=True)
    model = chess.Model(network, chess.Recipe(optimiser=tw.optim.AdamW(0.03)))
    losses = [model.trainer.step(model.batch(records)) for _ in range(20)]
    assert losses[-1] < losses[0] / 2
    chess.save_quantised(tmp_path / "net", model.graph.get_weights(), network.save_list)
    scores = 400 * model.graph.forward(model.batch(records))["output"][:, 0]
    assert np.abs(chess.QuantisedNetwork(tmp_path / "net").evaluate(records) - scores).max() < 1.1


def test_the_deep_export_merges_the_factoriser_and_keeps_later_layers_as_floats():
    network = chess.standard_network("deep", 4)
    random, shapes = np.random.default_rng(0), chess.Model(network).graph.weight_shapes
    w = {name: random.uniform(-0.9, 0.9, shape).astype("<f4") for name, shape in shapes.items()}
    merged = (w["l0w"] + np.tile(w["l0f"], (10, 1))).astype(float)
    whole = [(merged * 255, "<i2"), (w["l0b"] * 255, "<i2"), (w["l1w"].T * 64, "i1")]
    parts = [np.rint(x).astype(dtype) for x, dtype in whole]
    parts += [w["l1b"], w["l2w"].T, w["l2b"], w["l3w"].T, w["l3b"]]
    assert chess.quantise(w, network.save_list).startswith(b"".join(x.tobytes() for x in parts))


@pytest.mark.parametrize("net", BULLET_LOSSES)
def test_ten_steps_equal_bullets(shared, net):
    network = replace(chess.standard_network(net), weight_limits={})  # bullet ran with ±1.98 on all
    model, random = chess.Model(network), np.random.RandomState(0)
    shapes = model.graph.weight_shapes
    for name in (name for name in shapes if name.endswith("w")):
        inputs = 32 if (net, name) == ("deep", "l0w") else shapes[name][0]
        model.graph.set_weights({name: random.normal(0, (2 / inputs) ** 0.5, shapes[name])})
    batch = model.batch(np.resize(np.fromfile(shared / "batch.bf", chess.RECORD), 16_384), wdl=0.2)
    losses = [model.trainer.step(batch) for _ in range(10)]
    np.testing.assert_allclose(losses, BULLET_LOSSES[net], rtol=2e-4)
    if net == "small":
        theirs = chess.load_optimiser_state(shared / "bullet_small_step10", shapes)
        for part, arrays in (
            {"weights": model.graph.get_weights()} | model.trainer.get_state()
        ).items():
            for name, ours in arrays.items():
                expected = getattr(theirs, part)[name]
                assert np.linalg.norm(ours - expected) < 1e-3 * np.linalg.norm(expected), (
                    part,
                    name,
                )
