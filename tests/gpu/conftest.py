import importlib
from pathlib import Path

import pytest
from gpu.machines import opened


@pytest.fixture(params=["webgpu", "shim", "cuda"])
def device(request):
    """Each back end. On a Mac, `webgpu` is Metal."""
    return opened(request.param)


@pytest.fixture
def networks(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("nnue_networks")


@pytest.fixture(params=["webgpu", "least", "shim", "cuda"])
def any_device(request):
    return opened(request.param)
