"""Exported functions, linked as their users would link them."""

import ctypes
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorweld as tw
from tensorweld import nn
from tensorweld._backends.cpu import host


def needs(*programs):
    missing = [name for name in programs if not shutil.which(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


pytestmark = needs("cc")
RANDOM = np.random.default_rng(0)
TABLE, HEAD = (tw.asarray(RANDOM.normal(size=s).astype("f4")) for s in [(300, 48), (48, 5)])
IDS = RANDOM.integers(-1, 300, (37, 9)).astype(np.int32)
GUARD = 256


def score(ids):
    return nn.softmax(nn.screlu(nn.SparseTensor(ids, 300) @ TABLE) @ HEAD)


class Linked:
    """The object in a shared library. Scratch is dirty, misaligned and has guards at both ends."""

    def __init__(self, folder, function, *examples, name="score", **options):
        code, header = tw.export(function, *examples, path=folder / name, **options)
        library = folder / f"{name}.so"
        subprocess.run(
            ["cc", "-shared", "-Wl,-z,defs,-z,text", code, "-lm", "-o", library], check=True
        )
        loaded = ctypes.CDLL(str(library))
        self.run, self.bytes = loaded[name], loaded[f"{name}_scratch_bytes"]
        self.bytes.restype, self.header = ctypes.c_size_t, header.read_text()

    def __call__(self, inputs, like, sizes=()):
        sizes = [*map(ctypes.c_size_t, sizes)]
        scratch = np.full(self.bytes(*sizes) + 2 * GUARD + 1, 0xFF, np.uint8)[1:]
        outputs = [np.ones(y.shape, y.dtype) for y in like]
        pointers = [ctypes.c_void_p(x.ctypes.data if x.size else None) for x in (*inputs, *outputs)]
        status = self.run(ctypes.c_void_p(scratch[GUARD:].ctypes.data), *sizes, *pointers)
        assert (scratch[:GUARD] == 0xFF).all() and (scratch[-GUARD:] == 0xFF).all()
        return status, outputs


def assert_same_bits(linked, function, inputs, sizes=(), **options):
    expected = [*map(np.asarray, tw.tree.leaves(tw.jit(function, threads=1, **options)(*inputs)))]
    status, found = linked(tw.tree.leaves(inputs), expected, sizes)
    assert status == 0
    assert [y.tobytes() for y in found] == [y.tobytes() for y in expected]


def with_loops(x):
    total, steps = tw.scan(lambda carry, row: (tw.tanh(carry + row), carry.sum()), x[0], x)
    halved = tw.while_loop(lambda v: abs(v).max() > 0.1, lambda v: v / 2, total)
    chosen = tw.cond(steps[-1] > 0, tw.tan, tw.exp, halved)
    return chosen, tw.sort(x, axis=0), tw.cumulative_sum(x * np.arange(40, dtype="f4"), axis=1)


def gradients(weights, ids):
    return tw.value_and_grad(lambda w: ((nn.SparseTensor(ids, 300) @ w["a b"]) ** 2).sum())(weights)


CASES = {
    "sparse": (score, [IDS]),
    "loops": (with_loops, [RANDOM.normal(size=(50, 40)).astype("f4")]),
    "gradients": (gradients, [{"a b": np.asarray(TABLE)}, np.tile(IDS, (30, 1))]),
    "narrow": (
        lambda x, flag, unused: (x, tw.where(flag, x * x, 1), x[:0], x > 0),
        [RANDOM.normal(size=21).astype("f2"), np.array(True), np.zeros((0, 3))],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_bits_are_those_of_jit_on_one_thread(name, tmp_path):
    function, inputs = CASES[name]
    assert_same_bits(Linked(tmp_path, function, *inputs), function, inputs)


def test_threads_call_it_at_once_and_a_bad_index_is_reported(tmp_path):
    linked = Linked(tmp_path, score, tw.ShapeDtypeStruct(IDS.shape, tw.int32))
    batches = [np.roll(IDS, n, 0) for n in range(64)]
    expected = [*map(np.asarray, map(tw.jit(score, threads=1), batches))]
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda ids: linked([ids], expected[:1])[1][0], batches)
    np.testing.assert_array_equal([*found], expected)
    batches[0][5, 5] = 300
    assert linked(batches[:1], expected[:1])[0] > 0


def test_run_time_sizes_are_arguments(tmp_path):
    def function(ids, scale):
        return score(ids) * scale[2:].sum(), ids[:, 0]

    axes = {"ids": {0: "Batch size"}, "scale": {0: "int"}}
    linked = Linked(tmp_path, tw.jit(function, dynamic_axes=axes), IDS, np.ones(4, "f4"))
    assert "size_t score_scratch_bytes(size_t batch_size, size_t int_);" in linked.header
    assert "float32 [batch_size, 5]" in linked.header
    for rows in (0, 1, 37, 5000):
        inputs = [np.resize(IDS, (rows, 9)), np.arange(7, dtype="f4")]
        assert_same_bits(linked, function, inputs, (rows, 7), dynamic_axes=axes)
    assert linked([IDS, np.ones(1, "f4")], [np.ones((37, 5), "f4"), IDS[:, 0]], (37, 1))[0] == -1


@pytest.mark.parametrize("name", ["run", "steps", "kernel0", "entry"])
def test_the_compilers_own_names_are_free(name, tmp_path):
    assert_same_bits(Linked(tmp_path, score, IDS, name=name), score, [IDS])


def test_an_argument_is_not_overwritten_although_jit_donates_it(tmp_path):
    x = np.arange(4.0)
    linked = Linked(tmp_path, tw.jit(lambda x: x + 1, donate_argnums=0), x)
    assert linked([x], [x])[1][0].tolist() == [1, 2, 3, 4]
    assert x.tolist() == [0, 1, 2, 3]


C_PROGRAM = """
#include <stdio.h>
#include <stdlib.h>
#include "score.h"
#include "other.h"
int main(void) {
    static int32_t ids[37 * 9];
    static float result[37 * 5];
    if (fread(ids, sizeof ids, 1, stdin) != 1 || !other_scratch_bytes()) return 9;
    int status = score(malloc(score_scratch_bytes()), ids, result);
    fwrite(result, sizeof result, 1, stdout);
    return status;
}
"""
RUST_PROGRAM = """
use std::io::{Read, Write};
extern "C" {
    fn score_scratch_bytes() -> usize;
    fn score(scratch: *mut u8, ids: *const i32, result: *mut f32) -> i32;
}
fn main() {
    let mut bytes = Vec::new();
    std::io::stdin().read_to_end(&mut bytes).unwrap();
    let ids: Vec<i32> =
        bytes.chunks(4).map(|x| i32::from_ne_bytes([x[0], x[1], x[2], x[3]])).collect();
    let mut result = [0f32; 37 * 5];
    let mut scratch = vec![0u8; unsafe { score_scratch_bytes() }];
    assert_eq!(unsafe { score(scratch.as_mut_ptr(), ids.as_ptr(), result.as_mut_ptr()) }, 0);
    std::io::stdout().write_all(&result.map(f32::to_ne_bytes).concat()).unwrap();
}
"""
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic", "score.o", "other.o", "-lm"]
ARM = "aarch64-linux-gnu-gcc"
ON_X86 = pytest.mark.skipif(not host.processor().is_x86, reason="needs an x86-64 processor")


@pytest.mark.parametrize(
    ("command", "target", "emulator"),
    [
        (["cc", "-std=c99", "main.c", *STRICT], None, []),
        pytest.param(["c++", "main.cpp", *STRICT], None, [], marks=needs("c++")),
        pytest.param(["rustc", "main.rs", "-Clink-arg=score.o"], None, [], marks=needs("rustc")),
        pytest.param(["cc", "main.c", *STRICT], "x86-64", [], marks=ON_X86),
        pytest.param(
            [ARM, "-static", "main.c", *STRICT],
            "aarch64-linux",
            ["qemu-aarch64"],
            marks=needs(ARM, "qemu-aarch64"),
        ),
    ],
    ids=["C", "C++", "Rust", "SSE2", "Arm"],
)
def test_programs_link_with_the_c_library_alone(command, target, emulator, tmp_path):
    tw.export(score, IDS, path=tmp_path / "score", target=target)
    awkward = {"*/ class": 1.0, "class": 2.0, "NULL": 3.0, "größe\n#error": 4.0, "": 5.0}
    tw.export(
        lambda scratch, new: (scratch, new), 1.0, awkward, path=tmp_path / "other.o", target=target
    )
    for name, text in [("main.c", C_PROGRAM), ("main.cpp", C_PROGRAM), ("main.rs", RUST_PROGRAM)]:
        (tmp_path / name).write_text(text)
    subprocess.run([*command, "-o", "main"], cwd=tmp_path, check=True)
    output = subprocess.check_output([*emulator, tmp_path / "main"], input=IDS.tobytes())
    hidden = np.where(IDS[..., None] >= 0, np.asarray(TABLE, float)[IDS], 0).sum(1).clip(0, 1) ** 2
    powers = np.exp(hidden @ np.asarray(HEAD))
    expected = powers / powers.sum(1, keepdims=True)
    np.testing.assert_allclose(np.frombuffer(output, "f4").reshape(37, 5), expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("target", "kind", "machine"),
    [
        ("x86-64-v3-windows", "COFF", None),
        ("aarch64-dotprod-macos", "MachO", None),
        ("x86-64-v4-linux", "ELF", "X86_64"),
    ],
)
def test_other_systems_get_their_own_format(target, kind, machine, tmp_path):
    lief = pytest.importorskip("lief")
    code, _ = tw.export(score, IDS, path=tmp_path / "score", target=target)
    parsed = getattr(lief, kind).parse(str(code))
    parsed = parsed.at(0) if kind == "MachO" else parsed
    assert {"score", "score_scratch_bytes"} <= {x.name.lstrip("_") for x in parsed.symbols}
    assert machine is None or parsed.header.machine_type.name == machine


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"path": "my-model"}, "C does not allow 'my-model'"),
        ({"path": "model.v2"}, "C does not allow"),
        ({"path": "class"}, "already has a meaning"),
        ({"path": "tanf"}, "already has a meaning"),
        ({"path": "score", "target": "sparc"}, "no target 'sparc'; choose from native, x86-64"),
        ({"path": "score", "threads": 2}, "no option 'threads'"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(settings, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tw.TensorweldError, match=message):
        tw.export(score, IDS, **settings)
    assert not [*tmp_path.iterdir()]
