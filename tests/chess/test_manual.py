"""Every public name of `tensorweld.chess` and of its schedules is in the chess pages."""

import re
from pathlib import Path

import pytest

from tensorweld import chess

PAGES = sorted((Path(__file__).parents[2] / "docs").glob("chess-*.md"))
CODE = re.compile(r"^```.*?^```|`[^`]+`", re.MULTILINE | re.DOTALL)


def words_in_code(text):
    """Prose does not count, since many names are ordinary words."""
    return set(re.findall(r"\w+", " ".join(CODE.findall(text))))


@pytest.mark.parametrize("module", [chess, chess.schedules], ids=lambda module: module.__name__)
def test_every_public_name_is_in_a_page(module):
    named = set().union(*(words_in_code(page.read_text(encoding="utf-8")) for page in PAGES))
    assert sorted(set(module.__all__) - named) == []


def test_only_code_counts():
    text = "Sample `a.b(c)` Summary\n\n```python\nd = 1\n```\n\nCounts `e`"
    assert words_in_code(text) == {"a", "b", "c", "python", "d", "1", "e"}
