import json
import os
import threading
import time
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest

from tensorweld.chess import ChessError, DataError, Dataset, Filter, Stream, TrainingWarning
from tensorweld.chess._data.prefetching import PIECES_AHEAD, Prefetcher
from tensorweld.chess._data.readers import text
from tensorweld.chess._data.readers.fixed import BulletformatReader


def numbered(sample, count, first=0):
    """Records that carry their own number in the three spare bytes."""
    records = np.resize(sample.training, count)
    records["spare"] = np.arange(first, first + count, dtype="<u4").view("u1").reshape(-1, 4)[:, :3]
    return records


def numbers(batches):
    return np.concatenate([batch["spare"].astype(int) @ [1, 1 << 8, 1 << 16] for batch in batches])


@pytest.mark.parametrize("count", [1, 7, 32_769, 250_000])
@pytest.mark.parametrize("buffer_size", [1, 100_000])
def test_each_epoch_yields_every_record_once(sample, count, buffer_size):
    with Stream(numbered(sample, count), count, buffer_size=buffer_size) as stream:
        first, second = numbers([next(stream)]), numbers([next(stream)])
        assert stream.epoch == 1
    assert np.array_equal(np.sort(first), np.arange(count))
    assert np.array_equal(np.sort(second), np.arange(count))
    assert count == 1 or not np.array_equal(first, second)


def test_order_depends_on_the_seed_and_not_the_batch_size(sample):
    records = numbered(sample, 200_000)
    a, b, c = (
        numbers(Stream(Dataset(records, seed=seed), size, loop=False))
        for seed, size in [(0, 1000), (0, 16_384), (1, 1000)]
    )
    assert np.array_equal(a, b)
    for other in (c, np.arange(len(a)), np.roll(a, 1)):
        assert abs(np.corrcoef(a, other)[0, 1]) < 0.03  # blocks share permutations of about 16,000
    assert np.array_equal(numbers(Stream(records, buffer_size=0, loop=False)), np.sort(a))
    assert a[:4].tolist() == [
        146121,
        28015,
        135652,
        196866,
    ]  # a change here needs a new version of the position


def test_files_are_mixed_in_proportion(sample, write):
    files = [write(numbered(sample, 600_000), "a"), write(numbered(sample, 200_000, 600_000), "b")]
    for batch in Stream(files, 50_000, buffer_size=400_000, loop=False):
        assert 0.15 < (numbers([batch]) >= 600_000).mean() < 0.35


@pytest.mark.parametrize("buffer_size", [0, 40_000])
def test_resuming_anywhere_gives_the_same_batches(encoded, write, monkeypatch, buffer_size):
    monkeypatch.setattr(text, "WINDOW", 4096)
    files = [
        write(encoded(format) * 30, format) for format in ("binpack", "viriformat", "bulletformat")
    ]
    files.append(write(encoded("plain")[:20_000].rpartition(b"fen")[0], "plain"))
    filters = {"bulletformat": Filter(random_fen_skip_probability=0.5)}

    def stream(position=None):
        data = Dataset(files, filter=filters, seed=5)
        return Stream(data, 9_001, buffer_size=buffer_size, position=position)

    with stream() as whole:
        steps = [
            (json.dumps(whole.position), next(whole).tobytes(), whole.counts) for _ in range(28)
        ]
        assert whole.epoch >= 2
    for index, (position, _, _) in enumerate(steps[:-3]):
        assert len(position) < 2000
        with stream(json.loads(position)) as resumed:
            for _, batch, counts in steps[index : index + 3]:
                assert next(resumed).tobytes() == batch
                assert resumed.counts == counts


def test_resuming_does_not_read_from_the_start(sample, write, monkeypatch):
    path = write(numbered(sample, 400_000))
    with Stream(path, 100_000, buffer_size=50_000) as stream:
        list(islice(stream, 3))
    offsets, read = [], BulletformatReader.read
    monkeypatch.setattr(BulletformatReader, "read", lambda r, c: offsets.append(c[0]) or read(r, c))
    rest = Stream(path, buffer_size=50_000, loop=False, position=stream.position)
    assert len(numbers(rest)) == 100_000
    assert min(offsets) > 32 * 230_000


