"""Elementwise functions against array-api-strict: values, promotion and special cases."""

import itertools
import operator

import array_api_strict as strict
import numpy as np
import pytest
from arrays.checks import (
    FLOATS,
    INTEGERS,
    NUMBERS,
    STANDARD,
    arrays,
    assert_same,
    call,
    examples,
    special_values,
)
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from ways import BOTH_WAYS

import tensorweld as tw


def table(*rows):
    return {name: dtypes for dtypes, names in rows for name in names.split()}


INEXACT_UNARY = "acos acosh asin asinh atan atanh cos cosh exp expm1 log log1p log2 log10"
INEXACT_UNARY += " sin sinh tan tanh"
INEXACT = {*INEXACT_UNARY.split(), "atan2", "hypot", "logaddexp", "pow"}
UNARY = table(
    (FLOATS, f"{INEXACT_UNARY} reciprocal signbit sqrt"),
    (NUMBERS, "abs ceil conj floor isfinite isinf isnan negative positive real round sign"),
    (NUMBERS, "square trunc"),
    (["bool", *INTEGERS], "bitwise_invert"),
    (["bool"], "logical_not"),
)
BINARY = table(
    (FLOATS, "atan2 copysign divide hypot logaddexp nextafter"),
    (NUMBERS, "add floor_divide greater greater_equal less less_equal maximum minimum multiply"),
    (NUMBERS, "pow remainder subtract"),
    (STANDARD, "equal not_equal"),
    (["bool", *INTEGERS], "bitwise_and bitwise_or bitwise_xor"),
    (INTEGERS, "bitwise_left_shift bitwise_right_shift"),
    (["bool"], "logical_and logical_or logical_xor"),
)
OPERATORS = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "pow",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
}


def promotes(first, second):
    try:
        return bool(strict.result_type(getattr(strict, first), getattr(strict, second)))
    except TypeError:
        return False


def defined(name, operands):
    """The operands without what the standard leaves open: negative shifts and integer powers."""
    if operands[-1].dtype.kind == "i" and (name == "pow" or "shift" in name):
        return [operands[0], np.asarray(np.maximum(operands[1], 0))]
    return operands


def compare(name, got, want):
    dtype = got.dtype
    info = tw.finfo(dtype) if name in INEXACT and tw.isdtype(dtype, "real floating") else None
    rtol, atol = (8 * info.eps, 2 * info.eps * info.smallest_normal) if info else (0, 0)
    atol = 2 * info.eps if name == "logaddexp" else atol  # its terms cancel near 0
    either_zero = name in ("maximum", "minimum")  # the standard allows it
    assert_same(got, want, rtol, atol, not either_zero, name)


def check(name, *operands):
    got = call(tw, name, operands, {}, device="reference")
    compare(name, got, call(strict, name, operands, {}))


@pytest.mark.parametrize("name", UNARY)
@examples(10)
@given(st.data())
def test_unary(name, data):
    check(name, data.draw(arrays(UNARY[name])))


@pytest.mark.parametrize("name", BINARY)
@examples(12)
@given(st.data())
def test_binary(name, data):
    pairs = [pair for pair in itertools.product(BINARY[name], repeat=2) if promotes(*pair)]
    shapes = data.draw(hnp.mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_dims=3))
    drawn = zip(data.draw(st.sampled_from(pairs)), shapes.input_shapes, strict=True)
    check(name, *defined(name, [data.draw(arrays([dtype], shape)) for dtype, shape in drawn]))


def special_calls(dtype, kind):
    """Each function that takes `kind`, with every special value or pair of them in `dtype`."""
    values = special_values(dtype)
    grid = [x.ravel() for x in np.meshgrid(values, values)]
    calls = [(name, grid[:1]) for name in UNARY if kind in UNARY[name]]
    return calls + [(name, defined(name, grid)) for name in BINARY if kind in BINARY[name]]


