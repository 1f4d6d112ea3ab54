import dataclasses
import gc
import weakref

import numpy as np
import pytest
from transforms.helpers import address, close, counted, random, tensor

import tensorweld as tw
from tensorweld.testing import assert_all_close

F32 = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_traces_again_only_for_a_new_shape_or_dtype():
    body = counted(lambda x: x * 2 + 1)
    f = tw.jit(body)
    for x, traces in [(F32, 1), (F32 + 1, 1), (F32[:1], 2), (F32.astype(np.int16), 3), (F32, 3)]:
        assert_all_close(f(x), x * 2 + 1)
        assert_all_close(f(tw.asarray(x)), x * 2 + 1)
        assert len(body.calls) == traces
    f.clear_cache()
    f(F32)
    assert len(body.calls) == 4


def test_python_numbers_are_traced_and_take_the_tensors_dtype():
    body = counted(lambda x, rate, count: x * (1 - rate) + (count + 1))
    f = tw.jit(body)
    for rate, count in [(0.1, 1), (0.7, -5), (float("nan"), 0)]:
        assert_all_close(f(F32, rate, count), F32 * (1 - rate) + (count + 1), rtol=0, atol=0)
    assert len(body.calls) == 1
    assert f(F32, np.float64(0.1), 1).dtype == tw.float64
    assert f(F32.astype(np.int8), 0, 1).dtype == tw.int8


def test_trees_keywords_and_results_that_are_not_computed():
    @dataclasses.dataclass
    class State:
        weight: object
        name: str = dataclasses.field(metadata={"static": True})

    @tw.jit
    def f(state, *, scale):
        doubled = state.weight * scale["by"]
        return {"z": State(doubled, state.name + "!"), "a": [None, state.weight, doubled, 3]}

    result = f(State(F32, "w"), scale={"by": 2.0})
    assert list(result) == ["z", "a"]
    assert_all_close(result, {"z": State(F32 * 2, "w!"), "a": [None, F32, F32 * 2, 3]})
    assert tw.jit(lambda x: None)(F32) is None
    assert_all_close(tw.jit(lambda: tw.arange(3))(), np.arange(3))


def test_static_arguments_by_position_or_name():
    body = counted(lambda x, axis, how="sum": getattr(tw, how)(x, axis=axis))
    f = tw.jit(body, static_argnums=1, static_argnames="how", device="reference")
    assert_all_close(f(F32, 0), F32.sum(0))
    assert_all_close(f(F32, 1, "max"), F32.max(1))
    assert_all_close(f(x=F32, how="min", axis=1), F32.min(1))
    assert_all_close(f(F32 + 1, 0), (F32 + 1).sum(0))
    assert len(body.calls) == 3
    last = tw.jit(lambda *args: args[0] * len(args[-1]), static_argnums=-1, device="reference")
    assert_all_close(last(F32, "abc"), F32 * 3)


def test_static_values_that_python_calls_equal_stay_apart():
    f = tw.jit(lambda value: tw.full((1,), value[0]), static_argnums=0, device="reference")
    for value in (1, 1.0, True, 0.0, -0.0, -1, -2):
        found, expected = np.asarray(f((value,))), np.full((1,), value)
        assert (found.dtype, found.tobytes()) == (expected.dtype, expected.tobytes())


def test_decorator_forms_and_methods():
    @dataclasses.dataclass
    class Model:
        weight: object

        @tw.jit(static_argnames="power", device="reference")
        def apply(self, x, power):
            """Scale."""
            return self.weight * x**power

    assert_all_close(Model(2.0).apply(F32, 2), 2 * F32**2)
    assert Model(2.0).apply.plan(F32, 2).kernels
    assert (Model.apply.__name__, Model.apply.__doc__) == ("apply", "Scale.")


