"""Optimisers on modules, and the same optimisers through `Trainer`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensorweld as tw
from tensorweld import nn, optim

RANDOM = np.random.default_rng(0)
START = {"a": RANDOM.standard_normal(11, np.float32), "b": RANDOM.standard_normal(3, np.float32)}
BATCHES = [
    {
        name: np.float32(size) * RANDOM.standard_normal(x.shape, np.float32)
        for name, x in START.items()
    }
    for size in (1, 0.1, 3, 0.05, 1, 2, 1)
]


def functional(optimiser):
    weights, state = START, optim.init(optimiser, START)
    update = tw.jit(lambda *xs: optim.update(optimiser, *xs))
    for gradients in BATCHES:
        weights, state = update(weights, gradients, state)
    return np.concatenate([np.asarray(x) for x in weights.values()])


def through_trainer(optimiser):
    builder = tw.GraphBuilder()
    terms = [
        (builder.dense_input(f"d{name}", x.shape) * builder.weights(name, x.shape)).sum(-1)
        for name, x in START.items()
    ]
    graph = builder.build(terms[0] + terms[1])
    graph.set_weights(START)
    trainer = tw.Trainer(graph, optimiser)
    for gradients in BATCHES:
        trainer.step({f"d{name}": x[None] for name, x in gradients.items()})
    return np.concatenate(list(graph.get_weights().values()))


@pytest.mark.parametrize(
    ("name", "settings", "clipping"),
    [
        ("SGD", {}, {"clip_value": 0.5}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}, {"clip_norm": 2.0}),
        ("SGD", {"momentum": 0.5, "nesterov": True}, {}),
        ("Adam", {"weight_decay": 0.3}, {}),
        ("AdamW", {}, {"clip_norm": 2.0, "clip_value": 0.5}),
    ],
)
def test_both_ways_follow_torch(name, settings, clipping):
    torch = pytest.importorskip("torch", reason="torch is the oracle")
    weights = [torch.tensor(x, requires_grad=True) for x in START.values()]
    theirs = getattr(torch.optim, name)(weights, lr=0.1, **settings)
    for gradients in BATCHES:
        for weight, gradient in zip(weights, gradients.values(), strict=True):
            weight.grad = torch.tensor(gradient)
        torch.nn.utils.clip_grad_norm_(weights, clipping.get("clip_norm", np.inf))
        torch.nn.utils.clip_grad_value_(weights, clipping.get("clip_value", np.inf))
        theirs.step()
    ours = getattr(optim, name)(0.1, **settings, **clipping)
    for run in (functional, through_trainer):
        assert_allclose(run(ours), torch.cat(weights).detach(), atol=1e-5)


def test_both_ways_agree_on_lookahead_and_settings_per_tensor():
    optimiser = optim.Ranger(0.1, per_tensor={"b": {"lr_scale": 3.0}})
    assert_allclose(functional(optimiser), through_trainer(optimiser), atol=1e-5)


def test_sparse_updates_are_clipped_by_the_norm_of_summed_rows():
    builder = tw.GraphBuilder()
    rows = builder.sparse_input("ids", 4, 3) @ builder.weights("table", (4, 1))
    graph = builder.build(rows.sum(-1))
    graph.set_weights({"table": np.zeros((4, 1))})
    trainer = tw.Trainer(graph, optim.SGD(1.0, clip_norm=1.0, sparse=True))
    trainer.step({"ids": np.int32([[2, 0, 2]])})
    assert_allclose(graph.get_weights()["table"][:, 0], -np.array([1, 0, 2, 0]) / 5**0.5, rtol=1e-6)


def test_clipping_functions():
    gradients = {"a": np.float16([300, 0]), "b": [np.float32([-400])]}
    assert float(optim.global_norm(gradients)) == 500
    clipped = optim.clip_by_global_norm(gradients, 5)
    assert (clipped["a"].dtype, clipped["a"].tolist()) == (tw.float16, [3, 0])
    assert optim.clip_by_global_norm(np.zeros(1), 5).tolist() == [0]
    assert optim.clip_by_value(gradients, 350)["b"][0].tolist() == [-350]


def test_step_keeps_statistics_and_spares_buffers_frozen_layers_and_integers():
    model = nn.Sequential(nn.BatchNorm(2), nn.Linear(2, 2).freeze(), nn.Linear(2, 1))
    model.count = tw.asarray([7])
    before = {name: x.tolist() for name, x in nn.named_tensors(model).items()}
    optimiser, x = optim.AdamW(0.1, weight_decay=1.0), np.float32([[1, 10], [3, 30]])

    @tw.jit(donate_argnums=(0, 1))
    def train(model, state, lr):
        def loss(model):
            return (model(x) ** 2).mean(), x.shape[0]

        return optim.step(optimiser, loss, model, state, lr=lr, has_aux=True)

    (_, rows), model, state = train(model, optim.init(optimiser, model), 0.1)
    assert (int(rows), int(state.steps)) == (2, 1)
    assert_allclose(np.asarray(model[0].running_mean), [0.2, 2], rtol=1e-6)
    assert_allclose(np.asarray(model[0].running_var), [1.1, 20.9], rtol=1e-6)
    same = [name for name, x in nn.named_tensors(model).items() if x.tolist() == before[name]]
    assert same == ["layers.1.weight", "layers.1.bias", "count"]


def test_a_saved_state_goes_on_exactly(tmp_path):
    optimiser = optim.Adam(0.1)
    update = tw.jit(lambda weights, state: optim.update(optimiser, weights, BATCHES[0], state))
    halfway = update(START, optim.init(optimiser, START))
    nn.save(halfway, tmp_path / "run")
    loaded = nn.load((START, optim.init(optimiser, START)), tmp_path / "run")
    assert update(*loaded)[0]["a"].tolist() == update(*halfway)[0]["a"].tolist()


def misfit(optimiser, gradients=START, lr=None):
    return optim.update(optim.SGD(), START, gradients, optim.init(optimiser, START), lr)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: misfit(optim.Adam()), "SGD needs"),
        (lambda: misfit(optim.SGD(), {"a": START["a"]}), "the trees differ"),
        (lambda: misfit(optim.SGD(), START | {"b": np.ones(1)}), "gradient of 'b' has shape"),
        (lambda: misfit(optim.SGD(), lr=-1), "learning rate"),
        (lambda: misfit(optim.SGD(per_tensor={"c": {}})), "per_tensor names"),
        (lambda: functional(optim.SGD(sparse=True)), "needs optim.step"),
        (lambda: optim.SGD(momentum=1), "less than 1"),
        (lambda: optim.Adam(clip_norm=0), "positive"),
        (lambda: optim.init(optim.SGD(), nn.Linear(2, 2).freeze()), "no floating tensors"),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(tw.TensorweldError, match=message):
        misuse()
