"""Networks that users write: their own inputs, scales, shifts and layouts."""

from dataclasses import replace

import numpy as np
import pytest
from engines.networks import assert_follows_the_floats, exported, random_weights

import tensorweld as tw
from tensorweld import chess, nn
from tensorweld.chess import SaveEntry

SMALL = chess.standard_network("small", 16)


def sides(b, board, width=16, features=None):
    features = features or chess.chess768()
    layer = b.affine("l0", features.size, width)
    return [layer(side) for side in features(board)]


def test_an_authors_shifts_and_roundings_are_taken_as_written(fens, in_c, tmp_path):
    def forward(b, board):
        halves = [nn.pairwise_mul(nn.crelu(x)) for x in sides(b, board)]
        h = chess.rescale(tw.concat(halves, axis=-1), shift=8, rounding="nearest")
        z = chess.rescale(h @ b.weights("l1w", (16, 5)), over=3, times=2, rounding="down")
        z = chess.rescale(tw.clip(0.25 - z * 2, -0.5, 1.5) + abs(z), over=7)
        return tw.sum(tw.maximum(z, -z) * b.weights("v", 5), axis=1, keepdims=True)

    save_list = [
        b"head",
        SaveEntry("l0b", "i16", 256),
        SaveEntry("l0w", "i16", 256, round=False),
        SaveEntry("l1w", "i8", 96, transpose=True),
        SaveEntry("v", "i32", 100),
    ]
    loaded = exported(chess.Network("own", forward, save_list), tmp_path)
    assert_follows_the_floats(loaded, fens, 0.2)
    raw = (tmp_path / "net.bin").read_bytes()
    bias, table = np.split(np.frombuffer(raw, "<i2", 769 * 16, 4).astype(int), [16])
    matrix = np.frombuffer(raw, "i1", 80, 4 + 769 * 32).reshape(5, 16).T.astype(int)
    rows = np.vstack([table.reshape(768, 16), np.zeros(16, int)])
    views = [
        (bias + rows[x].sum(1)).clip(0, 256) for x in chess.active_features(chess.chess768(), fens)
    ]
    h = np.hstack([(x[:, :8] * x[:, 8:] + 128) >> 8 for x in views])
    z = (h @ matrix) * 2 // 3  # 1 is 16,384, and so 8,192 once it is doubled
    z = np.trunc((2 * (2048 - z).clip(-4096, 12_288) + abs(z)) / 7).astype(int)
    total = abs(z) @ np.frombuffer(raw, "<i4", 5, 4 + 769 * 32 + 80)
    expected = np.trunc(total * 400 * 7 / (16_384 * 100))
    np.testing.assert_array_equal(loaded.evaluate(fens), expected)
    np.testing.assert_array_equal(in_c(loaded, fens), expected)
    assert chess.quantise(loaded.weights, save_list) == raw


def own_features():
    def side(view):
        attack = view.attacks()
        pairs = tw.where(attack.present, 64 * attack.kind + attack.victim_square, -1)
        pawns = view.bitboard(kind=0, theirs=0)
        files = tw.bitwise_count(
            pawns[:, None] & (0x0101010101010101 << tw.arange(8, dtype=tw.uint64))
        )
        doubled = tw.where(files > 1, 384 + tw.arange(8, dtype=tw.int32), -1)
        last = tw.max(tw.where(view.present, view.square, 0), axis=1, keepdims=True) % 8
        return tw.concat([pairs, doubled, 392 + last], axis=1)

    return chess.FeatureSet(400, lambda board: tuple(map(side, board.views(mirrored=True))), "own")


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.thorough(but="True")
def test_own_inputs_and_buckets_reach_the_description_and_the_c(joined, fens, in_c, tmp_path):
    features = own_features() + chess.pawn_pairs() if joined else own_features()
    buckets = chess.OutputBuckets(4, lambda board: (board.king >> 5) * 2 + (board.their_king >> 5))
    network = chess.perspective_network("own", 16, features=features, buckets=buckets)
    loaded = exported(network, tmp_path)
    assert_follows_the_floats(loaded, fens)
    np.testing.assert_array_equal(in_c(loaded, fens), loaded.evaluate(fens))
    found = chess.load_network(tmp_path / "c.bin").evaluate(fens)
    np.testing.assert_array_equal(found, loaded.evaluate(fens))


