"""What loops and branches promise besides their values."""

import math
import re
from functools import reduce

import numpy as np
import pytest
from control.programs import OURS, PROGRAMS, REVERSIBLE, arguments, custom_rules, recurrent

import tensorweld as tw
from tensorweld.rewrite import rule

DEVICES = ["cpu", "reference"]


def close(found, expected):
    for x, y in zip(tw.tree.leaves(found), tw.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda x: x.__name__)
def test_outside_jit(program):
    args = list(map(tw.asarray, arguments(1)))
    expected = tw.jit(lambda *x: program(OURS, *x), device="reference")(*args)
    close(tw.eval(program(OURS, *args)), expected)


# The custom rule is wrong on purpose.
@pytest.mark.parametrize(
    "program", [x for x in REVERSIBLE if x is not custom_rules], ids=lambda x: x.__name__
)
@pytest.mark.thorough(every=2)
def test_derivatives_match_differences(program):
    args = [tw.asarray(x, device="reference") for x in arguments(2, np.float64)]
    tw.testing.check_grads(lambda *x: program(OURS, *x), args, order=2)


def test_a_custom_backward_rule_inside_a_loop():
    scale = tw.asarray(np.float32([2, 3]))

    @tw.custom_vjp
    def passed(x):
        return x

    passed.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent * scale,))
    looped = lambda x: tw.fori_loop(0, 3, lambda _, v: passed(v), x)  # noqa: E731
    x = np.ones(2, np.float32)
    close(tw.grad(lambda x: looped(x).sum())(x), np.float32([8, 27]))
    close(tw.jvp(looped, (x,), (x,))[1], np.float32([8, 27]))


def test_run_time_sizes_compile_once():
    traces = []

    def loss(w, xs):
        traces.append(None)
        last, ys = tw.scan(lambda h, x: (tw.tanh(h @ w + x),) * 2, tw.sum(xs, axis=0), xs)
        counted = tw.fori_loop(0, xs.shape[0], lambda i, total: total + i, 0)
        return tw.sum(ys) + tw.sum(last) + counted

    def unrolled(w, xs):
        h, total = tw.sum(xs, axis=0), sum(range(len(xs)))
        for x in xs:
            h = tw.tanh(h @ w + x)
            total = total + tw.sum(h)
        return total + tw.sum(h)

    step = tw.jit(tw.value_and_grad(loss, (0, 1)), dynamic_axes={1: {0: "steps", 1: "batch"}})
    rng = np.random.default_rng(0)
    w = rng.normal(size=(20, 20)) / 5
    for shape in [(3, 2), (0, 2), (2, 0), (1, 1), (6, 300)]:
        xs = rng.normal(size=(*shape, 20))
        oracle = tw.jit(tw.value_and_grad(unrolled, (0, 1)), device="reference")
        close(step(w, xs), oracle(w, xs))
    assert len(traces) == 1


def test_a_branch_indexes_a_table_of_any_run_time_size():
    def first(table, ids, wanted):
        return tw.cond(wanted, lambda: tw.take(table, ids), lambda: ids * 0.0)

    compiled, ids = tw.jit(first, dynamic_axes={0: {0: "n"}}), np.zeros(1, np.int64)
    assert [compiled(np.ones(n), ids, True).tolist() for n in (1, 2, 3, 4)] == [[1]] * 4
    with pytest.raises(IndexError, match="nothing to index"):
        compiled(np.ones(0), ids, True)


@pytest.mark.parametrize("device", DEVICES)
def test_the_branch_that_is_not_taken_neither_raises_nor_runs(device):
    table = np.arange(4.0)

    def endless(x):
        return tw.while_loop(lambda v: v != 0, lambda v: v - 1, x) * 1.0

    def guarded(i, last):
        found = tw.cond(i < last, lambda: tw.take(table, i), lambda: -1.0)
        return found + tw.cond(i >= 0, endless, lambda x: 0.0, i)

    one, many = (tw.jit(f, device=device) for f in (guarded, tw.vmap(guarded, (0, None))))
    assert [float(one(i, 4)) for i in (2, 9, -1)] == [2, -1, 3]
    assert many(np.array([2, 9, -1]), 4).tolist() == [2, -1, 3]
    assert many(np.array([7, 9]), 4).tolist() == [-1, -1]
    for call in (lambda: one(9, 10), lambda: many(np.array([2, 9]), 10)):
        with pytest.raises(IndexError, match="index 9 is out of range"):
            call()


