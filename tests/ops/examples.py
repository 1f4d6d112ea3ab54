"""At least one use of every primitive. The laws in this folder run over all of them."""

import zlib
from dataclasses import dataclass, field

import numpy as np

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.index import Symbol, known
from tensorweld._graph.node import Type

N = Symbol("n")
n = N.index
SIZES = {N: 5}


@dataclass(frozen=True)
class Draw:
    """An operand: its type, and the range that its values are drawn from."""

    shape: tuple
    low: float = -2
    high: float = 2
    dtype: np.dtype = dtypes.float64

    def sample(self, generator):
        shape = tuple(known(size, SIZES) for size in self.shape)
        if dtypes.is_float(self.dtype):
            return np.asarray(generator.uniform(self.low, self.high, shape)).astype(self.dtype)
        return np.asarray(generator.integers(self.low, self.high, shape)).astype(self.dtype)


@dataclass
class Example:
    op: object
    draws: tuple
    flat: bool = False  # its derivative is zero by decree, whatever finite differences say
    parameters: list = field(init=False)

    def __post_init__(self):
        self.parameters = [ops.parameter("x", Type(d.dtype, d.shape)) for d in self.draws]
        self.node = self.op(*self.parameters)
        self.floats = [x for x in self.parameters if dtypes.is_float(x.dtype)]
        self.differentiable = bool(self.floats) and dtypes.is_float(self.node.dtype)

    def __str__(self):
        return f"{self.node.op.label()}{[x.type for x in self.parameters]}".replace(" ", "")

    def generator(self):
        return np.random.default_rng(zlib.crc32(str(self).encode()))

    def values(self, generator):
        return {x: d.sample(generator) for x, d in zip(self.parameters, self.draws, strict=True)}


def use(op, *draws, **options):
    return Example(op, draws, **options)


def real(*shape):
    return Draw(shape)


def whole(*shape, low=-9, high=9, dtype=dtypes.int32):
    return Draw(shape, low, high, dtype)


ANY, POSITIVE, UNIT = real(3, 5), Draw((3, 5), 0.3, 3), Draw((3, 5), -0.9, 0.9)
INTEGER, BYTE = whole(3, 5), whole(3, 5, low=0, high=256, dtype=dtypes.uint8)
WORD = whole(3, 5, low=0, high=2**32, dtype=dtypes.uint32)
TRUTH, SHIFT = whole(3, 5, low=0, high=2, dtype=dtypes.bool_), whole(3, 5, low=0, high=40)

_ON_ANY = "Exp Expm1 Sigmoid Erf Sin Cos Atan Sinh Cosh Tanh Asinh Floor Ceil Trunc Round"
_ARITHMETIC = "Add Subtract Multiply Maximum Minimum Less LessEqual Equal NotEqual"

ELEMENTWISE = [
    *(use(getattr(ops, name)(), ANY) for name in _ON_ANY.split()),
    *(use(op(), POSITIVE) for op in (ops.Log, ops.Log2, ops.Log10, ops.Log1p, ops.Sqrt)),
    *(use(op(), UNIT) for op in (ops.Tan, ops.Asin, ops.Acos, ops.Atanh)),
    use(ops.Acosh(), Draw((3, 5), 1.2, 4)),
    *(use(op(), x) for op in (ops.Negative, ops.Abs) for x in (ANY, INTEGER)),
    *(use(getattr(ops, name)(), x, x) for name in _ARITHMETIC.split() for x in (ANY, INTEGER)),
    *(use(op(), ANY, POSITIVE) for op in (ops.Divide, ops.FloorDivide, ops.Remainder)),
    *(use(op(), INTEGER, INTEGER) for op in (ops.FloorDivide, ops.Remainder, ops.Power)),
    *(use(op(), ANY, ANY) for op in (ops.Hypot, ops.Atan2)),
    use(ops.Power(), POSITIVE, ANY),
    use(ops.Power(), Draw((), 0.3, 3), real()),
    use(ops.Add(), real(n, 2), real(n, 2)),
    use(ops.Rectify(), ANY),
    use(ops.Rectify(1.0), ANY),
    *(use(op(), x, x) for op in (ops.And, ops.Or, ops.Xor) for x in (TRUTH, INTEGER)),
    *(use(ops.Not(), x) for x in (TRUTH, BYTE)),
    *(use(op(), INTEGER, SHIFT) for op in (ops.ShiftLeft, ops.ShiftRight)),
    *(use(ops.CountBits(), x) for x in (INTEGER, BYTE, whole())),
    use(ops.DotBytes(), WORD, WORD),
    use(ops.Where(), TRUTH, ANY, ANY),
    use(ops.Cast(dtypes.float32), ANY),
    use(ops.Cast(dtypes.int8), Draw((3, 5), -300, 300)),
    use(ops.Cast(dtypes.uint8), Draw((), -300, 300)),
    use(ops.Cast(dtypes.bfloat16), INTEGER),
    use(ops.Cast(dtypes.bool_), INTEGER),
    use(ops.Bitcast(dtypes.uint64), ANY),
    use(ops.StopGradient(), ANY, flat=True),
    use(ops.ToDevice("cpu"), ANY),
    use(ops.CheckIndex(-9, 9, "ids"), INTEGER),
]

