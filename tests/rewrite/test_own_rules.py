"""Rules that users write."""

import numpy as np
import pytest

import tensorweld as tw
from tensorweld import rewrite

X = np.array([0.5, 1, 2], np.float32)
M = np.arange(6, dtype=np.float32).reshape(2, 3)


@rewrite.rule(
    lambda x: tw.log(rewrite.used_once(tw.exp(x))), examples=[(X,)], changes_rounding=True
)
def log_of_exp(x):
    return x


@rewrite.rule(lambda x: x * 2, examples=[(X,)])
def doubling(x):
    return x + x


def fired(function, *args, passes, fast_math=False):
    compiled = tw.jit(function, passes=passes, fast_math=fast_math)
    np.testing.assert_allclose(compiled(*args), tw.jit(function)(*args), rtol=1e-5, atol=1e-6)
    return [name for name in compiled.plan(*args).rules if name in {rule.name for rule in passes}]


def test_a_rule_that_changes_rounding_needs_fast_math():
    def f(x):
        return tw.log(tw.exp(x))

    large = np.array([100], np.float32)
    assert float(tw.jit(f, passes=[log_of_exp])(large)[0]) == np.inf
    assert float(tw.jit(f, passes=[log_of_exp], fast_math=True)(large)[0]) == 100


def test_used_once():
    options = {"passes": [log_of_exp], "fast_math": True}
    assert fired(lambda x: tw.log(tw.exp(x)) + 1, M, **options)
    assert not fired(lambda x: tw.log(tw.exp(x)) + tw.exp(x), M, **options)
    with pytest.raises(tw.RewriteError, match="inside the pattern"):
        rewrite.used_once(tw.asarray(X))


@pytest.mark.parametrize("x", [M, M.astype(np.float64), M.astype(np.int8), np.float32(3)[...]])
def test_a_pattern_holds_at_other_shapes_and_dtypes_and_in_either_order(x):
    assert fired(lambda x: x * 2, np.asarray(x), passes=[doubling])
    assert fired(lambda x: 2 * x, np.asarray(x), passes=[doubling])
    assert not fired(lambda x: x * 3, np.asarray(x), passes=[doubling])


def test_settings_must_match():
    @rewrite.rule(lambda x: tw.max(-x, axis=-1), examples=[(M,)])
    def max_of_negated(x):
        return -tw.min(x, axis=-1)

    assert fired(lambda x: tw.max(-x, axis=2), np.stack([M, -M]), passes=[max_of_negated])
    assert not fired(lambda x: tw.max(-x, axis=0), M[:, :2], passes=[max_of_negated])


def test_a_parameter_used_twice_is_one_tensor_and_a_rule_may_decline():
    @rewrite.rule(lambda x: x - x, examples=[(np.arange(3),)])
    def nothing_left(x):
        return tw.zeros_like(x) if tw.isdtype(x.dtype, "integral") else None

    whole = np.arange(4, dtype=np.int32)
    assert fired(lambda x: x - x, whole, passes=[nothing_left])
    assert not fired(lambda x, y: x - y, whole, whole + 1, passes=[nothing_left])
    assert not fired(lambda x: x - x, X, passes=[nothing_left])


def test_constants_can_be_captured():
    @rewrite.rule(lambda x, c: x / c, examples=[(X, 4)])
    def halvings(x, c):
        return x * (1 / n) if (n := rewrite.constant_value(c)) in (2, 4) else None

    assert fired(lambda x: x / 2, M, passes=[halvings])
    assert not fired(lambda x: x / 3, M, passes=[halvings])
    assert not fired(lambda x, c: x / c, M, np.full_like(M, 2), passes=[halvings])


def test_own_rules_see_the_graph_as_written():
    @rewrite.rule(lambda a, b: tw.abs(a + -b), examples=[(X, X[::-1])])
    def mirrored(a, b):
        return tw.abs(b - a)

    assert fired(lambda a, b: tw.abs(a + -b), M, M * M, passes=[mirrored])


def test_rules_reach_a_built_graph():
    builder = tw.GraphBuilder(seed=0)
    out = builder.affine("layer", 3, 1)(builder.dense_input("x", (3,))) * 2
    graph = builder.build(out, outputs={"out": out}, passes=[doubling])
    assert "doubling" in graph.plan({"x": M}).rules
    expected = (M @ graph.get_weights()["layerw"]) * 2
    np.testing.assert_allclose(graph.forward({"x": M})["out"], expected, rtol=1e-5)


def test_a_rule_that_undoes_a_built_in_one_is_a_cycle():
    @rewrite.rule(lambda a, b: a - b, examples=[(X, X)])
    def spell_out(a, b):
        return a + -b

    with pytest.raises(tw.RewriteError, match="'add_negated_to_subtract', 'spell_out'"):
        tw.jit(lambda a, b: a - b, passes=[spell_out])(X, X + 1)


@pytest.mark.parametrize(
    ("pattern", "examples", "function", "message"),
    [
        (lambda x: x + 0, [(-0.0 * X,)], lambda x: x, "changes_rounding=True"),
        (lambda x: x + 1, [(X,)], lambda x: None, "does not fire"),
        (lambda x: x + 1, [(X,)], lambda x: tw.sum(x), r"type f32\[3\] with .* f32\[\]"),
        (lambda x: x + 1, [(X,)], lambda x: x @ M, "failed on"),
        (lambda x: x + 1, [(X,)], lambda x: 1.0, "a tensor or None"),
        (lambda x: x + 1, [], lambda x: x, "at least one example"),
        (lambda x: x + 1, [X], lambda x: x, "a tuple"),
        (lambda x: x + 1, [(X, X)], lambda x: x, "each parameter"),
        (lambda x: x, [(X,)], lambda x: x + 0, "must do something"),
        (lambda x, y: x + 1, [(X, X)], lambda x, y: x, "ignores argument 1"),
        (lambda x: 3, [(X,)], lambda x: x, "one tensor"),
    ],
)
def test_a_faulty_rule_is_refused_when_it_is_made(pattern, examples, function, message):
    with pytest.raises(tw.RewriteError, match=message):
        rewrite.rule(pattern, examples=examples)(function)


def test_changed_rounding_does_not_excuse_a_wrong_value():
    with pytest.raises(tw.RewriteError, match="turns"):
        rewrite.rule(tw.sin, examples=[(X,)], changes_rounding=True)(lambda x: x)
