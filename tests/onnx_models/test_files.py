import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx_models.graphs import assert_alike, floats, onnx, parsed

import tensorweld as tw
from tensorweld._cli.main import main
from tensorweld.onnx import ModelError, load

WEIGHT, X = floats(40, 30), floats(2, 40)


def product():
    text = "g (float[batch, 40] x) => (float[batch, 30] y) { h = MatMul (x, w)\n y = Relu (h) }"
    return parsed(text, w=WEIGHT)


@pytest.fixture
def split(tmp_path):
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / "a.onnx"
    onnx.save(product(), path, save_as_external_data=True, location="a.data")
    return path


def relocate(path, location):
    proto = onnx.load(path, load_external_data=False)
    (entry,) = [x for x in proto.graph.initializer[0].external_data if x.key == "location"]
    entry.value = location
    path.write_bytes(proto.SerializeToString())


def test_external_data_is_read_from_beside_the_model(split):
    assert_alike(load(split).run(None, {"x": X}), [np.maximum(X @ WEIGHT, 0)])
    with pytest.raises(ModelError, match="load the model by its path"):
        load(split.read_bytes())


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(split, tmp_path, way):
    outside = shutil.move(split.with_suffix(".data"), tmp_path / "a.data")
    if way == "link":
        split.with_suffix(".data").symlink_to(outside)
    else:
        relocate(split, "../a.data" if way == "parent" else str(outside))
    with pytest.raises(ModelError, match="outside the model's folder"):
        load(split)


def test_external_data_that_is_cut_or_absent_is_named(split):
    data = split.with_suffix(".data")
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(ModelError, match=r"a\.data is cut short"):
        load(split)
    data.unlink()
    with pytest.raises(ModelError, match=r"'a\.data' is not beside"):
        load(split)


def test_a_cut_file_is_refused_wherever_it_is_cut():
    whole = product().SerializeToString()
    for length in [*range(120), *range(len(whole) - 90, len(whole))]:
        with pytest.raises(ModelError, match="cut short"):
            load(whole[:length])


def test_damage_gives_only_our_own_errors():
    draw, refused = random.Random(0), 0
    whole = parsed(
        """g (float[n, 4] x) => (float[n, 2] y) {
            a = Constant <value_ints = [0, 2, 2]> ()
            r = Reshape (x, a)
            s = Softmax <axis = 1> (r)
            y = MatMul (s, w) }""",
        w=floats(2),
    ).SerializeToString()
    for _ in range(1500):
        damaged = bytearray(whole)
        damaged[draw.randrange(len(whole))] = draw.randrange(256)
        try:
            load(bytes(damaged), device="reference").run(None, {"x": floats(3, 4)})
        except tw.TensorweldError:
            refused += 1
    assert refused > 1000


def test_every_missing_operator_is_listed():
    proto = parsed("""g (float[2, 2] x, bool c) => (float[] y) {
        d = Det (x)
        e = com.example.Own (d)
        y = If (c) <then_branch = a () => (float[] p) { p = RandomNormalLike (e) },
                    else_branch = b () => (float[] q) { q = Neg (e) }>
    }""")
    with pytest.raises(ModelError, match=r"support Det, RandomNormalLike, com\.example\.Own$"):
        load(proto)


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tensorweld._cli.waiting.PATIENCE", 3600.0)
    onnx.save(product(), "a.onnx")

    def run(words):
        with pytest.raises(SystemExit) as exit:
            main(["onnx", *words.split()])
        return exit.value.code, *capsys.readouterr()

    return run


def test_the_command_profiles_and_draws(command):
    code, out, _ = command("a.onnx --size batch=7 --draw a.dot")
    assert code == 0
    assert all(part in out for part in ["float32 [7, 40]", "1 kernel on cpu", "GFLOP/s", "in all"])
    assert all(part in Path("a.dot").read_text() for part in ["digraph", "before", "after"])
    assert "taking 'batch' to be 1" in command("a.onnx")[1]
    np.save("x.npy", X)
    assert "float32 [2, 40]" in command("a.onnx --input x=x.npy")[1]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("b.onnx", "b.onnx: No such file"),
        ("a.onnx --size rows=2", "no free size 'rows', but ['batch']"),
        ("a.onnx --size batch", "--size takes a name"),
        ("a.onnx --input x=a.onnx", "no .npy file"),
        ("a.onnx --draw a.onnx", "ends in .dot"),
    ],
)
def test_the_command_names_what_is_wrong(command, words, cause):
    code, _, error = command(words)
    assert code == 1
    assert cause in error


@pytest.mark.skipif(not shutil.which("cc"), reason="it links with a C compiler")
def test_the_example_takes_a_model_to_a_c_program(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "onnx_to_c.py"
    onnx.save(product(), tmp_path / "a.onnx")
    subprocess.run([sys.executable, example, "a.onnx"], cwd=tmp_path, check=True)
    subprocess.run(["cc", "main.c", "model.o", "-lm", "-o", "model"], cwd=tmp_path, check=True)
    written = subprocess.run([tmp_path / "model"], input=X[0].tobytes(), capture_output=True).stdout
    assert_alike([np.array(written.split(), np.float32)], [np.maximum(X[0] @ WEIGHT, 0)])
