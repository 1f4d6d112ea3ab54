"""The rest of the standard against array-api-strict. Each function has a strategy for its calls."""

import inspect
import math
import warnings

import array_api_strict as strict
import numpy as np
import pytest
from arrays.checks import FLOATS, NUMBERS, STANDARD, arrays, assert_same, call, examples, shapes
from arrays.test_elementwise import BINARY, UNARY
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from ways import BOTH_WAYS

import tensorweld as tw

CALLS = {}
flags, small = st.booleans(), st.integers(-5, 5)
CREATING = ["arange", "empty", "eye", "full", "linspace", "ones", "zeros"]


def calls(names):
    return lambda draw_call: CALLS.update(dict.fromkeys(names.split(), draw_call))


def axis_of(x):
    return st.integers(-x.ndim, x.ndim - 1)


def axes_of(x):
    return st.none() | hnp.valid_tuple_axes(x.ndim) | (axis_of(x) if x.ndim else st.nothing())


def reduction(draw, x):
    return [x], {"axis": draw(axes_of(x)), "keepdims": draw(flags)}


def maybe(values):
    return st.sampled_from([None, *values])


@calls("sum prod")
def _(draw):
    args, options = reduction(draw, draw(arrays(NUMBERS, shapes(high=2), tame=True)))
    return args, {**options, "dtype": draw(maybe(["float64", "int32"]))}


@calls("max min")
def _(draw):
    return reduction(draw, draw(arrays(NUMBERS, shapes(smallest=1))))


@calls("all any count_nonzero")
def _(draw):
    return reduction(draw, draw(arrays()))


@calls("mean")
def _(draw):
    return reduction(draw, draw(arrays(FLOATS, tame=True)))


@calls("var std")
def _(draw):
    args, options = reduction(draw, draw(arrays(FLOATS, tame=True)))
    return args, {**options, "correction": draw(st.sampled_from([0, 1, 1.5]))}


@calls("argmax argmin")
def _(draw):
    x = draw(arrays(NUMBERS, shapes(1, smallest=1)))
    return [x], {"axis": draw(st.none() | axis_of(x)), "keepdims": draw(flags)}


@calls("cumulative_sum cumulative_prod")
def _(draw):
    x = draw(arrays(NUMBERS, shapes(1), tame=True))
    return [x], {"axis": draw(axis_of(x)), "include_initial": draw(flags)}


@calls("diff")
def _(draw):
    x = draw(arrays(NUMBERS, shapes(1)))
    ends = {end: x for end in ("prepend", "append") if draw(flags)}
    return [x], {"axis": draw(axis_of(x)), "n": draw(st.integers(0, 3)), **ends}


@calls("sort argsort")
def _(draw):
    x = draw(arrays(NUMBERS, shapes(1)))
    return [x], {"axis": draw(axis_of(x)), "descending": draw(flags)}


@calls("searchsorted")
def _(draw):
    x = draw(arrays(NUMBERS, st.integers(0, 9)))
    options = {"side": draw(st.sampled_from(["left", "right"]))}
    queries = x if draw(flags) else draw(arrays([x.dtype], shapes(1)))
    if draw(flags):
        return [x, queries], {**options, "sorter": np.argsort(x)}
    return [np.sort(x), queries], options


@calls("unique_all unique_counts unique_inverse unique_values nonzero")
def _(draw):
    return [draw(arrays(shape=shapes(1), tame=draw(flags)))], {}


@calls("reshape")
def _(draw):
    x = draw(arrays())
    shape = [*draw(st.permutations(x.shape)), 1]
    if x.size and draw(flags):
        shape[:2] = [-1]
    return [x, tuple(shape)], {}


@calls("permute_dims")
def _(draw):
    x = draw(arrays())
    return [x, tuple(draw(st.permutations(range(x.ndim))))], {}


@calls("moveaxis")
def _(draw):
    x = draw(arrays(shape=shapes(1, 4)))
    count = draw(st.integers(1, x.ndim))
    ends = [tuple(draw(st.permutations(range(-x.ndim, 0)))[:count]) for _ in range(2)]
    return [x, *ends], {}


@calls("matrix_transpose")
def _(draw):
    return [draw(arrays(shape=shapes(2)))], {}


@calls("tril triu")
def _(draw):
    return [draw(arrays(shape=shapes(2)))], {"k": draw(small)}


@calls("expand_dims")
def _(draw):
    x = draw(arrays())
    return [x], {"axis": draw(st.integers(-x.ndim - 1, x.ndim))}


@calls("squeeze")
def _(draw):
    x = draw(arrays())[None, ..., None]
    return [x], {"axis": draw(st.sampled_from([0, -1, (0, -1), ()]))}


@calls("flip")
def _(draw):
    x = draw(arrays())
    return [x], {"axis": draw(axes_of(x))}


@calls("roll")
def _(draw):
    x = draw(arrays(shape=shapes(1)))
    if draw(flags):
        return [x, draw(small)], {"axis": draw(st.none() | axis_of(x))}
    return [x, (draw(small), draw(small))], {"axis": (draw(axis_of(x)), draw(axis_of(x)))}


