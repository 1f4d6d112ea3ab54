import pytest

from tensorweld.chess import ChessError, schedules

CASES = {
    "0.5": [0.5, 0.5, 0.5, 0.5],
    "Drop(1, 0.1, drop=2)": [1, 1, 0.1, 0.1],
    "step(1, 0.5, 3)": [1, 1, 1, 0.5],
    "LinearDecay(1, 0.2)": [0.8, 0.6, 0.4, 0.2],
    "linear_decay(1, 0, 2)": [0.5, 0, 0, 0],
    "CosineDecay(1, 0, 3)": [0.75, 0.25, 0, 0],
    "ExponentialDecay(16, 1)": [8, 4, 2, 1],
    "Linear(0, 0.9)": [0, 0.3, 0.6, 0.9],
    "Warmup(Drop(1, 0.5, 3), 25)": [2 / 25, 12 / 25, 22 / 25, 0.5],
    "Warmup(1, 25, hyperbola=True)": [1 / 24, 1, 1, 1],
    "Sequence(Linear(0, 0.4), Linear(0.5, 1), 2)": [0, 0.4, 0.5, 1],
    "Sequence(1, Warmup(1, 4), 1)": [1, 0.5, 1, 1],
}


@pytest.mark.parametrize(("text", "expected"), CASES.items())
def test_values_at_the_second_batch_of_four_superbatches(text, expected):
    schedule = schedules.parse(text)
    assert [schedule(schedules.Moment(s, 1, 4, 10)) for s in range(1, 5)] == pytest.approx(expected)
    assert schedules.parse(str(schedule)) == schedule


@pytest.mark.parametrize(
    "text",
    ["", "fast", "-1", "0,001", "1e999", "'1'x", "Cosine(1, 0)", "Step(1, 0.5)", "Step(1, 0.5, 0)",
     "Drop(1, 0.1, 2.5)", "print(1)", "1 + 1", "None", "True", "Step(*[1, 1, 1])",
     "Drop(1, 0.1, drop=2, drop=3)", "9" * 400, "-" * 15_000 + "1", "1+" * 9000 + "1"],
    ids=lambda text: text[:20],
)  # fmt: skip
def test_nonsense_is_refused(text):
    with pytest.raises(ChessError, match="expected a number"):
        schedules.parse(text)


def test_the_limits_of_length_and_depth():
    deepest = "Warmup(" * 100 + "1" + ", 1)" * 100
    assert schedules.parse(str(schedules.parse(deepest)))(schedules.Moment(1, 0, 1, 1)) == 1
    for text in (f"Warmup({deepest}, 1)", "-" * 100_000 + "1"):
        with pytest.raises(ChessError, match="at most 20,000 characters") as caught:
            schedules.parse(text)
        assert len(str(caught.value)) < 200
