import math

import numpy as np
import pytest

from tensorweld.chess import RECORD, ChessError, DataError, Dataset, Filter, from_fens, to_fens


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


@pytest.mark.parametrize(
    ("format", "filter", "keeps"),
    [
        ("viriformat", None, kept_by_viriformat),
        ("binpack", None, kept_by_binpack),
        ("binpack", {"text": Filter()}, kept_by_binpack),
        ("binpack", Filter(min_pieces=25), lambda ply: len(ply.board.piece_map()) >= 25),
        ("viriformat", Filter(max_eval_incorrectness=100), believable),
        ("bulletformat", Filter(filter_check=True), lambda ply: not ply.board.is_check()),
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


def test_misuse_is_named(sample):
    with pytest.raises(DataError, match="bulletformat does not store the ply"):
        Dataset(sample.held_out, filter=Filter(min_ply=3)).records()
    with pytest.raises(DataError, match=r"must return \d+ booleans"):
        Dataset(sample.held_out, keep=lambda positions: positions.score).records()
    with pytest.raises(ChessError, match="probability"):
        Filter(random_fen_skip_probability=30)
