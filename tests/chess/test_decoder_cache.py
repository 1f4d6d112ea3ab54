"""Trouble with numba's disk cache costs a recompile only."""

import pytest

numba = pytest.importorskip("numba")

from tensorweld.chess._data.native import caching  # noqa: E402
from tensorweld.chess._data.native.compiling import kernel  # noqa: E402


def triple(x):
    return 3 * x


def loads_from_cache():
    compiled = kernel(triple)
    assert compiled(14) == 42
    return bool(compiled.stats.cache_hits)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        ("nbi", lambda data: b""),
        ("nbc", lambda data: data[:1000]),
        ("nbc", lambda data: data[:300] + bytes([data[300] ^ 1]) + data[301:]),
    ],
)
def test_a_damaged_cache_is_replaced(tmp_path, suffix, damage):
    assert not loads_from_cache()
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert [loads_from_cache(), loads_from_cache()] == [False, True]


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    loads_from_cache()
    (path,) = tmp_path.rglob("*.nbc")
    path.unlink()
    path.mkdir()
    assert [loads_from_cache(), loads_from_cache()] == [False, False]


def test_a_change_to_what_a_decoder_calls_compiles_it_again(monkeypatch):
    assert [loads_from_cache(), loads_from_cache()] == [False, True]
    monkeypatch.setattr(caching, "SOURCES_CHECKSUM", caching.SOURCES_CHECKSUM + 1)
    assert not loads_from_cache()
