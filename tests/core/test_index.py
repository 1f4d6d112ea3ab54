"""The index algebra against plain integers, on seeded random expressions."""

import itertools
import operator
import random

import numpy as np
import pytest

from tensorweld._core import index
from tensorweld._core.errors import TraceError
from tensorweld._core.index import Symbol, Var, bounds, known, never_negative

M, N = Symbol("m"), Symbol("n", 12)
I, J, K, L = Var("i", 8), Var("j", 5), Var("k", N.index), Var("l", 2 * M.index + 1)  # noqa: E741
ATOMS = (M, N, I, J, K, L)


def points(generator, count):
    """Values for every atom, within its range, with the ends of the range well represented."""

    def below(extent):
        return generator.choice([0, extent - 1, generator.randrange(extent)])

    for _ in range(count):
        m, n = below(40), below(12) + 1
        yield {M: m, N: n, I: below(8), J: below(5), K: below(n), L: below(2 * m + 1)}


def expression(generator, depth):
    """A simplified expression, and the function that computes it without simplifying."""
    if depth == 0 or generator.random() < 0.1:
        if generator.random() < 0.2:
            number = generator.randint(-9, 9)
            return number, lambda point: number
        atom = generator.choice(ATOMS)
        return atom.index, operator.itemgetter(atom)
    left, plain = expression(generator, depth - 1)
    kind = generator.choice("++--**ss///%%%<>")
    if kind == "s":
        scale = generator.choice([-8, -2, -1, 2, 3, 4, 8, 16])
        return left * scale, lambda point: plain(point) * scale
    if kind in "/%":
        fixed = [2, 3, 4, 6, 8, 16]
        right = generator.choice([*fixed, N.index, 2 * N.index, M.index + 1, N.index * N.index])

        def other(point):
            return known(right, point)
    else:
        right, other = expression(generator, min(depth - 1, 1) if kind == "*" else depth - 1)
    symbolic, exact = {
        "+": (operator.add,) * 2,
        "-": (operator.sub,) * 2,
        "*": (operator.mul,) * 2,
        "/": (operator.floordiv,) * 2,
        "%": (operator.mod,) * 2,
        "<": (index.minimum, min),
        ">": (index.maximum, max),
    }[kind]
    return symbolic(left, right), lambda point: exact(plain(point), other(point))


@pytest.mark.parametrize("seed", range(8))
def test_simplification_bounds_and_signs_are_sound(seed):
    generator, proofs = random.Random(seed), 0
    for _ in range(250):
        dim, plain = expression(generator, generator.randint(1, 4))
        (low, high), proved = bounds(dim), never_negative(dim)
        proofs += proved
        for point in points(generator, 8):
            expected = plain(point)
            assert known(dim, point) == expected, (dim, point)
            assert low <= expected <= high, (dim, point)
            assert expected >= 0 or not proved, (dim, point)
    assert proofs > 50


@pytest.mark.parametrize("seed", range(3))
def test_substituting_in_two_steps_changes_nothing(seed):
    generator = random.Random(seed)
    for _ in range(200):
        dim, plain = expression(generator, 3)
        inner, inner_plain = expression(generator, 2)
        replaced = index.substitute(dim, {I: inner % 8})
        for point in points(generator, 4):
            assert known(replaced, point) == plain(point | {I: inner_plain(point) % 8}), dim


@pytest.mark.parametrize("shape", [(3, 4, 5), (1, 6, 1), (N.index, 4), (2, N.index, 3), (7,), ()])
def test_ravel_and_unravel_cancel_symbolically(shape):
    position = tuple(Var(f"v{axis}", size).index for axis, size in enumerate(shape))
    assert index.unravel(index.ravel(position, shape), shape) == position
    offset = Var("offset", index.product(shape)).index
    assert index.ravel(index.unravel(offset, shape), shape) == offset


def test_ravel_is_row_major():
    for position in itertools.product(range(2), range(3), range(4)):
        assert index.ravel(position, (2, 3, 4)) == np.ravel_multi_index(position, (2, 3, 4))


def test_bounds_remove_divisions():
    lane, n = I.index, N.index
    assert divmod_of(8 * L.index + lane, 8) == (L.index, lane)
    assert divmod_of(n * J.index + K.index, n) == (J.index, K.index)
    assert never_negative(n - 1 - K.index)
    assert not never_negative(n - 2 - K.index)


def divmod_of(dividend, divisor):
    return dividend // divisor, dividend % divisor


@pytest.mark.parametrize("use", [int, float, range, lambda n: n < 3, lambda n: [0][n]])
def test_python_cannot_count_with_a_run_time_size(use):
    with pytest.raises(TraceError, match="only known at run time"):
        use(N.index)
