import shutil
import struct
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pytest

from tensorweld import chess
from tensorweld.chess import (
    ChessError,
    DataError,
    OptimiserState,
    QuantisationError,
    QuantisationWarning,
    QuantisedNetwork,
    SaveEntry,
    quantise,
)

EXAMPLE = Path(__file__).parents[2] / "examples" / "evaluate.c"


def network(hidden=24, buckets=1):
    random = np.random.default_rng(hidden)
    shapes = {"l0w": (768, hidden), "l0b": hidden, "l1w": (2 * hidden, buckets), "l1b": buckets}
    return {name: random.normal(0, 0.15, shape).astype("f4") for name, shape in shapes.items()}


def export(path, hidden, buckets):
    weights = network(hidden, buckets)
    chess.save_quantised(path, weights, chess.standard_save_list(output_buckets=buckets > 1))
    return weights


def test_layout():
    weights = {"w": np.array([[1, 2], [3, 4], [5, 6], [7, 8]]), "f": np.array([[10, 20], [30, 40]])}
    save_list = [
        b"NN",
        SaveEntry("w", "i8", transpose=True),
        SaveEntry("w", "i16", 2, factoriser="f"),
        SaveEntry("f", "i32", transform=lambda f: -f[1]),
        SaveEntry("f"),
    ]
    values = [1, 3, 5, 7, 2, 4, 6, 8, 22, 44, 66, 88, 30, 52, 74, 96, -30, -40, 10, 20, 30, 40]
    assert (
        quantise(weights, save_list)
        == b"NN" + struct.pack("<8b8h2i4f", *values) + b"bulletbulletbu"
    )
    assert quantise({}, [bytes(64)]) == bytes(64)


def test_rounding():
    weights = {"w": np.array([0.25, -0.25, 1.25, -1.25, 0.2499999, 0.95, -64])}
    for round, expected in [(True, [1, -1, 3, -3, 0, 2, -128]), (False, [0, 0, 2, -2, 0, 1, -128])]:
        data = quantise(weights, [SaveEntry("w", "i8", 2, round=round)])
        assert np.frombuffer(data, "i1", 7).tolist() == expected


@pytest.mark.parametrize("value", [127.5, -128.5, np.nan, np.inf])
def test_overflow_names_the_tensor_and_keeps_the_old_file(write, value):
    path = write(b"old")
    with pytest.raises(QuantisationError, match="cannot export l1w") as caught:
        chess.save_quantised(path, {"l1w": np.array([0, value])}, [SaveEntry("l1w", "i8")])
    assert (caught.value.tensor, path.read_bytes()) == ("l1w", b"old")


def test_overflow_is_foreseen():
    weights = network() | {"l0f": np.zeros((768, 24))}
    merged = [SaveEntry("l0w", "i8", 64, factoriser="l0f")]
    with warnings.catch_warnings(action="error"):
        assert chess.warn_of_overflow(weights, chess.standard_save_list(), (-1.98, 1.98)) == []
        assert chess.warn_of_overflow(weights, merged, (-0.99, 0.99)) == []
    for save_list, limits, name in [
        (chess.standard_save_list(), (-2.1, 1), "l1b"),
        (merged, (-1.98, 1.98), "l0w"),
        (merged, {"l0w": (-0.5, 0.5)}, "l0w"),
    ]:
        with pytest.warns(QuantisationWarning, match=f"{name} may overflow"):
            assert chess.warn_of_overflow(weights, save_list, limits) == [name]


def test_bad_save_lists():
    for entry, cause in [
        (SaveEntry("l9w"), "names 'l9w'"),
        (SaveEntry("l0w", factoriser="l1w"), "factoriser l1w"),
        (SaveEntry("l0b", transpose=True), "only a matrix"),
    ]:
        with pytest.raises(ChessError, match=cause):
            quantise(network(), [entry])


