"""Derivatives to second order, and vmap against a loop, over every public array function."""

import inspect
import itertools
from typing import NamedTuple

import numpy as np
import pytest
from transforms.helpers import tensor

import tensorweld as tw
from tensorweld import tree
from tensorweld.testing import assert_all_close, check_grads


class Operand(NamedTuple):
    shape: tuple
    low: float = -2
    high: float = 2
    dtype: type = np.float64

    def draw(self, generator):
        return generator.uniform(self.low, self.high, self.shape).astype(self.dtype)


class Case(NamedTuple):
    name: str
    function: object
    operands: tuple
    smooth: bool = True  # whether finite differences are the right answer


def case(name, *operands, **options):
    return Case(name, lambda *args: getattr(tw, name)(*args, **options), operands)


def each(names, *operands, **options):
    return [case(name, *operands, **options) for name in names.split()]


def written(name, function, *operands, smooth=True):
    return Case(name, function, operands, smooth)


ROW, MATRIX, TALL, CUBE = Operand((3,)), Operand((2, 3)), Operand((3, 2)), Operand((2, 3, 2))
SCALAR, POSITIVE, UNIT = Operand(()), Operand((2, 3), 0.5, 3), Operand((2, 3), -0.8, 0.8)
IDS, WHOLE = Operand((4,), 0, 2, np.int32), Operand((2, 3), 0, 7, np.int32)
START = Operand((2,), 0, 2, np.int32)

CASES = [
    *each("abs asinh atan ceil conj cos cosh erf exp expm1 floor imag negative positive", MATRIX),
    *each("real round sign sin sinh square tanh trunc isfinite isinf isnan signbit", MATRIX),
    *each("log log10 log1p log2 reciprocal rsqrt sqrt", POSITIVE),
    *each("acos asin atanh tan", UNIT),
    case("acosh", Operand((3,), 1.3, 3)),
    *each("add atan2 copysign hypot logaddexp maximum minimum multiply subtract", MATRIX, ROW),
    *each("equal greater greater_equal less less_equal not_equal", MATRIX, ROW),
    *each("divide floor_divide remainder", ROW, POSITIVE),
    case("pow", POSITIVE, ROW),
    written("pow", lambda x: x**3 + x**0 + 2**x, MATRIX),
    written("nextafter", tw.nextafter, MATRIX, ROW, smooth=False),
    written("stop_gradient", tw.stop_gradient, MATRIX, smooth=False),
    written("bitcast", lambda x: tw.bitcast(x, tw.int64), MATRIX),
    *each(
        "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift", WHOLE, WHOLE
    ),
    *each("bitwise_count bitwise_invert bitwise_trailing_zeros", WHOLE),
    *(
        written(name, lambda x, y, name=name: getattr(tw, name)(x > 0, y > 0), MATRIX, ROW)
        for name in ("logical_and", "logical_or", "logical_xor")
    ),
    written("logical_not", lambda x: tw.logical_not(x > 0), MATRIX),
    case("clip", MATRIX, Operand((3,), -1, 0), Operand((), 0, 1)),
    written("where", lambda c, x, y: tw.where(c > 0, x, y), MATRIX, ROW, SCALAR),
    *(
        found
        for options in ({}, {"axis": 1}, {"axis": (0, -1), "keepdims": True})
        for found in each("max mean min prod std sum var all any count_nonzero", CUBE, **options)
    ),
    *each("std var", MATRIX, axis=1, correction=1),
    *each("argmax argmin", CUBE, axis=1),
    *each("argmax argmin", MATRIX),
    *each("cumulative_prod cumulative_sum", Operand((2, 5)), axis=1, include_initial=True),
    *each("cumulative_prod cumulative_sum", ROW),
    written("diff", lambda x, y: tw.diff(x, n=2, prepend=y), MATRIX, MATRIX),
    *(case("matmul", x, y) for x, y in [(MATRIX, TALL), (ROW, ROW), (MATRIX, CUBE), (ROW, CUBE)]),
    case("tensordot", CUBE, MATRIX, axes=((1, 0), (1, 0))),
    case("vecdot", MATRIX, ROW),
    written("einsum", lambda *xs: tw.einsum("ij,kjl,j->lk", *xs), MATRIX, CUBE, ROW),
    written("einsum", lambda x: tw.einsum("iji->ji", x), CUBE),
    *each("sort argsort", Operand((2, 5)), descending=True),
    *each("sort argsort", TALL, axis=0),
    written("top_k", lambda x: tw.top_k(x, 2, axis=0), TALL),
    written("searchsorted", lambda x, y: tw.searchsorted(tw.sort(x), y), ROW, MATRIX),
    *each("asarray flip matrix_transpose transpose tril triu unstack ones_like zeros_like", CUBE),
    written("astype", lambda x: tw.astype(x, tw.float64), MATRIX),
    written("to_device", lambda x: tw.to_device(x, "reference"), MATRIX),
    case("broadcast_arrays", MATRIX, ROW),
    case("broadcast_to", ROW, shape=(2, 3)),
    case("expand_dims", MATRIX, axis=1),
    case("squeeze", Operand((2, 1)), axis=1),
    case("permute_dims", CUBE, axes=(2, 0, 1)),
    case("reshape", CUBE, shape=(3, -1)),
    case("roll", MATRIX, shift=2),
    case("roll", MATRIX, shift=(1, -1), axis=(0, 1)),
    case("meshgrid", ROW, Operand((2,))),
    case("pad", MATRIX, pad_width=((1, 0), (2, 1)), constant_values=3),
    *(case("pad", MATRIX, pad_width=2, mode=mode) for mode in ("edge", "reflect", "wrap")),
    written("moveaxis", lambda x: tw.moveaxis(x, 0, -1), CUBE),
    written("concat", lambda x, y: tw.concat([x, y.T, x], axis=1), MATRIX, TALL),
    written("stack", lambda x, y: tw.stack([x, y], axis=1), ROW, ROW),
    written("repeat", lambda x: tw.repeat(x, 2, axis=1), MATRIX),
    written("repeat", lambda x: tw.repeat(x, tw.asarray([2, 0, 1])), ROW),
    written("tile", lambda x: tw.tile(x, (2, 1, 2)), MATRIX),
    written("full", lambda x: tw.full((2,), x), SCALAR),
    case("full_like", MATRIX, SCALAR),
    written("linspace", lambda a, b: tw.linspace(a, b, 4), SCALAR, SCALAR),
    *each("take gather", CUBE, IDS, axis=1),
    case("take_along_axis", MATRIX, Operand((2, 4), 0, 3, np.int64)),
    *(case(f"scatter_{x}", MATRIX, IDS, Operand((4, 3))) for x in ("add", "max", "min")),
    *each("logsumexp median", CUBE, axis=(0, -1)),
    *each("median nan_to_num diag", ROW),
    *each("allclose isclose", MATRIX, ROW, atol=1),
    case("diag", MATRIX, k=1),
    case("split", MATRIX, indices_or_sections=[1], axis=1),
    written("bincount", lambda w, i: tw.bincount(i, w, length=3), Operand((4,)), IDS),
    written("dynamic_slice", lambda x, i: tw.dynamic_slice(x, i, (1, 2)), MATRIX, START),
    case("dynamic_update_slice", MATRIX, Operand((1, 2)), START),
    written("at", lambda x, i: x.at[i].add(x[0]).at[i].multiply(x[1]), ROW, IDS),
    written("indexing", lambda x: x[::-1, None, 1:, 0], CUBE),
    written("indexing", lambda x, i: x[i, :, i], CUBE, IDS),
    written("assignment", lambda x, y: assigned(x, (1, slice(None, None, -1)), y), MATRIX, ROW),
    written("assignment", lambda x, i, y: assigned(x, i, y), MATRIX, IDS, Operand((4, 3))),
    written("assignment", lambda x, y: assigned(x, x > 0, y), MATRIX, SCALAR),
]