VIEWS = [
    use(ops.Reshape((5, 3)), ANY),
    use(ops.Reshape((2, 2, 3, 1)), real(4, 3)),
    use(ops.Reshape((3 * n, 2)), real(n, 6)),
    use(ops.Reshape(()), real(1, 1)),
    use(ops.Transpose((2, 0, 1)), real(2, 3, 4)),
    use(ops.Broadcast((2, 3, n, 5), (0, 2)), ANY),
    use(ops.Broadcast((3,), (0,)), real()),
    use(ops.Slice(1, 1, 2, 2), ANY),
    use(ops.Slice(1, 4, 3, -2), ANY),
    use(ops.Slice(0, 1, 0), ANY),
    use(ops.Slice(0, 0, 0, -1), ANY),
    use(ops.Slice(0, n - 1, n - 1, -1), real(n, 2)),
    use(ops.Windows((1,), (2,), (1,), (2,)), ANY),
    use(ops.Windows((0, 1), (2, 3), (2, 1), (1, 1)), real(n, 12)),
    use(ops.Fold(ops.Windows((1,), (3,), (1,), (1,)), (2, 21)), real(2, 19, 3)),
    use(ops.Fold(ops.Windows((0, 1), (2, 2), (1, 3), (2, 1)), (n, 6)), real(n - 2, 2, 2, 2)),
    use(ops.Pad(0, 2, 7), ANY),
    use(ops.Pad(1, 1, 15, 3), ANY),
    use(ops.Pad(0, 1, n + 3), real(n, 2)),
    use(ops.Pad(0, 1, 3), real(0, 2)),
    use(ops.Concat(1), real(3, 2), real(3, 0), ANY),
    use(ops.Concat(0), real(n, 2), real(3, 2)),
]

REDUCTIONS = [
    *(
        use(op(axes), x)
        for op in (ops.Sum, ops.Prod, ops.Max, ops.Min)
        for axes, x in [((1,), ANY), ((0, 2), real(3, 2, 3)), ((0,), real(n, 2)), ((0,), INTEGER)]
    ),
    *(use(op((0,)), real(0, 2)) for op in (ops.Sum, ops.Prod)),
    use(ops.Max((1,)), TRUTH),
    use(ops.Contract((0, 1), (1, 2), (0, 2)), ANY, real(5, 2)),
    use(ops.Contract((0, 1), (1, 2), (0, 2)), INTEGER, whole(5, 2)),
    use(ops.Contract((0, 1, 2), (3, 0, 2), (3, 1, 0)), real(n, 3, 4), real(2, n, 4)),
    use(ops.Contract((0,), (1,), (1, 0)), real(3), real(4)),
    use(ops.Contract((0,), (0,), ()), real(3), real(3)),
    use(ops.Contract((0, 1), (1, 2), (0, 2)), real(2, 0), real(0, 3)),
]


def _indexed():
    # Each case picks more rows than the table has, or a single one, so ids are bound to repeat.
    for shared, masked, table, picks in [
        (0, False, (3, 2), (2, 4)),
        (0, False, (3, 2), ()),
        (0, False, (3,), ()),
        (0, True, (3,), (n,)),
        (1, False, (2, 3, 2), (2, 5)),
        (1, True, (n, 3), (n,)),
    ]:
        ids = whole(*picks, low=-1 if masked else 0, high=3)
        yield use(ops.Gather(shared, masked), real(*table), ids)
        for op in (ops.ScatterAdd, ops.ScatterMax, ops.ScatterMin, ops.ScatterSet):
            yield use(op(shared, masked), real(*table), ids, real(*picks, *table[shared + 1 :]))


LEAVES = [
    use(lambda: ops.constant([[1.5, -0.0]], dtypes.float32)),
    use(lambda: ops.data(np.arange(3.0))),
    use(lambda x: x, ANY),
    use(ops.Iota(n, dtypes.float32)),
    use(ops.Iota(4, dtypes.uint8)),
    use(ops.Size(2 * n + 1)),
]

SEQUENCES = [
    *(use(op(1), real(2, n)) for op in (ops.RunningSum, ops.RunningProduct)),
    *(use(op(0), real(4, 3)) for op in (ops.RunningSum, ops.RunningProduct)),
    use(ops.RunningProduct(0), whole(20)),
    use(ops.Recurrence(0), real(n, 2), real(n, 2)),
    use(ops.Recurrence(1), real(2, 4), real(2, 4)),
    use(ops.Sort(True), real(2, 20)),
    use(ops.Order(False, 2), whole(3, n)),
    use(ops.SortKeys(20), whole(2, 20)),
    use(lambda x, y: ops.Search(True)(ops.Sort(False)(x), y), whole(2, 5), whole(2, 3, 2)),
]

EXAMPLES = [*SEQUENCES, *ELEMENTWISE, *VIEWS, *REDUCTIONS, *_indexed(), *LEAVES]
