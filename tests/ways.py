"""Outside `jit`, small graphs are not compiled. Tests of generated code need them to be."""

import pytest

from tensorweld._tensor import immediate, numpy_steps

BOTH_WAYS = pytest.mark.parametrize("way", ["compiled", "usual"], indirect=True)
USUAL_WAY = pytest.mark.parametrize("way", ["usual"], indirect=True)


@pytest.fixture(autouse=True)
def way(request, monkeypatch):
    if getattr(request, "param", "compiled") == "compiled":
        monkeypatch.setattr(numpy_steps, "MOST_ELEMENTS", -1)
        monkeypatch.setattr(immediate, "_known", {})
