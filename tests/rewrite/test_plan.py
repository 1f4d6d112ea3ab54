"""Seeing what the optimiser did: plans, IR text and pictures."""

import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import tensorweld as tw

X = np.arange(12, dtype=np.float32).reshape(3, 4)
needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


def plan():
    return tw.jit(lambda a, b: (a + -1 * b) @ b.T).plan(X, X + 1)


def test_explain_prints_every_kernel_and_rule(capsys):
    made = plan()
    made.explain()
    printed = capsys.readouterr().out
    assert printed == f"{made}\n"
    assert "rules: add_negated_to_subtract" in printed
    assert len(printed.partition("choices for")[0].splitlines()) == 3 + len(made.kernels) + len(
        made.preparations
    )
    assert all(kernel.source and kernel.formula for kernel in made.kernels)


def test_profile_adds_time_and_rates(capsys):
    made = plan()
    timings = made.profile(runs=2)
    assert re.search(r"ms +GB/s +GFLOP/s", capsys.readouterr().out)
    assert {timing.kernel for timing in timings} == {*made.kernels, *made.preparations}
    for kernel, seconds, gigabytes, gigaflops in timings:
        if seconds:
            assert gigabytes * seconds * 1e9 == pytest.approx(kernel.traffic)
            assert gigaflops * seconds * 1e9 == pytest.approx(kernel.operations)


def test_a_graph_is_profiled_without_a_batch():
    builder = tw.GraphBuilder()
    out = builder.affine("layer", 9, 4)(builder.sparse_input("ids", 9, 3))
    out = tw.nn.select(out, builder.dense_input("bucket", dtype=tw.int32), buckets=2)
    graph = builder.build(out * builder.dense_input("x", 2))
    before = graph.get_weights()["layerw"]
    for made in (graph.plan(), tw.Trainer(graph).plan(8)):
        assert {timing.kernel for timing in made.profile(runs=1)} >= {*made.kernels}
    assert np.array_equal(graph.get_weights()["layerw"], before)


def test_the_ir_prints_before_and_after():
    before, after = plan().text(optimised=False), plan().text()
    assert ("multiply" in before, "subtract" in before) == (True, False)
    assert ("multiply" in after, "subtract" in after) == (False, True)


def test_dot_is_deterministic_and_shows_both_graphs():
    source = plan().dot()
    assert source == plan().dot()
    before, after = source.split('label="after"')
    assert 'label="before"' in before
    assert r"multiply\nf32[3, 4]" in before
    assert r"subtract\nf32[3, 4]" in after
    assert before.count(r"\noutput ") == after.count(r"\noutput ") == 1
    assert "subtract" not in plan().dot(optimised=False)


def test_dot_graph_draws_lazy_tensors_without_computing_them():
    x = tw.take(tw.asarray(X), tw.asarray([99]), axis=0)
    source = tw.dot_graph(x, tw.exp(x))
    assert r"exp\nf32[1, 4]\noutput 1" in source
    with pytest.raises(tw.DTypeError, match="not list"):
        tw.dot_graph([x])


@needs_graphviz
@pytest.mark.parametrize(
    "name",
    ['"]; evil -> x; //', "back\\", r"\N \G \l", "<b>&amp;</b>", "{a|b}", "é♞", "x" * 20000],
    ids=range(7),
)
def test_names_stay_text_in_the_picture(name):
    builder = tw.GraphBuilder()
    graph = builder.build(outputs={name: tw.exp(builder.dense_input(name, 2))})
    picture = ElementTree.fromstring(graph.dot()._repr_svg_())
    texts = [element.text for element in picture.findall(".//{*}text")]
    assert name in texts
    assert f"output {name}" in texts
    assert len(picture.findall(".//{*}g[@class='node']")) == 2


@needs_graphviz
def test_characters_that_cannot_be_shown_are_spelled_out():
    builder = tw.GraphBuilder()
    graph = builder.build(outputs={"out": tw.exp(builder.dense_input("a\n\0\ud800", 2))})
    assert r"a\n\x00\ud800" in graph.dot()._repr_svg_()


def test_the_manual_runs():
    manual = (Path(__file__).parents[2] / "docs" / "optimiser.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert len(blocks) >= 4
    exec("\n".join(blocks), {"__name__": "manual"})
