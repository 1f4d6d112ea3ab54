"""Random inputs for the fast-math rewrites. Small whole numbers keep every result exact."""

import random

import numpy as np
from ways import way  # noqa: F401

import tensorweld as tw
from tensorweld._backends.reference import evaluate
from tensorweld._rewrite.optimise import optimise


def rules_that_keep(*tensors):
    roots = [x._node for x in tensors]
    rewritten, rules = optimise(roots, fast_math=True)
    for found, expected in zip(evaluate(rewritten, {}, {}), evaluate(roots, {}, {}), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
    return rules


def test_random_nests_of_sums():
    fired = 0
    for seed in range(300):
        draw, rng = random.Random(seed), np.random.default_rng(seed)
        pool = [tw.asarray(rng.integers(-9, 9, 4).astype(float)) for _ in range(3)]
        for _ in range(draw.randint(1, 12)):
            a, b, c = draw.choice(pool[-3:]), draw.choice(pool), draw.choice([0, 1, -1, 2, 0.5, 3])
            forms = [a + b, a - b, -a, a * c, c * a + b, a / 4, c - a, tw.abs(a), a[::-1]]
            pool.append(draw.choice(forms))
        fired += "linear_combination" in rules_that_keep(pool[-1], draw.choice(pool))
    assert fired > 100


def test_random_products_with_one_hot_tensors():
    fired = 0
    for seed in range(400):
        draw, rng = random.Random(seed), np.random.default_rng(seed)
        shape = [draw.choice([1, 2, 3, 3]) for _ in range(draw.randint(1, 4))]
        axis, dtype = draw.randrange(len(shape)), draw.choice([np.int8, np.int64, np.float32])

        def array(dtype, without=None, shape=shape, draw=draw, rng=rng):
            sizes = [1 if a == without or draw.random() < 0.3 else n for a, n in enumerate(shape)]
            return tw.asarray(rng.integers(-1, 5, sizes).astype(dtype))

        along = [n if a == axis else 1 for a, n in enumerate(shape)]
        counter = tw.reshape(tw.arange(shape[axis], dtype=dtype), along)
        hot = counter == array(dtype, axis if draw.random() < 0.9 else None)
        table = array(np.float64)
        if draw.random() < 0.3:
            order = draw.sample(range(len(shape)), len(shape))
            hot, table = tw.permute_dims(hot, order), tw.permute_dims(table, order)
        axes = tuple(a for a in range(len(shape)) if draw.random() < 0.6)
        forms = [tw.sum(hot * table, axis=axes), tw.sum(tw.where(hot, table, 0), axis=axes)]
        forms.append(tw.vecdot(*tw.broadcast_arrays(table, tw.astype(hot, tw.float64))))
        fired += "one_hot_to_gather" in rules_that_keep(draw.choice(forms))
    assert fired > 80
