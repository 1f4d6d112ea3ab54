"""The ways in which a random graph grows: every primitive, and the idioms that rules look for."""

import contextlib
import inspect

from fuzz.control import CONTROL, callback
from fuzz.graphs import Pool, TooLargeError
from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.errors import ShapeError, TraceError
from tensorweld._core.index import product
from tensorweld._graph.walk import ordered
from tensorweld._rewrite.optimise import before_gradient
from tensorweld._transforms.differentiate import vjp

BINARY = [
    *(ops.Subtract, ops.Divide, ops.Maximum, ops.Minimum, ops.FloorDivide, ops.Remainder),
    *(ops.Less, ops.LessEqual, ops.Equal, ops.NotEqual, ops.And, ops.Or, ops.Xor),
    *(ops.ShiftLeft, ops.ShiftRight, ops.Power, ops.Hypot, ops.Atan2, ops.Add, ops.Multiply),
]
UNARY = [
    *(ops.Negative, ops.Abs, ops.Sqrt, ops.Floor, ops.Ceil, ops.Trunc, ops.Round, ops.Not),
    *(ops.CountBits, ops.StopGradient, ops.Rectify),
]
SMOOTH = [
    op
    for _, op in inspect.getmembers(ops, inspect.isclass)
    if issubclass(op, ops.Smooth) and op is not ops.Smooth
]


def arithmetic(pool):
    x = pool.pick("iuf")
    op = pool.choice([ops.add, ops.multiply, ops.subtract])
    other = pool.filled if pool.chance(0.25) else pool.like
    return op(*pool.shuffled([x, other(x.shape, x.dtype)]))


def binary(pool):
    op = pool.choice(BINARY)
    x = pool.pick(op.kinds)
    other = pool.filled if pool.chance(0.25) else pool.like
    return op()(*pool.shuffled([x, other(x.shape, x.dtype)]))


def block_dots(pool):
    """Dot products of bytes, a few of which make each term of a longer sum."""
    shape = (pool.choice([1, 7, 33]), pool.choice([1, 5]), pool.choice([1, 4, 9]))
    unsigned, signed = (pool.like(shape, dtypes.uint32) for _ in range(2))
    if pool.chance(0.5):
        unsigned = ops.And()(unsigned, ops.full_like(unsigned, pool.choice([15, 127]) * 0x01010101))
    blocks = ops.Sum((2,))(ops.DotBytes()(unsigned, signed))
    return ops.Sum((1,))(ops.multiply(blocks, pool.like(blocks.shape, dtypes.int32)))


def unary(pool):
    op = pool.choice(pool.choice([UNARY, SMOOTH]))
    return op()(pool.pick(op.kinds))


def activation(pool, x=None):
    x = x or pool.pick("f")
    clipped = ops.Rectify(pool.choice([None, 1.0]))(x)
    return pool.choice([clipped, clipped, ops.multiply(clipped, clipped), ops.Tanh()(x), x])


def choose(pool):
    x = pool.pick()
    y = pool.like(x.shape, x.dtype)
    condition = ops.less(x, y) if pool.chance(0.4) else pool.like(x.shape, dtypes.bool_)
    return ops.where(condition, *pool.shuffled([x, y]))


def convert(pool):
    x = pool.pick()
    if x.dtype != dtypes.bool_ and pool.chance(0.2):
        alike = [dtype for dtype in dtypes.ALL[1:] if dtype.itemsize == x.dtype.itemsize]
        return ops.Bitcast(pool.choice(alike))(x)
    return ops.cast(x, pool.choice(dtypes.ALL))


def move(pool):
    """To the back end that is given the whole graph, a device is only a label."""
    return ops.ToDevice("cpu")(pool.pick())


