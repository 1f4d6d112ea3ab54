"""Every program under every transform gives what JAX gives."""

from functools import partial

import numpy as np
import pytest
from control.programs import OURS, PROGRAMS, REVERSIBLE, arguments, custom_rules, jax_library

import tensorweld as tw

jax = pytest.importorskip("jax")


def loss(m, program):
    def total(*args):
        leaves = m.top.tree.leaves(program(m, *args))
        return sum(m.xp.sum(m.xp.sin(x * (n + 1))) for n, x in enumerate(leaves))

    return total


def value(m, program, *args):
    return program(m, *args)


def forwards(m, program, *args):
    return m.top.jvp(partial(program, m), args, tuple(x * x for x in args))


def gradient(m, program, *args):
    return m.top.value_and_grad(loss(m, program), (0, 1, 2))(*args)


def second_gradient(m, program, h, w, xs):
    inner = m.top.grad(loss(m, program), 1)
    return m.top.grad(lambda h, w: m.xp.sum(inner(h, w, xs) * w), (0, 1))(h, w)


def hessian(m, program, *args):
    return m.top.hessian(loss(m, program))(*args)


def mapped(m, program, h, w, xs):
    by_rows = m.top.vmap(partial(program, m), (0, None, None))(xs, w, xs)
    return by_rows, m.top.vmap(partial(program, m), (None, None, 1))(
        h, w, m.xp.stack([xs, -xs], axis=1)
    )


def gradient_of_mapped(m, program, h, w, xs):
    def total(hs, w):
        return m.xp.sum(m.top.vmap(loss(m, program), (0, None, None))(hs, w, xs))

    return m.top.grad(total, (0, 1))(xs, w)


def mapped_gradient(m, program, h, w, xs):
    return m.top.vmap(m.top.grad(loss(m, program), (0, 1)), (0, None, None))(xs, w, xs)


FORWARDS = [value, forwards, mapped]
BACKWARDS = [gradient, second_gradient, hessian, gradient_of_mapped, mapped_gradient]
CASES = [(x, y) for x in PROGRAMS for y in FORWARDS + BACKWARDS * (x in REVERSIBLE)]


@pytest.mark.parametrize(("program", "transform"), CASES, ids=lambda x: x.__name__)
@pytest.mark.thorough(every=11, but="counted_by_data-mapped")
def test_transformed_programs_match(program, transform):
    args = arguments()
    # JAX's compiled scan loses a custom rule after one derivative. Its Python loop does not.
    with jax.disable_jit(program is custom_rules):
        whole = jax.jit(partial(transform, jax_library(), program))
        expected = jax.tree.leaves(whole(*map(jax.numpy.asarray, args)))
    assert all(np.isfinite(x).all() for x in expected)
    for device in ("reference", "cpu"):
        found = tw.jit(lambda *x: transform(OURS, program, *x), device=device)(*args)
        for ours, theirs in zip(tw.tree.leaves(found), expected, strict=True):
            np.testing.assert_allclose(
                ours, theirs, rtol=2e-3, atol=2e-5 * max(abs(theirs).max(), 1)
            )
