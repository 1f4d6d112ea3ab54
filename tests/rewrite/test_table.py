"""What users write, and what it must become: values, gradients, kernels, scratch and near misses.

Each function runs with `xp` as NumPy, which is the oracle, and as tensorweld. Gradients are
checked against finite differences of the NumPy run.
"""

import numpy as np
import pytest
from ways import way  # noqa: F401

import tensorweld as tw
from tensorweld import nn
from tensorweld._rewrite.optimise import optimise

RNG = np.random.default_rng(0)
ROWS = 40


def floats(*shape):
    return RNG.normal(size=shape)


A, B, C = (floats(ROWS, 24) for _ in range(3))
W, BIAS, TABLE = floats(24, 16), floats(16), floats(50, 16)
IDS, OTHER_IDS = (RNG.integers(-1, 50, (ROWS, 6), dtype=np.int32) for _ in range(2))
BUCKET = RNG.integers(0, 4, ROWS, dtype=np.int32)


def planned(function, *args, fast_math=False, wrt=None):
    """Check the value and the gradients of `function`, and give its plan."""
    compiled = tw.jit(lambda *xs: function(tw, *xs), fast_math=fast_math)
    expected = function(np, *args)
    np.testing.assert_allclose(np.asarray(compiled(*args)), expected, 1e-9, 1e-9, strict=True)

    rng = np.random.default_rng(1)
    wrt = wrt or tuple(n for n, x in enumerate(args) if x.dtype.kind == "f")
    weights = rng.normal(size=expected.shape)
    gradient = tw.grad(lambda *xs: tw.sum(function(tw, *xs) * weights), argnums=wrt)
    for position, found in zip(wrt, tw.jit(gradient, fast_math=fast_math)(*args), strict=True):
        step = 1e-7 * rng.normal(size=args[position].shape)
        up, down = (
            function(np, *args[:position], args[position] + sign * step, *args[position + 1 :])
            for sign in (1, -1)
        )
        slope = np.sum((up - down) * weights) / 2
        np.testing.assert_allclose(np.sum(np.asarray(found) * step), slope, 1e-4, 1e-12)
    return compiled.plan(*args)


def cost(plan):
    return len(plan.kernels), plan.scratch_bytes


def count(plan, operation):
    return sum(f"= {operation}" in line for line in plan.text().splitlines())


def relu(xp, x):
    return nn.relu(x) if xp is tw else np.maximum(x, 0)


def sparse(xp, table, ids):
    if xp is tw:
        return nn.SparseTensor(ids, table.shape[0]) @ table
    return (table[ids] * (ids >= 0)[..., None]).sum(1)


def select(xp, x, bucket):
    if xp is tw:
        return nn.select(x, bucket, buckets=4)
    return x.reshape(len(x), 4, -1)[np.arange(len(x)), bucket]


