"""Which GPU the second of a host's two ranks takes."""

import sys
from types import SimpleNamespace

import pytest

from tensorweld._runtime import devices
from tensorweld._runtime.executable import Options
from tensorweld._train.placement import options_of_rank


@pytest.mark.parametrize(
    ("asked", "taken"), [("cuda", "cuda:1"), ("cuda:0", "cuda"), ("cuda:2", "cuda:2")]
)
def test_only_a_gpu_without_a_number_is_spread(monkeypatch, asked, taken):
    monkeypatch.setitem(
        sys.modules, "mpi4py", SimpleNamespace(MPI=SimpleNamespace(COMM_TYPE_SHARED=0))
    )
    gpus = {name: SimpleNamespace(name=name) for name in ("cuda", "cuda:1", "cuda:2")}
    monkeypatch.setattr(devices, "_opened", gpus)
    host = SimpleNamespace(rank=1, allgather=lambda x: [x, x], Free=lambda: None)
    comm = SimpleNamespace(Split_type=lambda _: host)
    assert options_of_rank(Options(asked), comm).device == taken
