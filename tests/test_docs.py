"""Run the Python examples of the README and the manual.

The blocks of a page share one namespace and an empty directory. A comment on the line before a
block changes that:

    <!-- fragment -->           the block must parse, but is not run
    <!-- needs: torch, jax -->  the block is run only if these modules are installed

A `text` block directly after a Python block, marked `<!-- output -->`, is what it must print.
"""

import importlib.util
import re
import runpy
import sys
import types
from pathlib import Path
from typing import NamedTuple

import pytest
from test_public_api import MODULES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(
    r"^(?:<!-- *(?P<mark>[^\n]*?) *-->\n+)?```python\n(?P<code>.*?)^```\n?"
    r"(?:\n*<!-- output -->\n+```text\n(?P<output>.*?)^```)?",
    re.MULTILINE | re.DOTALL,
)


class Block(NamedTuple):
    code: types.CodeType
    fragment: bool
    missing: list[str]
    output: str | None


def blocks(page):
    text = page.read_text(encoding="utf-8")
    for match in BLOCK.finditer(text):
        above = "\n" * text.count("\n", 0, match.start("code"))  # so that tracebacks fit the page
        mark = match["mark"] or ""
        needs = mark[6:].replace(",", " ").split() if mark.startswith("needs:") else []
        missing = [name for name in needs if importlib.util.find_spec(name) is None]
        code = compile(above + match["code"], str(page), "exec", dont_inherit=True)
        yield Block(code, mark == "fragment", missing, match["output"])


def run(page, monkeypatch, capsys):
    """Run a page, and return the modules for want of which some blocks were left out."""
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    missing = []
    for block in blocks(page):
        missing += block.missing
        if not block.fragment and not block.missing:
            exec(block.code, vars(module))
            printed = capsys.readouterr().out
            assert block.output is None or printed == block.output
    return missing


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```python" in page.read_text(encoding="utf-8")],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if missing := run(page, monkeypatch, capsys):
        pytest.skip(f"the other blocks passed, but some need {', '.join(sorted(set(missing)))}")


def test_marks_are_obeyed_and_faults_are_found(tmp_path, monkeypatch, capsys):
    page = tmp_path / "page.md"
    good = (
        "```python\nx = 2\n```\n\n<!-- fragment -->\n```python\nunknown()\n```\n"
        "<!-- needs: no_such_module -->\n```python\nunknown()\n```\n"
        "```python\nprint(x)\n```\n\n<!-- output -->\n```text\n2\n```\n"
    )
    page.write_text(good)
    assert run(page, monkeypatch, capsys) == ["no_such_module"]
    for old, new, error in [
        ("x = 2", "x = 3", AssertionError),
        ("<!-- fragment -->", "", NameError),
        ("no_such_module", "json", NameError),
        ("unknown()", "unknown(", SyntaxError),
    ]:
        page.write_text(good.replace(old, new))
        with pytest.raises(error):
            run(page, monkeypatch, capsys)


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text(encoding="utf-8"))


def links(page):
    for target in re.findall(r"\]\(([^():\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        path, _, anchor = target.partition("#")
        yield (page.parent / path if path else page).resolve(), anchor


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings}


def test_links_lead_somewhere():
    broken = [
        f"{page.name}: {path.name}#{anchor}"
        for page in [*PAGES, ROOT / "CONTRIBUTING.md"]
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_index_has_every_page():
    index = (ROOT / "docs" / "README.md").resolve()
    assert set(index.parent.glob("*.md")) - {path for path, _ in links(index)} == {index}


def test_the_reference_has_every_module_and_what_private_bases_give():
    doc = pytest.importorskip("pdoc.doc")
    script = runpy.run_path(str(ROOT / "scripts" / "build_reference.py"))
    assert {*script["MODULES"].split()} == {*MODULES.split(), "onnx"}

    def members(module, name):
        thing = getattr(importlib.import_module(module), name)
        kind = doc.Class(module, name, thing, (thing.__module__, name))
        script["adopt_members"](kind, {"Module"})
        return {x.name for x in kind.own_members}

    assert members("tensorweld", "Tensor") & {"reshape", "view"} == {"reshape"}
    assert members("tensorweld.nn", "Conv2d") & {"__init__", "freeze"} == {"__init__"}
