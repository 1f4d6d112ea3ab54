"""Text with a header, read by the names of its columns."""

import csv
import io
import random
from dataclasses import replace

import pytest

from tensorweld import chess
from tensorweld.chess import DataError, Dataset, Filter, Recipe, Stream
from tensorweld.chess._data.readers import text

A, B = "4k3/8/8/8/8/8/4P3/4K2R b - - 3 40", "8/3k4/8/8/8/8/4P3/5RK1 w - - 0 9"
ROWS = [(A, "250", "1.0"), (B, "-17", "0.5"), (A, "0", "0.0")]
FOR_THE_MOVER = [(-250, 0), (-17, 1), (0, 2)]


def table(header, row):
    return f"{header}\n" + "".join(row.format(fen=f, score=s, result=r) + "\n" for f, s, r in ROWS)


def labels(path, **options):
    return Dataset(path, **options).records()[["score", "result"]].tolist()


@pytest.mark.parametrize("seed", range(60))
def test_any_order_separator_quoting_and_extra_columns(write, monkeypatch, seed):
    monkeypatch.setattr(text, "WINDOW", 1024)
    generator = random.Random(seed)
    spellings = [
        ("fen", "FEN", "Position"),
        ("score", "Eval", "white_score", "Evaluation (cp)"),
        ("result", "WDL", "gameResult", "Outcome"),
    ]
    columns = [
        [generator.choice(names), *cells] for names, *cells in zip(spellings, *ROWS, strict=True)
    ]
    extras = [
        ["in_check", "0", "1", "0"],
        ["move", "Qh7#", "e4", "O-O"],
        ["note", "a, b; c | d", "", 'said "1-0"'],
        ["eval_depth", "1", "0", "1"],
        ["start_fen", B, B, B],
    ]
    columns += generator.sample(extras, generator.randint(0, 4))
    generator.shuffle(columns)
    columns[:0] = [["", "0", "1", "2"]] * generator.randint(0, 1)
    out = io.StringIO()
    out.write(generator.choice(["", "Scores and results, run 7\n\n", "# made by a script\n"]))
    quoting = generator.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    header, *rows = zip(*columns, strict=True)
    writer = csv.writer(out, delimiter=generator.choice("|;\t,:"), quoting=quoting)
    writer.writerows([header, *rows * 9, header, *rows])
    path = write(out.getvalue().encode(generator.choice(["utf-8", "utf-8-sig", "utf-16"])))
    clean = write("".join(" | ".join(row) + "\n" for row in ROWS * 10), "clean")
    assert Dataset(path).records().tobytes() == Dataset(clean).records().tobytes(), out.getvalue()


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("fen | result | score", "{fen} | {result} | {score}"),
        ("fen,result,score", "{fen} | {result} | {score}"),
        ("# fen | score | in_check | result", "{fen} | {score} | 0 | {result} # a | b"),
        ("id fen result score", "7 {fen} {result} {score}"),
        ("| result | fen | score |\n|:--|--|--:|", "| {result} | {fen} | {score} |"),
        (";fen;result;score", ";{fen};{result};{score}"),
        ("#,fen,score,#moves,result", "1,{fen},{score},1,{result}"),
        ("fen\tresult\tscore", "{fen}\t\t{result}\t\t{score}"),
        ("fen\t\tresult\t\t\tscore", "{fen}\t{result}\t\t{score}"),
        ("Board evaluation results", "{fen} | {score} | {result}"),
        ("# FEN | eval | result (1 = White wins, 0 = Black wins)", "{fen} | {score} | {result}"),
        ("// fen, result, score", "{fen} | {score} | {result} # a, b, c"),
        ("fen | score | result", "{fen} | {score} | {result} | more"),
        ("fen | score | result | eval", "{fen} | {score} | {result} | 1"),
        ("fen,score,result,note", "{fen},{score},{result}"),
    ],
)
def test_headers_as_people_type_them(write, header, row):
    assert labels(write(table(header, row))) == FOR_THE_MOVER


@pytest.mark.parametrize(
    "header", ["FEN;Bewertung;Ergebnis", "fen;eval;score", "fen;cp_depth9;wdl"]
)
def test_unknown_names_in_the_usual_order_are_read_with_a_warning(write, header):
    with pytest.warns(UserWarning, match="line 1: the column .* is read as the"):
        assert labels(write(table(header, "{fen};{score};{result}"))) == FOR_THE_MOVER


