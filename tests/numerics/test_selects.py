"""Comparisons and choices that feed each other keep NumPy's answers for NaN and signed zeros."""

import itertools
import operator

import ml_dtypes
import numpy as np
import pytest

import tensorweld as tw

VALUES = [np.nan, -np.inf, -2, -0.0, 0.0, 0.5, 1, 2, np.inf]
CHOICES = list(
    itertools.product([operator.lt, operator.le, operator.gt, operator.ge], [False, True])
)


def nested_choices(xp, x, limit):
    def choose(value, compare, keeps):
        bound = xp.full_like(value, limit)
        return xp.where(compare(value, bound), *((value, bound) if keeps else (bound, value)))

    pairs = itertools.product(CHOICES, CHOICES)
    return [xp.astype(choose(choose(x, *inner), *outer), np.float64) for inner, outer in pairs]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16])
@pytest.mark.parametrize("limit", [0, 1])
def test_a_limit_of_a_limit(dtype, limit):
    x = np.array(VALUES, dtype)  # a vector's worth, and one more
    found = np.array(tw.jit(lambda x: nested_choices(tw, x, limit))(x))
    with np.errstate(invalid="ignore"):
        expected = np.array(nested_choices(np, x, limit))
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(np.signbit(found), np.signbit(expected))
