"""Adagrad against torch, and its row-wise form against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from optim.test_optimisers import GRADIENTS, START, linear_trainer, trained
from optim.test_sparse_modules import BATCHES, TABLE, WAYS, loss
from optim.test_sparse_modules import trained as trained_table

import tensorweld as tw
from tensorweld import optim


@pytest.mark.parametrize(
    "settings",
    [{}, {"lr": 0.3, "lr_decay": 0.1, "weight_decay": 0.2, "initial_accumulator_value": 0.5}],
)
def test_steps_follow_torch(settings):
    torch = pytest.importorskip("torch", reason="torch is the oracle")
    weight = torch.tensor(START, requires_grad=True)
    theirs = torch.optim.Adagrad([weight], **settings)
    for gradient in GRADIENTS:
        weight.grad = torch.tensor(gradient)
        theirs.step()
    assert_allclose(trained(linear_trainer(optim.Adagrad(**settings))), weight.detach(), atol=2e-6)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("sparse", [False, True])
def test_a_row_has_one_sum_of_its_mean_square(sparse, way):
    table, total = TABLE, 0
    for ids in BATCHES:
        gradient = np.asarray(tw.grad(loss)(tw.asarray(table), ids))
        total = total + (gradient**2).mean(1, keepdims=True)
        table = table - 0.1 * gradient / (np.sqrt(total) + 1e-10)
    optimiser = optim.Adagrad(0.1, row_wise=True, sparse=sparse)
    assert_allclose(trained_table(optimiser, WAYS[way]), table, atol=1e-5)
    assert optim.init(optimiser, {"table": TABLE}).slots["sum"]["table"].shape == (len(TABLE), 1)