def test_a_built_in_set_with_other_indices_is_not_taken_for_it(fens, in_c, tmp_path):
    usual = chess.chess768()
    swapped = replace(usual, indices=lambda board: usual.indices(board)[::-1])
    loaded = exported(chess.perspective_network("own", 16, features=swapped), tmp_path)
    np.testing.assert_array_equal(in_c(loaded, fens), loaded.evaluate(fens))


def test_inputs_from_numpy_need_the_definition(fens, tmp_path):
    buckets = chess.OutputBuckets(2, chess.from_numpy(lambda x: x.piece_count // 17))
    loaded = exported(chess.perspective_network("own", 16, buckets=buckets), tmp_path)
    assert_follows_the_floats(loaded, fens)
    loaded.save(tmp_path / "x.bin")
    with pytest.raises(chess.ChessError, match=r"needs its definition.*comes from Python"):
        chess.load_network(tmp_path / "x.bin").evaluate(fens)
    with pytest.raises(chess.ChessError, match="own has no C: its input bucket"):
        loaded.c_source()


def test_any_order_and_floats_and_hostile_names_work(fens, in_c, tmp_path):
    order = np.random.default_rng(0).permutation(32)

    def forward(b, board):
        x = tw.concat([nn.screlu(x) for x in sides(b, board)], axis=-1)
        return b.affine('*/ int "\n', 32, 1)(x) * b.weights("int", 1)

    save_list = [
        SaveEntry("l0w"),
        SaveEntry("l0b"),
        SaveEntry('*/ int "\nw', "i16", 32, transform=lambda x: 2 * x[order]),
        SaveEntry('*/ int "\nb', "i16", 64),
        SaveEntry("int", "i8", 100),
    ]
    network = chess.Network("own", forward, save_list)
    loaded = exported(network, tmp_path, random_weights(network) | {"int": np.float32([0.9])})
    assert_follows_the_floats(loaded, fens, 0.001)
    np.testing.assert_array_equal(in_c(loaded, fens), loaded.evaluate(fens))


def with_activation(function):
    def forward(b, board):
        return b.affine("l1", 32, 1)(tw.concat([*map(function, sides(b, board))], axis=-1))

    return replace(SMALL, forward=forward)


def with_entry(position, entry):
    return replace(
        SMALL, save_list=[entry if n == position else x for n, x in enumerate(SMALL.save_list)]
    )


def factorised_otherwise():
    def forward(b, board):
        table = b.weights("l0w", (1536, 4)) + tw.repeat(b.weights("l0f", (768, 4)), 2, axis=0)
        return tw.sum(chess.king_buckets([0, 1] * 32)(board)[0] @ table, axis=1, keepdims=True)

    return chess.Network("small", forward, [SaveEntry("l0w", "i16", 64, factoriser="l0f")])


@pytest.mark.parametrize(
    ("network", "cause"),
    [
        (with_activation(tw.tanh), "no counterpart of tanh"),
        (with_activation(lambda x: x / (1 + abs(x))), "no counterpart of this divide"),
        (with_activation(lambda x: tw.where(x > 0, x, x / 10)), "where that is no minimum"),
        (with_entry(3, b""), "the save list lacks l1b"),
        (with_entry(3, SaveEntry("l1b", "i16", 1000)), "l1_sum at 4161600 and l1b_values at 1000"),
        (with_entry(2, SaveEntry("l1w", "i16", transform=np.square)), "transform of l1w does more"),
        (factorised_otherwise(), "adds l0f to l0w otherwise than the save list"),
    ],
)
def test_a_network_without_an_integer_form_names_the_cause(network, cause, tmp_path):
    with pytest.raises(chess.ChessError, match=f"small has no integer form: .*{cause}"):
        exported(network, tmp_path).evaluate("4k3/8/8/8/8/8/4P3/4K2R b")


def test_rescaling_leaves_floats_alone_and_refuses_nonsense():
    x = tw.asarray([0.3])
    assert chess.rescale(x, shift=9) is x
    for settings in ({"shift": -1}, {"over": 0}, {"times": 1.5}, {"rounding": "up"}, {"bits": 16}):
        with pytest.raises(chess.ChessError, match=f"rescale: {next(iter(settings))}"):
            chess.rescale(x, **settings)
