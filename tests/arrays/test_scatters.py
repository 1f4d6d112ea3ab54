"""Scatters by maximum and minimum, and scatters that stay in a donated table."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensorweld as tw

RANDOM = np.random.default_rng(0)
EXTREMES = [(tw.scatter_max, np.maximum, "amax"), (tw.scatter_min, np.minimum, "amin")]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8, np.uint64, bool])
@pytest.mark.parametrize(("scatter", "function", "_"), EXTREMES)
@pytest.mark.thorough(but="max.*(float32|uint64)|min.*(float16|bool)")
def test_the_extreme_stays(scatter, function, _, dtype):
    table, rows = (RANDOM.integers(0, 90, (n, 19)).astype(dtype) for n in (700, 3000))
    if np.dtype(dtype).kind == "f":
        rows[5, 3] = table[7, 2] = np.nan
    ids, expected = RANDOM.integers(-700, 700, 3000), table.copy()
    with np.errstate(invalid="ignore"):
        function.at(expected, ids, rows)
    assert_array_equal(scatter(table, ids, rows), expected)
    assert_array_equal(tw.jit(lambda *x: scatter(*x, axis=1))(table.T, ids, rows.T), expected.T)
    with pytest.raises(tw.IndexRangeError, match=f"{scatter.__name__}: index 700"):
        np.asarray(scatter(table, ids * 0 + 700, rows))


@pytest.mark.parametrize(("scatter", "_", "name"), EXTREMES)
def test_ties_share_the_gradient_as_in_torch(scatter, _, name):
    torch = pytest.importorskip("torch", reason="torch is the oracle")
    table, rows, factors = (RANDOM.integers(0, 3, (n, 4)).astype(np.float32) for n in (6, 20, 6))
    ids = RANDOM.integers(0, 5, 20)
    theirs = [torch.tensor(x, requires_grad=True) for x in (table, rows)]
    result = theirs[0].scatter_reduce(0, torch.tensor(ids)[:, None].expand(20, 4), theirs[1], name)
    (result * torch.tensor(factors)).sum().backward()
    found = tw.grad(lambda x, y: (scatter(x, ids, y) * factors).sum(), argnums=(0, 1))(table, rows)
    for ours, expected in zip(found, theirs, strict=True):
        assert_allclose(ours, expected.grad, rtol=1e-6)


CHANGES = {
    "scaled": lambda rows: -0.1 * rows,
    "itself": lambda rows: rows,
    "curved": lambda rows: tw.tanh(rows) * rows,
    "centred": lambda rows: rows - rows.mean(0),
    "reversed": lambda rows: rows[::-1],
    "summed": lambda rows: rows.sum(1, keepdims=True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_donated_table_gets_a_function_of_its_own_rows_in_place(change):
    def step(table, ids):
        return tw.scatter_add(table, ids, CHANGES[change](table[ids]))

    table, ids = RANDOM.standard_normal((50_000, 8), np.float32), RANDOM.integers(0, 40, 64)
    compiled, expected = tw.jit(step, donate_argnums=0), table.copy()
    plan = compiled.plan(table, ids)
    assert plan.scratch_bytes + plan.workspace_bytes < table.nbytes / 20
    np.add.at(expected, ids, np.asarray(CHANGES[change](tw.asarray(table[ids]))))
    assert_allclose(compiled(tw.asarray(table), ids), expected, atol=1e-5)
