"""The driver and the patterns, on bare nodes."""

import numpy as np
import pytest

from tensorweld import IndexRangeError, RewriteError
from tensorweld import _ops as ops
from tensorweld._backends.reference import evaluate
from tensorweld._core import dtypes
from tensorweld._graph.node import Node, Type
from tensorweld._graph.text import to_text
from tensorweld._graph.verify import fault_in_graph
from tensorweld._graph.walk import ordered
from tensorweld._rewrite.driver import rewrite
from tensorweld._rewrite.optimise import optimise
from tensorweld._rewrite.patterns import of, such_that, used_once, value
from tensorweld._rewrite.rule import Rule, rule, some
from tensorweld._rewrite.rules import BUILT_IN

exp, log, sin, cos = ops.Exp(), ops.Log(), ops.Sin(), ops.Cos()


def make(name, pattern, function):
    function.__name__ = name
    return rule(pattern, examples=list)(function)


def test_commutative_operands_match_in_either_order_and_others_do_not():
    x, two = some(3), ops.full((3,), 2, dtypes.float32)
    halve = make("halve", of((ops.Add, ops.Subtract), "x", value(2)), lambda x: x)
    roots = [ops.add(x, two), ops.add(two, x), ops.subtract(x, two), ops.subtract(two, x)]
    assert rewrite(roots, [halve]) == ([x, x, x, roots[3]], ["halve"])


def test_a_name_used_twice_is_one_node_and_predicates_filter():
    x, y, wide = some(3), some(3), some(3, dtype=dtypes.float64)
    narrow = such_that("x", lambda x: x.dtype == dtypes.float32)
    twice = make("twice", of(ops.Add, narrow, "x"), lambda x: x)
    roots = [ops.add(x, x), ops.add(x, y), ops.add(wide, wide)]
    assert rewrite(roots, [twice])[0] == [x, *roots[1:]]


CANCEL = make("cancel", of(ops.Log, used_once(of(ops.Exp, "x"))), lambda x: x)


def test_used_once_counts_readers_and_outputs():
    x = some(3)
    assert rewrite([log(exp(x))], [CANCEL])[0] == [x]
    for roots in [log(exp(x)), exp(x)], [ops.add(log(exp(x)), exp(x))], [exp(x), log(exp(x))]:
        assert rewrite(roots, [CANCEL]) == (roots, [])


def test_a_reader_that_goes_away_later_frees_the_rule():
    x = some(3)
    first = make("first", of(ops.Subtract, "x", "y"), lambda x: x)
    assert rewrite([ops.subtract(log(exp(x)), exp(x))], [CANCEL, first])[0] == [x]


def test_counts_follow_nodes_that_rewriting_makes_equal():
    x = some(3)
    idle = make("idle", of(ops.Sin, "x"), lambda x: x)
    roots = rewrite([exp(sin(x)), log(exp(sin(sin(x))))], [CANCEL, idle])[0]
    assert roots == [exp(x), log(exp(x))]


def test_what_a_rule_builds_is_rewritten_too():
    x = some(3)
    expand = make("expand", of(ops.Sin, "x"), lambda x: cos(log(exp(x))))
    assert rewrite([sin(x)], [expand, CANCEL]) == ([cos(x)], ["expand", "cancel"])


def applying(function):
    return lambda x: function(x)


BYSTANDER = make("bystander", of(ops.Abs, "x"), lambda x: x)


@pytest.mark.parametrize(
    "rules",
    [
        {"there": (ops.Sin, cos), "back": (ops.Cos, sin)},
        {"one": (ops.Sin, cos), "two": (ops.Cos, log), "three": (ops.Log, sin)},
        {"wraps": (ops.Sin, lambda x: exp(sin(x)))},
        {"grows": (ops.Sin, lambda x: sin(exp(x)))},
        {"out": (ops.Sin, lambda x: exp(cos(x))), "in": (ops.Cos, lambda x: log(sin(x)))},
    ],
    ids=lambda rules: "-".join(rules),
)
def test_a_cycle_is_stopped_and_only_its_rules_are_named(rules):
    made = [make(name, of(op, "x"), applying(f)) for name, (op, f) in rules.items()]
    with pytest.raises(RewriteError, match="cycle") as caught:
        rewrite([ops.negative(sin(ops.Abs()(some(3))))], [BYSTANDER, *made])
    assert all(repr(name) in str(caught.value) for name in rules)
    assert "bystander" not in str(caught.value)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.cast(x, dtypes.float64),
        lambda x: ops.Sum((0,))(x),
        lambda x: ops.add(x, some(4)),
        lambda x: ops.ToDevice("reference")(x),
    ],
)
def test_a_rule_that_breaks_a_type_is_named(function):
    with pytest.raises(RewriteError, match="rule 'careless'"):
        rewrite([exp(sin(some(3)))], [make("careless", of(ops.Sin, "x"), function)])


