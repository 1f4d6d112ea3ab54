"""Each standard network: its integers against its floats, its C, and other implementations."""

import json

import numpy as np
import pytest
import stormphrax
from engines.networks import assert_follows_the_floats, exported, random_weights

from tensorweld import chess

PRESETS = {net: chess.standard_network(net, 32) for net in chess.NETWORKS}
PRESETS["crelu"] = chess.standard_network("wide", 24, activation="crelu", quantisation_aware=True)
PRESETS["three-way"] = chess.standard_network("deep", 16, three_way=True)


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.thorough(every=2)
def test_the_c_and_the_description_give_the_definitions_integers(name, fens, in_c, tmp_path):
    loaded = exported(PRESETS[name], tmp_path)
    assert_follows_the_floats(loaded, fens)
    expected = loaded.evaluate(fens)
    np.testing.assert_array_equal(in_c(loaded, fens), expected)
    described = chess.load_network(tmp_path / "c.bin")
    assert described.network is None and (tmp_path / "c.json").stat().st_size < 20_000
    np.testing.assert_array_equal(described.evaluate(fens), expected, strict=True)


@pytest.mark.parametrize("name", PRESETS)
def test_importing_and_exporting_gives_the_same_bytes(name, tmp_path):
    weights = exported(PRESETS[name], tmp_path).weights
    assert weights.keys() == random_weights(PRESETS[name]).keys()
    assert chess.quantise(weights, PRESETS[name].save_list) == (tmp_path / "net.bin").read_bytes()


@pytest.mark.parametrize("activation", ["screlu", "crelu"])
def test_sums_wrap_as_in_the_plain_evaluator(activation, fens, in_c, tmp_path):
    network = chess.standard_network("wide", 48, activation=activation)
    weights = {
        name: 130 * x if name[-1] == "w" else x for name, x in random_weights(network).items()
    }
    loaded = exported(network, tmp_path, weights | {"l0w": 2 * weights["l0w"]})
    plain = chess.QuantisedNetwork(
        tmp_path / "net.bin", hidden=48, buckets=8, activation=activation
    )
    np.testing.assert_array_equal(loaded.evaluate(fens), plain.evaluate(fens))
    np.testing.assert_array_equal(in_c(loaded, fens), plain.evaluate(fens))


def test_stormphraxs_squares_wrap_as_the_engines_do(fens, tmp_path):
    tensors = list(stormphrax.formula_tensors(64))
    tensors[4] = tensors[4] * 40  # past 46,340, where a square outgrows 32 bits
    header = chess.standard_network("threats", 64).save_list[0]
    (tmp_path / "x.nnue").write_bytes(header + b"".join(x.tobytes() for x in tensors))
    expected = [stormphrax.evaluate(tensors, x) for x in chess.from_fens(fens[::40])]
    assert chess.load_network(tmp_path / "x.nnue").evaluate(fens[::40]).tolist() == expected


def test_the_formula_network_gives_the_engines_evaluations(shared, tmp_path):
    header = chess.standard_network("threats", name="test").save_list[0]
    data = header + b"".join(x.tobytes() for x in stormphrax.formula_tensors(1024))
    (tmp_path / "test.nnue").write_bytes(data)
    cases = json.loads((shared / "threat_features.json").read_text())["positions"]
    loaded = chess.load_network(tmp_path / "test.nnue")
    assert loaded.evaluate([x["fen"] for x in cases]).tolist() == [x["formula_eval"] for x in cases]
    assert chess.quantise(loaded.weights, loaded.network.save_list) == data


@pytest.mark.parametrize("name", ["wide", "deep", "threats", "stockfish"])
@pytest.mark.thorough(but="wide|deep")
def test_sorting_neurons_clusters_zeros_and_changes_no_evaluation(name, fens, tmp_path):
    network = PRESETS[name]
    weights = random_weights(network)
    weights["l0b"] = np.random.default_rng(1).normal(0, 0.5, 32).astype("f4")
    before = exported(network, tmp_path, weights)
    after = before.with_sorted_neurons(fens[::2])
    np.testing.assert_array_equal(after.evaluate(fens), before.evaluate(fens))
    zeros = ((x.trace(fens[1::2])["l0_joined"].reshape(-1, 4) == 0).all(1) for x in (before, after))
    first, second = (x.mean() for x in zeros)
    assert second > first + 0.03
