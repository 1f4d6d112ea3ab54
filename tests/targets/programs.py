"""Programs that between them use every loop generator, and the processors to compile them for."""

from functools import cache
from typing import NamedTuple

import numpy as np
from numerics.accuracy import BINARY, RANGES, arguments, op_of
from numerics.running import parameters_for

import tensorweld as tw
from tensorweld import _ops as ops
from tensorweld._backends.cpu.compile import Compilation
from tensorweld._backends.cpu.host import Processor
from tensorweld._core import dtypes
from tensorweld._core.dtypes import float32, float64
from tensorweld._core.index import Symbol
from tensorweld._graph.node import Type
from tensorweld._runtime.executable import Executable, Options
from tensorweld._stages.nested import prepared
from tensorweld._tensor.tensor import Tensor
from tensorweld._transforms.differentiate import vjp

PROCESSORS = {
    "avx512": Processor(
        "x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx2,+avx512f,+avx512bw"
    ),
    "sse2": Processor("x86_64-unknown-linux-gnu", "x86-64", ""),
    "windows": Processor("x86_64-pc-windows-msvc", "haswell", "+avx,+avx2,+fma"),
    "neon": Processor("aarch64-unknown-linux-gnu", "generic", "+neon,+dotprod"),
    "macos": Processor("arm64-apple-darwin23.0.0", "apple-m1", ""),
}


class Case(NamedTuple):
    parameters: list
    outputs: list
    arrays: list
    sizes: dict
    donations: dict

    def executable(self, device):
        return Executable(self.parameters, self.outputs, Options(device), self.donations)

    def normal(self):
        return prepared(self.executable("cpu").program)

    def assembly(self, processor, timed=False):
        compilation = Compilation(self.normal(), processor.target(2))
        return compilation.driver(processor, timed).module.text()

    def fresh_arrays(self):
        return [x.copy() for x in self.arrays]


def _network(ids, buckets, wanted, table, bias, head):
    rows, (width,) = ids.shape[0], bias.shape
    picked = ops.Gather(masked=True)(table, ops.CheckIndex(-1, table.shape[0], "features")(ids))
    summed = ops.add(ops.Sum((1,))(picked), ops.broadcast_to(bias, (rows, width)))
    every = ops.contract(ops.Rectify(1.0)(summed), [0, 1], head, [1, 2], [0, 2])
    chosen = ops.Gather(shared=1)(ops.reshape(every, (rows, 4, 16)), buckets)
    error = ops.subtract(ops.Sigmoid()(ops.Sum((1,))(ops.Tanh()(chosen))), wanted)
    return ops.Sum((0,))(ops.multiply(error, error))


@cache
def training_step():
    """A sparse layer, a bucketed product and RMSProp in place, on a batch of run-time size."""
    generator, batch, rows = np.random.default_rng(0), Symbol("batch"), 1031
    data = [
        generator.integers(-1, 200, (rows, 12), np.int32),
        generator.integers(0, 4, rows, np.int32),
        generator.random(rows, float32),
    ]
    # Eighths add up exactly, so that no order of adding moves a value across a kink.
    weights = [(generator.integers(-1, 2, x) / 8).astype(float32) for x in [(200, 144), (144,)]]
    weights.append(generator.normal(0, 0.05, (144, 64)).astype(float32))
    state = [*weights, *(np.ones_like(x) for x in weights)]
    inputs = [ops.parameter("data", Type(x.dtype, (batch.index, *x.shape[1:]))) for x in data]
    held = parameters_for(state)
    # The product is narrowed to one bucket before it is differentiated.
    (loss,) = Executable(
        [*inputs, *held], [_network(*inputs, *held[:3])], Options()
    ).program.outputs
    gradients = vjp([loss], [ops.full_like(loss, 1)], held[:3])
    squares = [ops.add(x, ops.multiply(g, g)) for x, g in zip(held[3:], gradients, strict=True)]
    updated = [
        ops.subtract(x, ops.divide(gradient, ops.Sqrt()(square)))
        for x, gradient, square in zip(held[:3], gradients, squares, strict=True)
    ]
    donations = {n: len(inputs) + n for n in range(len(held))}
    outputs = [*updated, *squares, loss]
    return Case([*inputs, *held], outputs, [*data, *state], {batch: rows}, donations)


@cache
def matrix_product():
    generator = np.random.default_rng(1)
    arrays = [generator.normal(size=shape).astype(float32) for shape in [(133, 301), (301, 150)]]
    x, y = parameters_for(arrays)
    return Case([x, y], [ops.contract(x, [0, 1], y, [1, 2], [0, 2])], arrays, {}, {})


