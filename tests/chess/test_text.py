import pytest

from tensorweld.chess import DataError, Dataset, Filter, detect_format, summarise
from tensorweld.chess._data.readers import text

A, B = "4k3/8/8/8/8/8/4P3/4K2R b - - 3 40", "8/3k4/8/8/8/8/4P3/5RK1 w - - 0 9"
CLEAN = f"{A} | 250 | 1.0\n{B} | -17 | 0.5\n{A} | 0 | 0.0\n"
BOOK = f"{A} [1.0]\n{B} [0.5]\n{A} [0.0]\n"
PLAIN = f"fen {A}\nmove e8d7\nscore -250\nply 79\nresult -1\ne\nresult 0\nfen {B}\nscore -17\ne\n"

SAVED = {
    "utf-8 mark": lambda s: s.encode("utf-8-sig"),
    "utf-16": lambda s: s.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": lambda s: ("\ufeff" + s).encode("utf-16-be"),
    "utf-16 unmarked": lambda s: s.encode("utf-16-le"),
    "utf-32": lambda s: s.encode("utf-32"),
    "utf-32 big-endian": lambda s: ("\ufeff" + s).encode("utf-32-be"),
    "windows comment": lambda s: ("# générés\n" + s).encode("cp1252"),
    "crlf": lambda s: s.replace("\n", "\r\n"),
    "cr": lambda s: s.replace("\n", "\r"),
    "no last line end": lambda s: s.rstrip(),
    "blank lines": lambda s: "\n \n" + s.replace("\n", "\n\t\n"),
    "comments": lambda s: f"// {B}\n" + s.replace("\n", " # note\n; more\n"),
    "title": lambda s: "Self-play, run 7\n" + s,
    "spacing": lambda s: "  " + s.replace(" ", " \t ").replace("\n", "  \n "),
    "typography": lambda s: s.replace(" ", "\xa0").replace("-17", "−17"),
}


def read(path, **options):
    return Dataset(path, filter=Filter(), **options).records().tobytes()


@pytest.mark.parametrize("clean", [CLEAN, BOOK, PLAIN], ids=["text", "book", "plain"])
@pytest.mark.parametrize("how", SAVED)
def test_text_as_people_save_it(write, monkeypatch, clean, how):
    expected = read(write(clean))
    assert read(write(SAVED[how](clean))) == expected
    monkeypatch.setattr(text, "WINDOW", 256)  # so that lines and records straddle pieces
    assert read(write(SAVED[how](clean * 9))) == expected * 9


@pytest.mark.parametrize(
    "spelled",
    [
        f"fen | score | result\n{A}|250|1-0\n{B}|-17|1/2-1/2\n{A}|0|0-1\n",
        f"{A} | +250 | 1,0\n{B} | -17,0 | 0,5\nFEN | Eval | WDL\n\ufeff{A} | 0 | 0,0\n",
        f"{A} | 250 | [1.0] | e8d7\n{B} | -17 | ½-½ | x\n{A} | 0 | 0 |\n",
        f"{A};250;1\n{B};-17;0,5\n;;\n{A};0;0\n",
        f"{A}\t250\t1\n{B}\t-17\t1/2\n{A}\t0\t0\n",
        f'fen,score,result\n"{A}",250,1.00\n{B},-17,"0,5"\n"{A}","0","0-1"\n',
        f"{A} [1.0] 250\n{B} [0.5] -17\n{A} [0.0] +0\n",
        f"{A} | 250 | 1.000e+00 | {B}\n{B} | -17 | 5E-01\n{A} | 0 | 0.0\n",
        f"Positions, evaluations, depth 8\n{CLEAN}",
        f"# FEN, result and score of each position\n{CLEAN}",
        f"{A[:-9]} | 250 | 1\n{B[:-4]} | -17 | .5\n{A} | 0 | 0",
    ],
)
def test_spellings_of_text(write, spelled):
    assert read(write(spelled)) == read(write(CLEAN))


@pytest.mark.parametrize(
    "spelled",
    [
        f'{A[:-5]} c9 "1-0";\n{B[:-4]} bm Kg2; id "7"; c9 "1/2-1/2";\n{A[:-5]} c9 "0-1";\n',
        f"{A[:-5]} bm Kd7; c9 1-0;\n{B[:-4]} c9 0.5; ce 0;\n{A[:-5]} id 1-0; c9 0-1; acd 1;\n",
        f'{A} id "0"; c9 "1";\n{B} c2 "0.500"; c3 "1";\n{A} c0 "{B}"; result "0-1";\n',
        f'[Event "Tuning"]\n{BOOK}',
        f'{A} "1-0"\n{B} "0,5"\n{A}; [0]\n',
        f"{A[:-5]} 1-0\n{B} 1/2-1/2\n{A[:-5]} 0.0\n",
        f"{A} | 1.0\n{B} | 0.5\n{A} | 0.0\n",
    ],
)
def test_spellings_of_books(write, spelled):
    assert read(write(spelled)) == read(write(BOOK))


