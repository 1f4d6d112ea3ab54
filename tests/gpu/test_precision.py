"""`precision="mixed"` rounds on a GPU where it does on the CPU, and products where that pays."""

import numpy as np
import pytest
from gpu.machines import fresh_shim, opened

import tensorweld as tw
from tensorweld import chess, nn
from tensorweld._runtime import devices

RANDOM = np.random.default_rng(0)


@pytest.mark.thorough(but="webgpu|cuda")
def test_a_bag_and_its_gradient_are_rounded_as_on_the_cpu(any_device):
    def gradient(table, ids):
        return tw.grad(lambda table: ((nn.SparseTensor(ids, 20) @ table) ** 2).sum())(table)

    arrays = RANDOM.normal(size=(20, 32)).astype(np.float32), RANDOM.integers(-1, 20, (50, 6), "i4")
    settings = [(any_device, "mixed"), ("cpu", "mixed"), ("cpu", "float32")]
    found, rounded, exact = (
        np.asarray(tw.jit(gradient, device=x, precision=y)(*arrays)) for x, y in settings
    )
    assert abs(found - rounded).mean() < abs(exact - rounded).mean() / 20


@pytest.mark.thorough
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("net", ["small", "threats"])
def test_chess_networks_learn_as_on_the_cpu(device, net, deterministic):
    network, records = chess.standard_network(net, 32), chess.load_sample().training[:300]
    recipe = chess.Recipe(precision="mixed")
    ours, host = (
        chess.Model(network, recipe, device=x, deterministic=deterministic) for x in (device, "cpu")
    )
    assert "mixed_precision" in ours.trainer.plan(300).rules
    for _ in range(2):
        loss = host.trainer.step(host.batch(records))
        assert ours.trainer.step(ours.batch(records)) == pytest.approx(loss, rel=1e-3)
    found, expected = (x.trainer.get_state()["momentum"] for x in (ours, host))
    for name, array in expected.items():
        assert abs(found[name] - array).max() < 2e-2 * abs(array).max(), name


def test_products_are_rounded_only_for_tensor_cores():
    names = opened("shim"), fresh_shim(architecture=75)[0], opened("webgpu")
    assert list(map(devices.has_narrow_products, names)) == [True, False, False]