def pairwise(x):
    return x[:, : x.shape[1] // 2] * x[:, x.shape[1] // 2 :]


def one_hot(xp, ids, size, dtype):
    return xp.astype(xp.arange(size, dtype=ids.dtype) == ids[..., None], dtype)


# Constants, repeats and dead code.


def test_equal_constants_are_one_also_through_casts_and_device_moves():
    def f(x):
        through_bytes = tw.astype(tw.astype(tw.full((3,), 2.5), tw.uint8), tw.float64)
        moved = tw.astype(tw.full((3,), 2, device="cpu").to_device("cpu"), tw.float64)
        return x * through_bytes + x * moved, x * 2.0

    x = np.array([1.0, -3, np.inf])
    plan = tw.jit(f).plan(x)
    assert count(plan, "constant") == 1
    np.testing.assert_array_equal(tw.jit(f)(x), [4 * x, 2 * x])


def test_constants_that_only_look_equal_stay_apart():
    compiled = tw.jit(lambda x: (1 / (x * 0.0), 1 / (x * -0.0)))
    np.testing.assert_array_equal(compiled(np.ones(1)), [[np.inf], [-np.inf]])

    here, there = (tw.astype(tw.full((2,), 1, device=d), tw.float32) for d in ("cpu", "reference"))
    optimised, _ = optimise([here._node, there._node])
    assert [node.device for node in optimised] == ["cpu", "reference"]

    builder = tw.GraphBuilder()
    x, u, v = builder.dense_input("x", 2), builder.weights("u", 2), builder.weights("v", 2)
    gradients = builder.build(x * u + 3 * x * v).gradients({"x": np.ones((1, 2), np.float32)})
    assert (gradients["u"].tolist(), gradients["v"].tolist()) == ([1, 1], [3, 3])


def test_repeats_are_shared_constants_folded_and_dead_code_removed():
    def f(xp, a, b):
        xp.sin(a @ b.T)
        return xp.exp(a + b) * xp.exp(a + b) * (xp.sqrt(xp.full(a.shape, 4.0)) + 1)

    plan = planned(f, A, B)
    assert [count(plan, name) for name in ("exp", "sqrt", "sin", "contract")] == [1, 0, 0, 0]
    assert cost(plan) == (1, 0)


def test_folding_makes_no_big_array_and_keeps_the_bits_of_functions():
    plan = tw.jit(lambda x: x + tw.sum(tw.full((2**15, 2**15), 2.0) * 3, axis=0)[:3]).plan(A[0, :3])
    assert "f64[] = constant 6.0" in plan.text()
    same = tw.jit(lambda x: tw.exp(x) == tw.exp(tw.full((1,), 0.3, dtype=tw.float32)))
    assert np.asarray(same(np.full(1, 0.3, np.float32))).all()


# Products with a bias and an activation.

PRODUCTS = {
    "sparse": (lambda xp, w, x: sparse(xp, w, x), TABLE, IDS),
    "dense": (lambda xp, w, x: x @ w, W, A),
}
product_kinds = pytest.mark.parametrize(("product", "w", "x"), PRODUCTS.values(), ids=PRODUCTS)


@product_kinds
def test_product_bias_and_activation_are_one_kernel(product, w, x):
    assert cost(planned(lambda xp, w, b, x: relu(xp, product(xp, w, x) + b), w, BIAS, x)) == (1, 0)
    assert cost(planned(lambda xp, w, b, x: relu(xp, b + product(xp, w, x)), w, BIAS, x)) == (1, 0)


@product_kinds
@pytest.mark.parametrize("wrt", [(0,), (1,)], ids=["weights", "bias"])
def test_product_with_only_part_of_it_trainable(product, w, x, wrt):
    def layer(xp, w, b, x):
        return relu(xp, product(xp, w, x) + b)

    planned(layer, w, BIAS, x, wrt=wrt)
    plan = tw.jit(tw.grad(lambda *xs: tw.sum(layer(tw, *xs)), argnums=wrt)).plan(w, BIAS, x)
    products = sum(count(plan, name) for name in ("gather", "scatter_add", "contract"))
    assert products == (2 if wrt == (0,) else 1)


NEAR_MISSES = {
    "second consumer": (lambda xp, y, b: relu(xp, y + b) + xp.flip(y, axis=0), BIAS),
    "reshape between": (lambda xp, y, b: relu(xp, xp.reshape(y, (-1, 8)) + b), floats(8)),
    "transpose between": (lambda xp, y, b: relu(xp, y.T + b), floats(ROWS)),
    "batched addend": (lambda xp, y, b: relu(xp, y + b), floats(ROWS, 16)),
    "column addend": (lambda xp, y, b: relu(xp, y + b), floats(ROWS, 1)),
    "larger addend": (lambda xp, y, b: relu(xp, y + b), floats(3, ROWS, 16)),
    "sliced": (lambda xp, y, b: relu(xp, y[::2, 3:11] + b), floats(8)),
    "padded": (lambda xp, y, b: relu(xp, xp.pad(y, ((1, 0), (2, 1))) + b), floats(19)),
}


@product_kinds
@pytest.mark.parametrize(("rest", "addend"), NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_near_misses_of_a_product_with_an_epilogue(product, w, x, rest, addend):
    plan = planned(lambda xp, w, b, x: rest(xp, product(xp, w, x), b), w, addend, x)
    assert plan.scratch_bytes <= ROWS * 16 * 8, "at most the product itself is stored"


def two_sides(xp, table, first, second):
    return xp.concat([relu(xp, sparse(xp, table, ids)) for ids in (first, second)], axis=1)


@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T.T, lambda w: w[::-1]])
def test_both_uses_of_a_shared_table_accumulate_into_one_buffer(view):
    planned(lambda xp, w, *ids: two_sides(xp, view(w), *ids), TABLE, IDS, OTHER_IDS)
    gradient = tw.jit(tw.grad(lambda w, *ids: tw.sum(two_sides(tw, w, *ids))))
    plan = gradient.plan(floats(5000, 16), IDS, OTHER_IDS)
    assert "merge_scatters" in plan.rules
    assert plan.scratch_bytes < 5000 * 16 * 8