def test_host_arrays_of_any_layout():
    f, base = tw.jit(lambda x: x + 1), np.arange(12, dtype=np.float32)
    unaligned = np.frombuffer(b"\0" + F32.tobytes(), np.float32, offset=1).reshape(2, 3)
    views = [F32, base[:6].reshape(3, 2).T, base.reshape(2, 6)[::-1, ::2], unaligned]
    for x in [*views, np.broadcast_to(base[:3], (2, 3)), F32.astype(">f4")]:
        assert_all_close(f(x), (x + 1).astype(np.float32))
    odd_truths = np.array([0, 1, 2], np.uint8).view(bool)
    assert tw.jit(lambda x: ~x)(odd_truths).tolist() == [True, False, False]


def test_a_result_never_shares_a_host_arrays_memory():
    host = np.ones(4)
    same, reshaped = tw.jit(lambda x: (x, tw.reshape(x, (2, 2))))(host)
    host[:] = 7
    close(same, np.ones(4))
    close(reshaped, np.ones((2, 2)))


def test_assignment_inside_does_not_reach_the_caller():
    def f(x):
        x[0] = 9.0
        return x

    x = tensor([1, 2])
    close(tw.jit(f)(x), [9, 2])
    close(tw.jvp(lambda y: tw.jit(f)(x) * y, (1.0,), (1.0,))[1], [9, 2])
    close(x, [1, 2])


def test_a_lazy_closure_is_computed_once():
    table = tw.exp(random(4, 4))
    f = tw.jit(lambda x: x + table.T + tw.sin(table))
    text = f.plan(np.zeros(4)).text(optimised=False)
    assert "exp" not in text
    assert "sin" in text
    close(f(np.zeros(4)), np.asarray(table).T + np.sin(np.asarray(table)))


def test_inlines_under_other_transforms():
    inner = tw.jit(lambda x, n: tw.sin(x) * n, static_argnums=1)
    x = random(3)
    close(tw.grad(lambda v: tw.sum(inner(v, 2)))(x), 2 * np.cos(np.asarray(x)))
    close(tw.jit(tw.vmap(lambda v: inner(v, 2)))(x), 2 * np.sin(np.asarray(x)))
    for value in (1.0, 2.0):
        close(tw.grad(lambda v: tw.jit(lambda u: u * v * v)(3.0))(tensor(value)), 6 * value)


def test_devices():
    f, here = tw.jit(lambda x, y: x + y), tw.asarray([1.0], device="cpu")
    assert f(tensor([1]), np.ones(1)).device == "reference"
    assert f(np.ones(1), np.ones(1)).device == "cpu"
    with pytest.raises(tw.DeviceError, match="cpu and reference"):
        f(tensor([1]), here)
    moved = tw.jit(lambda x, y: x + y, device="reference")(tensor([1]), here)
    assert (moved.device, moved.tolist()) == ("reference", [2])


def test_dynamic_axes_do_not_recompile():
    body = counted(lambda w, batch: (tw.mean(batch["x"] @ w - batch["y"]), batch["x"][:, 0] * 2))
    f = tw.jit(body, dynamic_axes={"batch": {0: "rows"}})
    w, generator = np.array([1.0, 2, 3]), np.random.default_rng(0)
    for rows in (4, 1, 37, 4):
        x, y = generator.normal(size=(rows, 3)), generator.normal(size=rows)
        assert_all_close(f(w, {"x": x, "y": y}), (np.mean(x @ w - y), x[:, 0] * 2))
    assert len(body.calls) == 1
    with pytest.raises(tw.ShapeError, match=r"'rows' is 4 in axis 0 of batch\['x'\], but 3 in"):
        f(w, {"x": x, "y": y[:3]})


def test_a_usual_size_guides_the_schedule_and_limits_nothing():
    w, axes = np.ones((2048, 512), np.float32), {"x": {0: "rows"}}
    told, untold = (
        tw.jit(lambda x, w: x @ w.T, dynamic_axes=axes, usual_sizes=sizes, threads=2)
        for sizes in ({"rows": np.int64(8)}, None)
    )
    assert "Rows(axis=1)" in str(told.plan(w[:8], w))
    assert "Rows(axis=1)" not in str(untold.plan(w[:8], w))
    for rows in (0, 1, 301):
        np.testing.assert_array_equal(told(w[:rows], w), np.full((rows, 2048), 512))
    for sizes, message in ({"row": 8}, "'row', which dyn"), ({"rows": 0}, "1 up"), (3, "must map"):
        with pytest.raises(tw.InputError, match=message):
            tw.jit(tw.negative, dynamic_axes=axes, usual_sizes=sizes)


