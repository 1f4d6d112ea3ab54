"""Threats, pawn pairs, merged kings and the board's helpers, against plain Python."""

import json

import numpy as np
import pytest
import stormphrax

import tensorweld as tw
from tensorweld import chess

START = "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w"
BARE = "4k3/8/8/8/8/8/8/4K3 b"
CROWDED = "8/1QqQqQq1/1qQqQqQ1/1QqQqQq1/1qQqQqQ1/1QqQqQq1/8/K6k w"
SQUARES = chess.king_buckets(stormphrax.KING_BUCKETS, mirrored=True, merged_kings=True)
SETS = {
    "psq": (SQUARES, stormphrax.piece_squares),
    "pairs": (chess.pawn_pairs(), stormphrax.pawn_pairs),
    "threats": (chess.threats(), stormphrax.threats),
    "joined": (chess.pawn_pairs() + chess.threats(), stormphrax.second_table),
}


@pytest.fixture(scope="module")
def records(sample):
    made_up = chess.from_fens([START, BARE, *stormphrax.random_fens(300)])
    return np.concatenate([made_up, sample.training[::601]])


def lists(array):
    return [row[row >= 0].tolist() for row in array]


def expected(rule, records, **options):
    boards = zip(*(stormphrax.views(record, **options) for record in records), strict=True)
    return [list(map(rule, side)) for side in boards]


def computed(function, records):
    b = tw.GraphBuilder()
    board = chess.Board(b)
    outputs = {str(n): x for n, x in enumerate(function(board))}
    return list(b.build(outputs=outputs).forward(board.inputs(records)).values())


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("name", SETS)
@pytest.mark.thorough(but="cpu")
def test_inputs_follow_the_specification(records, name, device):
    features, rule = SETS[name]
    found = chess.active_features(features, records, device=device)
    assert list(map(lists, found)) == expected(rule, records)


def test_sizes_and_a_worked_example():
    assert [features.size for features, _ in SETS.values()] == [11_264, 4_560, 59_808, 64_368]
    stm, _ = chess.active_features(SETS["joined"][0], "6k1/5pp1/5n2/3p4/4P3/2N5/8/1K1R4 w")
    assert stm.tolist() == [[2795, 4298, 4464, 4975, 5979, 6657, 16372, 34713, 35054, 36736]]


@pytest.mark.parametrize("name", ["psq", "pairs", "threats"])
def test_inputs_are_the_engines_own(shared, name):
    cases = json.loads((shared / "threat_features.json").read_text())["positions"]
    records = np.frombuffer(bytes.fromhex("".join(x["record"] for x in cases)), chess.RECORD)
    first = stormphrax.PAIRS if name == "threats" else 0
    for positions in (records, [case["fen"] for case in cases]):
        found = chess.active_features(SETS[name][0], positions)
        for side, array in zip(("stm", "ntm"), found, strict=True):
            assert lists(array) == [[n - first for n in case[side][name]] for case in cases]


def test_rows_are_sorted_and_padded_over_any_number_of_positions():
    records = np.repeat(chess.from_fens([BARE, START]), [16_390, 1])
    stm, ntm = chess.active_features(chess.chess768(), records)
    assert stm.shape == ntm.shape == (16_391, 32)
    assert (stm[:-1] == [324, 764] + [-1] * 30).all()
    assert stm[-1].tolist() == sorted(
        stormphrax.unmerged_squares(next(stormphrax.views(records[-1], False)))
    )
    assert chess.active_features(chess.chess768(), records[-1])[0].tolist() == stm[-1:].tolist()
    assert chess.active_features(chess.chess768(), [])[0].shape == (0, 0)


