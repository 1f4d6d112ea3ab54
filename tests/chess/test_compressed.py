import bz2
import gzip
import lzma
import pickle
import sys
from itertools import islice

import pytest

from tensorweld import chess
from tensorweld.chess import DataError, Dataset, Filter, Stream
from tensorweld.chess._data.readers import packed

ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
KINDS = {
    "gzip": lambda data: gzip.compress(data, 1),
    "xz": lambda data: lzma.compress(data, preset=0),
    "zstd": lambda data: pytest.importorskip(ZSTD).compress(data),
    "bzip2": lambda data: bz2.compress(data, 1),
}


def everything(path, **options):
    return Dataset(path, filter=Filter(), **options).records().tobytes()


@pytest.fixture(autouse=True)
def size_unknown_at_first(monkeypatch):
    monkeypatch.setattr(packed, "PROBE", 100)


@pytest.mark.parametrize("format", chess.FORMATS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.thorough(every=5)
def test_every_format_reads_as_it_does_unpacked(encoded, write, format, kind):
    copies = 1 + 140_000 // len(encoded(format)) if kind == "gzip" else 1
    data = encoded(format) * copies
    path = write(KINDS[kind](data) + bytes(4) + KINDS[kind](data), "packed")
    assert chess.detect_format(path) == format
    assert everything(path) == everything(write(data)) * 2


@pytest.mark.parametrize("size", [32_768, 65_536, 65_537])
def test_a_file_that_ends_with_a_piece(sample, write, size):
    data = sample.training[:size].tobytes()
    path = write(KINDS["gzip"](data))
    assert everything(path) == data
    summary = chess.summarise(path)
    assert (summary.size, summary.counts.read, summary.errors) == (path.stat().st_size, size, [])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("damage", ["cut", "cut in the trailer", "second stream"])
def test_damage_is_named_and_what_precedes_it_is_kept(sample, write, kind, damage):
    data = sample.training[:40_000].tobytes()
    whole = KINDS[kind](data)
    stored = {"cut": whole[: len(whole) * 3 // 4], "cut in the trailer": whole[:-1]}
    path = write(stored.get(damage, whole + b"?" + whole[1:]))
    with pytest.raises(DataError, match=rf"data, byte \d+: .*{kind} data (stops|is damaged)"):
        everything(path)
    skipping = Dataset(path, skip_bad=True)
    salvaged = skipping.records().tobytes()
    assert data.startswith(salvaged)
    assert len(salvaged) > len(data) // 2
    assert skipping.counts.bad["the compressed data is cut or damaged"] == 1


def test_the_length_is_estimated_from_the_start(sample, write, monkeypatch):
    monkeypatch.setattr(packed, "PROBE", 1 << 18)
    reader = Dataset(write(KINDS["gzip"](sample.training.tobytes())))._readers[0]
    assert reader.size == packed.UNKNOWN
    assert reader.length == pytest.approx(sample.training.nbytes, rel=0.05)


def test_streams_resume_and_unpack_once(encoded, sample, write, monkeypatch):
    files = [
        write(KINDS["gzip"](encoded("binpack") * 100), "a"),
        write(KINDS["gzip"](sample.training.tobytes()), "b"),
        write(KINDS["xz"](sample.training[:5000].tobytes()), "c"),
    ]

    def stream(threads=1, **options):
        data = pickle.loads(pickle.dumps(Dataset(files, threads=threads)))
        return Stream(data, 50_000, buffer_size=40_000, **options)

    with stream() as whole:
        steps = [(whole.position, next(whole).tobytes()) for _ in range(10)]
        assert whole.epoch == 1
    monkeypatch.setattr(packed, "PROBE", 200_000)  # other estimates of the lengths
    for first in (1, 4, 6):
        with stream(position=steps[first][0], threads=3) as resumed:
            batches = [batch.tobytes() for batch in islice(resumed, 3)]
        assert batches == [batch for _, batch in steps[first : first + 3]]
    data, passes, begin = Dataset(files, threads=3), [], packed.Packed._blocks
    monkeypatch.setattr(packed.Packed, "_blocks", lambda p: passes.append(p.path) or begin(p))
    list(Stream(data, loop=False))
    assert sorted(passes) == list(map(str, files))


@pytest.mark.parametrize(
    "fen", ["4k3/8/8/8/8/3P4/PP1P3P/RNBQK3 w", "7k/8/8/8/8/3P4/PP1P3P/RNBQK3 w"]
)
def test_a_position_that_starts_like_gzip_is_a_position(write, fen):
    data = chess.from_fens([fen] * 3).tobytes()
    assert data.startswith(b"\x1f\x8b\x08")
    assert everything(write(data)) == data


def test_refusals(sample, write, monkeypatch):
    data = sample.held_out[:9].tobytes()
    with pytest.raises(DataError, match="cannot be mapped"):
        chess.open_bulletformat(write(gzip.compress(data)))
    for content, cause in [
        (b"", "empty"),
        (gzip.compress(data), "compressed twice"),
        (bytes(257) + b"ustar\0" + data, "tar archive"),
    ]:
        with pytest.raises(DataError, match=cause):
            Dataset(write(gzip.compress(content)))
    path = write(KINDS["zstd"](data))
    monkeypatch.setitem(sys.modules, ZSTD, None)
    with pytest.raises(ImportError, match=r"compressed with zstd.*pip install"):
        Dataset(path)
