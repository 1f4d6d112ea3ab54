"""A quick run of the fuzzer, and proof that it can fail."""

import contextlib
import dataclasses
import inspect
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fuzz import guards
from fuzz.choices import Drawer, drawn_choices
from fuzz.moves import generate
from fuzz.run import REFUSALS, fault_in_case, fault_in_seed
from fuzz.slack import expectations, mismatches
from tensorweld import _ops as ops
from tensorweld._backends.cuda.device import target_of
from tensorweld._backends.gpu.compile import Compilation as GpuCompilation
from tensorweld._control.callbacks import Callback
from tensorweld._control.calls import Branch, Checkpoint, Loop
from tensorweld._core import dtypes
from tensorweld._graph.node import Op
from tensorweld._graph.text import to_text
from tensorweld._graph.walk import ordered
from tensorweld._rewrite.patterns import of, value
from tensorweld._rewrite.rule import rule, some
from tensorweld._runtime.executable import Executable, Options
from tensorweld._schedule import choices
from tensorweld._schedule.policy.gpu.model import _DECIDERS as GPU_DECIDERS
from tensorweld._stages.nested import is_nested
from tensorweld._stages.normalise import normalise

HERE = Path(__file__).parent


def test_a_quick_run():
    """In a process of its own, since touching a guard page would end this one."""
    run = subprocess.run([sys.executable, HERE, "--graphs=48"], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_rules_keep_the_values_of_random_graphs():
    idle = rule(of(ops.Size), examples=list)(lambda: None)  # with a pass, the reference optimises
    seeds = [seed for seed in range(1000, 1400) if seed % 12 != 11]
    assert not [fault for seed in seeds if (fault := fault_in_seed(seed, "reference", [idle]))]


@rule(of(ops.Add, "x", value(0.0)), examples=list)
def forgets_negative_zero(x):
    return x


@rule(of(ops.Maximum, "x", "y"), examples=list)
def forgets_nan(x, y):
    return ops.where(ops.less(y, x), x, y)


@rule(of(ops.Divide, "x", "y"), examples=list)
def rounds_twice(x, y):
    one = ops.full_like(y, 1)
    return ops.multiply(x, ops.divide(one, y)) if ops.uniform_value(x) is None else None


@rule(of(ops.Gather, "table", "ids"), examples=list)
def forgets_the_mask(node, table, ids):
    return ops.Gather(node.op.shared)(table, ids)


@rule(of(ops.CheckIndex, "ids"), examples=list)
def forgets_the_check(ids):
    return ids


@rule(of(ops.Sum, "x"), examples=list)
def loses_one_term_of_many(node, x):
    axis = node.op.axes[0]
    if 0 in x.shape:
        return None
    if isinstance(size := x.shape[axis], int) and size > 100 and not isinstance(x.op, ops.Slice):
        return node.op(ops.Slice(axis, 0, size - 1)(x))
    return None


WRONG = [
    forgets_negative_zero,
    forgets_nan,
    rounds_twice,
    forgets_the_mask,
    forgets_the_check,
    loses_one_term_of_many,
]


@pytest.mark.parametrize("wrong", WRONG, ids=lambda wrong: wrong.name)
def test_a_wrong_rule_is_caught(wrong):
    for seed in range(3000):
        case = generate(seed, large=wrong is loses_one_term_of_many)
        if any(isinstance(x.op, wrong._kinds) for x in ordered(case.outputs)) and (
            fault := fault_in_case(case, "reference", passes=[wrong])
        ):
            assert "differs in" in fault or "did not raise" in fault
            assert fault_in_case(case, "reference") is None
            return
    pytest.fail("no graph showed the fault")


def test_a_failing_graph_is_shrunk():
    seed = next(
        s for s in range(99) if fault_in_case(generate(s), "reference", s, [forgets_the_mask])
    )
    report = fault_in_seed(seed, "reference", [forgets_the_mask])
    assert report.count("= gather") == 1
    assert report.count("\n%") <= 4


def test_every_primitive_and_dtype_is_drawn_and_a_seed_gives_one_graph():
    nodes = [node for seed in range(1500) for node in ordered(generate(seed, False).outputs)]
    classes = {op for _, op in inspect.getmembers(ops, inspect.isclass) if issubclass(op, Op)}
    primitives = {op for op in classes if "name" in vars(op)}
    primitives |= {Loop, Branch, Checkpoint, Callback}
    assert primitives - {type(node.op) for node in nodes} == {ops.SortKeys}  # which sorts become
    assert {node.dtype for node in nodes} == set(dtypes.ALL)
    texts = [to_text(dict(enumerate(generate(7).outputs))) for _ in range(2)]
    assert texts[0] == texts[1]


def settings_in(part):
    """Each kind of choice or of its parts, with each setting that does not have its default."""
    for field in dataclasses.fields(part):
        value = getattr(part, field.name)
        if value != field.default:
            yield type(part).__name__, field.name
        for item in value if isinstance(value, tuple) else ():
            if isinstance(item, choices.Part):
                yield from settings_in(item)


def test_random_schedules_reach_every_setting_of_every_kind_of_choice():
    parts = [
        x for x in vars(choices).values() if isinstance(x, type) and issubclass(x, choices.Part)
    ]
    missing = {(part.__name__, x.name) for part in parts for x in dataclasses.fields(part)}
    cuda = dataclasses.replace(target_of("cuda", 90), tensor_cores=True)
    for seed in range(1500):
        case = generate(seed)
        with contextlib.suppress(*REFUSALS):
            whole = Executable(list(case.inputs), case.outputs, Options("cpu", case.threads))
            if (on_cpu := drawn_choices(whole, seed)) is None:
                continue
            found = [on_cpu]
            on_gpu = any(getattr(choices, kind) in GPU_DECIDERS for kind, _ in missing)
            if on_gpu and not is_nested(whole.program):
                made = GpuCompilation(normalise(whole.program), cuda, policy=Drawer(seed))
                found.append(made.chooser.choices)
            missing -= {x for one in found for y in one.by_site.values() for x in settings_in(y)}
        if not missing:
            return
    pytest.fail(f"never drawn: {sorted(missing)}")


def test_slack_reaches_only_the_elements_that_rounding_does():
    x, y = some(2, 3), some(2)
    root = ops.Concat(0)(ops.Sum((1,))(x), ops.Sqrt()(y))
    given = {x: np.float32([[0.1, 0.2, 0.3], [1.5, np.nan, 2]]), y: np.float32([2, -0.0])}
    ((expected, slack),) = expectations([root], given, {})
    assert 0 < slack[0] < 1e-6
    assert slack[1:].tolist() == [0, 0, 0]
    nudged = np.float32([np.nextafter(expected[0], 1), 0, np.nextafter(expected[2], 2), 0.0])
    assert mismatches(nudged, expected, slack).tolist() == [False, True, True, True]


@pytest.mark.skipif(not guards.AVAILABLE, reason="guard pages need mprotect")
@pytest.mark.parametrize(("at_end", "offset", "survives"), [(1, 11, 1), (1, 12, 0), (0, -1, 0)])
def test_one_byte_outside_a_buffer_is_fatal(at_end, offset, survives):
    script = (
        "import ctypes, resource, numpy, guards; resource.setrlimit(resource.RLIMIT_CORE, (0, 0));"
        f"x = guards.guarded(numpy.ones(3, 'f'), {at_end});"
        f"ctypes.string_at(x.ctypes.data + {offset}, 1)"
    )
    status = subprocess.run(
        [sys.executable, "-c", script], cwd=HERE, capture_output=True
    ).returncode
    assert status == 0 if survives else status < 0
