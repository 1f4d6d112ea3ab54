"""A name from another library says what to use instead."""

import functools
import re

import numpy as np
import pytest

import tensorweld as tw
from tensorweld._tensor.hints import HINTS

X = tw.ones((2, 2))
OWNERS = {"tensorweld": tw, "tensorweld.nn": tw.nn, "tensorweld.random": tw.random, "Tensor": X}


@pytest.mark.parametrize("owner", HINTS)
def test_hints_are_for_absent_names_and_recommend_present_ones(owner):
    roots = {"tw": tw, "x": X, "np": np}
    for name, advice in HINTS[owner].items():
        assert name not in dir(OWNERS[owner])
        with pytest.raises(AttributeError, match=re.escape(f"{name!r}; use {advice}")):
            getattr(OWNERS[owner], name)
        paths = re.findall(r"\b(tw|x|np)\.([\w.]*\w)", advice)
        assert paths or name == "contiguous" or advice.startswith("x["), name
        for root, path in paths:
            assert functools.reduce(getattr, path.split("."), roots[root]) is not None


@pytest.mark.parametrize(
    ("owner", "name", "ending"),
    [
        (tw, "logsumexpp", "did you mean tw.logsumexp?"),
        (tw, "cummsum", "did you mean tw.cumulative_sum?"),
        (tw.nn, "Conv2D", "did you mean tw.nn.Conv2d?"),
        (tw.random, "bernouli", "did you mean tw.random.bernoulli?"),
        (tw, "xylophone", "has no attribute 'xylophone'"),
        (tw, "_sum", "has no attribute '_sum'"),
    ],
)
def test_near_misses(owner, name, ending):
    with pytest.raises(AttributeError, match=re.escape(ending) + "$"):
        getattr(owner, name)


def test_tensors_have_no_hook_that_would_slow_every_attribute():
    assert not hasattr(tw.Tensor, "__getattr__")
    assert not hasattr(tw.Tensor, "view")


def test_a_program_may_still_set_an_attribute_of_such_a_name():
    x = tw.ones(1)
    x.grad = 3
    assert (x.grad, "grad" in dir(x)) == (3, True)
