"""Networks with random weights, as files."""

import numpy as np

import tensorweld as tw
from tensorweld import chess


def float_graph(network):
    """It is only an oracle, and is run once, so it is not worth compiling."""
    board = chess.Board(builder := tw.GraphBuilder())
    outputs = {"output": network.forward(builder, board)}
    return builder.build(outputs=outputs, device="reference"), board


def random_weights(network, seed=0):
    random, weights = np.random.default_rng(seed), {}
    for name, shape in float_graph(network)[0].weight_shapes.items():
        spread = 0.07 if name.startswith(("l0", "psqt")) else 0.3
        weights[name] = (
            random.normal(0.1 * (name == "l0b"), spread, shape).astype("f4").clip(-0.9, 0.9)
        )
    return weights


def exported(network, folder, weights=None):
    chess.save_quantised(folder / "net.bin", weights or random_weights(network), network.save_list)
    return chess.load_network(folder / "net.bin", network)


def in_floats(network, weights, fens):
    graph, board = float_graph(network)
    graph.set_weights(weights)
    return 400 * graph.forward(board.inputs(chess.from_fens(fens)))["output"].squeeze()


def assert_follows_the_floats(loaded, fens, share=0.06):
    """The steps round, but a wrong scale or layout would be far off."""
    expected = in_floats(loaded.network, loaded.weights, fens)
    assert np.abs(loaded.evaluate(fens) - expected).mean() < 1 + share * expected.std()
    assert expected.std() > 20
