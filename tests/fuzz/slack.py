"""How far each element may stray from the reference, by the project's numerical promises.

The slack is 0 where bits must match, infinite where nothing can be said (a comparison of two
rounded sums that are nearly equal, say), and otherwise a bound on the absolute error. It is
carried through the graph element by element, so one inexact operation excuses nothing else.
"""

import itertools
import math

import ml_dtypes
import numpy as np

from tensorweld import _ops as ops
from tensorweld._backends.cpu import host
from tensorweld._control.callbacks import Callback
from tensorweld._control.calls import Branch, Loop
from tensorweld._control.pruning import pruned
from tensorweld._core import dtypes
from tensorweld._core.index import known
from tensorweld._graph.body import Call, Result
from tensorweld._graph.node import Type
from tensorweld._graph.walk import ordered

FUNCTION_EPSILONS = 12  # NumPy's own float32 functions err by up to 4 units in the last place
LONGEST_RUN = 2048  # terms that a reduction may add to one running total
EITHER_ZERO = 5e-324  # the slack of a zero whose sign is not promised
FUNCTIONS = (ops.Smooth, ops.Hypot, ops.Atan2, ops.Power)
JUMPY = (ops.Tan, ops.Remainder, ops.FloorDivide, ops.Bitcast, ops.Atan2, ops.Power)


def expectations(outputs, inputs, sizes):
    """Each output's reference value and slack."""
    given = {x: (array, np.zeros(array.shape)) for x, array in inputs.items()}
    return _expected(pruned(outputs), given, sizes)


def _called(op, operands, sizes):
    """Each result of a call, with its slack."""

    def run(body, given):
        return _expected(body.outputs, dict(zip(body.arguments, given, strict=False)), sizes)

    if isinstance(op, Callback):
        return [tuple(op.function(pair)) for pair in operands]
    if not isinstance(op, Loop):
        selector, unsure = operands[-1] if isinstance(op, Branch) else (0, 0)
        return [
            (x, slack + (np.inf if unsure else 0))
            for x, slack in run(op.bodies[selector], operands)
        ]
    end = op.carries + op.sequences
    carries, sequences = operands[: op.carries], operands[op.carries : end]
    stacks = [
        [np.zeros(x.sized(sizes), y) for y in (x.dtype, float)] for x in op.results[op.carries :]
    ]
    while op.length is None and carries[0][0]:
        carries = run(op.body, [*carries, *operands[end:]])
    for step in range(known(op.length or 0, sizes))[:: -1 if op.reverse else 1]:
        rows = [tuple(x[step, ...] for x in pair) for pair in sequences]
        found = run(op.body, [*carries, *rows, *operands[end:]])
        carries = found[: op.carries]
        for stack, pair in zip(stacks, found[op.carries :], strict=True):
            stack[0][step], stack[1][step] = pair
    return [*carries, *stacks]


def _expected(outputs, given, sizes):
    values, slacks = ({x: pair[n] for x, pair in given.items()} for n in range(2))
    results = {}
    with np.errstate(all="ignore"):
        for node in (x for x in ordered(outputs) if x not in given):
            if isinstance(node.op, Call):
                results[node] = _called(
                    node.op, [(values[x], slacks[x]) for x in node.inputs], sizes
                )
                continue
            if isinstance(node.op, Result):
                values[node], slacks[node] = results[node.inputs[0]][node.op.position]
                continue
            arrays = [values[x] for x in node.inputs]
            values[node] = np.asarray(node.op.evaluate(node, arrays, sizes))
            step = _Step(node, values[node], arrays, [slacks[x] for x in node.inputs], sizes)
            slack = np.where(np.isnan(found := step.slack()), np.inf, found)
            slack = np.where(_sums_overflowed_products(node, values), np.inf, slack)
            slack = np.where(_may_flush(node, values), np.inf, slack)
            slacks[node] = np.broadcast_to(slack, values[node].shape)
    return [(values[node], slacks[node]) for node in outputs]


def _sums_overflowed_products(node, values):
    """A fused multiply-add never rounds its product, so that cannot overflow by itself."""
    if not (isinstance(node.op, ops.Sum) and isinstance(node.inputs[0].op, ops.Multiply)):
        return False
    product, x, y = (values[part] for part in (node.inputs[0], *node.inputs[0].inputs))
    return (np.isinf(product) & np.isfinite(x) & np.isfinite(y)).any(node.op.axes)