def test_changed_settings_are_refused_by_name(sample, write):
    path = write(sample.held_out)
    with Stream(path) as stream:
        position = stream.position
    Stream(write(sample.held_out, "moved"), position=position).close()
    for data, options, name in [
        (Dataset(path, seed=1), {}, "seed was 0"),
        (path, {"buffer_size": 5}, "buffer_size"),
        (Dataset(path, filter=Filter(min_pieces=5)), {}, "min_pieces"),
        (write(sample.held_out[::-1], "other"), {}, "other is not the data file"),
        ([path, path], {}, "1 data files, not 2"),
    ]:
        with pytest.raises(ChessError, match=name):
            Stream(data, position=position, **options)
    for damaged in ({}, position | {"cursors": [[10**9]]}, position | {"taken": -1}):
        with pytest.raises(ChessError, match="damaged"):
            Stream(path, position=damaged)


def test_faults_reach_the_consumer(sample):
    records = sample.held_out.copy()
    records["result"][1000] = 9
    stream = Stream(records)
    for _ in range(2):
        with pytest.raises(DataError, match="byte 32000"):
            next(stream)
    with pytest.raises(ChessError, match="no position is left"):
        next(Stream(Dataset(sample.held_out, filter=Filter(min_pieces=33))))


def test_waiting_is_measured(sample):
    def slow(positions):
        time.sleep(0.01)
        return positions.result < 3

    with Stream(Dataset(sample.held_out, keep=slow)) as stream:
        assert stream.waited == 0
        list(islice(stream, 3))
        assert stream.waited > 0


def test_closed_and_dropped_streams_leave_no_thread(sample):
    before = set(threading.enumerate())
    closed, dropped = Stream(sample.held_out), Stream(sample.held_out)
    assert len(set(threading.enumerate()) - before) == 2
    closed.close()
    del dropped
    assert set(threading.enumerate()) <= before
    with pytest.raises(ChessError, match="closed"):
        next(closed)


def test_threads_share_the_batches_and_all_see_the_end(sample):
    with Stream(numbered(sample, 100_000), 500, loop=False) as stream, ThreadPoolExecutor() as pool:
        shares = [pool.submit(list, stream) for _ in range(4)]
        batches = [batch for share in shares for batch in share.result(60)]
    assert np.array_equal(np.sort(numbers(batches)), np.arange(100_000))


def test_ctrl_c_and_other_readers_do_not_wait_for_a_slow_piece(sample):
    entered, release = threading.Event(), threading.Event()

    def stuck(positions):
        entered.set()
        release.wait(60)
        return positions.score > 0

    with ThreadPoolExecutor() as pool:
        with pytest.raises(KeyboardInterrupt), Stream(Dataset(sample.held_out, keep=stuck)) as s:
            reader = pool.submit(next, s)
            entered.wait(60)
            raise KeyboardInterrupt
        with pytest.raises(ChessError, match="closed"):
            reader.result(30)
    assert s._loader.thread.is_alive()
    release.set()
    s._loader.thread.join()


def test_a_forked_process_is_refused(sample, monkeypatch):
    with Stream(sample.held_out) as stream:
        with monkeypatch.context() as child:
            child.setattr(os, "getpid", lambda: -1)
            with pytest.raises(ChessError, match="forked"):
                next(stream)
        assert len(next(stream)) == 16_384


