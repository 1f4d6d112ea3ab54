import math
from dataclasses import replace

import numpy as np
import pytest

from tensorweld.chess import (
    FILTERS,
    RECORD,
    ChessError,
    DataError,
    Dataset,
    Filter,
    from_fens,
    to_fens,
)
from tensorweld.chess._data import chances


def tactical(ply):
    return ply.board.is_capture(ply.move) or ply.move.promotion


def kept_by_viriformat(ply):
    enough = ply.board.ply() >= 16 and len(ply.board.piece_map()) >= 4
    return enough and abs(ply.score) < 31339 and not (tactical(ply) or ply.board.is_check())


def kept_by_binpack(ply):
    loud = tactical(ply) or ply.board.is_check() or ply.board.is_castling(ply.move)
    return ply.board.ply() >= 16 and abs(ply.score) <= 10000 and not loud


def believable(ply):
    return [ply.score <= 100, abs(ply.score) <= 100, ply.score >= -100][ply.result]


def lands_on_enemy(ply):
    return ply.board.color_at(ply.move.to_square) == (not ply.board.turn)


def lead(ply):
    values = {1: 208, 2: 781, 3: 825, 4: 1276, 5: 2538, 6: 0}
    return sum(values[p.piece_type] * (2 * p.color - 1) for p in ply.board.piece_map().values())


def exchange(ply):
    """Slowly, by playing the captures out on python-chess's board."""
    values, square = {None: 0, 1: 100, 2: 300, 3: 300, 4: 500, 5: 900}, ply.move.to_square

    def after(board, move):
        won = 100 if board.is_en_passant(move) else values[board.piece_type_at(square)]
        won += values[move.promotion] - 100 if move.promotion else 0
        board = board.copy(stack=False)
        board.push(move)
        if not (replies := board.attackers(board.turn, square)):
            return won
        if board.piece_type_at(square) == 6:
            return -math.inf
        origin = min(replies, key=lambda s: (board.piece_type_at(s), s ^ 56 * (not ply.board.turn)))
        promotes = board.piece_type_at(origin) == 1 and square >> 3 in (0, 7)
        return won - max(after(board, type(move)(origin, square, 5 if promotes else None)), 0)

    return 0 if ply.board.is_castling(ply.move) else after(ply.board, ply.move)


@pytest.mark.parametrize(
    ("format", "filter", "keeps"),
    [
        ("viriformat", None, kept_by_viriformat),
        ("binpack", None, kept_by_binpack),
        ("binpack", {"text": Filter()}, kept_by_binpack),
        ("binpack", Filter(min_pieces=25), lambda ply: len(ply.board.piece_map()) >= 25),
        ("viriformat", Filter(max_eval_incorrectness=100), believable),
        ("bulletformat", Filter(filter_check=True), lambda ply: not ply.board.is_check()),
        ("montyformat", Filter(filter_captures=True), lambda ply: not lands_on_enemy(ply)),
        ("plain", Filter(filter_captures=True), lambda ply: not lands_on_enemy(ply)),
        ("binpack", Filter(max_exchange=0), lambda ply: not tactical(ply) or exchange(ply) < 0),
        ("bulletformat", Filter(min_imbalance=781), lambda ply: abs(lead(ply)) >= 781),
        ("text", Filter(min_ply=31), lambda ply: ply.board.ply() >= 31),
    ],
)
def test_filters_agree_with_python_chess(games, encoded, write, format, filter, keeps):
    expected = np.frombuffer(games.expected, RECORD)[[bool(keeps(ply)) for ply in games.plies]]
    path = write(encoded(format) * 2)
    # A user's function takes the rules out of the decoder, so this compares the two ways.
    direct = Dataset(path, filter=filter)
    batched = Dataset(path, filter=filter, keep=lambda positions: positions.result < 3)
    assert direct.records().tobytes() == batched.records().tobytes() == expected.tobytes() * 2
    assert direct.counts == batched.counts
    assert (direct.counts.read, direct.counts.kept) == (2 * len(games.plies), 2 * len(expected))


def test_games_that_straddle_pieces_count_once(games, encoded, write):
    one, many = Dataset(write(encoded("binpack"), "one")), Dataset(write(encoded("binpack") * 70))
    assert len(many.records()) == 70 * len(one.records())
    assert many.counts.dropped == {reason: 70 * n for reason, n in one.counts.dropped.items()}


def test_user_filters_are_counted_by_name(sample):
    def has_queen(positions):
        return (positions.boards == 4).any(axis=1)

    data = Dataset(sample.held_out[:500], keep=has_queen)
    with_queen = sum("Q" in fen for fen in to_fens(sample.held_out[:500]))
    assert len(data.records()) == with_queen
    assert data.counts.dropped == {"rejected by has_queen": 500 - with_queen}