def test_the_verifier_finds_a_forged_node():
    x = some(3)
    assert fault_in_graph([sin(x)]) is None
    assert "copy" in fault_in_graph([exp(Node(sin, (x,)))])
    forged = cos(x)
    forged.type = Type(dtypes.float32, (4,))
    assert "should be f32[3]" in fault_in_graph([forged])


def test_every_output_keeps_its_place():
    x = some(3)
    one = ops.full_like(x, 1)
    roots = [ops.multiply(x, one), x, ops.add(one, one), ops.multiply(x, one)]
    assert optimise(roots)[0] == [x, x, ops.full_like(x, 2), x]


def gathered():
    table, ids = some(4, 2), some(3, dtype=dtypes.int32)
    return table, ids, ops.Gather()(table, ops.CheckIndex(0, 4, "ids")(ids))


@pytest.mark.parametrize(
    "forget",
    [
        lambda rows: ops.Power()(rows, ops.full_like(rows, 0)),
        lambda rows: ops.Slice(0, 0, 0)(rows),
        lambda rows: ops.Slice(0, 0, 3)(ops.Concat(0)(ops.full_like(rows, 7), rows)),
        lambda rows: ops.subtract(rows, rows),
    ],
)
def test_an_index_check_outlives_the_value_that_needed_it(forget):
    table, ids, rows = gathered()
    written = forget(rows)
    (result,), _ = optimise([written], fast_math=True)
    assert table not in ordered([result])
    given = {table: np.ones((4, 2), np.float32), ids: np.array([0, 3, 1], np.int32)}
    np.testing.assert_array_equal(*evaluate([result, written], given, {}), strict=True)
    with pytest.raises(IndexRangeError, match="index 4"):
        evaluate([result], given | {ids: np.array([0, 4, 1], np.int32)}, {})


def long_graph(links):
    """Every link fires several rules, and the whole is one deep chain."""
    x = y = some(4)
    table = ops.full((5, 4), 0, dtypes.float32)
    total = ops.ScatterAdd()(table, some(dtype=dtypes.int32), x)
    for link in range(links):
        x = ops.add(
            ops.multiply(ops.full_like(x, -1), y), ops.reshape(ops.reshape(x, (2, 2)), (4,))
        )
        x = ops.multiply(x, ops.full_like(x, 1 + link % 2))
        total = ops.add(ops.ScatterAdd()(table, some(dtype=dtypes.int32), x), total)
    return [x, total]


@pytest.mark.parametrize("fast_math", [False, True])
def test_work_is_linear_and_depth_is_no_limit(fast_math, monkeypatch):
    made = []
    construct = Node.__init__
    monkeypatch.setattr(Node, "__init__", lambda *args: made.append(construct(*args)))

    def nodes_made(links):
        roots = long_graph(links)
        made.clear()
        assert "merge_scatters" in optimise(roots, fast_math=fast_math)[1]
        return len(made)

    assert nodes_made(1500) <= 11 * nodes_made(150)


def test_the_result_is_deterministic_and_a_fixed_point():
    first, second = (optimise(long_graph(20)) for _ in range(2))
    assert first[1] == second[1]
    assert to_text(dict(zip("ab", first[0], strict=True))) == to_text(
        dict(zip("ab", second[0], strict=True))
    )
    assert rewrite(first[0], [r for r in BUILT_IN if not r.changes_rounding]) == (first[0], [])


def test_passes_must_be_rules():
    assert isinstance(CANCEL, Rule)
    with pytest.raises(RewriteError, match=r"tensorweld\.rewrite\.rule"):
        optimise([some(3)], passes=[lambda x: x])