@pytest.mark.parametrize("device", DEVICES)
def test_a_loop_raises_only_in_steps_that_it_takes(device):
    table = np.arange(4.0)

    def total(count, fixed):
        return tw.fori_loop(
            0, count, lambda i, x: x + tw.take(table, i) + tw.take(table, fixed), 0.0
        )

    one, many = (tw.jit(f, device=device) for f in (total, tw.vmap(total)))
    assert (float(one(0, 99)), float(one(4, 1))) == (0, 10)
    assert many(np.array([0, 4, 2]), np.array([99, 1, 0])).tolist() == [0, 10, 1]
    with pytest.raises(IndexError, match="index 4 is out of range"):
        one(10**15, 0)


def test_a_failed_loop_leaves_donated_arguments_whole():
    def shifted(x, count):
        return tw.fori_loop(0, count, lambda i, v: v + v[i], x)

    step, x = tw.jit(shifted, donate_argnums=0), tw.eval(tw.ones(3) * 2)
    with pytest.raises(IndexError):
        step(x, 4)
    assert x.tolist() == [2, 2, 2]
    assert step(x, 3).tolist() == [16, 16, 16]


def test_examples_that_are_alike_keep_no_axis():
    def counted(x):
        return tw.scan(lambda c, _: ((c[0] + 1, c[1] * 2), None), (0, x), length=3)[0]

    count, doubled = tw.vmap(counted, out_axes=(None, 0))(np.arange(2.0))
    assert (int(count), doubled.tolist()) == (3, [0, 8])