def run_together(calls, device):
    tensors = {id(x): tw.asarray(x, device=device) for _, operands in calls for x in operands}
    return tw.eval([getattr(tw, name)(*(tensors[id(x)] for x in xs)) for name, xs in calls])


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("dtype", STANDARD)
@BOTH_WAYS
@pytest.mark.thorough(but="compiled|usual-float32-cpu")
def test_special_cases(dtype, device):
    calls = special_calls(dtype, dtype)
    for (name, operands), got in zip(calls, run_together(calls, device), strict=True):
        compare(name, got, call(strict, name, operands, {}))


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("dtype", [tw.float16, tw.bfloat16], ids=str)
@pytest.mark.thorough(but="compiled")
@BOTH_WAYS
def test_half_floats_round_the_float32_result(dtype, device):
    calls = special_calls(dtype, "float32")
    for (name, operands), got in zip(calls, run_together(calls, device), strict=True):
        with np.errstate(all="ignore"):
            wide = [x.astype(np.float32) for x in operands]
            want = np.from_dlpack(call(strict, name, wide, {}))
            if name == "nextafter":  # between equals, NumPy's float16 strays from the standard
                want = np.where(np.equal(*operands), operands[1], np.nextafter(*operands))
            compare(name, got, want if want.dtype == bool else want.astype(dtype))


@pytest.mark.parametrize("short", OPERATORS)
def test_operators_with_tensors_and_python_scalars(short):
    name, plain = OPERATORS[short], getattr(operator, f"__{short}__")
    for dtype in BINARY[name][:1] + BINARY[name][-2:]:
        values = np.array([1, 0, 3]).astype(dtype)
        mine, theirs = tw.asarray(values, device="reference"), strict.asarray(values)
        scalars = {"b": [True], "f": [2, 0.1]}.get(values.dtype.kind, [2])
        with np.errstate(all="ignore"):
            compare(name, plain(mine, mine), plain(theirs, theirs))
            compare(name, plain(values, mine), plain(theirs, theirs))
            for scalar in scalars:
                compare(name, plain(mine, scalar), plain(theirs, scalar))
                compare(name, plain(scalar, mine), plain(scalar, theirs))
                compare(name, getattr(tw, name)(scalar, mine), plain(scalar, theirs))
                if in_place := getattr(operator, f"__i{short}__", None):
                    changed = mine.copy()
                    assert in_place(changed, scalar) is changed
                    compare(name, changed, plain(theirs, scalar))


def test_promotion_is_the_standards_and_otherwise_numpys():
    for first, second in itertools.product([*STANDARD, "float16"], repeat=2):
        x, y = tw.ones(1, dtype=first), tw.ones(1, dtype=second)
        want = np.result_type(first, second)
        assert (x + y).dtype == tw.result_type(x, y) == tw.result_type(x.dtype, y.dtype) == want
        assert tw.can_cast(x, y.dtype) == (want == second) == np.can_cast(first, second)
        if first in STANDARD and second in STANDARD:
            theirs = getattr(strict, first), getattr(strict, second)
            assert not promotes(first, second) or tw.can_cast(x, y.dtype) == strict.can_cast(
                *theirs
            )
            assert not promotes(first, second) or strict.result_type(*theirs) == getattr(
                strict, want.name
            )
        for scalar in (True, 1, 1.0):
            assert (x * scalar).dtype == tw.result_type(x, scalar) == np.result_type(first, scalar)
    assert tw.result_type(tw.bfloat16, tw.float16) == tw.float32
    assert tw.result_type(tw.bfloat16, 1.0) == tw.bfloat16


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_constant_powers_have_numpys_bits(device):
    values = np.append(special_values("float32"), np.float32([0.1, 1.7]))
    exponents = [2, 2.0, 1, 0, -1, 0.5]
    x = tw.asarray(values, device=device)
    with np.errstate(all="ignore"):
        assert_same(tw.eval([x**n for n in exponents]), [values**n for n in exponents])
        assert_same(tw.eval([x**3, x**4]), [values**3, values**4], rtol=3e-7)
    small = np.arange(-3, 9, dtype=np.int16)
    assert_same(tw.asarray(small, device=device) ** 11, small**11)
    with pytest.raises(ValueError, match="power -1"):
        tw.asarray(small) ** -1


