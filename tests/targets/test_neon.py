"""Run the code for 64-bit Arm, thread pool included, under an emulator."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from targets.answers import check
from targets.objects import object_code
from targets.programs import CASES, training_step

from tensorweld._backends.cpu import frame, interrupts, memory, pool

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
pytestmark = pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)),
    reason="needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user",
)

PLACES = {
    "FIRST_SYMBOL": frame.Frame(0, 0, 0).symbol(0),
    "DATA_FIELD": memory.DATA_FIELD,
    **{name: getattr(frame, name) for name in ("POOL", "LAUNCH", "MEASURES", "SLOT_COUNT")},
    **{name: getattr(frame, name) for name in ("HEED", "COMMIT", "SIGNALS")},
    **{f"SIGNALS{name}": getattr(interrupts, name) for name in ("_INTERVAL", "_MAIN", "_IDENT")},
    **{
        f"POOL{name}": getattr(pool, name)
        for name in ("_THREADS", "_ACQUIRE", "_RELEASE", "_SEATS", "_SEAT")
    },
}


def link(make_case, folder):
    (folder / "program.o").write_bytes(object_code(make_case, "neon"))
    (folder / "pool.o").write_bytes(object_code(None, "neon"))
    defined = [f"-D{name}={place}" for name, place in PLACES.items()]
    files = [Path(__file__).with_name("harness.c"), "program.o", "pool.o"]
    command = [COMPILER, "-static", "-pthread", *defined, *files, "-lm", "-o", "harness"]
    subprocess.run(command, cwd=folder, check=True)


def emulate(case, arrays, folder):
    """The exit status, and the results."""
    program = case.normal()
    arrays = [*arrays, *(x.op.evaluate(x, [], {}) for x in program.tables)]
    places = dict(program.donations)
    for n, node in enumerate(program.outputs):
        if n not in places:
            places[n] = len(arrays)
            arrays.append(np.zeros(node.type.sized(case.sizes), node.dtype))
    paths = [folder / f"array{n}" for n in range(len(arrays))]
    for array, path in zip(arrays, paths, strict=True):
        array.tofile(path)
    sizes = [str(case.sizes[symbol]) for symbol in program.symbols]
    command = [EMULATOR, folder / "harness", "2", *sizes, "--", *paths]
    status = subprocess.run(command, timeout=300, check=False).returncode
    return status, [
        np.fromfile(paths[n], arrays[n].dtype).reshape(arrays[n].shape)
        for _, n in sorted(places.items())
    ]


@pytest.mark.parametrize("make_case", CASES)
def test_neon_gives_the_answer(make_case, tmp_path):
    link(make_case, tmp_path)
    status, results = emulate(make_case(), make_case().arrays, tmp_path)
    assert status == 0
    check(make_case, results)


def test_a_bad_index_stops_the_step_before_any_weight_changes(tmp_path):
    case = training_step()
    arrays = case.fresh_arrays()
    arrays[0][-1, -1] = 200
    link(training_step, tmp_path)
    status, results = emulate(case, arrays, tmp_path)
    assert status == 1
    for output, donated in case.donations.items():
        np.testing.assert_array_equal(results[output], arrays[donated])