def test_results_alone_are_a_book(write):
    expected = [(0, result) for _, result in FOR_THE_MOVER]
    path = write(table("fen,ply,result", "{fen},12,{result}"))
    assert (Dataset(path).formats, labels(path)) == (["book"], expected)
    with pytest.raises(DataError, match="line 1: the format text needs a column named score"):
        labels(path, format="text")
    with pytest.warns(UserWarning, match="'score' is read as the result"):
        assert labels(write(table("fen,score", "{fen},{result}"))) == expected
    with pytest.warns(UserWarning, match="no scores are read; if 'value'"):
        assert labels(write(table("fen,result,value", "{fen},{result},{score}"))) == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (table("fen,eval,score,result", "{fen},1,{score},{result}"), "1: either of 'eval' and"),
        (table("fen,stm_score,result", "{fen},{score},{result}"), "1: the score must be White's"),
        (table("fen,ply,depth", "{fen},1,0"), "1: the header names no column score"),
        (table("fen result score", "{fen}|1|0|0"), "1: the header does not fit"),
        (f"{A} | 1 | 0\nfen | result | score\n{A} | 1 | 0\n", "2: this header has other columns"),
        (table("fen,wdl,cp", "{fen},1,0") + table("fen,cp,wdl", "{fen},1,0"), "5: this header"),
        *(
            (table("fen|score|result", "{fen}|1|0") + table(header, row), "5: this header")
            for header, row in [
                ("fen|stm_score|stm_result", "{fen}|1|0"),
                ("FEN string|depth|result|score", "{fen}|9|1|0"),
                ("fen|depth|in_check", "{fen}|9|0"),
                ("# fen|result|score", "{fen}|1|0"),
            ]
        ),
    ],
)
def test_a_fault_in_a_header_cannot_be_skipped(write, content, cause):
    with pytest.raises(DataError, match=f"line {cause}"):
        labels(write(content), skip_bad=True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"3,{A},35,0,5", "has 4 columns, but this line has 5"),
        (f"3,{A},1", "has 4 columns, but this line has 3"),
        (f"3,{A},35,1.04,{B},35,1.0", "but this line has 7"),
        (f"3,{A},#+2,1.0", "whole number of centipawns; found '#"),
        (f"3,{A},35,", "the result must be"),
    ],
)
def test_rows_that_do_not_fit_are_refused_or_skipped(write, line, cause):
    path = write(table("id,fen,score,result", "1,{fen},{score},{result}") + line + "\n")
    with pytest.raises(DataError, match=f"line 5: .*{cause}"):
        labels(path)
    assert labels(path, skip_bad=True) == FOR_THE_MOVER


def test_a_header_alone_is_named(write):
    with pytest.raises(DataError, match="a header, but holds no positions"):
        Dataset(write("fen,score,result\n"))


@pytest.fixture
def scores(write):
    return write(table("FEN,Evaluation,in_check", "{fen},{score},0"), "scores.csv")


def test_missing_results_never_become_draws_in_silence(scores, tmp_path):
    for tool in (chess.convert, chess.shuffle, chess.interleave):
        with pytest.raises(DataError, match="names no column result"):
            tool(scores, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    for read in (labels, lambda path: Stream(path).close()):
        with pytest.warns(UserWarning, match="no column of results"):
            read(scores)
    for options in (
        {"filter": Filter(wdl_filtered=True)},
        {"filter": Filter(max_eval_incorrectness=5)},
        {"keep": lambda positions: positions[:].result == 1},
    ):
        with pytest.warns(UserWarning), pytest.raises(DataError, match="no column of results"):
            labels(scores, **options)
    summary = chess.summarise(scores)
    assert (summary.counts.read, summary.draws, summary.score_sum) == (3, 0, -267)


NETWORK = chess.standard_network("small", 8)
RECIPE = Recipe(superbatches=2, batches=3, batch_size=32, wdl=0)


@pytest.mark.filterwarnings("error")
def test_scores_alone_train_as_they_do_beside_results(scores, write, tmp_path):
    whole = write(table("fen,score,result", "{fen},{score},{result}"))
    runs = [
        chess.train(NETWORK, data, tmp_path / name, RECIPE, validation=data, quiet=True)
        for name, data in (("a", scores), ("b", whole))
    ]
    assert runs[0].log == runs[1].log


@pytest.mark.parametrize(
    ("network", "changes", "cause"),
    [
        (NETWORK, {"wdl": None}, "wdl is 0.2"),
        (NETWORK, {"wdl": lambda moment: 0.5 * (moment.superbatch == 2)}, "wdl is 0.5"),
        (NETWORK, {"wdl": lambda moment: 0.25 * (moment.batch == 1)}, "wdl is 0.25"),
        (chess.standard_network("small", 8, three_way=True), {}, "three outputs"),
        (NETWORK, {"position_weight": lambda board: board.result}, "reads results"),
        (NETWORK, {"position_weight": chess.from_numpy(lambda p: p.result)}, "reads results"),
    ],
)
def test_a_run_that_uses_results_refuses_scores_alone(scores, tmp_path, network, changes, cause):
    with pytest.raises(DataError, match=rf"scores\.csv: .*{cause}"):
        chess.train(network, scores, tmp_path / "run", replace(RECIPE, **changes), quiet=True)


def test_validation_needs_results_too(scores, sample, tmp_path):
    with pytest.raises(DataError, match=r"scores\.csv: .*wdl is 1"):
        chess.train(NETWORK, sample.held_out, tmp_path, replace(RECIPE, wdl=1), validation=scores)


@pytest.mark.parametrize(
    "between", ["FEN string|value|winner", "# fen|eval|wdl", "# fen, by depth"]
)
def test_a_later_header_that_agrees_is_passed_over(write, between):
    row = "{fen}|{score}|{result}"
    assert labels(write(table("fen|score|result", row) + table(between, row))) == FOR_THE_MOVER * 2