@pytest.mark.parametrize("kind", ["random", "pure", "stored without a checksum"])
def test_resuming_warns_if_a_function_chooses_otherwise(sample, kind):
    def stream(position=None):
        random = np.random.default_rng(0)

        def keep(positions):
            return (random.normal(size=len(positions)) if kind == "random" else positions.score) > 0

        return Stream(Dataset(sample.training, keep=keep), buffer_size=5000, position=position)

    with stream() as first:
        list(islice(first, 3))
        position, following = first.position, next(first)
    if kind.startswith("stored"):
        del position["choice"]
    with stream(position) as resumed, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert np.array_equal(next(resumed), following) == (kind != "random")
    assert [warning.category for warning in caught] == [TrainingWarning] * (kind == "random")


def mixed_files(encoded, write):
    copies = {"binpack": 150, "viriformat": 40, "bulletformat": 30, "text": 1}
    return [write(encoded(format) * n, format) for format, n in copies.items()]


def digest(stream, batches):
    with stream:
        steps = [(next(stream).tobytes(), stream.position) for _ in range(batches)]
    return [(zlib.crc32(batch), position) for batch, position in steps]


@pytest.mark.parametrize("files", [slice(0, 1), slice(1, 2), slice(2, 3), slice(None)])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.thorough(but="files3|False-files1")
def test_threads_change_nothing(encoded, write, files, weighted):
    paths = mixed_files(encoded, write)[files]
    weights = [9, 5, 7, 0.1][files] if weighted else None
    filter = Filter(random_fen_skip_probability=0.2)

    def stream(threads, position=None):
        data = Dataset(paths, filter=filter, seed=3, weights=weights, threads=threads)
        return Stream(data, 50_000, buffer_size=70_000, position=position)

    alone = digest(stream(1), 24)
    assert weighted or alone[-1][1]["epoch"] >= 1
    assert digest(stream(2), 24) == digest(stream(5), 24) == alone
    assert digest(stream(3, alone[10][1]), 13) == alone[11:]


def test_a_seed_keeps_its_order_of_a_binpack(encoded, write):
    """A position of version 1 has the order of version 0.1.0, in which no piece ends at a seam."""
    path = mixed_files(encoded, write)[0]

    def order(filter, version=None):
        data = Dataset(path, filter=filter, threads=2)
        with Stream(data, 50_000, buffer_size=70_000) as stream:
            position = stream.position | ({"version": version} if version else {})
        batches = digest(Stream(data, 50_000, buffer_size=70_000, position=position), 12)
        return [checksum for checksum, _ in batches]

    usual, later = Filter(random_fen_skip_probability=0.2), Filter(soft_min_ply=20)
    assert order(usual) == order(usual, 1) != order(usual, 2)
    assert order(later) == order(later, 2)


@pytest.mark.parametrize("file", range(3))
def test_every_seam_is_where_a_piece_begins(encoded, write, file):
    reader = Dataset(mixed_files(encoded, write)[file])._readers[0]
    cursors = [reader.start]
    while reader.has_more(cursors[-1]):
        cursors.append(reader.read_piece(cursors[-1], seams=True).cursor)
    seams = {reader.seam_after(cursor, True) for cursor in cursors[:-1]}
    assert set() < {seam for seam in seams if reader.has_more(seam)} <= set(cursors)


@pytest.mark.parametrize("format", ["binpack", "viriformat"])
def test_threads_meet_faults_in_their_turn(encoded, write, format):
    with_seams = Filter(filter_captures=True)
    path = write(encoded(format) * 120 + b"\xff" * 77 + encoded(format) * 120)

    def until_the_end(threads, skip_bad):
        data, sums = Dataset(path, filter=with_seams, skip_bad=skip_bad, threads=threads), []
        with Stream(data, buffer_size=20_000, loop=False) as stream:
            try:
                for batch in stream:
                    sums.append(zlib.crc32(batch.tobytes()))
            except DataError as error:
                return sums, error.offset
            return sums, stream.counts

    assert until_the_end(4, False) == until_the_end(1, False)
    assert until_the_end(4, False)[1] == 120 * len(encoded(format))
    assert until_the_end(4, True) == until_the_end(1, True)


