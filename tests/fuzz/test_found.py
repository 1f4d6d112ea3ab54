"""Programs on which the fuzzer once found a fault, each at its smallest."""

import numpy as np
import pytest

from fuzz.graphs import SYMBOLS, Case, Pool
from fuzz.run import fault_in_case
from tensorweld import _ops as ops
from tensorweld._core.dtypes import float32, int32

N, M = SYMBOLS
n, m = N.index, M.index


class Program:
    def __init__(self):
        self.pool = Pool(0, large=False)
        self.pool.oddness, self.pool.whole = 0, False

    def sized(self, n=0, m=0):
        self.pool.sizes = {N: n, M: m}
        return self

    def input(self, *shape, dtype=float32):
        return self.pool.given(shape, self.pool.array(shape, np.dtype(dtype)))

    def check(self, *outputs, threads=1, donations=None):
        case = Case(self.pool.values, list(outputs), self.pool.sizes, donations or {}, threads)
        assert fault_in_case(case, "cpu", seed=1) is None


@pytest.fixture
def p():
    return Program().sized()


@pytest.mark.parametrize(("picks", "size"), [((4,), 0), ((n, 3), 5), ((n,), 0)])
@pytest.mark.parametrize("masked", [False, True])
def test_overwriting_the_only_row_many_times(p, picks, size, masked):
    p.sized(n=size)
    ids, rows = p.input(9, *picks, dtype=int32), p.input(9, *picks, 2)
    p.check(ops.ScatterSet(1, masked)(p.input(9, 1, 2), ids, rows))


@pytest.mark.parametrize("picks", [(), (1,)])
def test_overwriting_the_only_row_once_comes_after_filling_the_table(p, picks):
    x = p.input(40, 8)
    shared = ops.Sum((1,))(ops.Exp()(x))
    rows = ops.reshape(ops.multiply(shared, shared), (40, *picks))
    table = ops.reshape(ops.Sum((0,))(p.input(3000, 40)), (40, 1))
    result = ops.ScatterSet(1)(table, p.input(40, *picks, dtype=int32), rows)
    p.check(ops.Slice(0, 39, 40, -1)(result), shared, threads=2)


@pytest.mark.parametrize("rows", [1024, 517])
def test_packing_listed_rows_stops_at_the_end_of_a_short_tile(p, rows):
    p.sized(n=rows)
    a, b, c = (p.input(n, 256, dtype=np.float16) for _ in range(3))
    added = ops.multiply(ops.add(a, b), c)
    table = ops.full((256, 256), 0, added.dtype)
    p.check(ops.ScatterAdd(masked=True)(table, p.input(n, dtype=int32), added))


def test_an_input_that_a_size_of_one_leaves_empty_is_not_read(p):
    p.sized(n=1)
    padded = ops.Pad(0, 0, n)(p.input(n // 2, 48))
    p.check(ops.contract(p.input(33, 48), (0, 1), padded, (2, 1), (0, 2)))
