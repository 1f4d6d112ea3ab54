"""The longer compositions, at sizes where they take every path, and on run-time sizes."""

import numpy as np
import pytest
from arrays.checks import assert_same, examples, shapes, special_values
from hypothesis import given
from hypothesis import strategies as st

import tensorweld as tw


@pytest.mark.parametrize(
    ("shape", "device"),
    [((257,), "reference"), ((3, 1024), "reference"), ((2, 1031), "cpu"), ((100_000,), "cpu")],
)
def test_long_sorts_are_stable(shape, device):
    values = np.random.default_rng(0).choice(special_values("float32"), shape)
    order = tw.argsort(tw.asarray(values, device=device))
    assert_same(order, np.argsort(values, stable=True))


def test_long_sets_and_searches():
    values = np.random.default_rng(0).integers(0, 256, 3000, np.uint8)
    x = tw.asarray(values, device="reference")
    assert_same(tw.unique_all(x), np.unique_all(values))
    assert_same(tw.searchsorted(tw.sort(x), x), np.searchsorted(np.sort(values), values))


def test_a_long_running_sum_drifts_as_numpys_does_unless_it_is_widened():
    values = np.full(100_000, 0.1, np.float32)
    want = np.cumsum(values, dtype=np.float64).astype(np.float32)
    assert_same(tw.cumulative_sum(values, dtype=tw.float64).astype(tw.float32), want, rtol=1e-6)
    np.testing.assert_array_equal(tw.cumulative_sum(values), np.cumsum(values))


@pytest.mark.parametrize("dtype", [tw.float16, tw.bfloat16], ids=str)
def test_half_floats_accumulate_in_float32(dtype):
    x = tw.asarray(np.tile([100.0, 300.0], 4096), dtype=dtype)
    got = tw.eval(tw.mean(x), tw.std(x), tw.sum(x > 0, dtype=dtype), tw.cumulative_sum(x / x)[-1])
    assert_same(got, [np.asarray(value, dtype) for value in (200, 100, 8192, 8192)])


@examples(100)
@given(st.data(), shapes(1, smallest=1))
def test_pad(data, shape):
    values = np.arange(np.prod(shape), dtype=np.int16).reshape(shape)
    number = st.integers(0, 7)
    pair = st.tuples(number, number)
    forms = number | pair | st.tuples(pair) | st.tuples(*[pair] * len(shape)).map(np.array)
    mode = data.draw(st.sampled_from(["constant", "edge", "reflect", "symmetric", "wrap"]))
    width = data.draw(forms)
    options = {"constant_values": data.draw(forms)} if mode == "constant" else {}
    got = tw.pad(tw.asarray(values, device="reference"), width, mode, **options)
    assert_same(got, np.pad(values, width, mode, **options))


@st.composite
def einsums(draw):
    sizes = {letter: draw(st.integers(0, 3)) for letter in "abcZ"}
    terms = draw(st.lists(st.text("abcZ", max_size=3), min_size=1, max_size=4))
    random, operands = np.random.default_rng(0), []
    for number, term in enumerate(terms):
        stack = draw(st.sampled_from([None, None, (), (1,), (2, 3)]))
        terms[number] = term if stack is None else f"{term[:1]}...{term[1:]}"
        shape = [sizes[letter] for letter in term]
        shape[1:1] = stack or ()
        operands.append(random.integers(-3, 4, shape).astype(np.float32))
    letters = draw(st.permutations(sorted(set("".join(terms)) - {"."})))
    out = "->..." + "".join(letters[: draw(st.integers(0, 3))]) if draw(st.booleans()) else ""
    return ",".join(terms) + out, operands


@examples(150)
@given(einsums())
def test_einsum(drawn):
    subscripts, operands = drawn
    got = tw.einsum(subscripts, *(tw.asarray(x, device="reference") for x in operands))
    assert_same(got, np.einsum(subscripts, *operands), signed_zeros=False)


def test_einsum_chooses_a_cheap_order():
    long = tw.ones(1 << 20)  # left to right, the first product would take 8 TB
    assert tw.einsum("i,j,j->i", long, long, long)[:2].tolist() == [1 << 20] * 2