# These take no tensor, return none, or have a shape that depends on the values.
OTHERS = """
    __array_namespace_info__ arange can_cast devices dot_graph empty empty_like eval eye finfo
    from_dlpack iinfo isdtype nonzero ones result_type unique_all unique_counts unique_inverse
    unique_values zeros
""".split()  # noqa: SIM905


def assigned(x, key, value):
    x = x.copy()
    x[key] = value
    return x


def over(cases):
    return pytest.mark.parametrize("case", list(cases), ids=lambda case: case.name)


def test_no_function_is_left_out():
    functions = [(name, getattr(tw, name)) for name in tw.__all__]
    public = {n for n, f in functions if inspect.isfunction(f) and "._tensor." in f.__module__}
    assert len(public) > 120
    assert public - {case.name for case in CASES} <= set(OTHERS)


@over(case for case in CASES if case.smooth and case.operands[0].dtype is np.float64)
def test_derivatives(case):
    generator = np.random.default_rng(1)
    args = [tensor(x.draw(generator), x.dtype) for x in case.operands]

    def nonlinear(*args):  # so that no second derivative is trivially zero
        results = tree.leaves(case.function(*args))
        return [tw.sin(y) if y.dtype == tw.float64 else (y != 0) * tw.sum(args[0]) for y in results]

    check_grads(nonlinear, args, order=2)


@over(CASES)
def test_vmap_on_every_axis(case):
    generator = np.random.default_rng(2)
    rounds = [[x.draw(generator) for x in case.operands] for _ in range(5)]
    choices = [[None, *range(len(x.shape) + 1)] for x in case.operands]
    for axes in itertools.product(*choices):
        if set(axes) == {None}:
            continue
        examples = [
            [rounds[0][i] if axis is None else row[i] for i, axis in enumerate(axes)]
            for row in rounds
        ]
        stacks = [
            column[0] if axis is None else np.stack(column, axis)
            for column, axis in zip(zip(*examples, strict=True), axes, strict=True)
        ]
        found = tw.vmap(case.function, axes, -1)(*(tensor(x, x.dtype) for x in stacks))
        looped = [case.function(*(tensor(x, x.dtype) for x in row)) for row in examples]
        expected = tree.map(lambda *ys: tw.stack(ys, axis=-1), *looped)
        assert_all_close(*tree.map(lambda y: y.to_device("reference"), (found, expected)))
