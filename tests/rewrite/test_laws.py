"""Every built-in rule fires on its own examples and keeps their values."""

import numpy as np
import pytest

from tensorweld._backends.reference import evaluate
from tensorweld._core import dtypes
from tensorweld._graph.verify import fault_in_graph
from tensorweld._graph.walk import ordered
from tensorweld._ops import Contract, Parameter, Power, ScatterAdd
from tensorweld._rewrite.driver import rewrite
from tensorweld._rewrite.optimise import optimise
from tensorweld._rewrite.rules import BUILT_IN

SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 1e-40, 3e38]


def inputs_for(example, rng, special):
    given = {}
    for node in ordered([example]):
        if isinstance(node.op, Parameter):
            values = rng.integers(-2, 6, node.shape)
            if dtypes.is_float(node.dtype):
                values = rng.normal(size=node.shape)
                if special:
                    odd = rng.choice(SPECIAL, node.shape)
                    values = np.where(rng.random(node.shape) < 0.5, odd, values)
            given[node] = np.asarray(values).astype(node.dtype)
    return given


@pytest.mark.parametrize("rule", BUILT_IN, ids=lambda rule: rule.name)
def test_rule_fires_and_keeps_values(rule):
    examples, rng = rule._examples(), np.random.default_rng(0)
    assert examples
    for example in examples:
        (alone,), fired = rewrite([example], [rule])
        assert fired == [rule.name], f"{rule} ignored its own example"
        (together,), _ = optimise([example], fast_math=rule.changes_rounding)
        assert fault_in_graph([alone, together]) is None
        rounds = rule.changes_rounding or any(
            isinstance(node.op, Contract | ScatterAdd | Power) for node in ordered([example])
        )
        for _ in range(10):
            given = inputs_for(example, rng, special=not rule.changes_rounding)
            expected, *results = evaluate([example, alone, together], given, {})
            for found in results:
                assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
                if rounds:
                    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
                else:
                    np.testing.assert_array_equal(found, expected)
                if not rule.changes_rounding:
                    zero = expected == 0
                    assert np.array_equal(np.signbit(found[zero]), np.signbit(expected[zero]))


def test_rule_names_are_unique():
    assert len({rule.name for rule in BUILT_IN}) == len(BUILT_IN)
