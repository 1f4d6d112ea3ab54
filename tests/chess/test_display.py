import sys
from types import SimpleNamespace

import pytest

from tensorweld.chess._checkpoints import LogRow
from tensorweld.chess._display import Display


@pytest.mark.parametrize(
    ("width", "end"), [(80, "12,345,678 positions/s"), (120, "0:00:32 left  limit: step")]
)
def test_a_superbatch_fits_one_line_of_a_terminal(width, end, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(width))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    display = Display(SimpleNamespace(steps=80, last=40), 4096, quiet=False)
    pace = "12,345,678 positions/s  0:00:32 left  limit: step"
    display.superbatch(LogRow(10, 0, 0.001, 0.2, 0.01, 0.02), pace)
    (line,) = capsys.readouterr().out.splitlines()
    assert line.endswith(end) and len(line) <= width
