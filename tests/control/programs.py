"""Programs with loops and branches, each written once for any library that has JAX's names."""

from types import SimpleNamespace

import numpy as np

import tensorweld as tw

OURS = SimpleNamespace(xp=tw, lax=tw, top=tw)


def jax_library():
    import jax

    return SimpleNamespace(xp=jax.numpy, lax=jax.lax, top=jax)


def arguments(seed=0, dtype=np.float32):
    """Every program takes a vector, a matrix and a sequence of rows."""
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype(dtype) / 2 for shape in [(3,), (3, 3), (5, 3)]]


def recurrent(m, h, w, xs):
    def step(h, x):
        h = m.xp.tanh(h @ w + x @ w.T)
        return h, h * x

    return m.lax.scan(step, h, xs)


def backwards_on_trees(m, h, w, xs):
    def step(carry, x):
        a = m.xp.sin(carry["a"] * x["x"]) + carry["b"][1]
        return {"b": (carry["b"][0] + 1, carry["a"]), "a": a}, (a @ w, None, x["n"] * 2)

    start = {"a": h, "b": (0, h * 2)}
    carry, ys = m.lax.scan(step, start, {"x": xs, "n": m.xp.arange(5)}, reverse=True)
    return carry["a"], carry["b"][1] * carry["b"][0], ys[0], ys[2] * h[0]


def delayed(m, h, w, xs):
    """A tangent takes three steps to reach the last carry."""
    zeros = m.xp.zeros_like(h)
    step = lambda c, _: ((c[0] * w[0], c[0], m.xp.exp(c[1]), c[2], c[4]), c[3] * c[4])  # noqa: E731
    carry, ys = m.lax.scan(step, (h, zeros, zeros, zeros, xs[0]), length=5)
    return *carry, ys


def nested(m, h, w, xs):
    def outer(h, x):
        inner = m.lax.fori_loop(1, 4, lambda i, v: m.xp.cos(v @ w) + x * xs[i], h)
        return inner, m.xp.sum(inner * h)

    return m.lax.scan(outer, h, xs)


def branching(m, h, w, xs):
    def step(h, x):
        h = m.lax.cond(x[0] * h[1] > 0, lambda v: m.xp.exp(-v * v) @ w, lambda v: v * x, h)
        return h, h

    return m.lax.scan(step, h, xs)


def switching(m, h, w, xs):
    def looped(v):
        return m.lax.scan(lambda c, x: (m.xp.sin(c + x), None), v, xs)[0], 1.0

    branches = [lambda v: (v * v, v[0]), looped, lambda v: (m.xp.tanh(w @ v), w[0, 0])]
    index = (xs[:, 0] * 6).astype(m.xp.int32)
    return m.lax.scan(lambda v, n: m.lax.switch(n, branches, v), h, index)


def light_branches(m, h, w, xs):
    """The branch that is not taken would give NaN, and so would its derivative."""
    return m.lax.cond(h[0] > 0, lambda x: m.xp.sqrt(x) * w[0, 0], lambda x: m.xp.log(-x), h[0])


def heavy_branches(m, h, w, xs):
    root = lambda sign: lambda: m.xp.sqrt(sign * h[0] + h * 0) @ w  # noqa: E731
    return m.lax.cond(h[0] > 0, root(1), root(-1))


def checkpointed(m, h, w, xs):
    layer = m.top.checkpoint(lambda v, x: m.xp.tanh(m.xp.sin(v @ w) * x))

    @m.top.checkpoint
    def stretch(v, x):
        return m.lax.scan(lambda c, y: (layer(c, y) + x, None), v, xs)[0], v

    last, all_of_them = m.lax.scan(stretch, layer(h, h), xs)
    return layer(last, h), all_of_them


def filling(m, h, w, xs):
    put = (lambda x, i, v: x.at[i].set(v)) if m is not OURS else _put

    def step(i, table):
        return put(table, i, m.xp.sin(table[i - 1] @ w) + h)

    return m.lax.fori_loop(1, 5, step, xs)


def _put(x, i, value):
    x[i] = value
    return x


def inner_gradient(m, h, w, xs):
    def step(w, x):
        return w - 0.1 * m.top.grad(lambda w: m.xp.sum(m.xp.sin(h @ w) * x))(w), w[0]

    return m.lax.scan(step, w, xs)


def custom_rules(m, h, w, xs):
    @m.top.custom_jvp
    def f(x):
        return m.xp.sin(x)

    f.defjvp(lambda x, t: (f(x[0]), 3 * m.xp.cos(x[0]) * t[0]))
    return m.lax.scan(lambda c, x: (f(c @ w) + x, f(x)), h, xs)


def summed_products(m, h, w, xs):
    def step(carry, x):
        h, total = carry
        return (m.xp.tanh(h + x), total + h[:, None] @ x[None, :]), h @ w

    return m.lax.scan(step, (h, w), xs)


def converging(m, h, w, xs):
    def step(state):
        count, v = state
        return count + 1, m.xp.tanh(v @ w) * 0.5

    count, v = m.lax.while_loop(lambda x: m.xp.sum(x[1] ** 2) > 1e-4, step, (0, h))
    return v * 100, xs[0] * count


def counted_by_data(m, h, w, xs):
    count = (m.xp.abs(h[0]) * 8).astype(m.xp.int32) % 5

    def step(i, v):
        return m.lax.while_loop(lambda u: m.xp.max(u) > 0.3, lambda u: u - 0.2, v @ w + xs[i])

    return m.lax.fori_loop(0, count, step, h)


REVERSIBLE = [
    *(recurrent, backwards_on_trees, delayed, nested, branching, switching, light_branches),
    *(heavy_branches, checkpointed, filling, inner_gradient, custom_rules, summed_products),
]
PROGRAMS = [*REVERSIBLE, converging, counted_by_data]
