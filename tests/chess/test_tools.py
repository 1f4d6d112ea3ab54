import tracemalloc

import numpy as np
import pytest

from tensorweld import chess
from tensorweld.chess import RECORD, ChessError, DataError, Dataset, Filter

TOOLS = [chess.convert, chess.shuffle, chess.interleave]


def numbered(sample, first, last):
    records = np.resize(sample.training, last - first)
    records["score"], records["spare"][:, 0] = divmod(np.arange(first, last), 256)
    return records


def numbers(path):
    records = np.fromfile(path, RECORD)
    return records["score"].astype(int) * 256 + records["spare"][:, 0]


@pytest.mark.parametrize("format", ["binpack", "marlinformat", "bulletformat"])
def test_text_round_trip(games, encoded, write, tmp_path, format):
    chess.convert(Dataset(write(encoded(format)), filter=Filter()), tmp_path / "text", to="text")
    chess.convert([tmp_path / "text", write(games.expected, "more")], tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == games.expected * 2


def test_shuffle_is_a_seeded_uniform_permutation(sample, write, tmp_path):
    source, orders = write(numbered(sample, 0, 100_000)), []
    for seed in (0, 0, 1):
        chess.shuffle(Dataset(source, seed=seed), tmp_path / "out", memory=1 << 20, overwrite=True)
        orders.append(numbers(tmp_path / "out"))
    assert np.array_equal(orders[0], orders[1])
    assert not np.array_equal(orders[0], orders[2])
    assert np.array_equal(np.sort(orders[0]), np.arange(100_000))
    cells = np.histogram2d(np.arange(100_000), orders[0], bins=20)[0]
    assert 280 < ((cells - 250) ** 2 / 250).sum() < 450  # chi-squared with 361 degrees of freedom


def test_interleave_keeps_each_order_and_mixes_evenly(sample, write, tmp_path):
    files = [
        write(numbered(sample, 0, 450_000), "a"),
        write(numbered(sample, 450_000, 600_000), "b"),
    ]
    chess.interleave(files, tmp_path / "out")
    order = numbers(tmp_path / "out")
    second = order >= 450_000
    assert np.array_equal(np.concatenate([order[~second], order[second]]), np.arange(600_000))
    assert np.allclose(second.reshape(100, -1).mean(axis=1), 0.25, atol=0.03)


@pytest.mark.parametrize(
    "job",
    [
        chess.convert,
        lambda source, output: chess.shuffle(source, output, memory=1 << 20),
        lambda source, _: sum(map(len, chess.Stream(source, 1024, buffer_size=40_000, loop=False))),
    ],
)
def test_memory_stays_flat(sample, write, tmp_path, job):
    peaks = []
    for copies in (1, 10):
        source = write(sample.training.tobytes() * copies)
        tracemalloc.start()
        job(source, tmp_path / f"out{copies}")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < sample.training.nbytes


@pytest.mark.parametrize("tool", TOOLS)
def test_nothing_is_lost(sample, write, tmp_path, tool):
    source, other = write(sample.training, "source"), write(b"precious", "other")
    (tmp_path / "alias").hardlink_to(source)
    with pytest.raises(ChessError, match="also an input"):
        tool(source, tmp_path / "alias", overwrite=True)
    with pytest.raises(FileExistsError, match="overwrite"):
        tool(source, other)
    with pytest.raises(DataError, match="one king"):
        tool([source, write(sample.held_out.tobytes() + bytes(32), "bad")], other, overwrite=True)
    with pytest.raises(ChessError, match="no position was kept"):
        tool(Dataset(source, filter=Filter(min_pieces=33)), other, overwrite=True)
    assert other.read_bytes() == b"precious"
    assert {path.name for path in tmp_path.iterdir()} == {"source", "other", "alias", "bad"}


def test_summary(sample, write):
    records = sample.training
    summary = chess.summarise(write(records.tobytes() + bytes(32 * 12)))
    assert [summary.losses, summary.draws, summary.wins] == np.bincount(records["result"]).tolist()
    assert (summary.lowest_score, summary.score_sum) == (
        records["score"].min(),
        records["score"].sum(),
    )
    assert (summary.counts.bad.total(), len(summary.errors)) == (12, 10)
    assert summary.errors[0].offset == records.nbytes


@pytest.mark.parametrize("tool", TOOLS)
def test_an_output_that_appears_meanwhile_is_kept(sample, tmp_path, tool):
    path = tmp_path / "out"
    with pytest.raises(FileExistsError):
        tool(sample.training[:9], path, progress=lambda *_: path.write_text("another job's"))
    assert path.read_text() == "another job's"


def test_an_input_is_known_after_a_change_of_folder(sample, tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        sample.training[:9].tofile("games.bf")
    data = Dataset("games.bf")
    monkeypatch.chdir(tmp_path / "a")
    with pytest.raises(ChessError, match="also an input"):
        chess.shuffle(data, tmp_path / "b" / "games.bf", overwrite=True)