def test_scatters_stay_apart_if_one_is_read_elsewhere_or_starts_from_a_table():
    ids, rows = IDS[:, 0] % 50, floats(ROWS, 16)
    once = np.zeros_like(TABLE)
    np.add.at(once, ids, rows)

    def read_elsewhere(ids, rows):
        first, second = (tw.scatter_add(tw.zeros((50, 16)), ids, x) for x in (rows, 2 * rows))
        return first + second, second

    def from_a_table(ids, rows, table):
        return tw.scatter_add(table, ids, rows) + tw.scatter_add(table, ids, 2 * rows)

    assert "merge_scatters" not in tw.jit(read_elsewhere).plan(ids, rows).rules
    np.testing.assert_allclose(tw.jit(read_elsewhere)(ids, rows), [3 * once, 2 * once])
    np.testing.assert_allclose(tw.jit(from_a_table)(ids, rows, TABLE), 3 * once + 2 * TABLE)


# Elementwise expressions.


def test_concat_of_pairwise_products():
    def f(xp, a, b):
        return xp.concat([pairwise(a), pairwise(b)], axis=1)

    assert cost(planned(f, A, B)) == (1, 0)
    assert planned(lambda xp, a, b: f(xp, a, b[:, 2:12]), A, B).scratch_bytes == 0
    assert (
        planned(lambda xp, a, b: f(xp, a, b)[:, 6:18] + pairwise(a), A, B).scratch_bytes
        <= pairwise(A).nbytes
    )
    assert (
        planned(lambda xp, a, b: f(xp, xp.pad(a, ((0, 0), (1, 1))), b).T, A, B).scratch_bytes == 0
    )


def nested(xp, a, b, c):
    return 0.5 * (2 * a + 3 * (b - a * 4)) - (c + b) / 4 + a


def test_sums_of_scaled_terms_are_one_kernel_with_numpys_bits():
    plan = planned(nested, A, B, C)
    assert cost(plan) == (1, 0)
    assert "linear_combination" not in plan.rules
    np.testing.assert_array_equal(tw.jit(lambda *xs: nested(tw, *xs))(A, B, C), nested(np, A, B, C))


def test_fast_math_flattens_sums_and_merges_like_terms():
    plan = planned(nested, A, B, C, fast_math=True)
    assert "linear_combination" in plan.rules
    assert cost(plan) == (1, 0)
    assert (count(plan, "multiply"), count(plan, "add") + count(plan, "subtract")) == (3, 2)
    plan = planned(lambda xp, a, b: (a + b) * 2 - 2 * a - b, A, B, fast_math=True, wrt=(1,))
    assert count(plan, "multiply") + count(plan, "add") + count(plan, "subtract") == 0


def test_near_misses_of_a_linear_combination():
    shared = planned(lambda xp, a, b: 2 * (a + b) + xp.exp(a + b), A, B, fast_math=True)
    assert count(shared, "multiply") == 1, "a sum that is needed anyway is not taken apart"
    planned(lambda xp, a, b: 2 * (a + b)[::-1] - 3 * (a + b[0]) + 1, A, B, fast_math=True)
    tiny = np.full(2, 1e-30, np.float32)
    found = tw.jit(lambda x: x * 1e30 * 1e30, fast_math=True)(tiny)
    np.testing.assert_allclose(found, [1e30, 1e30], rtol=1e-6)


