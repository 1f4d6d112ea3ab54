"""Optimisers against torch, and against bullet's formulas written out in float64."""

import numpy as np
import pytest

import tensorweld as tw
from tensorweld import optim

START = np.random.default_rng(0).normal(size=37).astype(np.float32)
GRADIENTS = np.random.default_rng(1).normal(size=(14, 37)).astype(np.float32)


def linear_trainer(optimiser, names=("w",), device="cpu"):
    """Its loss makes the gradient of every weight equal to the input."""
    b = tw.GraphBuilder()
    x = b.dense_input("gradient", (37,))
    graph = b.build(sum(x * b.weights(name, 37) for name in names), device=device)
    graph.set_weights(dict.fromkeys(names, START))
    return tw.Trainer(graph, optimiser)


def trained(trainer, gradients=GRADIENTS, name="w"):
    for gradient in gradients:
        trainer.step({"gradient": gradient[None]})
    return trainer.graph.get_weights()[name]


def bullet(kind, lr, first, decay, limit, slow=0.0):
    w, m, v, second = START.astype(float), 0, 0, 0.999
    for t, g in enumerate(GRADIENTS.astype(float), 1):
        most = 2 / (1 - second) - 1
        n, size = most - 2 * t * second**t / (1 - second**t), 1
        if kind != "adamw":
            ratio = (1 - second**t) * (n - 4) / (most - 4) * (n - 2) / n * most / (most - 2)
            size = (ratio**0.5 if n > 5 else 1) / (1 - first**t)
        m, v = first * m + (1 - first) * g, second * v + (1 - second) * g * g
        move = m / (v**0.5 + 1e-8) if kind == "adamw" or n > 5 else m
        w = np.clip(w * (1 - decay * lr * size) - lr * size * move, -limit, limit)
        if kind == "ranger" and t % 6 == 0:
            w = slow = (w + slow) / 2
    return w


LIMITS = {"weight_limits": (-1.0, 1.0)}
CASES = [
    (optim.AdamW(0.1, bias_correction=False, **LIMITS), bullet("adamw", 0.1, 0.9, 0.01, 1)),
    (optim.RAdam(0.1), bullet("radam", 0.1, 0.9, 0, np.inf)),
    (optim.RAdam(0.1, weight_decay=0.3), bullet("radam", 0.1, 0.9, 0.3, np.inf)),
    (optim.Ranger(0.1, slow_start="zeros", **LIMITS), bullet("ranger", 0.1, 0.99, 0.01, 1)),
    (optim.Ranger(0.1), bullet("ranger", 0.1, 0.99, 0.01, np.inf, slow=START)),
]


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize(("optimiser", "expected"), CASES)
def test_steps_follow_bullets_formulas(optimiser, expected, device):
    found = trained(linear_trainer(optimiser, device=device))
    np.testing.assert_allclose(found, expected, atol=3e-6)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("AdamW", {}),
        ("AdamW", {"lr": 0.1, "eps": 0.3, "betas": (0.5, 0.7)}),
        ("RAdam", {"lr": 0.1}),
    ],
)
def test_steps_follow_torch(name, settings):
    torch = pytest.importorskip("torch")
    weight = torch.tensor(START, requires_grad=True)
    theirs = getattr(torch.optim, name)([weight], **settings)
    for gradient in GRADIENTS:
        weight.grad = torch.tensor(gradient)
        theirs.step()
    found = trained(linear_trainer(getattr(optim, name)(**settings)))
    np.testing.assert_allclose(found, weight.detach(), atol=2e-6)


@pytest.mark.parametrize(("optimiser", "expected"), CASES[::2])
def test_an_optimiser_is_a_pure_function_that_jit_can_compile(optimiser, expected):
    @tw.jit
    def update(weight, gradient, slots, step):
        scalars = optimiser.scalars(tw, step, tw.asarray(optimiser.lr))
        scalars = {name: tw.astype(x, tw.float32) for name, x in scalars.items()}
        return optimiser.apply(weight, gradient, slots, scalars)

    weight, slots = START, dict.fromkeys(optimiser.slots, 0 * START)
    for step, gradient in enumerate(GRADIENTS, 1):
        weight, slots = update(weight, gradient, slots, np.array(float(step)))
    np.testing.assert_allclose(weight, expected, atol=3e-6)