def test_integers_compare_exactly_where_no_dtype_holds_both():
    signed, unsigned = special_values("int64")[:, None], special_values("uint64")
    narrow = special_values("uint8")
    for compare in (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne):
        for pair in [(signed, unsigned), (narrow, -1), (narrow, 256), (signed, 2**70)]:
            mine = [tw.asarray(x, device="reference") if np.ndim(x) else x for x in pair]
            assert_same(compare(*mine), compare(*pair))
            assert_same(compare(*mine[::-1]), compare(*pair[::-1]))


@examples(30)
@given(st.data())
def test_where_and_clip(data):
    dtype = data.draw(st.sampled_from(NUMBERS))
    shapes = data.draw(hnp.mutually_broadcastable_shapes(num_shapes=3, min_side=0, max_dims=3))
    x, low, high = (data.draw(arrays([dtype], shape)) for shape in shapes.input_shapes)
    check("where", data.draw(arrays(["bool"], x.shape)), low, high)
    high = np.asarray(np.maximum(low, high))
    for bounds in [(low, high), (low, None), (None, high), (None, None), (1, 3)]:
        got = call(tw, "clip", (x, *bounds), {}, device="reference")
        assert_same(got, call(strict, "clip", (x, *bounds), {}), signed_zeros=False)


def test_clip_keeps_the_dtype():
    x = tw.asarray([0, 200], dtype=tw.uint8)
    assert_same(tw.clip(x, -5, 1000), np.uint8([0, 200]))
    assert_same(tw.clip(x, np.int64([3]), np.int64([1000])), np.uint8([3, 200]))
    assert_same(tw.clip(x, 0.5), np.array([0.5, 200]))


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_extras(device):
    values = np.float32([0.25, 1, 4, 0])
    x, bits = tw.asarray(values, device=device), special_values("int64")
    assert_same(tw.rsqrt(x), np.float32([2, 1, 0.5, np.inf]))
    assert_same(tw.erf(x), np.float32([0.27632639, 0.84270079, 0.99999998, 0]), rtol=1e-6)
    assert_same(tw.imag(x), np.zeros(4, np.float32))
    assert_same(tw.bitcast(x, tw.uint32), values.view(np.uint32))
    counts = [tw.bitwise_count(tw.asarray(v, device=device)) for v in (bits, bits.view("u8"))]
    assert_same(counts, [np.bitwise_count(bits), np.bitwise_count(bits.view("u8"))])


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_trailing_zeros(device, dtype):
    width = 8 * np.dtype(dtype).itemsize
    odd = np.random.default_rng(0).integers(0, 2**64, width, np.uint64).astype(dtype) | 1
    values = np.append(odd << np.arange(width, dtype=dtype), np.zeros(1, dtype))
    found = tw.bitwise_trailing_zeros(tw.asarray(values, device=device))
    assert_same(found, np.arange(width + 1, dtype=np.uint8))
    with pytest.raises(tw.DTypeError, match="takes integers"):
        tw.bitwise_trailing_zeros(tw.asarray([1.0]))


def test_logaddexp_is_smooth_at_ties_and_finite_at_infinities():
    def slopes(x, y):
        both = tw.grad(tw.logaddexp, argnums=(0, 1))(tw.asarray(x), tw.asarray(y))
        return [float(slope) for slope in both]

    assert slopes(3.0, 3.0) == slopes(-np.inf, -np.inf) == [0.5, 0.5]
    assert slopes(-np.inf, 1.0) == slopes(1.0, np.inf) == [0, 1]
    assert float(tw.grad(tw.grad(lambda x: tw.logaddexp(x, 0.0)))(tw.asarray(0.0))) == 0.25