def reshape(pool):
    factors = []
    for size in (x := pool.pick()).shape:
        divisors = [d for d in range(2, size) if size % d == 0] if isinstance(size, int) else []
        part = pool.choice([1, *divisors])
        factors += [size] if part == 1 else [part, size // part]
    shape = []
    for factor in pool.shuffled(factors) if pool.chance(0.3) else factors:
        joins = shape and (pool.chance(0.4) or len(shape) > 3)
        shape[len(shape) - bool(joins) :] = [shape[-1] * factor if joins else factor]
    if pool.chance(0.2):
        shape.insert(pool.between(0, len(shape)), 1)
    return ops.reshape(x, shape)


def transpose(pool):
    x = pool.pick(rank=2)
    return ops.transpose(x, pool.shuffled(range(x.rank)))


def broadcast(pool):
    x = pool.pick()
    axis = pool.between(0, x.rank)
    return ops.broadcast(x, (*x.shape[:axis], pool.size(), *x.shape[axis:]), [axis])


def cut(pool):
    x = pool.pick(rank=1)
    axis = pool.between(0, x.rank - 1)
    size = x.shape[axis]
    if not isinstance(size, int):
        forms = [(size - 1, size, -1), (0, size // 2, 1), (1, size - 1, 1), (0, (size + 1) // 2, 2)]
        return ops.Slice(axis, *pool.choice(forms))(x)
    ends = [pool.choice([None, pool.between(-size, size), size // 2]) for _ in range(2)]
    kept = range(size)[slice(*ends, pool.choice([1, 1, 1, 2, 3, -1, -2]))]
    return ops.Slice(axis, max(kept.start, 0), len(kept), kept.step)(x)


def pad(pool):
    x = pool.pick(rank=1)
    axis, before, step = pool.between(0, x.rank - 1), pool.between(0, 3), pool.choice([1, 1, 1, 2])
    return ops.Pad(axis, before, before + x.shape[axis] * step + pool.between(0, 9), step)(x)


def concat(pool):
    x = pool.pick(rank=1)
    axis, pieces = pool.between(0, x.rank - 1), [x]
    for _ in range(pool.choice([0, 1, 1, 1, 1, 2, 3, 12])):
        size = x.shape[axis] if pool.chance(0.5) else pool.size()
        pieces.append(pool.like((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype))
    return ops.Concat(axis)(*pool.shuffled(pieces))


def slide(pool):
    """Windows, by themselves or as a convolution, a pooling or their transpose would use them."""
    x = pool.pick("iuf", rank=1)
    axes = pool.subset(range(x.rank))[:2]
    settings = (
        tuple(pool.choice(options) for _ in axes) for options in ([1, 2, 3], [1, 1, 2], [1, 2])
    )
    op = ops.Windows(tuple(axes), *settings)
    if pool.chance(0.3):  # side by side, as in pooling
        op = ops.Windows(op.axes, op.sizes, op.sizes, (1,) * len(axes))
    windows = op(x)
    pool.fit(windows.shape)
    labels = list(range(windows.rank))
    if pool.chance(0.4):
        return ops.Fold(op, x.shape)(pool.like(windows.shape, x.dtype))
    if pool.chance(0.5):
        weights = pool.like((pool.size(), *op.sizes), x.dtype)
        return ops.contract(
            windows, labels, weights, [-1, *labels[x.rank :]], [-1, *labels[: x.rank]]
        )
    return pool.choice([windows, ops.Max(tuple(labels[x.rank :]))(windows)])


def reduce(pool):
    x = pool.pick(rank=1)
    axes = pool.subset(range(x.rank)) or (pool.between(0, x.rank - 1),)
    return pool.choice([ops.Sum] * 4 + [ops.Max, ops.Min, ops.Prod])(axes)(x)


def normalise(pool):
    """A reduction that is broadcast back over its own input, as in softmax."""
    x = pool.pick("iuf", rank=1)
    axes = (pool.between(0, x.rank - 1),)
    return ops.subtract(x, ops.broadcast(pool.choice([ops.Sum, ops.Max])(axes)(x), x.shape, axes))


def contract(pool):
    x = pool.pick("iuf")
    sizes, left = dict(enumerate(x.shape)), list(range(x.rank))
    right = list(pool.subset(left))
    summed = [label for label in right if pool.chance(0.7)]
    for label in range(x.rank, x.rank + pool.choice([0, 1, 1, 1, 2])):
        sizes[label] = pool.size()
        right.append(label)
    right, out = pool.shuffled(right), [label for label in sizes if label not in summed]
    y = pool.like([sizes[label] for label in right], x.dtype)
    return ops.contract(x, left, y, right, pool.shuffled(out) if pool.chance(0.3) else out)


def narrow_product(pool):
    """Of numbers that are widened first, which dot instructions can take."""
    integers = [dtypes.int8, dtypes.int8, dtypes.uint8, dtypes.int16]
    wide, kinds = pool.choice([(dtypes.int32, integers), (dtypes.float32, [dtypes.bfloat16])])
    sizes = [pool.rows, pool.size(), pool.size(), pool.choice([2, 3])]
    extra = [3] * pool.chance(0.3)
    left, right = (pool.shuffled([side, 1, *extra]) for side in (0, 2))
    x, y = (pool.like([sizes[n] for n in side], pool.choice(kinds)) for side in (left, right))
    out = pool.choice([[0, 2], [2, 0], [*extra, 0, 2]])
    return ops.contract(ops.cast(x, wide), left, ops.cast(y, wide), right, out)


def _indexed(pool, table):
    shared, masked = pool.between(0, table.rank - 1), pool.chance(0.4)
    picks = pool.choice([(), (pool.size(),), (pool.rows,), (pool.rows, pool.between(1, 4))])
    return shared, masked, pool.ids(table.shape[:shared] + picks, table.shape[shared], masked)


def gather(pool):
    table = pool.pick(rank=1)
    shared, masked, ids = _indexed(pool, table)
    return ops.Gather(shared, masked)(table, ids)


def scatter(pool):
    op = pool.choice(
        [*[ops.ScatterAdd, ops.ScatterSet] * 2, ops.ScatterAdd, ops.ScatterMax, ops.ScatterMin]
    )
    table = pool.pick("iuf" if op is ops.ScatterAdd else "biuf", rank=1)

    def into(start):
        shared, masked, ids = _indexed(pool, table)
        rows = pool.like(ids.shape + table.shape[shared + 1 :], table.dtype)
        return op(shared, masked)(start, ids, rows)

    if op is ops.ScatterAdd and pool.chance(0.3):
        return ops.add(into(ops.full_like(table, 0)), into(ops.full_like(table, 0)))
    return into(table)


def _with_bias(pool, x):
    bias = ops.broadcast_to(pool.parameter(x.shape[-1:], x.dtype), x.shape)
    return ops.add(*pool.shuffled([x, bias])) if pool.chance(0.8) else x


def sparse_layer(pool):
    """One table, used for one sparse input or for two."""
    features, slots = pool.choice([pool.static_size(), 768]), pool.choice([1, 2, 5, 32])
    table = pool.parameter((features, pool.size()), pool.dtype("f"))
    if pool.chance(0.2):
        table = ops.add(table, pool.like(table.shape, table.dtype))
    if pool.concrete([pool.rows * slots * table.shape[1]])[0] > 8 * pool.most_elements:
        raise TooLargeError
    sides, valued = [], pool.chance(0.25)
    stored = ops.cast(table, dtypes.bfloat16) if pool.chance(0.2) else table
    for _ in range(pool.between(1, 2)):
        ids = pool.ids((pool.rows, slots), features, masked=True)
        rows = ops.cast(ops.Gather(masked=True)(stored, ids), table.dtype)
        if valued:
            values = ops.broadcast(pool.parameter(ids.shape, rows.dtype), rows.shape, [2])
            rows = ops.multiply(rows, values)
        sides.append(activation(pool, _with_bias(pool, ops.Sum((1,))(rows))))
    return ops.Concat(1)(*sides)


def _affine(pool, width):
    x = pool.pick("f", rank=2)
    x = ops.reshape(x, (x.shape[0], product(x.shape[1:])))
    weights = pool.parameter((x.shape[1], width), x.dtype)
    return _with_bias(pool, ops.contract(x, [0, 1], weights, [1, 2], [0, 2]))


def dense_layer(pool):
    return activation(pool, _affine(pool, pool.size()))


def bucketed_layer(pool):
    buckets, width = pool.choice([1, 2, 3, 8]), pool.choice([1, 4, 16, pool.static_size()])
    x = _affine(pool, buckets * width) if pool.chance(0.8) else pool.pick("f", rank=2)
    if x.shape[1:] != (buckets * width,):
        buckets, width = x.shape[1], product(x.shape[2:])
    if pool.chance(0.3):
        x = activation(pool, x)
    ids = pool.ids(x.shape[:1], buckets, masked=False)
    return ops.Gather(shared=1)(ops.reshape(x, (x.shape[0], buckets, width)), ids)


def mixing_layers(pool):
    """Each row looks at all rows, as in attention, so a square matrix comes and goes."""
    x = pool.pick("f", rank=2)
    x = ops.reshape(x, (x.shape[0], product(x.shape[1:])))
    pool.fit((x.shape[0], x.shape[0]))
    for _ in range(pool.between(1, 2)):
        square = ops.contract(x, [0, 1], pool.like(x.shape, x.dtype), [2, 1], [0, 2])
        square = activation(pool, square)
        if pool.chance(0.5):
            axes = pool.choice([(1,), (0,), (0, 1)])
            square = ops.subtract(square, ops.broadcast(ops.Sum(axes)(square), square.shape, axes))
        x = ops.contract(square, pool.choice([[0, 2], [0, 2], [2, 0]]), x, [2, 1], [0, 1])
    return x


def limits(pool):
    """Choices between a value and the one bound that it is compared with."""
    x = pool.pick("if")
    bound = (
        pool.like(x.shape, x.dtype) if pool.chance(0.3) else ops.full_like(x, pool.between(0, 1))
    )
    for _ in range(pool.between(2, 3)):
        pair = pool.shuffled([x, bound])
        chosen = ops.where(ops.less(*pair), *pool.shuffled(pair))
        x = pool.choice([chosen, chosen, chosen, ops.Maximum()(*pair), ops.Minimum()(*pair)])
    return x


def pairwise(pool):
    x = pool.pick("iuf", rank=1)
    axis, half = x.rank - 1, x.shape[-1] // 2
    return ops.multiply(ops.Slice(axis, 0, half)(x), ops.Slice(axis, half, half)(x))


def idiom(pool):
    a = pool.pick("if")
    b, one = pool.like(a.shape, a.dtype), ops.full_like(a, 1)
    below, above = (ops.cast(ops.less(*pair), a.dtype) for pair in ((a, b), (b, a)))
    exponent = pool.choice([0, 1, 2, 3, -1] + [0.5, 2.5] * dtypes.is_float(a.dtype))
    return pool.choice(
        [
            ops.add(a, ops.multiply(ops.full_like(a, -1), b)),
            ops.subtract(a, ops.negative(b)),
            ops.subtract(one, ops.add(below, above)),
            ops.subtract(one, ops.add(below, below)),
            ops.Power()(ops.Abs()(ops.subtract(a, b)), ops.full_like(a, exponent)),
            ops.Power()(a, ops.full_like(a, exponent)),
        ]
    )


LAYERS = [sparse_layer, dense_layer, dense_layer, bucketed_layer, activation, pairwise]
LAYERS += [mixing_layers, narrow_product]
PRIMITIVES = [
    *(arithmetic, arithmetic, binary, binary, binary, unary, unary, choose, convert, convert),
    *(reshape, reshape, transpose, broadcast, cut, cut, pad, concat, reduce, reduce, normalise),
    *(contract, contract, gather, gather, scatter, idiom, limits, move, slide, block_dots),
]


def generate(seed, large=None):
    """The case for `seed`. One in twelve is large enough to be tiled and shared among threads.

    One in five may have loops, branches, running totals and sorts, and one in twenty more has
    callbacks too.
    """
    pool = Pool(seed, seed % 12 == 11 if large is None else large)
    moves = PRIMITIVES + LAYERS * (pool.choice([1, 4, 20]) if pool.large else 1)
    if seed % 5 == 2:
        moves += CONTROL * (len(moves) // len(CONTROL) // 2)
    if seed % 20 == 13:
        moves += (CONTROL + [callback] * 8) * (len(moves) // len(CONTROL) // 2)
    pool.moves = moves
    made, wanted = [], pool.choice([1, 2, 3, 3, 4, 5, 6, 8, 12])
    for _ in range(4 * wanted):
        with contextlib.suppress(TooLargeError, ShapeError):  # such as the maximum of nothing
            node = pool.choice(moves)(pool)
            pool.fit(node.shape)
            pool.nodes.append(node)
            made.append(node)
        if len(made) == wanted:
            break
    made = made or [pool.parameter((), dtypes.float32)]
    outputs = [made[-1], *(node for node in made if pool.chance(0.12))]
    updated = {}
    if dtypes.is_float(outputs[0].dtype) and pool.chance(0.6 if pool.large else 0.3):
        with contextlib.suppress(TraceError):  # a while has no reverse mode
            outputs, updated = _training_step(pool, outputs)
    return pool.case(outputs, updated)


def _training_step(pool, outputs):
    """Add gradients to the outputs, or the weights after a step along them."""
    selected, _ = before_gradient(outputs)
    # The reference stores each sample's gathered weights, so those must not be too many.
    if pool.chance(0.8) and max(pool.concrete(x.type.size for x in ordered(selected))) < 3e6:
        outputs = selected
    used = set(ordered(outputs[:1]))
    weights = [x for x in pool.values if x in used and dtypes.is_float(x.dtype)]
    weights = [x for x in weights if pool.chance(0.8)]
    result = outputs[0]
    gradients = vjp([result], [pool.like(result.shape, result.dtype)], weights)
    if pool.chance(0.5):
        outputs[0] = ops.Sum(tuple(range(result.rank)))(result)
    if pool.chance(0.5):
        return outputs + gradients, {}
    updated = {
        ops.subtract(x, ops.multiply(gradient, ops.full_like(x, 0.5))): x
        for x, gradient in zip(weights, gradients, strict=True)
    }
    return [*outputs, *updated], updated
