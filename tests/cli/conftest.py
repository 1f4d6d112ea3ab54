import pytest

from tensorweld._cli import waiting


@pytest.fixture(autouse=True)
def _no_word_of_long_compiles(monkeypatch):
    """Whether a compile is long depends on the machine, and tests compare standard error."""
    monkeypatch.setattr(waiting, "PATIENCE", 3600.0)
