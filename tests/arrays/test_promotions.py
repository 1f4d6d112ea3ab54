"""float64 that creeps into narrower arithmetic is traced to its line."""

import numpy as np
import pytest

import tensorweld as tw
from tensorweld import nn, optim

X = np.ones((4, 3), np.float32)


def scaled(x):
    return x / np.sqrt(64)


def shifted(x):
    return x + tw.zeros(3)


def looped(x):
    return tw.scan(lambda total, row: (total + scaled(row).astype(x.dtype), None), x[0], x)[0]


@pytest.mark.parametrize(
    ("function", "cause", "line"),
    [
        (scaled, "a NumPy scalar f64[]", "return x / np.sqrt(64)"),
        (shifted, "a tensor f64[3]", "return x + tw.zeros(3)"),
        (tw.vmap(shifted), "a tensor f64[3]", "return x + tw.zeros(3)"),
        (tw.grad(lambda x: (scaled(x) ** 2).sum()), "a NumPy scalar", "return x / np.sqrt(64)"),
        (looped, "a NumPy scalar", "return x / np.sqrt(64)"),
    ],
)
def test_the_plan_and_the_switch_name_the_line(function, cause, line):
    with pytest.raises(tw.DTypeError) as error:
        tw.jit(function, strict_promotion=True)(X)
    for text in (str(error.value), str(tw.jit(function, device="reference").plan(X))):
        assert f"became float64 on meeting {cause}" in text
        assert text.count(f"at {__file__}:") == 1 and line in text


def test_a_graph_is_refused_too():
    b = tw.GraphBuilder()
    loss = scaled(b.affine("layer", 3, 1)(b.dense_input("x", (3,)))) ** 2
    with pytest.raises(tw.DTypeError, match=r"return x / np.sqrt\(64\)"):
        tw.Trainer(b.build(loss, strict_promotion=True)).step({"x": X})


def test_what_was_asked_for_and_the_librarys_own_work_pass():
    model, optimiser = nn.Sequential(nn.Linear(3, 5), nn.gelu, nn.LayerNorm(5)), optim.AdamW()

    def step(model, state, x):
        def loss(model):
            return nn.softmax_cross_entropy(model(x / 8**0.5), tw.arange(4)).mean()

        return optim.step(optimiser, loss, model, state), x.astype(tw.float64) + tw.zeros(3)

    compiled = tw.jit(step, strict_promotion=True, device="reference")
    assert "became float64" not in str(compiled.plan(model, optim.init(optimiser, model), X))