@pytest.mark.parametrize("mirrored", [False, True])
def test_views_have_the_pieces_attacks_and_bitboards(records, mirrored):
    def read(board):
        for view in board.views(mirrored=mirrored):
            yield from (view.king, view.bitboard(), view.bitboard(kind=3, theirs=1))
            yield from (view.square, view.attack_bitboards(), *view.attacks(256))

    def bits(squares):
        return sum(1 << square for square in squares)

    arrays = computed(read, records)
    for side, boards in enumerate(expected(dict, records, mirrored=mirrored)):
        rows = zip(*arrays[12 * side : 12 * side + 12], strict=True)
        for board, (king, every, rooks, squares, covered, present, *fields) in zip(
            boards, rows, strict=True
        ):
            reached = {at: stormphrax.attacks(*piece, at, board) for at, piece in board.items()}
            assert (king, every) == (stormphrax.own_king(board), bits(board))
            assert rooks == bits(at for at in board if board[at] == (1, 3))
            assert covered.tolist() == [bits(reached[at]) for at in squares[: len(board)]] + [0] * (
                32 - len(board)
            )
            assert sorted(map(tuple, np.array(fields).T[present].tolist())) == sorted(
                (at, *board[at][::-1], end, *board[end][::-1])
                for at in board
                for end in reached[at]
                if end in board
            )
            assert all(
                0 <= x.min() <= x.max() < n for x, n in zip(fields, [64, 6, 2] * 2, strict=True)
            )


def test_reach_is_the_attacks_on_an_empty_board():
    reach = chess.Board.reach()
    for side, kind, square in np.ndindex(2, 6, 64):
        stands = kind or 8 <= square < 56
        squares = stormphrax.attacks(side, kind, square, {}) if stands else []
        assert np.flatnonzero(reach[side, kind, square]).tolist() == squares


@pytest.mark.parametrize(("width", "slots"), [(1, 1), (5, 9), (32, 32), (70, 70), (300, 40)])
def test_packing_keeps_the_order(width, slots):
    random, b = np.random.default_rng(width), tw.GraphBuilder()
    board = chess.Board(b)
    graph = b.build(outputs={"x": board.packed(b.dense_input("x", width, tw.int32), slots)})
    entries = np.full((200, width), -1)
    for row in entries:
        row[random.permutation(width)[: random.integers(slots + 1)]] = 0
    entries = np.where(entries < 0, -1, random.integers(0, 2**31, entries.shape))
    rows = [row + [-1] * (slots - len(row)) for row in lists(entries)]
    assert graph.forward({"x": entries})["x"].tolist() == rows


@pytest.mark.parametrize(
    ("features", "fen", "cause"),
    [
        (chess.threats(), CROWDED, r"1\d\d attacks on pieces, but there are only 128 slots"),
        (chess.threats(slots=39), START, "40 attacks on pieces, but there are only 39 slots"),
        (chess.pawn_pairs(), "4k3/pppppppp/8/P7/8/8/PPPPPPPP/4K3 w", "17 pawns, but .* 16 slots"),
    ],
)
def test_a_position_that_overfills_its_slots_is_named(features, fen, cause):
    with pytest.raises(chess.ChessError, match=f"position 2 has {cause}.*{fen}"):
        chess.active_features(features, [BARE, BARE, fen, BARE])


def test_naming_a_position_draws_no_second_copy_of_the_weights():
    b = tw.GraphBuilder()
    board = chess.Board(b)
    b.weights("table", (3,))
    board.attacks()
    batch = board.inputs(chess.from_fens(CROWDED))
    with pytest.raises(chess.ChessError, match="128 slots"), board.naming_positions(batch):
        raise tw.IndexRangeError("an index is out of range")
    assert [graph.weight_shapes for graph, _ in board._counters] == [{}]


def test_slots_may_be_full_and_256_hold_anything():
    for slots, fen in ((40, START), (256, CROWDED)):
        found = chess.active_features(chess.threats(slots=slots), fen)
        assert list(map(lists, found)) == expected(stormphrax.threats, chess.from_fens(fen))


@pytest.mark.parametrize("held_out", [False, True])
def test_a_run_names_the_position_that_overfills(tmp_path, held_out):
    good, bad = chess.from_fens([START] * 4), chess.from_fens([START, CROWDED, START, START])
    data, validation = (good, bad) if held_out else (bad, None)
    network = chess.perspective_network("own", 4, features=chess.threats())
    recipe = chess.Recipe(superbatches=1, batches=1, batch_size=4, buffer_size=0)
    with pytest.raises(chess.ChessError, match=f"attacks on pieces.*{CROWDED}"):
        chess.train(network, data, tmp_path, recipe, validation=validation, quiet=True)