def test_several_threads_read_one_file_at_once(sample):
    together = threading.Barrier(3, timeout=60)

    def meet(positions):
        together.wait()
        return positions.result < 3

    data = Dataset(numbered(sample, 6 * 32_768), keep=meet, threads=3)
    before = set(threading.enumerate())
    with Stream(data, loop=False) as stream:
        assert len(numbers(stream)) == 6 * 32_768
    assert set(threading.enumerate()) <= before


def test_a_position_of_version_1_goes_on_as_it_did(encoded, write):
    """The checksums are of the batches that version 0.1.0 gives."""
    filter = Filter(
        min_ply=9, filter_check=True, wdl_filtered=True, random_fen_skip_probability=0.1
    )
    data = Dataset(mixed_files(encoded, write)[:2], filter=filter, seed=1)
    with Stream(data, buffer_size=30_000) as stream:
        first = stream.position | {"version": 1}
    for threads in (1, 3):
        data.threads = threads
        steps = digest(Stream(data, 30_000, buffer_size=30_000, position=first), 9)
        assert zlib.crc32(repr([checksum for checksum, _ in steps]).encode()) == 3374082455
        assert (steps[-1][1]["version"], steps[-1][1]["epoch"]) == (1, 2)


def test_weights_are_shares_of_the_positions(sample):
    large, small = numbered(sample, 300_000), numbered(sample, 5000, 300_000)
    with Stream(Dataset([large, small], weights=[1, 3]), loop=False) as stream:
        found = numbers(stream)
    assert np.array_equal(np.sort(found[found < 300_000]), np.arange(300_000))
    assert (found >= 300_000).mean() == pytest.approx(0.75, abs=0.01)
    with pytest.raises(ChessError, match=r"weights was \[1.0, 3.0\] and is now None"):
        Stream([large, small], position=stream.position)
    for weights, cause in [([1], "each of the 2"), ([1, 0], "above 0"), ([1, np.nan], "above 0")]:
        with pytest.raises(ChessError, match=cause):
            Dataset([large, small], weights=weights)
    data = Dataset([large, small], weights=[1, 1], keep=lambda p: numbers([p.records]) < 300_000)
    with pytest.raises(DataError, match=r"array 1: .*none of its positions"):
        next(Stream(data))


def test_details_stay_with_their_records(games, encoded, write):
    def rows(positions):
        columns = positions.ply, positions.halfmove_clock, positions.move_to, positions.in_check
        return list(zip(map(bytes, positions.records), *(c.tolist() for c in columns), strict=True))

    data = Dataset([write(encoded(f), f) for f in ("binpack", "plain")], filter=Filter(min_ply=9))
    expected = [row for positions in data for row in rows(positions)]
    with Stream(data, len(expected), details=True) as stream, Stream(data, len(expected)) as bare:
        positions = stream.next_positions()
        assert positions.records.tobytes() == next(bare).tobytes()
        assert next(stream).tobytes() == next(bare).tobytes()
    assert sorted(rows(positions)) == sorted(expected) != rows(positions)
    mixed = [write(encoded(f), f) for f in ("binpack", "text")]
    with Stream(mixed, details=True) as stream, pytest.raises(ChessError, match="text does not"):
        stream.next_positions().move_to  # noqa: B018


def test_threads_read_each_piece_once_and_hold_few(sample, monkeypatch):
    fetch, read, held, spots = Prefetcher.fetch, Prefetcher.read, [], []
    monkeypatch.setattr(Prefetcher, "read", lambda p, spot: spots.append(spot) or read(p, spot))
    monkeypatch.setattr(Prefetcher, "fetch", lambda p, m: held.append(len(p._ready)) or fetch(p, m))
    files = [*np.split(numbered(sample, 20_000), 200), numbered(sample, 200_000, 20_000)]
    found = numbers(Stream(Dataset(files, threads=2), loop=False))
    assert np.array_equal(np.sort(found), np.arange(220_000))
    assert len(spots) == len(set(spots)) == 207
    assert max(held) <= 2 * PIECES_AHEAD + 1