@pytest.mark.parametrize(("activation", "power"), [("screlu", 2), ("crelu", 1)])
@pytest.mark.parametrize("buckets", [1, 8])
def test_integers_follow_the_float_network(sample, tmp_path, activation, power, buckets):
    weights, records = export(tmp_path / "net", 24, buckets), sample.held_out[::20]
    planes = chess.to_boards(records)[:, None, :] == np.r_[0:6, 8:14][:, None]
    turned = np.roll(planes, 6, axis=1)[:, :, np.arange(64) ^ 56]
    sums = [side.reshape(-1, 768) @ weights["l0w"] + weights["l0b"] for side in (planes, turned)]
    outputs = np.hstack(sums).clip(0, 1) ** power @ weights["l1w"] + weights["l1b"]
    expected = 400 * outputs[np.arange(len(records)), (planes.sum((1, 2)) - 2) // (32 // buckets)]
    net = QuantisedNetwork(tmp_path / "net", activation=activation)
    assert (net.hidden, net.buckets) == (24, buckets)
    assert np.abs(net.evaluate(records) - expected).mean() < 8 < expected.std() / 10


@pytest.mark.parametrize(
    ("activation", "first", "total"),
    [("screlu", [-360, 387, -439], -1_266_916), ("crelu", [-321, 412, -467], -1_606_634)],
)
def test_real_network(shared, activation, first, total):
    net = QuantisedNetwork(shared / "net_hriscu_128.bin", activation=activation)
    scores = net.evaluate(chess.open_bulletformat(shared / "batch.bf"))
    assert (scores[:3].tolist(), scores.sum()) == (first, total)


@pytest.mark.parametrize("buckets", [1, 8])
def test_the_c_example_agrees_with_the_command(sample, tmp_path, capsys, buckets):
    from tensorweld._cli.main import main

    if not (compiler := shutil.which("cc")):
        pytest.skip("needs a C compiler")
    program, net = str(tmp_path / "evaluate"), str(tmp_path / "net")
    export(net, 24, buckets)
    flags = ["-Wall", "-Wextra", "-Werror", "-DHIDDEN=24", f"-DBUCKETS={buckets}"]
    subprocess.run([compiler, *flags, "-o", program, EXAMPLE], check=True)
    fens = chess.to_fens(sample.held_out[::200])
    fens += [fen.replace(" w ", " b ") for fen in fens]
    with pytest.raises(SystemExit, match="0"):
        main(["eval", net, *fens])
    printed = capsys.readouterr().out
    assert len(set(printed.split())) > 100
    assert subprocess.check_output([program, net, *fens], text=True) == printed


def test_a_network_of_the_wrong_size_is_refused(write):
    data = quantise(network(), chess.standard_save_list())
    for content, options in [(data[:-100], {}), (data + bytes(64), {}), (data, {"hidden": 16})]:
        with pytest.raises(DataError, match="is not the size"):
            QuantisedNetwork(write(content), **options)


def filled(hidden, buckets=1, kings=1):
    shapes = {"l0w": (768 * kings, hidden), "l0b": hidden, "l1w": (2 * hidden, buckets)}
    weights = {name: np.ones(shape, "f4") for name, shape in (shapes | {"l1b": buckets}).items()}
    return quantise(weights, chess.standard_save_list())


@pytest.mark.parametrize("hidden", [16, 32, 64, 120, 128, 192, 256, 384, 512, 768, 1024, 1536])
def test_usual_shapes_are_inferred(write, hidden):
    plain = filled(hidden)
    body = plain[: 1542 * hidden + 2]
    zeros = body.ljust(len(plain), b"\0")
    for data, buckets in [(plain, 1), (body, 1), (zeros, 1), (filled(hidden, 8), 8)]:
        net = QuantisedNetwork(write(data))
        assert (net.hidden, net.buckets) == (hidden, buckets)


def test_a_length_that_another_layout_fits_is_refused(write):
    with pytest.raises(DataError, match=r"hidden 3797 with 4 .* hidden 384 .* 10 king buckets"):
        QuantisedNetwork(write(filled(384, kings=10)))
    with pytest.raises(DataError, match=r"hidden 129 with 1 .* hidden 128 with 4"):
        QuantisedNetwork(write(filled(128, 4)))
    assert QuantisedNetwork(write(filled(128, 4)), buckets=4).hidden == 128


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_steps_as_an_editor_saves_them(tmp_path, encoding):
    chess.save_optimiser_state(tmp_path, OptimiserState({"a": np.ones(1), "b": np.ones(1)}))
    (tmp_path / "step.txt").write_bytes("a, 7\r\n\r\nb,8".encode(encoding))
    assert chess.load_optimiser_state(tmp_path).steps == {"a": 7, "b": 8}
    for text in ("a,7\nb,1,000", "a,7\na,8"):
        (tmp_path / "step.txt").write_bytes(text.encode(encoding))
        with pytest.raises(DataError, match="line 2"):
            chess.load_optimiser_state(tmp_path)
    (tmp_path / "step.txt").write_bytes("".encode(encoding))
    with pytest.raises(DataError, match="empty"):
        chess.load_optimiser_state(tmp_path)


def test_optimiser_state_round_trip(tmp_path):
    weights = network()
    parts = [{name: w * factor for name, w in weights.items()} for factor in (1, 2, 3, 4)]
    state = OptimiserState(*parts, steps=dict.fromkeys(weights, 7))
    chess.save_optimiser_state(tmp_path / "optimiser_state", state)
    loaded = chess.load_optimiser_state(tmp_path, {name: w.shape for name, w in weights.items()})
    np.testing.assert_equal(vars(loaded), vars(state))
    with pytest.raises(FileExistsError):
        chess.save_optimiser_state(tmp_path / "optimiser_state", state)
    with pytest.raises(DataError, match="l0w has 18432 values"):
        chess.load_optimiser_state(
            tmp_path, {n: w.shape for n, w in weights.items()} | {"l0w": (3,)}
        )


def test_optimiser_state_bytes(tmp_path):
    chess.save_optimiser_state(tmp_path, OptimiserState({"l0b": np.ones(1)}))
    data = (tmp_path / "weights.bin").read_bytes()
    assert data == bytes.fromhex("6c30620a 01000000 00000000 0000803f")
    for end in range(len(data)):
        (tmp_path / "momentum.bin").write_bytes(data[:end])
        with pytest.raises(DataError, match=r"momentum\.bin"):
            chess.load_optimiser_state(tmp_path)


def test_real_optimiser_state(shared):
    shapes = {"l0w": (768, 128), "l0b": (128,), "l1w": (256, 1), "l1b": (1,)}
    state = chess.load_optimiser_state(shared / "bullet_small_step10", shapes)
    start = np.random.RandomState(0).normal(0, (2 / 768) ** 0.5, (768, 128))
    never_seen = slice(0, 8)  # pawns on the first rank, whose weights have only decayed
    np.testing.assert_allclose(state.weights["l0w"][never_seen], start[never_seen], rtol=2e-4)
    assert not state.velocity["l0w"][never_seen].any()
    assert state.velocity["l0w"][8:16].any(axis=1).all()