def test_an_overfull_step_changes_no_weight():
    model = chess.Model(chess.perspective_network("own", 4, features=chess.threats()))
    before = model.graph.get_weights()
    with pytest.raises(IndexError, match="number of attacks on pieces"):
        model.trainer.step(model.batch(chess.from_fens([START, CROWDED] * 2)))
    np.testing.assert_equal(model.graph.get_weights(), before)


def test_a_joined_set_does_not_hide_a_stray_index():
    joined = chess.FeatureSet(700, chess.chess768().indices, "mine") + chess.pawn_pairs()
    with pytest.raises(IndexError, match=r"mine [sn]tm.*-1 to 699"):
        chess.active_features(joined, START)


@pytest.mark.parametrize("mirrored", [False, True])
def test_a_merged_input_shares_the_factoriser_row_of_its_piece(records, mirrored):
    table = stormphrax.KING_BUCKETS if mirrored else range(64)
    features = chess.king_buckets(table, mirrored=mirrored, merged_kings=True)
    boards = expected(dict, records, mirrored=mirrored)
    for found, side in zip(chess.active_features(features, records), boards, strict=True):
        for row, board in zip(lists(found), side, strict=True):
            ours, theirs = (divmod(at, 8) for at in board if board[at][1] == 5)
            if np.abs(np.subtract(ours, theirs)).max() > 1:  # made-up kings may touch
                shared = sorted(features.factors[n] for n in row)
                assert shared == sorted(stormphrax.unmerged_squares(board))


def test_one_table_and_two_are_the_same_network(records, any_device):
    parts = [SQUARES, chess.pawn_pairs()]
    one, two = (
        chess.perspective_network("own", 4, features=features, factorised=True)
        for features in (parts[0] + parts[1], parts)
    )
    joined, apart = (chess.Model(x, device=any_device) for x in (one, two))
    random = np.random.default_rng(0)
    shapes = joined.graph.weight_shapes
    w = {name: random.uniform(-0.1, 0.2, shape).astype("f4") for name, shape in shapes.items()}
    split = w | dict(zip(["l0w", "l0w2"], np.split(w["l0w"], [SQUARES.size]), strict=True))
    joined.graph.set_weights(w)
    apart.graph.set_weights(split)
    losses = [[x.trainer.step(x.batch(records)) for _ in range(3)] for x in (joined, apart)]
    np.testing.assert_allclose(*losses, rtol=1e-4)
    assert chess.quantise(w, one.save_list) == chess.quantise(split, two.save_list)


def board():
    return chess.Board(tw.GraphBuilder())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: chess.king_buckets([0] * 32, mirrored=True, merged_kings=True), "bucket 0 do not"),
        (lambda: chess.active_features(chess.threats, START), "expected a FeatureSet"),
        (lambda: chess.active_features(SQUARES, "8/8/8/8/8/8/8/8 w"), "exactly one king"),
        (lambda: chess.active_features(SQUARES, np.zeros(2, chess.RECORD)), "record 0"),
        (lambda: chess.active_features(chess.threats(slots=0), START), "1 to 1,024 slots"),
        (lambda: chess.FeatureSet(2, print, factors=[0, 768]), "from -1 to 767"),
        (lambda: chess.perspective_network("x", 4, features=[]), "a list of them"),
        (
            lambda: chess.perspective_network("x", 4, features=SETS["joined"][0], factorised=True),
            "needs piece squares",
        ),
        (lambda: board().bitboard(kind=6), "kind must be from 0 to 5"),
        (lambda: board().packed(board().present, 4), "signed integers"),
        (lambda: chess.SaveEntry("w", factors=[0]), "need a factoriser"),
        (
            lambda: chess.quantise(
                {"w": np.ones((2, 3)), "f": np.ones((1, 3))},
                [chess.SaveEntry("w", factoriser="f", factors=[0, 1])],
            ),
            "must name a row of f",
        ),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(chess.ChessError, match=message):
        mistake()