@cache
def narrow_products():
    """Of each kind that some processor has a dot instruction for."""
    generator, arrays, outputs = np.random.default_rng(3), [], []
    pairs = [("int8", "int8"), ("int8", "uint8"), ("int16", "int8"), ("bfloat16", "bfloat16")]
    for names in pairs:
        for name, shape in zip(names, [(37, 301), (301, 75)], strict=True):
            arrays.append(generator.integers(-128, 128, shape).astype(getattr(dtypes, name)))
    parameters = parameters_for(arrays)
    for x, y in zip(parameters[::2], parameters[1::2], strict=True):
        wide = float32 if dtypes.is_float(x.dtype) else dtypes.int32
        outputs.append(ops.contract(ops.cast(x, wide), [0, 1], ops.cast(y, wide), [1, 2], [0, 2]))
    return Case(parameters, outputs, arrays, {}, {})


@cache
def quantised_products():
    """Whole numbers, which rounding to 8 bits leaves as they are."""
    generator = np.random.default_rng(3)
    arrays = [generator.integers(-127, 128, (7, 64)).astype(float32)]
    arrays[0][:, ::32] = 127
    arrays += [generator.integers(0, 256, (40, 64), np.uint8), np.full((40, 2), 2, np.float16)]
    parameters = parameters_for(arrays)
    x, integers, scales = map(Tensor, parameters)
    results = [tw.nn.BlockMatrix(integers, scales, bits, 16)(x) for bits in (8, 5)]
    return Case(parameters, [result._node for result in results], arrays, {}, {})


FUNCTION_CASES = [(name, dtype) for name in RANGES for dtype in (float32, float64)]


@cache
def functions():
    """An output for each of `FUNCTION_CASES`, with operands of its own."""
    operands = [[x[: len(x) // 32 * 32] for x in arguments(*case, 60)] for case in FUNCTION_CASES]
    arrays = [x for group in operands for x in group]
    parameters = parameters_for(arrays)
    unused = iter(parameters)
    outputs = [
        op_of(name)(*(next(unused) for _ in range(1 + (name in BINARY))))
        for name, _ in FUNCTION_CASES
    ]
    return Case(parameters, outputs, arrays, {}, {})


@cache
def exact_operations():
    """Those for which a compiler is most apt to call helpers of its own."""
    generator = np.random.default_rng(2)
    values = generator.normal(size=(2, 160)) * 2 ** generator.uniform(-20, 70, (2, 160))
    values[:, :5] = [0, -0.0, np.inf, np.nan, 2.5], [0, -1, 3, 0, np.inf]
    sources = [dtypes.int8, dtypes.int64, dtypes.uint64, *dtypes.FLOATS]
    arrays = [dtypes.convert(row, dtype) for dtype in sources for row in values]
    parameters, outputs = parameters_for(arrays), []
    for x, y in zip(parameters[::2], parameters[1::2], strict=True):
        outputs += [ops.cast(x, dtype) for dtype in sources if dtype != x.dtype]
        outputs += [ops.FloorDivide()(x, y), ops.Remainder()(x, y), ops.Maximum()(x, y)]
        if dtypes.is_float(x.dtype):
            outputs += [ops.Round()(x), ops.Ceil()(x), ops.add(ops.multiply(x, y), x)]
        else:
            outputs += [ops.CountBits()(x), ops.ShiftLeft()(x, y), ops.ShiftRight()(x, y)]
    return Case(parameters, outputs, arrays, {}, {})


@cache
def loops_and_sorts():
    """Whole numbers, so that every target has the same bits."""
    generator = np.random.default_rng(3)
    arrays = [generator.integers(-999, 999, (3, 700)).astype(x) for x in (float32, np.int64)]
    parameters = parameters_for(arrays)
    x, y = map(Tensor, parameters)

    def step(total, row):
        total = tw.cond(row[0] > 0, lambda: tw.cumulative_sum(row), lambda: total - row)
        return total, tw.while_loop(lambda v: v.max() > 9, lambda v: v - 100, row)

    results = [*tw.scan(step, x[0], x), tw.sort(x), tw.sort(y), tw.top_k(x, 9).indices]
    return Case(parameters, [result._node for result in results], arrays, {}, {})


CASES = [
    loops_and_sorts,
    training_step,
    matrix_product,
    narrow_products,
    quantised_products,
    functions,
    exact_operations,
]
