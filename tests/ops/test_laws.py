"""Laws that every primitive obeys."""

import importlib
import itertools
import pkgutil

import numpy as np
import pytest
from ops.examples import EXAMPLES, SIZES, Draw

from tensorweld import _ops as ops
from tensorweld._backends.reference import evaluate
from tensorweld._core import dtypes
from tensorweld._core.index import known
from tensorweld._graph.node import Op, Type
from tensorweld._runtime.executable import Executable, Options
from tensorweld._transforms.batch import batch
from tensorweld._transforms.differentiate import jvp, transpose


def over(examples):
    return pytest.mark.parametrize("example", list(examples), ids=str)


def value(node, given):
    return evaluate([node], given, SIZES)[0]


def subsets(items):
    return [c for count in range(1, len(items) + 1) for c in itertools.combinations(items, count)]


def tangent_of(example, chosen, generator):
    """The tangent node when only `chosen` operands vary, its seeds, and values for those."""
    seeds = {x: ops.parameter("tangent", x.type) for x in chosen}
    directions = {seeds[x]: Draw(x.shape).sample(generator) for x in chosen}
    return jvp([example.node], seeds)[0], seeds, directions


def test_every_primitive_has_an_example():
    for module in pkgutil.iter_modules(ops.__path__):
        importlib.import_module(f"{ops.__name__}.{module.name}")

    def family(cls):
        return {cls}.union(*map(family, cls.__subclasses__()))

    ours = [cls for cls in family(Op) if cls.__module__.startswith(ops.__name__)]
    concrete = {cls.__name__ for cls in ours if "name" in vars(cls)}
    assert len(concrete) > 60
    assert concrete <= {type(example.node.op).__name__ for example in EXAMPLES}


@over(EXAMPLES)
def test_inferred_type_is_the_evaluated_type(example):
    result = value(example.node, example.values(example.generator()))
    assert (result.dtype, result.shape) == (example.node.dtype, example.node.type.sized(SIZES))


@over(e for e in EXAMPLES if e.differentiable)
def test_jvp_matches_central_differences(example):
    generator = example.generator()
    given = example.values(generator)
    step, tolerance = (1e-6, 1e-6) if example.node.dtype == dtypes.float64 else (1e-2, 1e-4)
    for chosen in subsets(example.floats):
        tangent, seeds, directions = tangent_of(example, chosen, generator)
        if example.flat:
            assert tangent is None
            continue
        above, below = (
            value(example.node, given | {x: given[x] + h * directions[seeds[x]] for x in chosen})
            for h in (step, -step)
        )
        found = value(tangent or ops.full_like(example.node, 0), given | directions)
        assert (found.dtype, found.shape) == (above.dtype, above.shape)
        np.testing.assert_allclose(found, (above - below) / (2 * step), tolerance, tolerance)


@over(e for e in EXAMPLES if e.differentiable)
def test_transpose_keeps_inner_products(example):
    generator = example.generator()
    given = example.values(generator)
    for chosen in subsets(example.floats):
        tangent, seeds, directions = tangent_of(example, chosen, generator)
        weights = Draw(example.node.shape, dtype=example.node.dtype).sample(generator)
        placed = ops.parameter("cotangent", example.node.type)
        given[placed] = weights
        shares = transpose([tangent], [placed], list(seeds.values()))
        assert [share.type for share in shares] == [x.type for x in chosen]
        forwards = np.sum(weights * value(tangent, given | directions)) if tangent else 0
        pairs = zip(shares, directions.values(), strict=True)
        backwards = sum(np.sum(value(share, given) * direction) for share, direction in pairs)
        np.testing.assert_allclose(forwards, backwards, 50 * np.finfo(weights.dtype).eps, 1e-14)


@over(e for e in EXAMPLES if e.parameters)
def test_batch_rule_matches_a_loop(example):
    generator = example.generator()
    rounds = [example.values(generator) for _ in range(7)]
    for chosen in subsets(example.parameters):
        stacks = {x: ops.parameter("stack", Type(x.dtype, (7, *x.shape))) for x in chosen}
        stacked = {stacks[x]: np.stack([r[x] for r in rounds]) for x in chosen}
        found = value(batch([example.node], stacks, 7)[0], rounds[0] | stacked)
        looped = [value(example.node, rounds[0] | {x: r[x] for x in chosen}) for r in rounds]
        assert_close(found, np.stack(looped))


@over(e for e in EXAMPLES if e.node.op.decompose(e.node))
def test_decomposition_keeps_the_value(example):
    given = example.values(example.generator())
    simpler = example.node.op.decompose(example.node)
    assert value(simpler, given).tobytes() == value(example.node, given).tobytes()


@over(e for e in EXAMPLES if isinstance(e.node.op, ops.View | ops.Piecewise))
def test_index_expressions_name_the_evaluated_element(example):
    op, given = example.node.op, example.values(example.generator())
    types, arrays = [x.type for x in example.parameters], list(given.values())
    expected = value(example.node, given)
    found = np.zeros_like(expected)
    for index in np.ndindex(expected.shape):
        if isinstance(op, ops.View):
            pieces = [ops.Piece((), 0, op.source(index, types[0]))]
        else:
            pieces = op.pieces(index, *types)
        for margins, operand, source in pieces:
            if all(known(margin, SIZES) >= 0 for margin in margins):
                found[index] = arrays[operand][tuple(known(i, SIZES) for i in source)]
                break
    np.testing.assert_array_equal(found, expected)


@over(EXAMPLES)
def test_cpu_matches_reference(example):
    given = example.values(example.generator())
    executable = Executable(example.parameters, [example.node], Options("cpu"))
    assert_close(executable(list(given.values()), SIZES)[0], value(example.node, given))


def assert_close(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if expected.dtype == dtypes.float64:
        np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-14)
    else:
        assert found.tobytes() == expected.tobytes()