@pytest.mark.parametrize("p", [1, 2, 2.5, 3])
def test_power_of_an_absolute_difference(p):
    assert cost(planned(lambda xp, a, b: xp.abs(a - b) ** p, A, B)) == (1, 0)
    assert cost(planned(lambda xp, a, b: xp.abs(a - b[0]) ** p + (a - b[0]), A, B)) == (1, 0)
    gradient = tw.jit(tw.grad(lambda a, b: tw.sum(tw.abs(a - b) ** p)))
    np.testing.assert_array_equal(gradient(A, A), np.full_like(A, p == 1))  # JAX's value at 0
    assert cost(gradient.plan(A, B)) == (1, 0)


@pytest.mark.parametrize(
    ("function", "fires"),
    [
        (lambda xp, a, b: a + (-1 * b), True),
        (lambda xp, a, b: b * -1 + a, True),
        (lambda xp, a, b: (a + -1 * b) * (-1 * b), True),
        (lambda xp, a, b: a + (-2 * b), False),
        (lambda xp, a, b: a + (-1 * b)[::-1], False),
    ],
)
def test_adding_the_negated_is_subtracting(function, fires):
    plan = planned(function, A, B)
    assert ("add_negated_to_subtract" in plan.rules, count(plan, "subtract")) == (fires, fires)
    assert cost(plan) == (1, 0)


@pytest.mark.parametrize(
    ("combine", "fires"),
    [
        (lambda below, above: 1 - (below + above), True),
        (lambda below, above: 1 - (above + below) + below, True),
        (lambda below, above: (below + above) - 1, False),
        (lambda below, above: 1 - (below + below), False),
        (lambda below, above: 2 - (below + above), False),
        (lambda below, above: 1 - (below + above[::-1]), False),
    ],
)
def test_two_comparisons_become_an_equality_test(combine, fires):
    def f(xp, a, b):
        return combine(xp.astype(a < b, xp.float64), xp.astype(b < a, xp.float64))

    plan = planned(lambda xp, a, b: a * f(xp, a, b), A, B, wrt=(0,))
    assert ("comparisons_to_equal" in plan.rules, cost(plan)) == (fires, (1, 0))
    a, b = np.array([[1, 2, 3, np.nan, np.inf, 0.0], [2, 2, 2, 2, np.inf, -0.0]])
    for args in (a, b), (IDS[0], IDS[0] // 2 * 2):
        np.testing.assert_array_equal(tw.jit(lambda *xs: f(tw, *xs))(*args), f(np, *args))


# One-hot products.

ONE_HOT = {
    "sum": lambda xp, hot, table: xp.sum(hot[:, :, None] * table, axis=1),
    "sum, swapped": lambda xp, hot, table: xp.sum(table[None] * hot[..., None], axis=1),
    "where": lambda xp, hot, table: xp.sum(
        xp.where(xp.astype(hot, xp.bool)[..., None], table, 0), axis=1
    ),
    "matmul": lambda xp, hot, table: hot @ table,
    "transposed": lambda xp, hot, table: table.T @ hot.T,
    "sliced table": lambda xp, hot, table: hot @ table[:, 3:9],
    "second consumer": lambda xp, hot, table: hot @ table + hot[:, :16],
    "vector": lambda xp, hot, table: xp.sum(hot * table[:, 0], axis=-1),
}


@pytest.mark.parametrize("name", ONE_HOT)
@pytest.mark.parametrize("dtype", [np.int32, np.uint8, np.int64, np.float32])
@pytest.mark.thorough(every=3)
def test_one_hot_becomes_a_gather_under_fast_math(name, dtype):
    def f(xp, table, ids):
        return ONE_HOT[name](xp, one_hot(xp, ids, 50, xp.float64), table)

    odd = {np.float32: [0.5, np.nan, np.inf, -0.0], np.int64: [2**32 + 1, -(2**32)]}.get(dtype, [])
    ids = np.array([3, 49, 0, 3, 50, -1, 200, -50, *odd]).astype(dtype)
    plan = planned(f, TABLE, ids, fast_math=True, wrt=(0,))
    assert "one_hot_to_gather" in plan.rules
    assert (count(plan, "contract"), count(plan, "sum"), cost(plan)) == (0, 0, (1, 0))


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, t, i: xp.sum(one_hot(xp, i, 50, t.dtype)[:, :, None] * t, axis=2),
        lambda xp, t, i: xp.sum(one_hot(xp, i, 50, t.dtype)[:, :, None] * t, axis=0),
        lambda xp, t, i: one_hot(xp, i, 50, t.dtype)[:, ::-1] @ t,
        lambda xp, t, i: xp.pad(one_hot(xp, i, 49, t.dtype), ((0, 0), (1, 0))) @ t,
        lambda xp, t, i: xp.reshape(one_hot(xp, i, 25, t.dtype), (-1, 50)) @ t,
        lambda xp, t, i: xp.astype(xp.arange(1, 51, dtype=i.dtype) == i[:, None], t.dtype) @ t,
        lambda xp, t, i: xp.astype(xp.arange(50, dtype=i.dtype) <= i[:, None], t.dtype) @ t,
        lambda xp, t, i: xp.astype(xp.arange(50) == i[:, None] + xp.arange(50) % 2, t.dtype) @ t,
        lambda xp, t, i: (
            xp.astype(xp.astype(xp.arange(300), xp.uint8) == i[:, None], t.dtype)
            @ xp.tile(t, (6, 1))
        ),
    ],
)
def test_near_misses_of_one_hot(function):
    assert "one_hot_to_gather" not in planned(function, TABLE, IDS[:, 0], fast_math=True).rules