@pytest.mark.parametrize("subscripts", ["ij", "ij,j,j", "i,j", "ij,i", "ij,j->k", "i1,j", "ii,j"])
def test_bad_einsum(subscripts):
    with pytest.raises(tw.ShapeError, match="einsum"):
        tw.einsum(subscripts, tw.ones((2, 3)), tw.ones(3))


def assigned(xp, x):
    x = x * 1
    x[1:, 0] = x[:-1, 1]
    x[-1] = 7
    return x


PROGRAMS = {
    "reshape": lambda xp, x: xp.reshape(xp.reshape(x, (-1,)), (-1, 2)),
    "statistics": lambda xp, x: xp.mean(x, axis=0) + xp.var(x, correction=1) + xp.std(x),
    "positions": lambda xp, x: xp.argmax(x, axis=0) + xp.argmin(x) + xp.any(x > 20, axis=0),
    "slices": lambda xp, x: xp.concat([x[1:] - x[:-1], x[::-2], x[1::3], x[:2], x[-2:], x[-1:]]),
    "sizes": lambda xp, x: x * x.shape[0] + xp.arange(x.shape[0])[:, None] / x.size,
    "repeats": lambda xp, x: xp.tile(x, (2, 2)) + xp.repeat(xp.repeat(x, 2, axis=0), 2, axis=1),
    "pads": lambda xp, x: xp.pad(x, 2) + xp.pad(x, 2, "reflect") + xp.pad(x, 2, "edge"),
    "rolls": lambda xp, x: xp.roll(x, 3, axis=0) + xp.flip(x) + xp.roll(x, -1),
    "squares": lambda xp, x: xp.tril(x @ x.T) + xp.eye(x.shape[0]) * xp.einsum("ij,ij", x, x),
    "spaces": lambda xp, x: xp.linspace(0, 1, x.shape[0]) + xp.arange(x.shape[0], 0, -1),
    "takes": lambda xp, x: xp.take(x, xp.asarray([-1, 1]), axis=0) + x[[0, -2], [1, 2]][:, None],
    "scans": lambda xp, x: xp.cumulative_sum(x, axis=0) + xp.diff(x, axis=0, prepend=0),
    "sorts": lambda xp, x: xp.sort(x, axis=0) + xp.sort(x) + xp.searchsorted(xp.sort(x[:, 0]), x),
    "assigned": assigned,
}


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_run_time_sizes(name, device):
    traces = []

    @tw.jit(dynamic_axes={0: {0: "n"}}, device=device)
    def compiled(x):
        traces.append(name)
        return PROGRAMS[name](tw, x)

    for rows in (2, 7, 33):
        x = np.random.default_rng(rows).permutation(rows * 4).reshape(rows, 4).astype(float)
        assert_same(compiled(x), PROGRAMS[name](np, x), rtol=1e-13)
    assert len(traces) == 1


def test_a_slice_past_a_run_time_size_raises():
    with pytest.raises(tw.ShapeError, match="n is 2"):
        tw.jit(lambda x: x[:3], dynamic_axes={0: {0: "n"}})(np.ones(2))
    with pytest.raises(IndexError, match="n is 2"):
        tw.jit(lambda x: x[-3], dynamic_axes={0: {0: "n"}})(np.ones(2))


@pytest.mark.parametrize(
    "function",
    [tw.nonzero, tw.unique_values, lambda x: x[x > 0], lambda x: tw.repeat(x, x)],
    ids=["nonzero", "unique", "mask", "repeat"],
)
def test_shapes_that_depend_on_data_say_why_jit_cannot_have_them(function):
    with pytest.raises(tw.TraceError, match="depends on the data"):
        tw.jit(function)(tw.asarray([1, 0, 2]))


def test_shapes_that_depend_on_data_work_under_grad():
    def total(x):
        return tw.sum(x[x > 0] ** 2) + tw.unique_values(x)[0] + 10 * tw.sort(x)[-1]

    assert tw.grad(total)(tw.asarray([3.0, -1, 2])).tolist() == [16, 1, 4]
