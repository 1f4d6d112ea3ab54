"""The threat network against PyTorch, and its export against the engine's integer arithmetic."""

import hashlib
import json

import numpy as np
import pytest
import stormphrax

from tensorweld import chess

SCALES = [255, 255, 255, 128 * (256 / 255) ** 2, 2**12, 64, 2**18, 64, 2**24]


@pytest.fixture(scope="module")
def records(sample):
    return sample.training[::301].copy()


def as_weights(tensors):
    floats = (x.astype("f4") / np.float32(n) for x, n in zip(tensors, SCALES, strict=True))
    a, b, b0, w1, b1, w2, b2, w3, b3 = floats
    w1 = np.hstack([bucket.transpose(0, 2, 1).reshape(-1, 32) for bucket in w1])
    weights = {"l0w": a, "l0w2": b, "l0b": b0, "l0f": np.zeros((768, len(b0)), "f4")}
    weights |= {"l1w": w1, "l1b": b1.ravel(), "l2w": np.hstack(w2), "l2b": b2.ravel()}
    return weights | {"l3w": w3.T, "l3b": b3}


def test_ten_steps_equal_pytorchs(records):
    pytest.importorskip("torch")
    model = chess.Model(chess.standard_network("threats", 16))
    # So narrow a layer can be all zeros, and exactly at crelu's corner the two slopes differ.
    model.graph.set_weights({"l1b": np.random.default_rng(0).normal(0, 0.01, 256)})
    expected = list(stormphrax.torch_losses(model.graph.get_weights(), records, 10))
    losses = [model.trainer.step(model.batch(records, wdl=0.2)) for _ in expected]
    np.testing.assert_allclose(losses[:3], expected[:3], rtol=2e-5)
    np.testing.assert_allclose(losses, expected, rtol=3e-3)  # Adam magnifies a corner crossed
    assert losses[-1] < 0.8 * losses[0]


def test_the_formula_network_is_exported_as_the_engines_file():
    """The hash and the evaluation are those of a file that the engine loaded."""
    network = chess.standard_network("threats", name="test")
    data = chess.quantise(as_weights(list(stormphrax.formula_tensors(1024))), network.save_list)
    assert len(data) == 89_381_984
    assert (
        hashlib.sha256(data).hexdigest()
        == "e100f3eaefcacbe2f8b12f7418c316c86fd3fb96e9982cebbc367a9a7ff6eeb8"
    )
    (example,) = chess.from_fens("6k1/5pp1/5n2/3p4/4P3/2N5/8/1K1R4 w")
    assert stormphrax.evaluate(stormphrax.read(data), example) == -823


def test_the_oracle_evaluates_as_the_engine_does(shared):
    tensors = list(stormphrax.formula_tensors(1024))
    for case in json.loads((shared / "threat_features.json").read_text())["positions"]:
        (record,) = chess.from_fens(case["fen"])
        assert stormphrax.evaluate(tensors, record) == case["formula_eval"]


@pytest.mark.parametrize(("aware", "error"), [(False, 16), (True, 8)])
@pytest.mark.thorough
def test_the_engine_computes_what_was_trained(records, aware, error):
    network = chess.standard_network("threats", 32, quantisation_aware=aware)
    model = chess.Model(network)
    for _ in range(30):
        model.trainer.step(model.batch(records))
    weights = model.graph.get_weights()
    assert abs(weights["l0f"]).mean() > 0.005
    tensors = stormphrax.read(chess.quantise(weights, network.save_list))
    floats = 400 * model.graph.forward(model.batch(records))["output"][:, 0]
    integers = np.array([stormphrax.evaluate(tensors, record) for record in records])
    assert floats.std() > 200
    assert abs(integers - floats).mean() < error


def test_the_weight_limits_are_the_widest_that_fit():
    network = chess.standard_network("threats", 4)
    weights = chess.Model(network).graph.get_weights()
    limits = dict.fromkeys(weights, (-1.98, 1.98)) | network.weight_limits
    assert chess.warn_of_overflow(weights, network.save_list, limits) == []
    wider = {name: (1.01 * low, 1.01 * high) for name, (low, high) in limits.items()}
    with pytest.warns(chess.QuantisationWarning):
        assert chess.warn_of_overflow(weights, network.save_list, wider) == ["l0w2", "l1w"]


def test_a_long_name_is_cut_between_characters():
    header = chess.standard_network("threats", 4, name="a" + "é" * 40).save_list[0]
    assert (len(header), header[16 : 16 + header[15]].decode()) == (64, "a" + "é" * 23)


def test_the_file_is_not_mistaken_for_a_plain_network(tmp_path):
    network = chess.standard_network("threats", 4)
    chess.save_quantised(
        tmp_path / "net", as_weights(list(stormphrax.formula_tensors(4))), network.save_list
    )
    with pytest.raises(chess.DataError, match="Stormphrax"):
        chess.QuantisedNetwork(tmp_path / "net")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden": 6}, "multiple of 4"),
        ({"hidden": 65_536}, "up to 65,532"),
        ({"three_way": True}, "three_way cannot be True"),
        ({"activation": "screlu"}, "activation cannot be 'screlu'"),
    ],
)
def test_designs_that_the_engine_cannot_load_are_refused(options, message):
    with pytest.raises(chess.ChessError, match=message):
        chess.standard_network("threats", **options)


def test_a_resumed_run_ends_with_the_same_bytes_even_with_more_slots(records, tmp_path):
    def train(out, superbatches, **options):
        recipe = chess.Recipe(superbatches=superbatches, batches=2, batch_size=64)
        network = chess.standard_network("threats", 4, **options)
        return chess.train(network, records, tmp_path / out, recipe, resume=True, quiet=True)

    whole = train("whole", 2).checkpoint
    train("parts", 1)
    resumed = train("parts", 2, slots=256).checkpoint
    assert (whole / "quantised.bin").read_bytes() == (resumed / "quantised.bin").read_bytes()
