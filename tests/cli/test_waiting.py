import threading

import numpy as np
import pytest

import tensorweld as tw
from tensorweld._backends.cpu import native
from tensorweld._cli import waiting


@pytest.mark.parametrize("quiet", [False, True])
def test_a_long_compile_says_what_it_is_doing(monkeypatch, tmp_path, quiet):
    monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(waiting, "PATIENCE", 0.02)
    monkeypatch.setattr(waiting, "INTERVAL", 0.01)
    lines, said, machine_code = [], threading.Event(), native.machine_code

    def show(line, **_):
        lines.append(line)
        if "machine code" in line:
            said.set()

    def slowly(*arguments):
        said.wait(0.2 if quiet else 60)
        return machine_code(*arguments)

    monkeypatch.setattr(waiting, "print", show, raising=False)
    monkeypatch.setattr(native, "machine_code", slowly)
    with waiting.long_compiles_shown():
        if quiet:
            waiting.hush()
        tw.jit(lambda x: x * 3)(np.ones(2))
    assert bool(lines) != quiet
    assert quiet or any(line.startswith("compiling: making machine code (") for line in lines)
