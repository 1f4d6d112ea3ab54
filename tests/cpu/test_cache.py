"""The disk cache may be absent, damaged or full, and only ever costs a recompile."""

import os

import numpy as np
import pytest

import tensorweld as tw
from tensorweld._backends import cache
from tensorweld._backends.cpu import native, pool


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """A list that grows by one with each compilation."""
    pool.library()  # which is compiled once in a process
    monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path / "cache"))
    machine_code, calls = native.machine_code, []
    monkeypatch.setattr(native, "machine_code", lambda *x: calls.append(1) or machine_code(*x))
    return calls


def scaled(factor=2.0, dtype="float32", size=5, **options):
    return np.asarray(tw.jit(lambda x: x * factor, **options)(np.ones(size, dtype))).tolist()


def test_equal_programs_compile_once_and_different_ones_apart(compiles):
    assert scaled() == scaled() == [2] * 5
    assert len(compiles) == 1
    assert scaled(size=6) == [2] * 6
    assert scaled(dtype="float64") == scaled(threads=7) == [2] * 5
    assert [np.signbit(scaled(zero)[0]) for zero in (0.0, -0.0)] == [False, True]
    assert len(compiles) == 6


@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[:30], lambda x: x[:-1], lambda x: x[:200] + b"\xcc" * 9 + x[209:]],
)
def test_a_damaged_entry_is_replaced(compiles, damage):
    scaled()
    (entry,) = cache.cache_folder().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert scaled() == scaled() == [2] * 5
    assert len(compiles) == 2


def test_an_entry_under_anothers_name_is_not_run(compiles):
    scaled(2.0), scaled(3.0)
    first, second = cache.cache_folder().iterdir()
    first.write_bytes(second.read_bytes())
    assert (scaled(2.0), scaled(3.0)) == ([2] * 5, [3] * 5)


def test_a_folder_that_cannot_be_made_does_no_harm(compiles):
    cache.cache_folder().write_text("a file is in the way")
    assert scaled() == scaled() == [2] * 5
    assert len(compiles) == 2


def test_the_least_recently_used_entries_go_and_other_files_stay(compiles, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_BYTES", 3500)
    monkeypatch.setattr(cache, "_TRIM_EVERY", 1)
    cache.cache_folder().mkdir()
    (cache.cache_folder() / "notes.code").write_bytes(bytes(9000))
    for key in "abcad":
        cache.cached(key, lambda: bytes(1000))
        for path in cache.cache_folder().iterdir():  # a clock may be too coarse to order the uses
            os.utime(path, (0, path.stat().st_mtime - 10))
    assert [cache.cached(key, bytes) == bytes(1000) for key in "acdb"] == [True] * 3 + [False]
    assert (cache.cache_folder() / "notes.code").exists()
