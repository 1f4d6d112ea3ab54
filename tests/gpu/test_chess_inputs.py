"""Threats and pawn pairs are computed on the GPU, with or without 64-bit integers."""

import numpy as np
import pytest
import stormphrax
from gpu.machines import opened, restricted

import tensorweld as tw
from tensorweld import chess


@pytest.fixture(params=["webgpu", "without int64", "shim", "cuda"], scope="module")
def gpu(request):
    return restricted([]) if request.param == "without int64" else opened(request.param)


@pytest.mark.thorough(but="shim|cuda")
def test_the_threat_network_learns_as_on_the_host(gpu):
    records = chess.from_fens(list(stormphrax.random_fens(301)))
    records["score"] = np.arange(301) * 4 - 600
    ours, host = (chess.Model(chess.standard_network("threats", 8), device=x) for x in (gpu, "cpu"))
    loss = host.trainer.step(host.batch(records))
    assert ours.trainer.step(ours.batch(records)) == pytest.approx(loss, rel=1e-5)
    found, expected = (x.trainer.get_state()["momentum"] for x in (ours, host))
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, 1e-4, 3e-5 * abs(array).max(), err_msg=name)


@pytest.mark.thorough(but="cuda|without int64")
def test_inputs_are_exact_and_never_cut(gpu):
    records = chess.from_fens(list(stormphrax.random_fens(100, seed=1)))
    features = chess.pawn_pairs() + chess.threats()
    found = chess.active_features(features, records, device=gpu)
    for record, *rows in zip(records, *found, strict=True):
        expected = list(map(stormphrax.second_table, stormphrax.views(record)))
        assert [row[row >= 0].tolist() for row in rows] == expected
    with pytest.raises(chess.ChessError, match="position 0 has 17 pawns"):
        chess.active_features(features, "4k3/pppppppp/8/P7/8/8/PPPPPPPP/4K3 w", device=gpu)


def test_bitboards(device):
    b, records = tw.GraphBuilder(), chess.from_fens(list(stormphrax.random_fens(20)))
    board = chess.Board(b)
    _, view = board.views(mirrored=True)
    outputs = {"pawns": view.bitboard(kind=0), "attacks": view.attack_bitboards()}
    outputs["lowest"] = tw.bitwise_trailing_zeros(outputs["attacks"])
    ours, host = (b.build(outputs=outputs, device=x) for x in (device, "reference"))
    np.testing.assert_equal(*(graph.forward(board.inputs(records)) for graph in (ours, host)))