def test_one_hot_keeps_its_nans_without_fast_math():
    def f(table, ids):
        return one_hot(tw, ids, 2, tw.float64) @ table

    args = np.array([[1.0], [np.inf]]), np.array([0])
    assert np.isnan(np.asarray(tw.jit(f)(*args))).all()
    assert np.asarray(tw.jit(f, fast_math=True)(*args)).tolist() == [[1]]


# Select.


@pytest.mark.parametrize(
    ("function", "addend"),
    [
        (lambda xp, y, b: y + b, BIAS),
        (lambda xp, y, b: relu(xp, b + y) ** 2 * 3, BIAS),
        (lambda xp, y, b: y + b, floats(ROWS, 16)),
        (lambda xp, y, b: y + b, floats(ROWS, 1)),
        (lambda xp, y, b: xp.reshape(xp.reshape(y, (ROWS, 2, 8)) + b, (ROWS, 16)), floats(8)),
    ],
)
def test_select_computes_one_bucket(function, addend):
    def f(xp, x, w, b, bucket):
        return select(xp, function(xp, x @ w, b), bucket)

    plan = planned(f, A, W, addend, BUCKET)
    assert "select_first" in plan.rules
    assert (f"f64[{ROWS}, 4] = contract" in plan.text(), plan.scratch_bytes) == (True, 0)
    assert len(plan.kernels) == 1
    with pytest.raises(IndexError):
        np.asarray(tw.jit(lambda *xs: f(tw, *xs))(A, W, addend, BUCKET + 1))


def test_select_computes_one_bucket_backwards_too():
    def loss(w, x, bucket):
        return tw.sum(nn.select(x @ w, bucket, buckets=4) ** 2)

    assert f"[{ROWS}, 16]" not in tw.jit(tw.grad(loss)).plan(W, A, BUCKET).text()


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, y, bucket: select(xp, y, bucket) + y[:, :4],
        lambda xp, y, bucket: select(xp, xp.exp(y), bucket) + y[:, :4],
        lambda xp, y, bucket: select(xp, y, bucket) * select(xp, y, 3 - bucket),
        lambda xp, y, bucket: select(xp, y[:, ::-1], bucket),
        lambda xp, y, bucket: select(xp, xp.pad(y, ((0, 0), (1, 3))), bucket),
        lambda xp, y, bucket: select(xp, xp.reshape(y.T, (ROWS, 16)), bucket),
        lambda xp, y, bucket: select(xp, y - xp.max(y, axis=1, keepdims=True), bucket),
    ],
)
def test_near_misses_of_select_keep_the_whole_product(function):
    plan = planned(lambda xp, x, w, bucket: function(xp, x @ w, bucket), A, W, BUCKET)
    assert (count(plan, "contract"), f"f64[{ROWS}, 16] = contract" in plan.text()) == (1, True)