def test_random_filters_drop_at_their_rates():
    records = np.repeat(from_fens("4k3/8/8/8/8/8/4P3/4K2R w"), 20_000)
    records["score"], records["result"] = 250, 2
    x = 17 / 58
    centre = 6.87155862 * x**3 - 39.65226391 * x**2 + 90.68460352 * x + 170.66996364
    spread = 1.5 * (-7.19890710 * x**3 + 56.13947185 * x**2 - 139.91091183 * x + 182.81007427)
    for filter, share in [
        (Filter(random_fen_skip_probability=0.3), 0.7),
        (Filter(material_count_probabilities=[n / 40 for n in range(33)]), 0.9),
        (Filter(wdl_filtered=True), 1 / (1 + math.exp((centre - 250) / spread))),
    ]:
        kept = [len(Dataset(records, filter=filter, seed=seed).records()) for seed in (0, 0, 1)]
        assert kept[0] == kept[1] != kept[2]
        assert kept[0] / len(records) == pytest.approx(share, abs=0.015)


@pytest.mark.parametrize("format", ["viriformat", "plain"])
def test_exchanges_agree_with_playing_them_out(games, encoded, write, format):
    expected = [exchange(ply) for ply in games.plies]
    assert {-900, -200, 0, 100, 200, 800} <= set(expected)
    pieces = Dataset(write(encoded(format)), filter=Filter())
    assert np.concatenate([positions.exchange for positions in pieces]).tolist() == expected


def at_ply(write, plies, score=0, result=0):
    record = "fen 4k3/8/8/8/8/8/4P3/4K2R w\nscore %d\nresult %d\nply %d\ne\n"
    return write("".join(record % (score, result, ply) for ply in plies))


def test_the_figures_of_nnue_pytorch(write):
    (positions,) = Dataset(at_ply(write, [64], score=300, result=1))
    assert chances.result_by_ply(positions)[0] == pytest.approx(0.647602, abs=1e-6)
    target = FILTERS["nnue-pytorch"].piece_count_target
    assert (target[4], target[20], sum(target)) == pytest.approx((0.1875, 1.053125, 23.0015625))


def test_early_plies_are_thinned(write):
    shares = {-1: 1, 0: 0.1, 8: 0.2, 14: 0.5, 19: 0.875, 20: 1, 300: 1}
    data = Dataset(at_ply(write, list(shares) * 1500), filter=Filter(soft_min_ply=20))
    plies = np.concatenate([positions.ply for positions in data])
    assert {ply: (plies == ply).sum() / 1500 for ply in shares} == pytest.approx(shares, abs=0.04)


def test_piece_counts_reach_their_target():
    fens = [f"4k3/8/8/8/8/8/{pawns}/4K3 w" for pawns in ("P7", "PP6", "PPP5", "PPPP4")]
    records = np.repeat(from_fens(fens), [20_000, 6000, 4000, 2000])
    target = [0, 0, 0, 1, 1, 2] + [0] * 27
    for options, expected in [
        ({"piece_count_scale": 0.25}, [2000, 2000, 4000, 0]),
        ({"piece_count_least": 0.05}, [1000, 1000, 2000, 0]),
    ]:
        (kept,) = Dataset(records, filter=Filter(piece_count_target=target, **options))
        assert np.bincount(kept.piece_count, minlength=7)[3:] == pytest.approx(expected, rel=0.1)


def test_nnue_pytorch_keeps_as_much_of_a_real_file(shared):
    pytest.importorskip("numba")

    def kept(filter, **options):
        return len(Dataset(shared / "sf_small.binpack", filter=filter, **options).records())

    fillers, whole = Filter(filter_filler=True, filter_guessed_filler=True), FILTERS["nnue-pytorch"]
    assert kept(fillers) == kept(fillers, keep=lambda p: p.result < 3) == 377_630
    assert kept(replace(fillers, filter_check=True, filter_captures=True)) == 324_089
    untargeted = replace(whole, piece_count_target=None)
    assert kept(replace(untargeted, soft_min_ply=0)) == pytest.approx(196_500, rel=0.005)
    assert kept(untargeted) == pytest.approx(181_800, rel=0.005)
    assert kept(whole) == pytest.approx(33_500, rel=0.1)


def test_misuse_is_named(sample):
    with pytest.raises(DataError, match="bulletformat does not store the ply"):
        Dataset(sample.held_out, filter=Filter(min_ply=3)).records()
    with pytest.raises(DataError, match=r"must return \d+ booleans"):
        Dataset(sample.held_out, keep=lambda positions: positions.score).records()
    with pytest.raises(ChessError, match="probability"):
        Filter(random_fen_skip_probability=30)
    wrong = {"soft_min_ply": -1, "wdl_model": "x", "piece_count_target": [0] * 33}
    for name, value in (wrong | {"piece_count_least": 0, "min_imbalance": -1}).items():
        with pytest.raises(ChessError, match=name):
            Filter(**{name: value})
