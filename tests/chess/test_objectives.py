"""Losses that see more than the output and the target. nnue-pytorch's is the manual's own text."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tensorweld as tw
from tensorweld import chess

NETWORK = chess.standard_network("small", 8)
SHORT = chess.Recipe(superbatches=2, batches=2, batch_size=50, buffer_size=200)
PAGE = Path(__file__).parents[2] / "docs" / "chess-recipes.md"


@pytest.fixture(scope="module")
def nnue_pytorch():
    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)[1], names)
    return names["nnue_pytorch"]


def with_outputs(outputs, scores, results, recipe, wdl, device="cpu"):
    """A model whose weights are its outputs, and a batch with these labels."""

    def forward(b, board):
        return tw.gather(
            b.weights("outputs", (len(outputs), 1)), b.dense_input("row", (), tw.int32)
        )

    model = chess.Model(chess.Network("given", forward, []), recipe, device=device)
    model.graph.set_weights({"outputs": np.array(outputs, np.float32)[:, None]})
    records = chess.from_fens(["4k3/8/8/8/8/8/4P3/4K3 w"] * len(outputs))
    records["score"], records["result"] = scores, results
    return model.graph, model.batch(records, wdl) | {"row": np.arange(len(outputs))}


@pytest.mark.parametrize(
    ("wdl", "options", "expected"),
    [(0, {}, 0.00376218), (0.25, {"asymmetry": 0.2, "w1": 3}, 0.000766529)],
)
def test_nnue_pytorchs_loss_has_the_originals_values(
    nnue_pytorch, wdl, options, expected, any_device
):
    recipe = chess.Recipe(objective=partial(nnue_pytorch, **options))
    graph, batch = with_outputs(
        [0.5, -0.25, 2], [100, -400, 31990], [2, 1, 2], recipe, wdl, any_device
    )
    assert graph.loss(batch) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("lambda_", "asymmetry", "w1"), [(1, 0, 0), (0.75, 0.2, 3)])
def test_nnue_pytorchs_loss_and_gradient_match_torch(nnue_pytorch, lambda_, asymmetry, w1):
    torch = pytest.importorskip("torch")
    random = np.random.default_rng(0)
    mates = [31754, 31755, 31990, 32000, 32767]
    scores = np.r_[random.integers(-3000, 3000, 500), mates, np.negative(mates), 0]
    outputs, results = random.normal(0, 2, len(scores)), random.integers(0, 3, len(scores))
    recipe = chess.Recipe(objective=partial(nnue_pytorch, asymmetry=asymmetry, w1=w1))
    graph, batch = with_outputs(outputs, scores, results, recipe, 1 - lambda_)

    def chance(x, c):
        return 0.5 * (1 + torch.sigmoid((x - 270) / c) - torch.sigmoid((-x - 270) / c))

    s, r = torch.tensor(scores * 1.0), torch.tensor(results / 2)
    output, mate = torch.tensor(outputs, requires_grad=True), s.abs() >= 31755
    s[mate] = s[mate].sign() * (4000 + 4000 * 0.85 ** (32000 - s[mate].abs()).clamp(min=0))
    q, p = chance(600 * output, 340), chance(s, 380)
    t = lambda_ * p + (1 - lambda_) * r
    e = (t - q).abs().pow(2.5) * (1 + asymmetry * (q > t))
    w = 1 + (2**w1 - 1) * ((p - 0.5) ** 2 * p * (1 - p)).sqrt()
    (loss := (w * e).sum() / w.sum()).backward()
    assert graph.loss(batch) == pytest.approx(loss.item(), rel=1e-5)
    np.testing.assert_allclose(graph.gradients(batch)["outputs"][:, 0], output.grad, 1e-3, 1e-9)


def test_the_win_rate_models_constants_are_settings(any_device):
    recipe = chess.Recipe(win_rate=True, win_rate_offset=100, win_rate_scale=50)
    graph, batch = with_outputs([0], [150], [1], recipe, 0, any_device)
    win, loss = 1 / (1 + np.exp(-1)), 1 / (1 + np.exp(5))
    assert graph.loss(batch) == pytest.approx(((win - loss) / 2) ** 2)


@pytest.mark.parametrize("three_way", [False, True])
def test_a_penalty_adds_to_the_usual_loss(sample, three_way, any_device):
    def penalised(x):
        return x.loss + x.schedules["penalty"] * x.activations["l0"].mean(axis=-1)

    network = chess.standard_network("small", 8, three_way=three_way)
    records = sample.held_out[:40]
    recipe = chess.Recipe(objective=penalised, schedules={"penalty": 0})
    plain, model = (chess.Model(network, x, device=any_device) for x in (chess.Recipe(), recipe))
    table = np.r_[model.graph.get_weights()["l0w"], np.zeros((1, 8))]
    sides = chess.active_features(chess.chess768(), records)
    mean = np.mean([table[side].sum(1).clip(0, 1) ** 2 for side in sides])
    found = model.graph.loss(model.batch(records, schedules={"penalty": 0.5}))
    assert found == pytest.approx(plain.graph.loss(plain.batch(records)) + 0.5 * mean)


def test_an_objective_sees_each_schedule(sample, tmp_path):
    def digits(x):
        return 0 * x.loss + x.schedules["lr"] + 10 * x.schedules["wdl"] + x.schedules["own"]

    recipe = replace(SHORT, objective=digits, lr=0.5, schedules={"own": "Linear(100, 300)"})
    log = chess.train(
        NETWORK, sample.held_out, tmp_path, recipe, validation=sample.held_out[:9]
    ).log
    assert [(row.loss, row.validation_loss) for row in log] == [(102.5, 102.5), (302.5, 302.5)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objective": lambda x: x.activations["l1"]}, "activation 'l1', but there are l0"),
        ({"objective": lambda x: x.schedules["beta"]}, "schedule 'beta', but there are wdl, lr"),
        ({"objective": lambda x: x.activations["l0"]}, r"must give a \[batch\] tensor"),
        ({"objective": lambda x: None}, r"must give a \[batch\] tensor"),
        ({"objective": "squares"}, "objective must be a function"),
        ({"schedules": {"wdl": 1}}, "not lr or wdl"),
        (
            {"objective": lambda x: x.loss.mean(), "position_weight": lambda b: b.king},
            "each position",
        ),
    ],
)
def test_a_mistaken_objective_is_named(settings, message):
    with pytest.raises(chess.ChessError, match=message):
        chess.Model(NETWORK, chess.Recipe(**settings))


def test_an_objective_that_reads_results_needs_them(write, tmp_path, any_device):
    scores = write("fen,score\n4k3/8/8/8/8/8/4P3/4K3 w - - 0 1,25\n", "scores.csv")
    recipe = replace(SHORT, wdl=0, objective=lambda x: (x.output - x.score) ** 2 + x.loss)
    assert len(chess.train(NETWORK, scores, tmp_path / "run", recipe, device=any_device).log) == 2
    with pytest.raises(chess.DataError, match="reads results"):
        chess.train(
            NETWORK, scores, tmp_path, replace(recipe, objective=lambda x: x.output * x.result)
        )


@pytest.mark.parametrize("format", ["plain", "binpack", "viriformat"])
def test_numpy_functions_see_the_ply_clock_and_move(
    games, encoded, write, tmp_path, format, any_device
):
    seen, expected = [], set()
    for n, ply in enumerate(games.plies):
        origin = ply.move.from_square ^ (0 if ply.board.turn else 56)
        facts = ply.board.ply(), ply.board.halfmove_clock, origin, ply.board.is_capture(ply.move)
        expected.add((games.expected[32 * n : 32 * n + 32], *facts))

    @chess.from_numpy
    def by_ply(p):
        facts = p.ply, p.halfmove_clock, p.move_from, p.is_capture
        if len(p) > 3:  # not the made-up ones
            seen.extend(zip((record.tobytes() for record in p.records), *facts, strict=True))
        return p.ply

    data = chess.Dataset(write(encoded(format)), format=format, filter=chess.Filter())
    recipe = replace(SHORT, objective=lambda x: 0 * x.loss + by_ply(x.board), validation_size=20)
    log = chess.train(
        NETWORK, data, tmp_path / "run", recipe, validation=data, device=any_device
    ).log
    assert len(seen) == 2 * (100 + 20) and set(seen) <= expected
    assert log[0].loss == pytest.approx(np.mean([row[1] for row in seen[:100]]))


@pytest.mark.parametrize("lacking", ["data", "validation"])
def test_data_that_lacks_what_is_read_is_refused_at_once(sample, write, tmp_path, lacking):
    text = write("4k3/8/8/8/8/8/4P3/4K3 w - - 7 30 | 25 | 1.0\n", "games.txt")
    sources = {"data": text, "validation": text, lacking: sample.held_out[:9]}
    weight = chess.from_numpy(lambda positions: positions.halfmove_clock)
    recipe = replace(SHORT, stages=[chess.Stage(1), chess.Stage(1, position_weight=weight)])
    with pytest.raises(chess.ChessError, match="bulletformat does not store the halfmove clock"):
        chess.train(NETWORK, out=tmp_path / "run", recipe=recipe, **sources)
    assert not (tmp_path / "run").exists()