@pytest.mark.parametrize("dtype", [tw.float16, tw.bfloat16, tw.float64])
def test_weights_of_other_precisions_train(dtype):
    b = tw.GraphBuilder()
    out = b.affine("l", 3, 1, dtype=dtype)(b.dense_input("x", (3,), dtype))
    trainer = tw.Trainer(b.build((out - 2) ** 2), optim.AdamW(0.05))
    losses = [trainer.step({"x": GRADIENTS[:, :3]}) for _ in range(150)]
    assert losses[-1] < 0.01
    assert trainer.graph.get_weights()["lw"].dtype == dtype


def test_settings_for_each_tensor():
    own = {"lr_scale": 0.5, "weight_decay": 0.2, "weight_limits": [-0.5, 0.5]}
    optimiser = optim.AdamW(0.1, bias_correction=False, per_tensor={"b": own})
    trainer = linear_trainer(optimiser, ("w", "b"))
    np.testing.assert_allclose(trained(trainer), bullet("adamw", 0.1, 0.9, 0.01, 99), atol=3e-6)
    found = trainer.graph.get_weights()["b"]
    np.testing.assert_allclose(found, bullet("adamw", 0.05, 0.9, 0.2, 0.5), atol=3e-6)


def test_the_rate_can_change_for_one_step_or_for_good():
    trainer = linear_trainer(optim.AdamW(lr=7.0))
    for n, gradient in enumerate(GRADIENTS):
        trainer.lr = 0.1 if n % 2 else 7.0
        trainer.step({"gradient": gradient[None]}, lr=None if n % 2 else 0.1)
    expected = trained(linear_trainer(optim.AdamW(lr=0.1)))
    np.testing.assert_array_equal(trainer.graph.get_weights()["w"], expected)


def test_restored_state_goes_on_exactly():
    first, second = (linear_trainer(optim.Ranger(0.1)) for _ in "12")
    second.graph.set_weights({"w": trained(first, GRADIENTS[:4])})
    with pytest.raises(tw.InputError, match="lacks the slow of 'w'"):
        second.set_state(first.get_state() | {"slow": {}}, 4)
    second.set_state(first.get_state(), first.steps)
    np.testing.assert_array_equal(trained(second, GRADIENTS[4:]), trained(first, GRADIENTS[4:]))


def test_nothing_decays_into_subnormals():
    trainer = linear_trainer(optim.AdamW(1.0, betas=(0.5, 0.6), weight_decay=0.5))
    trainer.step({"gradient": np.logspace(-36, 0, 37)[None]})
    for _ in range(300):
        trainer.step({"gradient": np.zeros((1, 37))})
        arrays = [x["w"] for x in (trainer.graph.get_weights(), *trainer.get_state().values())]
        magnitudes = np.abs(arrays)
        assert (magnitudes[magnitudes > 0] > 1000 * np.finfo(np.float32).tiny).all()
    assert not magnitudes.any()


def test_flushing_spares_tiny_gradients_when_eps_is_tinier():
    scaled = trained(linear_trainer(optim.AdamW(0.1, eps=1e-25)), GRADIENTS * np.float32(1e-17))
    np.testing.assert_allclose(scaled, trained(linear_trainer(optim.AdamW(0.1))), atol=1e-4)


def test_limits_do_not_hide_a_nan():
    assert np.isnan(trained(linear_trainer(optim.AdamW(**LIMITS)), GRADIENTS * np.nan)).all()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: optim.AdamW(lr=-1), "lr"),
        (lambda: optim.AdamW(betas=(0.9, 1)), "betas"),
        (lambda: optim.AdamW(eps=float("nan")), "eps"),
        (lambda: optim.AdamW(weight_limits=(1, -1)), "weight_limits"),
        (lambda: optim.AdamW(weight_limits=1.98), "weight_limits"),
        (lambda: optim.AdamW(per_tensor={"w": {"decay": 0}}), "weight_decay"),
        (lambda: optim.AdamW(per_tensor={"w": {"eps": -1}}), "eps"),
        (lambda: optim.Ranger(sparse=True), "sparse"),
        (lambda: linear_trainer(optim.AdamW(per_tensor={"v": {}})), "'v'.*'w'"),
        (lambda: linear_trainer(optim.AdamW()).step({}, lr=float("inf")), "learning rate"),
    ],
)
def test_bad_settings_are_named(mistake, message):
    with pytest.raises(tw.InputError, match=message):
        mistake()