@pytest.mark.parametrize(
    ("clean", "line", "cause"),
    [
        (CLEAN, f"{A} | 0.35 | 1.0", "whole number of centipawns"),
        (CLEAN, f"{A} | 1,000 | 1.0", "whole number of centipawns"),
        (CLEAN, f"{A} | 40000 | 1.0", "-32768 to 32767"),
        (CLEAN, f"{A} | 5 | -1", "the result must be"),
        (CLEAN, f"{A} | 5", "expected FEN . score . result"),
        (CLEAN, f"{A},5,0,5", "commas"),
        (CLEAN, f"{A.replace(' b ', ' x ')} | 5 | 1.0", "side to move"),
        (CLEAN, f"{A.replace('4k3', '4k4')} | 5 | 1.0", "8 ranks of 8"),
        (CLEAN, f"{A.replace('4k3', '8')} | 5 | 1.0", "one king"),
        (CLEAN, f"{A.replace('4k3', 'P3k3')} | 5 | 1.0", "pawn"),
        (CLEAN, "the engine crashed here", "expected a FEN"),
        (BOOK, B, "no result"),
        (BOOK, f'{A},35,"0,5"', "number beside"),
        (BOOK, f"{A} 1", "lone 0 or 1"),
        (BOOK, f"{A} [1.0] 35", "number beside"),
        (BOOK, f"{A} | 35 | [1.0]", "number beside"),
        (BOOK, f'{A} [1.0] c9 "0-1"', "two different results"),
        (BOOK, f'{A} bm Kd7; id "1";', "no result"),
        (BOOK, f'{A} c0 "0"; weight "0.5";', "no result"),
        (BOOK, f"{A} [1.0]{B} [1.0]", "second position"),
        (BOOK, f'"{A}" "1-0" "{B}" "1-0"', "second position"),
        (CLEAN, f"{A} | 5 | 1.0 | e8d7{B} | 5 | 1.0 | g1g2", "second position"),
        (CLEAN, f"{A} [1.0] {B} | 5 | 1.0", "second position"),
        (PLAIN, f"scroe 12\nfen {A}\nresult 1\ne", "unknown key.*no score"),
        (PLAIN, f"score=12\nfen {A}\nresult 1\ne", "unknown key.*no score"),
        (PLAIN, f"eval 12\nfen {A}\nresult 1\ne", "unknown key.*no score"),
        (PLAIN, f"result: 1-0\nfen {A}\nscore 1\ne", "unknown key.*no result"),
        (PLAIN, f"fen {A} score 12\ne", "second key"),
        (PLAIN, f"move e8d7 score 12\nfen {A}\ne", "second key"),
        (PLAIN, f"result 2\nfen {A}\ne", "1, 0 or -1"),
        (PLAIN, f"{A}\nscore 3\ne", "needs the key fen"),
    ],
)
def test_bad_lines_are_refused_or_skipped(write, clean, line, cause):
    path = write(f"{clean}{line}\n{clean}", "bad")
    with pytest.raises(DataError, match=f"bad, line {clean.count(chr(10)) + 1}: .*{cause}"):
        read(path)
    data = Dataset(path, skip_bad=True)
    assert data.records().tobytes() == read(write(clean * 2))
    assert data.counts.bad.total() == 1


@pytest.mark.parametrize("clean", [CLEAN + f"{B} | -17 | 0.5\n", BOOK, PLAIN])
def test_no_cut_changes_a_record(write, clean):
    whole, last_line = read(write(clean)), clean.index("\n", 40)
    for end in range(last_line, len(clean)):
        try:
            records = read(write(clean[:end]))
        except DataError:
            continue
        assert whole.startswith(records), clean[:end]


@pytest.mark.parametrize("window", range(48, 72))
def test_a_misspelt_key_is_found_wherever_a_piece_ends(write, monkeypatch, window):
    monkeypatch.setattr(text, "WINDOW", window)
    whole = f"fen {A}\nscore 7\ndepth 12\nply 3\nresult 1\ne\n"
    assert read(write(whole * 5)) == read(write(whole.replace("depth 12\n", "") * 5))
    with pytest.raises(DataError, match=r"line 14: .*no score"):
        read(write(whole * 2 + whole.replace("score 7\ndepth 12", "scroe 8")))


@pytest.mark.parametrize("tags", ["", f'[SetUp "1"]\n[FEN "{A}"]\n'])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_pgn_is_named(write, tags, encoding):
    assert detect_format(write(f'[White "A"]\n{tags}\n1. e4 1-0\n'.encode(encoding))) == "pgn"


@pytest.mark.parametrize("length", [text.LONGEST_LINE, 3 * text.WINDOW])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-32"])
def test_a_line_past_the_limit_is_one_fault(write, length, encoding):
    long = f"{A} | 1 | 1.0 | {'x' * length} {A} | 2 | 1.0"
    path = write(f"{CLEAN}{long}\n{CLEAN}oops\n".encode(encoding))
    errors = summarise(path).errors
    assert [error.line for error in errors] == [4, 8]
    assert "longer than 100,000 characters" in errors[0].cause
    assert read(path, skip_bad=True) == read(write(CLEAN * 2))


@pytest.mark.parametrize("run", [" ", "\t", '"', "[", "\r", "a ", "\u0315\u0300"], ids=ascii)
def test_long_runs_below_the_limit_change_nothing(write, run):
    """A quadratic pattern would take minutes over these."""
    padding = run * ((text.LONGEST_LINE - 100) // len(run))
    book = f"{A} [1.0]\n" + f"{B} [0.5] {padding}{'x # y' * (run != chr(13))}\r{A} [0.0]\n" * 4
    assert len(read(write(book), format="book")) == 9 * 32


def test_plain_carries_values_and_drops_fillers(write):
    data = Dataset(write(f"{PLAIN}score 32002\ne\nscore 5\nnote hello\ne\n"))
    assert data.records()[["score", "result"]].tolist() == [(-250, 0), (-17, 1), (5, 1)]
    assert data.counts.dropped.total() == 1


def test_a_hash_inside_an_epd_operation_is_no_comment(write):
    lines = [
        f'{A} bm Rh8#; c9 "1-0";',
        f'{B} id "game #2"; c9 "1/2-1/2"; # said "1-0"',
        f'{A} c9 "0-1";# note',
    ]
    assert read(write("\n".join(lines))) == read(write(BOOK))