def test_select_of_equal_buckets_still_checks_its_index():
    compiled = tw.jit(lambda x, i: nn.select(tw.exp(tw.broadcast_to(x, (ROWS, 4))), i, buckets=4))
    np.testing.assert_allclose(compiled(A[:, :1], BUCKET), np.exp(A[:, :1]))
    with pytest.raises(IndexError):
        np.asarray(compiled(A[:, :1], BUCKET + 1))


# Concat and other views.


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, a, b, w: relu(xp, xp.concat([a, b], axis=1)) * 2,
        lambda xp, a, b, w: xp.concat([a[:, :7], b[:, 7:]], axis=1) @ w + 1,
        lambda xp, a, b, w: xp.concat([a, b], axis=0) @ w,
        lambda xp, a, b, w: xp.concat([a, b], axis=1)[:, 12:36] @ w,
        lambda xp, a, b, w: xp.concat([a, b], axis=1) * xp.concat([b[:, :5], a, b[:, 5:]], axis=1),
        lambda xp, a, b, w: xp.reshape(xp.concat([a, b], axis=1), (-1, 24)) + w[:, 0],
    ],
)
def test_a_concat_is_never_copied(function):
    assert cost(planned(function, A, B, W)) == (1, 0)


@pytest.mark.parametrize(
    "chain",
    [
        lambda xp, a: xp.reshape(xp.reshape(a.T, (6, 4, ROWS))[1:5, ::-1], (8, -1)).T,
        lambda xp, a: xp.reshape(xp.pad(a, ((1, 1), (3, 0))), (9, -1))[2:, 5::3],
        lambda xp, a: xp.pad(xp.pad(a[3:9], ((0, 0), (1, 2))).T, ((2, 0), (1, 1)))[::-2],
        lambda xp, a: xp.reshape(xp.broadcast_to(a[:, None, :5], (ROWS, 3, 5)), (5, -1))[:, 7:],
    ],
)
def test_a_chain_of_views_copies_nothing(chain):
    assert planned(lambda xp, a: chain(xp, a) + 1, A).scratch_bytes == 0
    assert planned(lambda xp, a: (y := chain(xp, a)) * y[::-1], A).scratch_bytes == 0


def test_a_view_and_its_inverse_cancel():
    def f(xp, a):
        there = xp.pad(xp.reshape(a.T, (4, -1)), ((0, 0), (2, 1)))
        return xp.reshape(there[:, 2:-1], (24, ROWS)).T + 1

    plan = planned(f, A)
    assert sum(count(plan, name) for name in ("pad", "slice", "reshape", "transpose")) == 0


def spread(xp, x, shape):
    return xp.broadcast_to(xp.reshape(x, shape), (ROWS, 50, 16))


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, t, i: xp.sum(
            (spread(xp, xp.arange(50), (1, 50, 1)) == spread(xp, i, (ROWS, 1, 1))) * t, axis=1
        ),
        lambda xp, t, i: xp.where(xp.arange(50) == i[:, None], 1.0, 0.0) @ t,
        lambda xp, t, i: (i[:, None] == np.arange(50)) @ t,
    ],
    ids=["broadcast before promotion", "where", "NumPy's arange"],
)
def test_other_spellings_of_one_hot(function):
    plan = planned(function, TABLE, IDS[:, 0], fast_math=True)
    assert ("one_hot_to_gather" in plan.rules, cost(plan)) == (True, (1, 0))


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, t, i: xp.where(xp.arange(50) == i[:, None], 0.0, 1.0) @ t,
        lambda xp, t, i: xp.where(xp.arange(50) == i[:, None], 2.0, 0.0) @ t,
        lambda xp, t, i: (i[:, None] == np.arange(50) // 2) @ t,
    ],
)
def test_near_misses_of_those_spellings(function):
    assert "one_hot_to_gather" not in planned(function, TABLE, IDS[:, 0], fast_math=True).rules


def test_two_comparisons_added_as_bools_become_an_equality_test():
    compiled = tw.jit(lambda a, b: 1 - ((a < b) + (b < a)))
    a, b = np.array([1, 2, np.nan, 0.0]), np.array([1, 1, 1, -0.0])
    assert compiled(a, b).tolist() == [1, 0, 1, 1]
    assert "comparisons_to_equal" in compiled.plan(a, b).rules