@calls("tile")
def _(draw):
    return [draw(arrays()), draw(shapes())], {}


@calls("repeat")
def _(draw):
    x = draw(arrays(shape=shapes(1)))
    axis, count = draw(st.none() | axis_of(x)), st.integers(0, 3)
    length = st.sampled_from([1, x.size if axis is None else x.shape[axis]])
    return [x, draw(count | hnp.arrays("int32", length, elements=count))], {"axis": axis}


@calls("concat stack")
def _(draw):
    x = draw(arrays(["int8"], shapes(1)))
    others = draw(st.lists(arrays(["int8", "uint8", "int32"], x.shape), max_size=2))
    return [[x, *others]], {"axis": draw(axis_of(x))}


@calls("unstack")
def _(draw):
    x = draw(arrays(shape=shapes(1)))
    return [x], {"axis": draw(axis_of(x))}


def broadcastable(draw, count=2, **options):
    return draw(hnp.mutually_broadcastable_shapes(num_shapes=count, min_side=0, **options))


@calls("broadcast_to")
def _(draw):
    found = broadcastable(draw)
    return [draw(arrays(shape=found.input_shapes[0])), found.result_shape], {}


@calls("broadcast_arrays")
def _(draw):
    return [draw(arrays(shape=shape)) for shape in broadcastable(draw, 3).input_shapes], {}


def indices(size, shape):
    return hnp.arrays(
        st.sampled_from(["int8", "int64"]), shape, elements=st.integers(-size, size - 1)
    )


@calls("take")
def _(draw):
    x = draw(arrays(shape=shapes(1, smallest=1)))
    axis = draw(axis_of(x))
    return [x, draw(indices(x.shape[axis], st.integers(0, 5)))], {"axis": axis}


@calls("take_along_axis")
def _(draw):
    x = draw(arrays(shape=shapes(1, smallest=1)))
    axis = draw(axis_of(x))
    shape = [draw(st.sampled_from([size, 1, 3 if size == 1 else size])) for size in x.shape]
    shape[axis] = draw(st.integers(0, 3))
    return [x, draw(indices(x.shape[axis], tuple(shape)))], {"axis": axis}


def factors(draw, *sizes):
    dtype = draw(st.sampled_from(NUMBERS))
    return [draw(arrays([dtype], shape, tame=True)) for shape in sizes]


@calls("matmul")
def _(draw):
    found = draw(hnp.mutually_broadcastable_shapes(signature=np.matmul.signature, min_side=0))
    return factors(draw, *found.input_shapes), {}


@calls("vecdot")
def _(draw):
    length, last = draw(st.integers(0, 3)), draw(st.sampled_from([(), (2,)]))
    sizes = [(*shape, length, *last) for shape in broadcastable(draw).input_shapes]
    return factors(draw, *sizes), {"axis": -1 - len(last)}


@calls("tensordot")
def _(draw):
    left, shared, right = (draw(shapes(high=2)) for _ in range(3))
    if draw(flags):
        return factors(draw, left + shared, shared + right), {"axes": len(shared)}
    axes = (tuple(range(len(shared))), tuple(range(-1, -1 - len(shared), -1)))
    return factors(draw, shared + left, right + shared[::-1]), {"axes": axes}


@calls("arange")
def _(draw):
    numbers = small if draw(flags) else small.map(lambda n: n / 4)
    args = [draw(numbers), draw(numbers), draw(numbers.filter(bool))][: draw(st.integers(1, 3))]
    return args, {"dtype": draw(maybe(FLOATS + ["int8"] * isinstance(args[0], int)))}


@calls("linspace")
def _(draw):
    ends = [draw(st.floats(-1e3, 1e3).map(lambda v: round(v, 3))) for _ in range(2)]
    return [*ends, draw(st.integers(0, 9))], {"endpoint": draw(flags), "dtype": draw(maybe(FLOATS))}


@calls("eye")
def _(draw):
    sizes = draw(shapes(1, 2))
    return sizes, {"k": draw(small), "dtype": draw(maybe(STANDARD))}


@calls("zeros ones empty")
def _(draw):
    return [draw(shapes() | st.integers(0, 3))], {"dtype": draw(maybe(STANDARD))}


@calls("full")
def _(draw):
    return [draw(shapes()), draw(flags | small | st.floats())], {}


@calls("zeros_like ones_like empty_like")
def _(draw):
    return [draw(arrays())], {"dtype": draw(maybe(STANDARD))}


@calls("full_like")
def _(draw):
    return [draw(arrays(NUMBERS)), draw(st.integers(0, 9))], {"dtype": draw(maybe(NUMBERS))}


@calls("meshgrid")
def _(draw):
    vectors = draw(st.lists(arrays(["int16"], shapes(1, 1)), max_size=3))
    return vectors, {"indexing": draw(st.sampled_from(["xy", "ij"]))}


@calls("asarray")
def _(draw):
    return [draw(arrays(["bool", "int64", "float64"])).tolist()], {}


@calls("from_dlpack")
def _(draw):
    return [draw(arrays())], {}


