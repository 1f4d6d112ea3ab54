"""Small tools for these tests. Sweeps run on the reference device, which compiles nothing."""

import numpy as np

import tensorweld as tw
from tensorweld.testing import assert_all_close


def tensor(values, dtype=np.float64):
    return tw.asarray(np.asarray(values, dtype), device="reference")


def random(*shape, seed=0, low=-2.0, high=2.0):
    return tensor(np.random.default_rng(seed).uniform(low, high, shape))


def close(actual, expected, **tolerances):
    assert_all_close(actual, np.asarray(expected, np.float64), **tolerances)


def counted(function):
    """`function`, with the list `.calls` that gains an entry whenever Python runs it."""

    def wrapper(*args, **kwargs):
        wrapper.calls.append(None)
        return function(*args, **kwargs)

    wrapper.calls, wrapper.__wrapped__ = [], function
    return wrapper


def address(x):
    return np.asarray(x, copy=False).__array_interface__["data"][0]
