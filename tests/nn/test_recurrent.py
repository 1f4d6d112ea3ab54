"""`LSTM` and `GRU` against torch's."""

import numpy as np
import pytest

import tensorweld as tw
from tensorweld import nn

SETTINGS = [
    ({}, (6, 2), False),
    ({"num_layers": 2, "bidirectional": True, "batch_first": True}, (3, 5), True),
    ({"bias": False, "batch_first": True}, (4,), True),
]


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
@pytest.mark.parametrize(("options", "lead", "has_state"), SETTINGS)
@pytest.mark.thorough(but="options0.*GRU|options1.*LSTM|options2")
def test_outputs_and_gradients_are_torchs(name, options, lead, has_state):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    theirs = getattr(torch.nn, name)(7, 9, **options)
    ours = nn.with_tensors(getattr(nn, name)(7, 9, **options), theirs.state_dict())
    x = torch.randn(*lead, 7, requires_grad=True)
    state = tw.tree.map(lambda y: torch.randn_like(y), theirs(x)[1]) if has_state else None
    expected = tw.tree.leaves(theirs(x, state))
    sum(y.sin().sum() for y in expected).backward()

    def loss(model, x, state):
        found = tw.tree.leaves(model(x, state))
        return sum(tw.sin(y).sum() for y in found), found

    given = tw.tree.map(lambda y: y.detach().numpy(), (x, state))
    (by_model, by_x), found = tw.jit(tw.grad(loss, (0, 1), has_aux=True))(ours, *given)
    gradients = nn.named_tensors(by_model)
    pairs = [*zip(found, expected, strict=True), (by_x, x.grad)]
    for mine, other in pairs + [(gradients[n], p.grad) for n, p in theirs.named_parameters()]:
        np.testing.assert_allclose(mine, other.detach().numpy(), rtol=1e-4, atol=1e-5)


def test_dropout_lies_between_layers_and_only_in_training():
    x, key = np.ones((3, 2, 4), np.float32), tw.random.key(0)
    plain, dropping = (nn.GRU(4, 5, 2, dropout=p, seed=0) for p in (0, 0.5))
    (expected, states), (found, own) = plain(x), dropping(x, key=key)
    np.testing.assert_array_equal(own[0], states[0])
    assert not np.allclose(found, expected)
    np.testing.assert_array_equal(dropping.eval()(x)[0], expected)


def test_mistakes_are_named():
    layer, x = nn.LSTM(4, 5), np.ones((3, 2, 4), np.float32)
    with pytest.raises(tw.ShapeError, match=r"\[steps, batch, 4\]"):
        layer(x[..., :3])
    with pytest.raises(tw.InputError, match="pair"):
        layer(x, np.zeros((2, 2, 5)))
    with pytest.raises(tw.ShapeError, match=r"\[1, 2, 5\], not f32\[2, 5\]"):
        layer(x, (np.zeros((2, 5)),) * 2)


def test_a_built_graph_with_a_loop_learns():
    b = tw.GraphBuilder()
    xs, cell = b.dense_input("xs", (6, 1)), b.affine("cell", 9, 8)
    step = lambda h, x: (tw.tanh(cell(tw.concat([h, x], axis=-1))), None)  # noqa: E731
    h, _ = tw.scan(step, tw.zeros((xs.shape[0], 8), dtype=tw.float32), tw.moveaxis(xs, 1, 0))
    trainer = tw.Trainer(b.build((b.affine("out", 8, 1)(h) - xs[:, 2]) ** 2))
    batch = {"xs": np.random.default_rng(0).normal(size=(64, 6, 1)).astype(np.float32) / 2}
    losses = [float(trainer.step(batch, lr=0.02)) for _ in range(300)]
    assert losses[-1] < losses[0] / 20
