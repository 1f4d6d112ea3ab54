"""Every primitive and random graphs, against the reference."""

import ml_dtypes
import numpy as np
import pytest
from fuzz.moves import generate
from fuzz.run import fault_in_case
from fuzz.slack import expectations, mismatches
from gpu.machines import opened
from ops.examples import EXAMPLES, SIZES

from tensorweld import _ops as ops
from tensorweld._backends.reference import evaluate
from tensorweld._core import dtypes
from tensorweld._core.errors import IndexRangeError, ShapeError
from tensorweld._graph.body import bodies_of
from tensorweld._graph.node import Type
from tensorweld._graph.walk import ordered
from tensorweld._runtime import devices
from tensorweld._runtime.executable import Executable, Options

PARTS = 3  # examples share programs, since starting a compiler costs more than a kernel does


def faults(device, nodes, given, sizes):
    found = Executable(list(given), nodes, Options(device))(list(given.values()), sizes)
    wrong = []
    for node, array, (value, slack) in zip(
        nodes, found, expectations(nodes, given, sizes), strict=True
    ):
        array = np.asarray(array)
        assert (array.dtype, array.shape) == (value.dtype, value.shape)
        if (where := mismatches(array, value, slack)).any():
            wrong.append(
                f"{node.op.label()} {node.type}: {array[where][:4]}, not {value[where][:4]}"
            )
    return wrong


def is_within(device, nodes):
    return devices.lacking(device).isdisjoint(node.dtype for node in ordered(nodes))


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.thorough(but="cuda|webgpu-[02]|shim-1")
def test_every_primitive(device, part):
    examples = [x for x in EXAMPLES[part::PARTS] if is_within(device, [x.node])]
    examples = [x for x in examples if not isinstance(x.op, ops.SortKeys)]  # only a CPU meets it
    given = {x: y for example in examples for x, y in example.values(example.generator()).items()}
    assert not faults(device, [example.node for example in examples], given, SIZES)


UNARY = "Exp Expm1 Log Log2 Log10 Log1p Sigmoid Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh "
UNARY += "Asinh Acosh Atanh Floor Ceil Trunc Round Abs Negative"
BINARY = "Hypot Atan2 Power Add Subtract Multiply Remainder Maximum Minimum Less NotEqual"


def test_float32_functions_and_their_special_values(any_device):
    sizes = np.float32([0, 1e-9, 0.03, 0.3, 0.5, 0.99, 1, 1.25, 2, 3, 7.7, 30, np.inf, np.nan])
    values = np.concatenate([sizes, -sizes])
    pair = [
        np.ascontiguousarray(x)
        for x in np.meshgrid(values, np.where(abs(values) == 30, 2.5, values))
    ]
    x, y = (ops.parameter(name, Type(dtypes.float32, pair[0].shape)) for name in "xy")
    pair[1] = pair[1].astype(np.float32)
    nodes = [getattr(ops, name)()(x) for name in UNARY.split()]
    nodes += [getattr(ops, name)()(x, y) for name in BINARY.split()]
    assert not faults(any_device, nodes, dict(zip((x, y), pair, strict=True)), {})


def test_a_shader_compiler_folds_nothing(device):
    x = ops.parameter("x", Type(dtypes.float32, (5,)))
    zero, large = ops.full_like(x, -0.0), ops.full_like(x, 1e9)
    nodes = [ops.multiply(zero, x), ops.multiply(x, zero), ops.subtract(x, x)]
    nodes += [ops.subtract(ops.add(large, x), large), ops.subtract(ops.add(x, large), large)]
    assert not faults(device, nodes, {x: np.float32([1.5, -2, 0, np.inf, np.nan])}, {})


def test_narrow_dtypes_share_words_without_harm(any_device):
    random, nodes, given = np.random.default_rng(0), [], {}
    ids = ops.parameter("ids", Type(dtypes.int32, (700,)))
    given[ids] = random.integers(0, 19, 700, np.int32)
    for dtype in (dtypes.int8, dtypes.uint16, dtypes.float16, dtypes.bool_):
        x = ops.parameter("x", Type(dtype, (700,)))
        given[x] = random.integers(-100, 100, 700).astype(dtype)
        table = ops.Slice(0, 0, 19)(x)
        nodes += [ops.ScatterSet()(table, ids, x), ops.Max((0,))(x), ops.cast(x, dtypes.int16)]
        nodes += [] if dtype == dtypes.bool_ else [ops.ScatterAdd()(table, ids, x)]
    assert not faults(any_device, nodes, given, {})


def holds(array, low, high):
    with np.errstate(all="ignore"):
        sizes = abs(array.astype(np.float64))
    return ((low < sizes) & (sizes < high)).any()


def is_out_of_reach(case, device):
    """Whether a case needs what docs/gpu.md says that this GPU may lack."""
    nodes, target = ordered(case.outputs), devices.gpu(device).target
    if any(map(bodies_of, nodes)):  # the values inside are not at hand
        return not target.maths_library and bool(target.lacking)
    scatters = [x for x in nodes if isinstance(x.op, ops.ScatterAdd | ops.Fold)]
    wide = any(x.dtype.itemsize == 8 for x in scatters)
    if not is_within(device, nodes) or (wide and not target.wide_atomics):
        return True
    try:
        Executable(list(case.inputs), case.outputs, Options("reference")).require(case.sizes)
        values = dict(zip(nodes, evaluate(nodes, case.inputs, case.sizes), strict=True))
    except (IndexRangeError, ShapeError):
        return False
    angles = [x.inputs[0] for x in nodes if isinstance(x.op, ops.Sin | ops.Cos | ops.Tan)]
    if target.maths_library:  # only its atomics flush subnormal numbers
        sums = [*scatters, *(x for x in nodes if isinstance(x.op, ops.Sum | ops.Contract))]
        nodes, angles = [*sums, *(y for x in sums for y in x.inputs)], []
    floats = [x for x in nodes if dtypes.is_float(x.dtype) and x.dtype != dtypes.float16]
    tiny = any(holds(values[x], 0, float(ml_dtypes.finfo(x.dtype).tiny)) for x in floats)
    return tiny or any(holds(values[x], 1e5, np.inf) for x in angles)


@pytest.mark.parametrize(
    ("kind", "seeds"),
    [("webgpu", range(36)), ("least", range(60, 84)), ("shim", range(8)), ("cuda", range(600))],
)
def test_random_graphs(kind, seeds):
    device = opened(kind)
    cases = {seed: generate(seed) for seed in seeds}
    cases = {seed: case for seed, case in cases.items() if not is_out_of_reach(case, device)}
    assert len(cases) > len(seeds) / 4
    found = {seed: fault_in_case(case, device, seed) for seed, case in cases.items()}
    assert {seed: fault for seed, fault in found.items() if fault} == {}