def ours(name, args, options, device):
    options = {**options, "device": device} if name in CREATING else options
    return call(tw, name, args, options, device=device)


def compare(name, got, args, options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # of the means of nothing
        want = call(strict, name.replace("empty", "zeros"), args, options)
    want = (
        np.sort(np.from_dlpack(want)) if name == "unique_values" else want
    )  # any order is allowed
    tolerance = 1e-6 if name in ("var", "std") else 0
    sums = ["sum", "mean", "matmul", "vecdot", "tensordot", "max", "min", "unique_values"]
    assert_same(got, want, tolerance, signed_zeros=name not in sums, note=name)


@pytest.mark.parametrize("name", CALLS)
@examples(20)
@given(st.data())
def test_on_the_reference(name, data):
    args, options = CALLS[name](data.draw)
    compare(name, ours(name, args, options, "reference"), args, options)


@pytest.mark.parametrize("name", CALLS)
@BOTH_WAYS
def test_on_the_cpu(name):
    drawn = []

    @examples(6)
    @given(st.data())
    def collect(data):
        drawn.append(CALLS[name](data.draw))

    collect()
    results = tw.eval([ours(name, args, options, "cpu") for args, options in drawn[-3:]])
    for got, (args, options) in zip(results, drawn[-3:], strict=True):
        compare(name, got, args, options)


@examples(60)
@given(arrays(tame=True), st.sampled_from(STANDARD))
def test_astype(x, name):
    x = np.asarray(abs(x))
    got = tw.astype(tw.asarray(x, device="reference"), getattr(tw, name))
    assert_same(got, strict.astype(strict.asarray(x), getattr(strict, name)))


NOT_IN_THE_STANDARD = {"broadcast_shapes", "isin"}  # of 2024.12
FUNCTIONS = [
    name
    for name in strict.__all__
    if inspect.isfunction(getattr(strict, name, None))
    and "strict_flags" not in name
    and name not in NOT_IN_THE_STANDARD
]


def test_every_function_of_the_standard_is_tested():
    elsewhere = [
        "astype",
        "can_cast",
        "clip",
        "finfo",
        "iinfo",
        "imag",
        "isdtype",
        "result_type",
        "where",
    ]
    assert set(FUNCTIONS) - {"__array_namespace_info__"} == {*CALLS, *UNARY, *BINARY, *elsewhere}


def assert_accepts_the_same_calls(mine, theirs):
    mine, theirs = (list(inspect.signature(f).parameters.values()) for f in (mine, theirs))
    mine, further = mine[: len(theirs)], mine[len(theirs) :]
    assert all(x.kind == x.KEYWORD_ONLY and x.default is not x.empty for x in further)
    for got, want in zip(mine, theirs, strict=True):
        assert got.kind == want.kind
        if want.kind not in (want.POSITIONAL_ONLY, want.VAR_POSITIONAL):
            assert got.name == want.name
        if isinstance(want.default, bool | int | float | str | None):
            assert got.default == want.default


@pytest.mark.parametrize("name", FUNCTIONS)
def test_signature(name):
    assert name in tw.__all__
    assert getattr(tw, name).__doc__
    assert_accepts_the_same_calls(getattr(tw, name), getattr(strict, name))


def test_the_tensor_has_the_standards_methods():
    theirs = type(strict.asarray(1))
    for name, member in vars(theirs).items():
        special = name.endswith("__") and inspect.isfunction(member)
        if (special and name not in ("__new__", "__buffer__")) or not name.startswith("_"):
            assert hasattr(tw.Tensor, name), name
    for name in ("__dlpack__", "__array_namespace__"):
        assert_accepts_the_same_calls(getattr(tw.Tensor, name), getattr(theirs, name))


def test_constants_and_inspection():
    assert (tw.e, tw.pi, tw.inf, tw.newaxis) == (math.e, math.pi, math.inf, None)
    assert math.isnan(tw.nan)
    assert tw.__array_api_version__ == "2024.12"
    assert tw.ones(1).__array_namespace__(api_version="2024.12") is tw
    mine, theirs = tw.__array_namespace_info__(), strict.__array_namespace_info__()
    assert mine.capabilities() == theirs.capabilities()
    assert mine.default_dtypes().keys() == theirs.default_dtypes().keys()
    assert mine.default_dtypes()["real floating"] == tw.asarray(1.0).dtype
    assert mine.default_device() == tw.ones(1).device
    assert {"cpu", "reference"} <= set(mine.devices()) == set(tw.devices())
    kinds = ["bool", "signed integer", "unsigned integer", "integral", "real floating", "numeric"]
    for kind in [*kinds, "complex floating", ("bool", "integral")]:
        expected = set(theirs.dtypes(kind=kind)) & set(STANDARD)
        assert set(mine.dtypes(kind=kind)) == expected
        assert {name for name in STANDARD if tw.isdtype(getattr(tw, name), kind)} == expected
    for name in NUMBERS:
        info = "finfo" if name in FLOATS else "iinfo"
        got, want = (vars(getattr(xp, info)(getattr(xp, name))) for xp in (tw, strict))
        assert got == {**want, "dtype": getattr(tw, name)}