def test_a_mapped_loop_over_no_examples():
    halved = tw.vmap(lambda n: tw.while_loop(lambda v: v > 1, lambda v: v // 2, n))
    compiled = tw.jit(halved, dynamic_axes={0: {0: "n"}})
    assert [compiled(np.arange(n)).tolist() for n in (0, 3)] == [[], [0, 1, 1]]


def test_python_numbers_take_the_dtype_of_the_step():
    xs = np.float32([1.5, 2])
    total, _ = tw.scan(lambda c, x: (c + x, None), 0, xs)
    assert (total.dtype, float(total)) == (tw.float32, 3.5)
    assert tw.cond(False, lambda: xs[0], lambda: 7).dtype == tw.float32
    assert tw.fori_loop(np.int8(0), 3, lambda i, x: x + i, 0).dtype == tw.int8
    assert float(tw.fori_loop(5, 2, lambda i, x: x + 1, 1.0)) == 1
    assert [int(tw.switch(n, [lambda: 1, lambda: 2])) for n in (-5, np.uint64(2**63))] == [1, 2]
    with pytest.raises(OverflowError, match="300 does not fit"):
        tw.scan(lambda c, x: (c + x, None), 300, np.int8([1]))


def grow(carry, _):
    return {"a": carry["a"], "b": tw.concat([carry["b"]] * 2)}, None


ONES = np.ones(2, np.float32)
MISTAKES = [
    (
        lambda: tw.scan(grow, {"a": ONES, "b": ONES}, length=2),
        r"carry\['b'\] goes in as f32\[2\], but comes out as f32\[4\].*\n"
        r".*test_behaviour.py:\d+: lambda: tw.scan\(grow.*\n  in grow, from",
    ),
    (lambda: tw.fori_loop(0, 2, lambda i, x: (x[0] > 0,), (ONES,)), r"carry\[0\] goes in as f32"),
    (lambda: tw.while_loop(tw.any, lambda x: (x, x), ONES), "carry is a tuple"),
    (lambda: tw.while_loop(tw.any, lambda x: [x[0]], (ONES,)), "the trees differ"),
    (lambda: tw.while_loop(lambda x: x > 0, abs, ONES), r"one bool, not bool\[2\]"),
    (lambda: tw.scan(lambda c, x: c, 0, ONES), r"must return a pair \(carry, y\)"),
    (lambda: tw.scan(lambda c, x: (c, x), 0), "give the length"),
    (lambda: tw.scan(lambda c, x: (c, x), 0, ONES, length=3), "length is 3, but .* xs is 2"),
    (lambda: tw.scan(lambda c, x: (c, x), 0, length=-1), "cannot be negative"),
    (lambda: tw.scan(lambda c, x: (c, x if x else c), 0, ONES), "cannot read or branch.*tw.cond"),
    (lambda: tw.fori_loop(0, 2.5, lambda i, x: x, 0), "must be integers"),
    (lambda: tw.cond(ONES > 0, abs, abs, 1), "must be one number"),
    (lambda: tw.cond(True, lambda: ONES, lambda: ONES[0]), r"f32\[\] from false_fun, but f32\[2\]"),
    (lambda: tw.cond(True, abs, abs, "text"), r"operands\[0\] is a str"),
    (lambda: tw.switch(0, []), "at least one"),
    (lambda: tw.switch(0.5, [abs], 1), "must be an integer"),
    (lambda: tw.checkpoint(lambda x, mode: x)(ONES, "fast"), "mode is a str.*static_argnums"),
    (lambda: tw.grad(lambda x: tw.while_loop(lambda v: v < 9, tw.exp, x))(1.0), "Use scan"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(tw.TensorweldError, match=message):
        mistake()


def test_a_tensor_cannot_leak_out_of_a_body():
    kept = []
    tw.fori_loop(0, 2, lambda i, x: kept.append(x) or x, ONES)
    with pytest.raises(tw.TraceError, match="leaked out of fori_loop"):
        kept[0].tolist()


def test_a_while_that_no_cotangent_reaches_is_no_error():
    def scaled(x):
        count, _ = tw.while_loop(lambda s: s[1] < 9, lambda s: (s[0] + 1, s[1] * 2), (0, x))
        return x * count

    assert float(tw.grad(scaled)(1.0)) == 4


def plan_of(function, *shapes):
    return tw.jit(function).plan(*(tw.ShapeDtypeStruct(x, tw.float32) for x in shapes))


def repeated(plan):
    return [x for x in (*plan.kernels, *plan.preparations) if " times, " in x.schedule]


def recurrent_gradient(h, w, xs):
    return tw.grad(lambda w, xs: tw.sum(recurrent(OURS, h, w, xs)[1]), (0, 1))(w, xs)


def test_only_the_recurrent_products_stay_in_the_loops():
    short, long = (
        plan_of(recurrent_gradient, (32, 256), (256, 256), (n, 32, 256)) for n in (50, 5000)
    )
    products = [x for x in repeated(short) if x.operations >= 50 * 2 * 32 * 256 * 256]
    assert len(products) == 2  # forwards once, although the derivative repeats it, and backwards
    assert not [x for x in repeated(short) if x.name == "pack"]
    assert len(repeated(long)) == len(repeated(short))
    assert "leave_loop" in short.rules


def test_a_small_body_stays_on_one_thread():
    plan = tw.jit(recurrent_gradient, threads=8).plan(*arguments()[:2], np.ones((9999, 3), "f"))
    assert all("1 task;" in kernel.schedule for kernel in repeated(plan))


def test_a_step_that_changes_one_row_moves_one_row():
    def fill(x):
        def put(i, v):
            v[i] = v[i - 1] * 2
            return v

        def step(i, v):
            return tw.cond(i % 2 == 0, lambda: tw.fori_loop(i, i + 2, put, v), lambda: v)

        return tw.fori_loop(0, 10, step, x)

    kernels = repeated(plan_of(fill, (1_000_000,)))
    assert kernels and all(x.formula.startswith("for one element") for x in kernels)
    assert tw.jit(fill)(np.ones(12)).tolist() == [2 ** (n + 1) for n in range(10)] + [1, 1]


def test_checkpoints_keep_the_square_root_of_the_steps():
    def loss(x, wrap):
        stretch = wrap(lambda v, _: tw.scan(lambda u, _: (tw.sin(u), None), v, length=100))
        return tw.sum(tw.scan(stretch, x, length=100)[0])

    def states(wrap):
        plan = plan_of(tw.grad(lambda x: loss(x, wrap)), (1000,))
        return (plan.scratch_bytes + plan.workspace_bytes) / 4000

    assert states(tw.checkpoint) < 215
    assert states(lambda f: f) >= 10_000


def test_checkpointed_layers_keep_only_their_inputs():
    def loss(w, x, wrap):
        for _ in range(8):
            x = wrap(lambda x: tw.tanh(tw.sin(x @ w) @ w.T))(x)
        return tw.sum(x)

    plan = plan_of(tw.grad(lambda w, x: loss(w, x, tw.checkpoint)), (8, 4096), (64, 8))
    assert plan.scratch_bytes < 6 * 64 * 4096 * 4  # each layer has two of that size


@pytest.mark.parametrize("device", DEVICES)
def test_rules_pictures_and_profiles_see_inside(device, capsys):
    @rule(lambda x: tw.sin(x) * 2, examples=[(ONES,)])
    def doubled_by_adding(x):
        return tw.sin(x) + tw.sin(x)

    def looped(x):
        return tw.fori_loop(
            0, 3, lambda i, v: tw.cond(v[0] > 0, lambda: tw.sin(v) * 2, lambda: -v), x
        )

    plan = tw.jit(looped, passes=[doubled_by_adding], device=device).plan(ONES)
    assert "doubled_by_adding" in plan.rules
    assert "    %" in plan.text() and "= sin" in plan.text()
    assert plan.dot(optimised=True).count("subgraph") == 3
    seconds = {"sin" in x.kernel.formula: x.seconds for x in plan.profile() if x.seconds}
    assert seconds[True] > 0
    assert "negative" in capsys.readouterr().out


def test_a_long_run_of_assignments_is_computed_as_it_goes():
    x, expected = tw.zeros((40, 3)), np.zeros((40, 3))
    earlier = []
    for i in range(1, 40):
        for y in (x, expected):
            y[i, : i % 3 + 1] = y[i - 1, 0] + i
            y[np.array([i]), -1] = i * 0.5
        earlier.append(x[-1])
    np.testing.assert_array_equal(x, expected)
    assert not np.asarray(earlier[-2]).any()
    assert "scatter" not in tw.dot_graph(x + 1)
    with pytest.raises(IndexError):
        x[np.array([40])] = 1
    np.testing.assert_array_equal(x, expected)


def test_a_recorded_value_is_computed_with_its_assignment():
    x, history = tw.ones(2), tw.zeros((30, 2))
    for i in range(30):
        x = x * 1.5
        history[i] = x
    assert "multiply" not in tw.dot_graph(x)
    np.testing.assert_allclose(history[:, 0], 1.5 ** np.arange(1, 31))


KEYS = {
    "column": lambda i: (slice(None), i),
    "fixed row": lambda i: (3, i),
    "fixed element": lambda i: (i, -2, 1),
    "part of a row": lambda i: (i, slice(1, None, 2)),
    "fixed": lambda i: (0, Ellipsis),
    "apart": lambda i: (i, slice(None), i % 2),
    "new axis": lambda i: (slice(None), None, np.array([1, 0]) + i, slice(None)),
    "last": lambda i: (Ellipsis, i, 0),
}


def largest_step(plan):
    """The most elements that a kernel inside a loop goes through."""
    inside = [x for x in plan.kernels if " times, " in x.schedule or "while, " in x.schedule]
    assert all("1 task" in x.schedule for x in inside)
    heads = (re.findall(r"< (\d+)", x.formula.partition(":")[0]) for x in inside)
    return max(math.prod(map(int, extents)) for extents in heads)


@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
def test_a_step_touches_only_what_its_key_names(key):
    def put(i, x):
        x[key(i)] = x[key(i + 1)] * 2 + 1
        return x

    def read(x):
        def term(i):
            return tw.fori_loop(0, 2, lambda _, y: y + tw.sum(x[key(i)] ** 2), 0.0)

        chosen = tw.checkpoint(lambda i: tw.cond(i > 0, term, lambda _: 0.0, i))
        return tw.fori_loop(0, 5, lambda i, total: total + chosen(i), 0.0)

    x = np.random.default_rng(0).normal(size=(100, 100, 2))
    changed, slope = x.copy(), np.zeros_like(x)
    for i in range(5):
        put(i, changed)
        slope[key(i)] += 4 * x[key(i)] * (i > 0)
    filling, reading = tw.jit(lambda x: tw.fori_loop(0, 5, put, x)), tw.jit(tw.grad(read))
    close((filling(x), reading(x)), (changed, slope))
    through = tw.jit(tw.grad(lambda x: tw.sum(filling(x) ** 2)))
    unrolled = tw.grad(lambda x: tw.sum(reduce(lambda y, i: put(i, y), range(5), x) ** 2))
    close(through(x), tw.jit(unrolled, device="reference")(x))
    for f in (filling, *([] if key is KEYS["fixed"] else [reading, through])):
        assert largest_step(f.plan(x)) <= 400


def test_a_mapped_while_touches_only_its_rows():
    def fill(count, x):
        def put(i, v):
            v[i] = v[i - 1] + 1
            return v

        return tw.fori_loop(0, count, put, x)

    mapped, given = tw.jit(tw.vmap(fill)), (np.array([0, 9000, 2]), np.zeros((3, 9000)))
    assert mapped(*given).sum(axis=1).tolist() == [0, 9000 * 9001 / 2, 3]
    assert largest_step(mapped.plan(*given)) == 3


@pytest.mark.parametrize("device", DEVICES)
def test_sizes_need_fit_only_the_code_that_runs(device):
    def summary(x, least):
        total = tw.fori_loop(0, x.shape[0], lambda i, c: c + x[i] / x.max(), 0.0)
        return total, tw.cond(least < x.shape[0], lambda: x[2] + x.min(), lambda: -1.0)

    compiled = tw.jit(summary, device=device, dynamic_axes={0: {0: "n"}})
    found = [[float(y) for y in compiled(np.full(n, 2.0), 2)] for n in (0, 2, 3)]
    assert found == [[0, -1], [2, -1], [3, 4]]
    with pytest.raises(tw.ShapeError, match=r"reaches outside f64\[n\] when n is 2"):
        compiled(np.ones(2), 0)


def test_bounds_that_can_be_computed_are_fixed():
    doubled = tw.grad(lambda x: tw.fori_loop(0, tw.asarray(2) + 1, lambda _, v: v * 2, x))
    assert float(doubled(1.0)) == 8