def test_dynamic_axes_by_branch_and_under_transforms():
    def body(pair):
        x, scale = pair
        return tw.vmap(tw.grad(lambda row: tw.sum(row * row) * scale), 1, 1)(x), x.shape[1]

    f = tw.jit(body, dynamic_axes={0: ({-1: "n"}, None)}, device="reference")
    for n in (0, 1, 5):
        assert_all_close(f((np.ones((2, n)), 3.0)), (np.full((2, n), 6.0), n))


def test_a_size_is_inferred_beside_a_run_time_size():
    f = tw.jit(lambda x: x.reshape(x.shape[0], -1) * 2, dynamic_axes={0: {0: "batch"}})
    for batch in (2, 5):
        x = np.arange(batch * 6, dtype=np.float32).reshape(batch, 2, 3)
        assert_all_close(f(x), x.reshape(batch, 6) * 2)


def test_a_size_too_small_for_the_graph_is_refused_every_time():
    f = tw.jit(lambda x: tw.max(x), dynamic_axes={0: {0: "n"}})
    close(f(np.arange(3.0)), 2)
    for _ in range(2):
        with pytest.raises(tw.ShapeError, match="n is 0"):
            f(np.zeros(0))


def test_plan_needs_no_values():
    body = counted(lambda x, y: {"sum": x + y})
    f = tw.jit(body)
    plan = f.plan(tw.ShapeDtypeStruct((2, 3), tw.float32), 1.0)
    assert "result['sum']" in plan.text()
    with pytest.raises(tw.InputError, match="needs values"):
        plan.profile()
    assert_all_close(f(F32, 2.0), {"sum": F32 + 2})
    assert len(body.calls) == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tw.jit(3), TypeError, "takes a function"),
        (lambda: tw.jit(lambda x, mode: x)(F32, "a"), tw.DTypeError, "mode is a str.*static_arg"),
        (lambda: tw.jit(lambda x: "a")(F32), tw.DTypeError, "result is a str"),
        (lambda: tw.jit(lambda x: x)(np.ones(1, complex)), tw.DTypeError, "complex"),
        (lambda: tw.jit(lambda x: 1, static_argnums=0)([1]), tw.InputError, "x must be hashable"),
        (lambda: tw.jit(lambda x: x, static_argnums=1), tw.InputError, r"takes \(x\)"),
        (lambda: tw.jit(lambda x: x, donate_argnames="y"), tw.InputError, "argument 'y'"),
        (lambda: tw.jit(abs, static_argnums=0, donate_argnums=0), tw.InputError, "is static"),
        (lambda: tw.jit(abs, dynamic_axes={0: {2: "n"}})(F32), tw.ShapeError, "no axis 2"),
        (lambda: tw.jit(abs, dynamic_axes={0: 0})(F32), tw.InputError, "as in {0: 'batch'}"),
        (lambda: tw.jit(abs, device="abacus"), tw.DeviceError, "abacus"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_dropped_function_frees_its_closure():
    big = tw.asarray(np.ones(10))
    alive = weakref.ref(big._node.op.array)
    f = tw.jit(lambda x, big=big: x + big)
    f(1.0)
    del f, big
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("device", ["cpu", "reference"])
class TestDonation:
    @pytest.fixture
    def bump(self, device):
        return tw.jit(lambda x: x + 1, donate_argnums=0, device=device)

    def test_state_in_a_loop_is_updated_in_place(self, device):
        @tw.jit(donate_argnames="state", device=device)
        def step(rate, state):
            w, m = state["w"], state["m"]
            return tw.sum(w), {"w": w - rate * tw.flip(m), "m": m + w, "fixed": state["fixed"]}

        zeros = tw.zeros(5)
        state = {"w": tw.ones(5), "m": zeros, "fixed": zeros.copy()}
        w, m, places = np.ones(5), np.zeros(5), []
        for _ in range(4):
            _, state = step(0.5, state)
            w, m = w - 0.5 * m[::-1], m + w
            places.append([address(x) for x in state.values()])
        assert_all_close(state, {"w": w, "m": m, "fixed": np.zeros(5)})
        assert places[1:] == places[:-1]

    def test_later_use_is_an_error(self, bump):
        x = tw.asarray([1.0, 2.0])
        place = address(x)
        assert address(bump(x)) == place
        for use in (np.asarray, bump, lambda x: x + 1, tw.sum, tw.grad(tw.sum)):
            with pytest.raises(tw.InputError, match=r"donated to jit\(<lambda>\)"):
                use(x)
        assert "donated" in repr(x)

    @pytest.mark.parametrize(
        "share",
        [
            lambda x: x.copy(),
            lambda x: x * 1,
            lambda x: x[:],
            lambda x: np.asarray(x, copy=False),
            lambda x: np.asarray(x, copy=False)[::1],
            lambda x: np.from_dlpack(x, copy=False),
            np.from_dlpack,
        ],
    )
    def test_whatever_shares_the_buffer_keeps_its_values(self, bump, share, device):
        fresh = tw.jit(lambda x: x - 1, device=device)
        for size in (2, 5_000, 50_000):  # results of these sizes are allocated in different ways
            values = np.arange(float(size))
            for x in (tw.asarray(values), fresh(values + 1)):
                other = share(x)
                close(bump(x), values + 1)
                close(other, values)
            alone = fresh(values)
            assert address(alone) == address(bump(alone))

    def test_a_hook_on_frames_changes_nothing(self, bump):
        hooks = pytest.importorskip("torch")._C._dynamo.eval_frame
        alone, shared = tw.asarray([1.0, 2.0]), tw.asarray([1.0, 2.0])
        other, earlier = shared.copy(), hooks.set_eval_frame(False)
        try:
            assert address(alone) == address(bump(alone))
            assert address(shared) != address(bump(shared))
        finally:
            hooks.set_eval_frame(earlier)
        close(other, [1, 2])

    def test_a_compiled_closure_keeps_its_values(self, bump, device):
        x = tw.asarray([1.0, 2.0])
        f = tw.jit(lambda y: x * y, device=device)
        f(1.0)
        bump(x)
        close(f(1.0), [1, 2])

    def test_host_arrays_and_constants_are_left_alone(self, bump):
        host = np.ones(2)
        close(bump(host), [2, 2])
        close(host, [1, 1])
        for _ in range(2):
            close(bump(tw.zeros(())), 1)
            close(bump(1.0), 2)

    @pytest.mark.parametrize("donated", [0, (0, 1)])
    def test_one_tensor_given_twice(self, device, donated):
        f = tw.jit(lambda a, b: (a + 1, tw.flip(b) * a), donate_argnums=donated, device=device)
        x = tw.asarray([1.0, 2.0])
        assert_all_close(f(x, x), (np.array([2.0, 3]), np.array([2.0, 2])))

    def test_swapped_and_repeated_results(self, device):
        f = tw.jit(lambda a, b: (b, a, a, a + b), donate_argnums=(0, 1), device=device)
        results = f(tw.asarray([1.0]), tw.asarray([2.0]))
        assert [x.tolist() for x in results] == [[2], [1], [1], [3]]
        assert [x.tolist() for x in f(*results[1:3])] == [[1], [1], [1], [2]]

    def test_a_refused_call_loses_nothing(self, device):
        f = tw.jit(lambda x, i: x + tw.take(x, i), donate_argnums=0, device=device)
        x = tw.asarray([1.0, 2.0])
        with pytest.raises(IndexError):
            f(x, np.array([0, 2]))
        close(f(x, np.array([1, 0])), [3, 3])
