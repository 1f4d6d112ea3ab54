import signal
import sys
import threading
from types import SimpleNamespace

import pytest

from tensorweld import chess
from tensorweld.chess._training.checkpoints import LogRow
from tensorweld.chess._training.display import Display


@pytest.mark.parametrize(
    ("width", "end"), [(80, "12,345,678 positions/s"), (120, "0:00:32 left  limit: step")]
)
def test_a_superbatch_fits_one_line_of_a_terminal(width, end, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(width))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    display = Display(SimpleNamespace(steps=80, last=40), quiet=False)
    pace = "12,345,678 positions/s  0:00:32 left  limit: step"
    display.superbatch(LogRow(10, 0, 0.001, 0.2, 0.01, 0.02), pace)
    (line,) = capsys.readouterr().out.splitlines()
    assert line.endswith(end) and len(line) <= width


def test_a_filling_buffer_is_shown_less_and_less_often(capsys):
    display = Display(SimpleNamespace(steps=80, last=40), quiet=False)
    for tenths in range(1, 50):
        display.filling(1000 * tenths, 1_000_000, tenths / 10)
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[4] for line in lines] == ["10,000", "20,000", "40,000"]


@pytest.mark.parametrize("pieces_before", [0, 2])
def test_ctrl_c_ends_a_run_that_waits_for_data(sample, tmp_path, monkeypatch, pieces_before):
    """The run must end while its loader is still stuck, and save only if it has trained."""
    release, pieces = threading.Event(), []

    def stuck(positions):
        pieces.append(len(positions))
        if len(pieces) > pieces_before:
            release.wait(60)
            release.set()
        return positions.score < 40_000

    def interrupt(*_):
        if not sent and len(pieces) > pieces_before:
            sent.append(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)

    sent = []
    monkeypatch.setattr(Display, "filling", interrupt)
    network, data = chess.standard_network("small", 8), chess.Dataset(sample.training, keep=stuck)
    recipe = chess.Recipe(superbatches=1, batches=100, batch_size=8192, buffer_size=1000)
    with pytest.raises(KeyboardInterrupt):
        chess.train(network, data, tmp_path, recipe)
    assert not release.is_set()
    release.set()
    assert bool(list(tmp_path.rglob("quantised.bin"))) == bool(pieces_before)
