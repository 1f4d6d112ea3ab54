"""Subscripts, item assignment, gather and scatter against NumPy."""

import numpy as np
import pytest
from arrays.checks import assert_same, converted, examples, shapes
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from ways import BOTH_WAYS

import tensorweld as tw


def numbered(shape, start=0):
    return np.arange(start, start + np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)


@st.composite
def mixed_keys(draw, shape):
    """Integers, slices, new axes, index arrays and masks in any order, with an ellipsis."""
    key, axis, count = [], 0, draw(st.integers(1, 3))
    ellipsis = draw(st.integers(0, len(shape)))
    while axis < len(shape):
        if axis >= ellipsis:
            key.append(...)
            axis, ellipsis = axis + draw(st.integers(0, len(shape) - axis)), np.inf
            continue
        places = st.integers(-shape[axis], shape[axis] - 1)
        kind = draw(st.sampled_from(["integer", "slice", "new", "array", "mask", "true"]))
        if kind == "mask":
            sizes = shape[axis : axis + draw(st.integers(1, 2))]
            order = np.reshape(draw(st.permutations(range(np.prod(sizes)))), sizes)
            key.append(order < (count if order.size >= count else 1))
            axis += len(sizes)
        elif kind in ("new", "true"):
            key.append(None if kind == "new" else True)
        else:
            sizes = st.sampled_from([(), (count,), (2, 1), (2, count)])
            ids = hnp.arrays("int16", sizes, elements=places)
            key.append(draw({"integer": places, "slice": st.slices(shape[axis])}.get(kind, ids)))
            axis += 1
    return tuple(key)


def check(shape, key, device):
    values = numbered(shape)
    x = tw.asarray(values, device=device)
    mine = converted(key, tw.asarray)
    want = np.array(values[key])
    results, expected = [x[mine]], [want]
    for value in (numbered(want.shape, 100), numbered(want.shape[-1:], 100), -1):
        results.append(x.copy())
        expected.append(values.copy())
        results[-1][mine], expected[-1][key] = value, value
    assert_same(tw.eval(results), expected)
    assert_same(x, values)


@examples(120)
@given(st.data(), shapes(high=4))
def test_basic_keys(data, shape):
    check(shape, data.draw(hnp.basic_indices(shape, allow_newaxis=True)), "reference")


@examples(200)
@given(st.data(), shapes(1, 4, smallest=1))
def test_mixed_keys(data, shape):
    check(shape, data.draw(mixed_keys(shape)), "reference")


@examples(30)
@given(st.data(), shapes())
def test_masks(data, shape):
    leading = shape[: data.draw(st.integers(0, len(shape)))]
    check(shape, data.draw(hnp.arrays(bool, leading)), "reference")


@pytest.mark.parametrize(
    "key",
    [
        np.s_[1, ::-2, None, 1:],
        np.s_[[2, 0, 2], :, [-1, 0, -1]],
        np.s_[1:, np.uint8([[0], [3]]), [1, 2]],
        np.s_[0, :, numbered(5) % 2 == 0],
        np.s_[[]],
    ],
)
@BOTH_WAYS
def test_on_the_cpu(key):
    check((3, 4, 5), key, "cpu")


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_an_index_out_of_range_raises_and_changes_nothing(device):
    x = tw.asarray(numbered((3, 2)), device=device)
    for stray in (np.int64([0, 3]), np.int64([0, -4]), np.uint64([0, 2**64 - 1])):
        changed = x.copy()
        changed[stray] = 0
        for result in (x[stray], tw.gather(x, stray), tw.scatter_add(x, stray, 1), changed):
            with pytest.raises(IndexError, match=f"index {stray[1]} is out of range"):
                tw.eval(result)
    with pytest.raises(IndexError, match="index 2 is out of range"):
        tw.eval(x[[0], [2]])  # its offset is inside the tensor
    assert_same(x, numbered((3, 2)))


def test_narrow_indices_wrap_on_a_long_axis():
    assert tw.arange(300)[np.int8([-1, 127])].tolist() == [299, 127]


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (3, "index 3 is out of range for axis 0"),
        ((0, -3), "index -3 is out of range for axis 1"),
        ((0, 0, 0), "too many indices"),
        ((..., ...), "one ellipsis"),
        (1.0, "float"),
        ("a", "str"),
        (np.ones(2, bool), "does not match"),
        (([0, 1], [0, 1, 0]), "do not match"),
    ],
    ids=str,
)
def test_bad_keys(key, message):
    with pytest.raises(IndexError, match=message):
        tw.ones((3, 2))[key]


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_gather_and_scatter_add(axis):
    table, ids = numbered((3, 4, 5)), np.array([[0, 2], [2, -1]])
    rows = np.take(table, ids, axis)
    total = table.copy()
    np.add.at(total, (slice(None),) * (axis % 3) + (ids,), rows)
    got = tw.gather(table, ids, axis), tw.scatter_add(table, ids, rows, axis)
    assert_same(tw.eval(got), (rows, total))


def test_assignment_is_differentiable_and_traceable():
    def overwritten(x, y):
        x = x * 1
        x[1:3] = y
        x[tw.asarray([0, 0])] = 3 * y
        x[x > 50] = 0
        return tw.sum(x)

    gradient = tw.jit(tw.grad(overwritten, argnums=(0, 1)))
    got = gradient(tw.asarray([1.0, 2, 3, 4, 99]), tw.asarray([5.0, 6]))
    assert [part.tolist() for part in got] == [[0, 0, 0, 1, 0], [1, 4]]