def _may_flush(node, values):
    """The dot instruction for bfloat16 takes subnormal operands and results for zero."""
    if "dot_bfloat16" not in host.processor().target(1).dots:
        return False
    if not (isinstance(node.op, ops.Sum | ops.Contract) and dtypes.is_float(node.dtype)):
        return False
    narrow = (_size(values[x]) for x in ordered([node]) if dtypes.is_bfloat16(x.dtype))
    return any(((size > 0) & (size < 1e-19)).any() for size in narrow)


def mismatches(found, expected, slack):
    """Where `found` is not allowed. All NaNs are alike."""
    if not dtypes.is_float(expected.dtype):
        return (found != expected) & (slack == 0)
    with np.errstate(all="ignore"):
        a, b = found.astype(np.float64), expected.astype(np.float64)
        same = ((a == b) & (np.signbit(a) == np.signbit(b))) | (np.isnan(a) & np.isnan(b))
        return ~(same | np.isinf(slack) | ((slack > 0) & (np.abs(a - b) <= slack)))


def _size(array):
    """Magnitudes, with 0 for what is not finite."""
    wide = np.abs(array.astype(np.float64))
    return np.where(np.isfinite(wide), wide, 0)


class _Step:
    def __init__(self, node, value, arrays, slacks, sizes):
        self.node, self.op, self.value = node, node.op, value
        self.arrays, self.slacks, self.sizes = arrays, slacks, sizes
        self.unsure = any(slack.any() for slack in slacks)
        self.limits = ml_dtypes.finfo(node.dtype) if dtypes.is_float(node.dtype) else None

    def slack(self):
        op = self.op
        if isinstance(op, ops.Indexed) and self.slacks[1].any():
            return np.inf
        if isinstance(op, ops.Identity):
            return self.slacks[0]
        if isinstance(op, ops.Elementwise):
            return self._rounded(self._carried() if self.unsure else 0.0)
        if self.limits and isinstance(op, ops.Sum | ops.Contract | ops.ScatterAdd | ops.Fold):
            return self._summed()
        if self.limits and isinstance(op, ops.Prod):
            return self._multiplied()
        if self.limits and isinstance(op, ops.Extremum):
            widest = self.slacks[0].max(op.axes)
            return np.maximum(widest, EITHER_ZERO * (self.value == 0))
        if self.limits and isinstance(op, ops.ScatterExtremum):
            table, rows = self.slacks[0], self.slacks[2]
            inputs = [table, self.arrays[1], rows]
            widest = ops.ScatterMax(op.shared, op.masked).evaluate(self.node, inputs, self.sizes)
            return np.maximum(widest, EITHER_ZERO * (self.value == 0))
        if self.limits and isinstance(op, ops.Running):
            return self._running()
        if not self.unsure:
            return 0.0
        if isinstance(op, ops.Running | ops.Ordering | ops.Search):
            return np.inf
        if isinstance(op, ops.ScatterExtremum):
            return np.inf
        if isinstance(op, ops.Reduction):
            return self.slacks[0].sum(op.axes)
        return np.inf if isinstance(op, ops.Contract) else self._on(*self.slacks)

    def _on(self, *arrays):
        """The same operation, on float64 arrays in place of its operands, but with its indices."""
        inputs = [ops.parameter("", Type(dtypes.float64, x.shape)) for x in self.node.inputs]
        arrays = [np.asarray(array, np.float64) for array in arrays]
        if isinstance(self.op, ops.Indexed):
            inputs[1], arrays[1] = self.node.inputs[1], self.arrays[1]
        return self.op.evaluate(self.op(*inputs), arrays, self.sizes)

    def _spacing(self, count=1):
        limits = self.limits
        return count * (_size(self.value) * float(limits.eps) + float(limits.smallest_subnormal))

    def _rounded(self, slack):
        """Add an elementwise operation's own error."""
        if isinstance(self.op, ops.Bitcast) and dtypes.is_float(self.arrays[0].dtype):
            return np.where(np.isnan(self.arrays[0]), np.inf, slack)
        if not (self.limits and isinstance(self.op, FUNCTIONS)):
            return slack
        own = self._spacing(1 if dtypes.is_half(self.node.dtype) else FUNCTION_EPSILONS)
        if isinstance(self.op, ops.Sigmoid):  # the formula's exp overflows before the result is 0
            own = own + float(self.limits.tiny)
        own = np.where(_size(self.value) + own >= float(self.limits.max), np.inf, own)
        return slack + np.where(np.isfinite(self.value), own, 0)

    def _carried(self):
        """What the inputs' slack does to an elementwise result."""
        op, slacks = self.op, self.slacks
        if isinstance(op, ops.Where):
            return slacks[0] + np.where(self.arrays[0], slacks[1], slacks[2])
        total = sum(slacks)
        if isinstance(op, JUMPY) or not dtypes.is_float(self.arrays[0].dtype):
            return np.where(total > 0, np.inf, 0)
        if isinstance(op, ops.Sin | ops.Cos):
            return total
        if isinstance(op, ops.Equal | ops.NotEqual):
            gap = np.abs(self.arrays[0].astype(np.float64) - self.arrays[1].astype(np.float64))
            return np.where(np.isinf(total) | ((total > 0) & (gap <= total)), np.inf, 0)
        spread = np.where(np.isinf(total), np.inf, self._spread())
        if isinstance(op, ops.Divide):
            spread = np.where(
                (slacks[1] > 0) & (_size(self.arrays[1]) <= slacks[1]), np.inf, spread
            )
        return spread

    def _spread(self):
        """The furthest result at the corners of the inputs' ranges, for a monotone operation."""
        ranges = []
        for array, slack in zip(self.arrays, self.slacks, strict=True):
            wide = array.astype(np.float64)
            ends = [(wide + sign * slack).astype(array.dtype) for sign in (-1, 1) if slack.any()]
            ranges.append([array, *(np.where(slack > 0, end, array) for end in ends)])
        centre, spread = self.value.astype(np.float64), 0.0
        for corner in itertools.product(*ranges):
            other = np.asarray(self.op.evaluate(self.node, corner, self.sizes))
            differs = mismatches(other, self.value, np.zeros(()))
            gap = np.abs(other.astype(np.float64) - centre) if self.limits else np.inf
            gap = np.where(np.isnan(gap), np.inf, gap * (1 + 1e-9) + EITHER_ZERO)
            spread = np.maximum(spread, np.where(differs, gap, 0))
        if self.limits and isinstance(self.op, ops.Add):  # two scatters may share one buffer
            spread = spread + np.where(sum(self.slacks) > EITHER_ZERO, self._spacing(), 0)
        return spread

    def _summed(self):
        sizes = [_size(array) for array in self.arrays]
        scale, terms = self._on(*sizes), self._on(*map(np.ones_like, sizes))
        carried = 0.0
        if self.unsure and isinstance(self.op, ops.Contract):
            (a, b), (da, db) = sizes, self.slacks
            carried = self._on(a, db) + self._on(da, b + db)
        elif self.unsure:
            carried = self._on(*self.slacks)
        inner = ml_dtypes.finfo(np.float32) if dtypes.is_half(self.node.dtype) else self.limits
        # Equal terms all round the same way. Only a scatter has no limit on how many run together.
        run = terms if isinstance(self.op, ops.ScatterAdd) else np.minimum(terms, LONGEST_RUN)
        growth = np.maximum(run / 3, np.sqrt(terms))
        own = (3 + growth) * float(inner.eps) * (scale + carried)
        own = own + terms * float(inner.smallest_subnormal) + self._spacing()
        whole = all((size == np.rint(size)).all() for size in sizes)
        if whole and not isinstance(self.op, ops.ScatterAdd):
            exact = (scale < 2.0**inner.nmant) & (carried < 1e-300)
            own = np.where(exact, EITHER_ZERO * (self.value == 0), own)
            carried = np.where(exact, 0, carried)
        slack = np.where(np.isfinite(self.value), own + carried, np.where(carried > 0, np.inf, 0))
        return np.where(4 * (scale + carried) < float(self.limits.max), slack, np.inf)

    def _running(self):
        """A GPU takes the elements in another order. The CPU's bits have a test of their own."""
        sizes, count = [_size(x) for x in self.arrays], self.value.shape[self.op.axis]
        if self.unsure or not all(np.isfinite(x).all() for x in (*self.arrays, self.value)):
            return np.inf
        scale = self._on(*sizes)
        multiplies = not isinstance(self.op, ops.RunningSum)
        small = multiplies and (scale < float(self.limits.tiny) * 1e10).any()
        risky = small or 4 * scale.max(initial=0) > float(self.limits.max)
        return np.inf if risky else 2 * count * float(self.limits.eps) * scale + self._spacing()

    def _multiplied(self):
        size, axes = _size(self.arrays[0]), self.op.axes
        octaves = np.abs(np.log2(np.where(size > 0, size, 1))).sum(axes)
        terms = math.prod(size.shape[axis] for axis in axes)
        safe = (octaves < -self.limits.minexp - 2) & (self.slacks[0].sum(axes) == 0)
        return np.where(
            safe, np.where(np.isfinite(self.value), self._spacing(terms + 1), 0), np.inf
        )
