"""Moves that make loops, branches and checkpoints of other moves; totals; sorts; callbacks."""

import contextlib

import numpy as np

from fuzz.graphs import TooLargeError
from tensorweld import _ops as ops
from tensorweld._control.callbacks import Callback
from tensorweld._control.drafts import BranchDraft, Carry, LoopDraft, inner
from tensorweld._core import dtypes
from tensorweld._core.errors import ShapeError
from tensorweld._core.index import known
from tensorweld._graph.body import results_of
from tensorweld._graph.node import Type

DEEPEST = 2


@contextlib.contextmanager
def inside(pool, parameters):
    """Grow a body from `parameters`. It may also compute anything again that stands outside."""
    outer, pool.nodes = pool.nodes, [*pool.subset(pool.nodes), *pool.shuffled(parameters)]
    pool.depth += 1
    try:
        for _ in range(pool.choice([0, 1, 2, 3, 5])):
            with contextlib.suppress(TooLargeError, ShapeError):
                node = pool.choice(pool.moves)(pool)
                pool.fit(node.shape)
                pool.nodes.append(node)
        yield
    finally:
        pool.nodes, pool.depth = outer, pool.depth - 1


def like(pool, x):
    """Something of the type of the parameter `x`: itself, changed in some rows, or another."""
    draw = pool.random.random()
    if draw < 0.1:
        return x
    if draw < 0.3 and x.rank and known(x.shape[0], pool.sizes):
        ids = pool.ids((2,), x.shape[0], False)
        return ops.ScatterSet()(x, ids, pool.like((2, *x.shape[1:]), x.dtype))
    if draw < 0.4 and x.rank and x.dtype != dtypes.bool_:
        return ops.add(x, ops.Slice(0, x.shape[0] - 1, x.shape[0], -1)(x))
    if draw < 0.6 and x.rank == 2 and x.dtype != dtypes.bool_:
        size = pool.static_size()
        left, right = (pool.like((size, n), x.dtype) for n in x.shape)
        return ops.add(x, ops.contract(left, (0, 1), right, (0, 2), (1, 2)))
    alike = [y for y in pool.nodes if y.shape == x.shape]
    other = ops.cast(pool.choice(alike[-2:]), x.dtype)
    return ops.add(x, other) if x.dtype != dtypes.bool_ and pool.chance(0.4) else other


def operands(pool):
    return [pool.pick(), *(pool.choice(pool.nodes) for _ in range(pool.between(0, 2)))]


def chosen(pool, results):
    pool.nodes += results
    return pool.choice(results)


def scan(pool):
    if pool.depth == DEEPEST:
        raise TooLargeError
    length = pool.choice([0, 1, 2, 3, 4, *([] if pool.large else [pool.size()])])
    loop, firsts = LoopDraft({}, length, pool.chance(0.3)), operands(pool)
    carried = [inner(x.type) for x in firsts]
    rows = [loop.sequence(pool.like((length, *x.shape), x.dtype)) for x in pool.subset(firsts)]
    constants = [loop.constant(x) for x in pool.subset(pool.nodes)]
    with inside(pool, [*carried, *rows, *constants]):
        loop.carries = [Carry(x, y, like(pool, x)) for x, y in zip(carried, firsts, strict=True)]
        loop.rows = list(pool.subset(pool.nodes[-3:]))
    for row in loop.rows:
        pool.fit((length, *row.shape))
    return chosen(pool, loop.close())


def while_loop(pool):
    if pool.depth == DEEPEST:
        raise TooLargeError
    firsts, count = operands(pool), inner(Type(dtypes.int32, ()))
    carried, one = [inner(x.type) for x in firsts], ops.full_like(count, 1)
    with inside(pool, carried):
        own = [Carry(x, y, like(pool, x)) for x, y in zip(carried, firsts, strict=True)]
    steps = ops.Remainder()(pool.parameter((), dtypes.int32), ops.full_like(count, 4))
    going = Carry(inner(Type(dtypes.bool_, ())), ops.less_equal(one, steps), ops.less(one, count))
    carries = [going, Carry(count, steps, ops.subtract(count, one)), *own]
    return chosen(pool, LoopDraft({}, None, carries=carries).close()[2:])


def branch(pool):
    if pool.depth == DEEPEST:
        raise TooLargeError
    count, draft = pool.between(1, 3), BranchDraft({}, [])
    given = [draft.constant(x) for x in operands(pool)]
    for _ in range(count):
        with inside(pool, given):
            draft.branches.append([like(pool, x) for x in given])
    if count > 1:  # or else it is a checkpoint
        number = pool.like((), dtypes.int32)
        draft.selector = ops.Remainder()(number, ops.full_like(number, count))
    return chosen(pool, draft.close())


def running(pool):
    x = pool.pick("iuf", rank=1)
    x = ops.cast(x, dtypes.float32) if dtypes.is_half(x.dtype) else x
    axis = pool.between(0, x.rank - 1)
    if pool.chance(0.25):
        return ops.Recurrence(axis)(pool.like(x.shape, x.dtype), x)
    return pool.choice([ops.RunningSum, ops.RunningSum, ops.RunningProduct])(axis)(x)


def ordering(pool):
    x, flag = pool.pick(rank=1), pool.chance(0.5)
    x = ops.move_axis(x, pool.between(0, x.rank - 1), x.rank - 1)
    if pool.chance(0.2):
        queries = pool.like((*x.shape[:-1], pool.size()), x.dtype)
        return ops.Search(flag)(ops.Sort(False)(x), queries)
    count = pool.choice([x.shape[-1], x.shape[-1] // 3])
    return pool.choice([ops.Sort(flag), ops.Order(flag, count)])(x)


def flipped(arrays):
    """It only moves elements, so it moves their slack too."""
    return [np.asarray(np.flip(x)) for x in arrays]


def callback(pool):
    given = operands(pool)
    types, titles = tuple(x.type for x in given), ("result",) * len(given)
    op = Callback((), flipped, "flipped", types, types, titles, "sequential")
    return chosen(pool, results_of(op, given))


CONTROL = [scan, scan, scan, while_loop, branch, branch, running, ordering]
