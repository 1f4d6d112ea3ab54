import io
import sys

import pytest

from tensorweld.chess import DataError, Dataset, Filter
from tensorweld.chess._data.readers import pgn

python_chess = pytest.importorskip("chess.pgn", reason="needs python-chess")

MATCH = """[Event "match"]
[White "Müller"]
[Result "0-1"]

1. f3 {book} e5 {+0.52/11 0.10s} 2. g4 {-M2/9 0.002s, n=5}
Qh4# {+M1/1 0s, Black mates} 0-1
"""
MATCH_ROWS = [(1, -52, "0.0"), (2, -31_998, "0.0"), (3, -31_999, "0.0")]
LICHESS = """[Event "Rated Blitz game"]
[Result "1/2-1/2"]

1. e4 { [%eval 0.17] [%clk 0:03:00] } 1... f6?! $6 { Inaccuracy. } { [%eval 1.2,20] }
(1... e5 { [%eval 0.1] } (1... c5) 2. Nf3) 2. d4 { [%clk 0:02:58] } 2... g5?? { [%eval #1] }
3. h3 { [%eval -0.5] } 1/2-1/2
"""
LICHESS_ROWS = [(1, 17, "0.5"), (2, 120, "0.5"), (4, 31_998, "0.5")]


def rows(path, **options):
    """The ply, and White's score and result."""
    return [
        (ply, int(line.split(" | ")[1]), line.split(" | ")[2])
        for positions in Dataset(path, filter=Filter(), **options)
        for ply, line in zip(positions.ply.tolist(), positions.to_text().splitlines(), strict=True)
    ]


def test_each_style_scores_the_position_that_it_means(write):
    data = Dataset(write(MATCH + LICHESS), filter=Filter())
    assert rows(write(MATCH + LICHESS)) == MATCH_ROWS + LICHESS_ROWS
    assert (len(data.records()), data.counts.dropped) == (6, {"no evaluation": 3})


def test_lichess_scores_agree_with_python_chess(games, encoded, write):
    text, expected = io.StringIO(encoded("pgn").decode()), []
    while game := python_chess.read_game(text):
        nodes = [node for node in (game, *game.mainline()) if node.eval()]
        expected += [(node.ply(), node.eval().white().score()) for node in nodes]
    lichess = b"".join(b"[Event" + g for g in encoded("pgn").split(b"[Event") if b"%eval" in g)
    assert [row[:2] for row in rows(write(lichess))] == expected != []


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-32-be"),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("latin-1"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n\n", "\n").replace("\n", " "),
        lambda text: text.replace(" ", "\t "),
        lambda text: text.replace(". ", "."),
        lambda text: text.replace("0.52", "0,52").replace("1/2-1/2", "½–½").replace("-M", "−M"),
        lambda text: text.replace("[Event", "My games (round 1: 1-0)\n% a note\n\n[Event"),
    ],
)
def test_files_as_people_save_them(write, monkeypatch, change):
    monkeypatch.setattr(pgn, "WINDOW", 12_000)
    assert rows(write(change((MATCH + LICHESS) * 50))) == (MATCH_ROWS + LICHESS_ROWS) * 50


def test_games_that_give_nothing_are_counted(write):
    unfinished, atomic = MATCH.replace("0-1", "*"), '[Variant "Atomic"]\n' + MATCH
    data = Dataset(write(unfinished + atomic + MATCH), filter=Filter())
    assert len(data.records()) == 3
    reasons = {"in an unfinished game": 4, "in a variant of chess": 4, "no evaluation": 1}
    assert data.counts.dropped == reasons
    with pytest.raises(DataError, match="no finished game has evaluations"):
        Dataset(write('[Event "x"]\n\n1. e4 {good} e5 1-0\n'))


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("Qh4#", "Qh5#", 6, "not a legal move; found 'Qh5# in rnbqkbnr/"),
        ("e5", "--", 5, "not a legal move"),
        ("mates} 0-1", "mates} 1-0", 1, "Result tag disagrees"),
        ("mates} 0-1", "mates}", 1, "does not end with a result"),
        ("mates} 0-1", "mat", 6, "comment is not closed"),
        ("2. g4", "( 2. g4", 1, "does not end with a result"),
        ("2. g4", ") 2. g4", 6, "brackets do not match"),
        ("book", "[%eval lots]", 5, "an evaluation must be in pawns"),
        ('White "Müller"', 'FEN "8/8 w"', 1, "FEN cannot be read"),
        ('White "Müller"', 'FEN "3qk3/4p3/8/8/8/8/5PP1/8 w"', 1, "one king"),
    ],
)
@pytest.mark.parametrize("before", [0, 100])
def test_a_fault_names_its_line_and_costs_its_game(
    write, monkeypatch, old, new, line, cause, before
):
    monkeypatch.setattr(pgn, "WINDOW", 5000)
    path = write(MATCH * before + MATCH.replace(old, new) + LICHESS)
    with pytest.raises(DataError, match=f"line {6 * before + line}: .*{cause}"):
        rows(path)
    assert rows(path, skip_bad=True) == MATCH_ROWS * before + LICHESS_ROWS


def test_a_file_cut_anywhere_in_a_game_says_so(write):
    for length in range(1, len(LICHESS.rstrip())):
        path = write(MATCH + LICHESS[:length])
        with pytest.raises(DataError, match=r"line \d+: (the file is cut|a comment is not closed)"):
            rows(path)
        assert rows(path, skip_bad=True) == MATCH_ROWS


def test_long_games_and_the_limit(write, monkeypatch):
    monkeypatch.setattr(pgn, "WINDOW", 5000)
    monkeypatch.setattr(pgn, "LARGE_WINDOW", 20_000)
    assert rows(write(MATCH.replace("book", "x" * 9000) * 4)) == MATCH_ROWS * 4
    with pytest.raises(DataError, match=r"line 7: .*longer than"):
        rows(write(MATCH + MATCH.replace("book", "x" * 30_000) + MATCH))


def test_without_python_chess(write, monkeypatch):
    monkeypatch.setitem(sys.modules, "chess.pgn", None)
    with pytest.raises(ImportError, match=r"is PGN.*pgn extra"):
        Dataset(write(MATCH))
