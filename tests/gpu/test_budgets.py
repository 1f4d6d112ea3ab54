"""What a training step may take: launches, memory, traffic and registers."""

import importlib

import numpy as np
import pytest
from gpu import counting
from gpu.machines import opened

import tensorweld as tw
from tensorweld import nn

LAUNCHES = {"shim": {"small": 12, "wide": 12, "deep": 20}}
LAUNCHES["webgpu"] = {"small": 15, "wide": 15, "deep": 26}


@pytest.mark.parametrize("net", ["small", "wide", "deep"])
@pytest.mark.parametrize("kind", LAUNCHES)
def test_launches_and_memory(networks, kind, net):
    plan = networks.trainer(net, device=opened(kind)).plan(networks.BATCH)
    assert len(plan.kernels) + len(plan.preparations) <= LAUNCHES[kind][net]
    # Both sides' first layers, forwards and backwards, would take twice as much.
    assert plan.scratch_bytes + plan.workspace_bytes < 150e6
    if kind == "shim":
        assert sum("sqrt" in kernel.formula for kernel in plan.kernels) == 1  # the optimiser


@pytest.mark.thorough(but="small")
@pytest.mark.parametrize("net", ["small", "wide", "deep"])
def test_traffic_is_near_the_least_and_nothing_spills(networks, net):
    device, benchmark = opened("shim"), importlib.import_module("gpu_counts")
    trainer = networks.trainer(net, device=device)
    batch = networks.batch(net, size=256 if net == "small" else 2048)
    least = benchmark.least_traffic(trainer.graph.get_weights(), batch)
    launches = counting.counted(device, lambda: trainer.step(batch))
    assert counting.total(launches).traffic < benchmark.TARGET * least
    assert not any(x.spill_bytes for x in counting.resources_of(launches, 90))


def test_a_gather_loads_vectors_and_only_the_used_slots():
    device, table = opened("shim"), np.ones((50, 128), np.float32)
    ids = np.full((600, 64), -1, np.int32)
    ids[:, [0, 1, 3]] = 7
    bag = tw.jit(lambda table, ids: nn.SparseTensor(ids, 50) @ table, device=device)
    plan = bag.plan(table, ids)
    (launch,) = [
        x
        for x in counting.counted(device, lambda: bag(table, ids))
        if x.counts.store_sectors > 9000
    ]
    assert 32 * launch.counts.load_sectors == 600 * 3 * table[0].nbytes + ids.nbytes
    assert "load_vector<4>" in plan.kernels[0].source
