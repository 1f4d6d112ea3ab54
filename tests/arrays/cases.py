"""Programs that each stand for a kind of fault that other tensor compilers have had.

`case(xp)` gives its reference with NumPy as `xp`; those that take `grad` follow JAX's conventions.
An `rtol` of 0 asks for the same bits. A `heavy` case needs more than 2 GB.
"""

import inspect

import numpy as np

CASES = {}
nan, inf = float("nan"), float("inf")


def case(fn=None, *, rtol=0, raises=None, heavy=False):
    def register(f):
        f.rtol, f.raises, f.heavy = rtol, raises, heavy
        f.grad = "grad" in inspect.signature(f).parameters
        CASES[f.__name__] = f
        return f

    return register(fn) if fn else register


def A(xp, values, dtype="float32"):
    return xp.asarray(np.array(values, dtype=dtype))


def R(xp, *shape, start=1):
    """Consecutive whole numbers as float32, so that small sums are exact in any order."""
    return A(xp, np.arange(start, start + int(np.prod(shape))).reshape(shape))


def pad(xp, x, axis, before, after):
    def zeros(n):
        return xp.zeros((*x.shape[:axis], n, *x.shape[axis + 1 :]), dtype=x.dtype)

    return xp.concat([zeros(before), x, zeros(after)], axis=axis)


def one_hot(xp, idx, n):
    return xp.astype(idx[:, None] == xp.arange(n, dtype=idx.dtype)[None, :], xp.float32)


def softmax(xp, x, axis):
    e = xp.exp(x - xp.max(x, axis=axis, keepdims=True))
    return e / xp.sum(e, axis=axis, keepdims=True)


# ---- identities of the real numbers that floats do not obey
@case
def times_zero(xp):
    """algebra: x*0, x-x and x/x folded to constants."""
    x = A(xp, [nan, inf, -2, 0])
    return x * 0, x - x, x / x


@case
def inverse_pairs(xp):
    """algebra: log(exp(x)) and sqrt(x*x) folded across an overflow."""
    y = A(xp, [1e30, 1e-30])
    return xp.log(xp.exp(A(xp, [90, -200]))), xp.sqrt(y * y)


@case
def atan2_of_folded_zero(xp):
    """algebra: atan2(0, 0) becomes NaN once its operand folds to a constant."""
    x = A(xp, [0, 1, 2], "int32")
    z = xp.astype(xp.logical_xor(x != 0, x != 0), xp.float32)
    return (xp.atan2(z, z),)


@case
def scale_distributed(xp):
    """algebra: (a-b)*s distributed into s*a-s*b."""
    return ((A(xp, [1e10]) - A(xp, [1e10])) * 1e30,)


@case
def linear_combination_flattened(xp):
    """algebra: nested sums flattened, reordered, duplicates merged."""
    a, b, c, i = A(xp, [1e8]), A(xp, [-1e8]), A(xp, [1]), A(xp, [inf, 3e38, 3])
    return (a + c) - a, (a + b) + c, a + (b + c), i * 2 - i, i + i


# ---- NaN, infinity, signed zero, subnormals
@case
def equal_and_lookalikes(xp):
    """special values: Equal computes a<b, and replaces expressions that are not ==."""
    a, b = A(xp, [1, 2, 3, nan, inf, 1e-7]), A(xp, [2, 2, 2, 2, inf, 0])
    lt, gt = xp.astype(a < b, xp.float32), xp.astype(b < a, xp.float32)
    return a == b, 1 - (lt + gt), (lt + gt) - 1, 1 - (lt + lt)


@case
def one_hot_times_nonfinite(xp):
    """special values: one-hot*table and gather differ on inf and NaN."""
    w, i = A(xp, [[1, 2], [inf, nan]]), A(xp, [0], "int64")
    return xp.sum(one_hot(xp, i, 2)[:, :, None] * w[None, :, :], axis=1), xp.take(w, i, axis=0)


@case
def add_zero_sign(xp):
    """special values: x+0 dropped although -0.0+0.0 is +0.0."""
    v = xp.ceil(A(xp, [-0.25]))
    return 1 / (v + xp.zeros_like(v)), v + 0.0, v - 0.0


@case
def max_propagates_nan(xp):
    """special values: maximum, clip and max lose NaN."""
    x, z = A(xp, [1, nan] + [-1] * 33), A(xp, [0] * 35)
    return (
        xp.maximum(x, z)[:3],
        xp.maximum(z, x)[:3],
        xp.clip(x, 0.0, 1.0)[:3],
        xp.max(x),
        xp.min(x),
    )


@case
def subnormals_kept(xp):
    """special values: subnormals flushed to zero."""
    x = A(xp, [1e-40, 2e-38])
    return x * 0.25, x > 0


# ---- fused multiply-add, accumulation
@case(rtol=1e-6)
def scaled_softmax(xp):
    """rounding: FMA in one copy of a recomputed product makes softmax NaN."""
    return (softmax(xp, A(xp, [[1.1, 2.3, 0.7], [0.3, 0.9, 0.1]]) * A(xp, [3.3e12]), 1),)


@case(rtol=1e-5)
def long_sum_and_variance(xp):
    """rounding: a running float32 sum drifts, E[x^2]-E[x]^2 cancels."""
    return xp.sum(A(xp, np.full(1 << 22, 0.1))), xp.var(A(xp, [10001, 10002, 10003]))


# ---- casts, literals, integers
@case
def constant_cast_chain(xp):
    """casts: constants shared by their value before a cast chain."""
    x = A(xp, [0])
    c = xp.full((1,), 2.5, dtype=xp.float32)
    d = xp.astype(xp.astype(xp.full((1,), 2.5, dtype=xp.float32), xp.uint8), xp.float32)
    e = xp.astype(xp.full((1,), 0.1, dtype=xp.float32), xp.float64)
    return x + c + d, e - xp.full((1,), 0.1, dtype=xp.float64)


@case
def literal_precision(xp):
    """literals: constants printed into source with too few digits or through a double."""
    return (
        A(xp, [1]) * (1 / 3),
        A(xp, [1], "float64") * (1 + 2**-52),
        A(xp, [0], "int64") + (2**53 + 1),
        A(xp, [0], "int64") + (-(2**63)),
    )


@case
def narrow_integers_wrap(xp):
    """integers: C promotion keeps a uint8 intermediate wide."""
    x = A(xp, [130, 6], "uint8")
    return xp.astype(x + x, xp.int16), -x < 4, xp.astype(-xp.abs(x), xp.int32), ~x >> 1


@case
def integer_division_traps(xp):
    """integers: INT_MIN//-1 and x//0 kill the process."""
    a, b = A(xp, [-(2**31), 7], "int32"), A(xp, [-1, 0], "int32")
    return a // b, a % b  # the standard leaves these open; NumPy's answers


@case
def floor_division_and_shifts(xp):
    """integers: C's truncating / and %, and shifts past the width."""
    a, b = A(xp, [-7, 7, -7], "int32"), A(xp, [2, -2, -2], "int32")
    n = A(xp, [32, 33, 1], "int32")
    return a // b, a % b, a // 4, a % 4, a << n, a >> n, A(xp, [-7.5]) % 2


@case(heavy=True)
def offset_past_int32(xp):
    """index width: offsets past 2**31."""
    host = np.zeros((2**16 + 1, 2**15), np.uint8)
    host[-1, -3:] = 1, 2, 3
    x = xp.asarray(host)
    return x[-1, -3:] + 1, xp.take(x, A(xp, [2**16], "int32"), axis=0)[:, -3:]


# ---- views, masks, layouts
@case
def pad_then_reshape(xp):
    """views: padding mask lost or shifted when reshapes merge."""
    p = pad(xp, R(xp, 1, 2, 2), 2, 2, 2)
    q = pad(xp, pad(xp, R(xp, 1, 2), 0, 1, 1), 1, 1, 0)
    return xp.reshape(xp.reshape(p, (1, 2, 3, 2)), (2, 6)) + 1, xp.reshape(q.T, (9,))[2:8]


@case
def slices_compose(xp):
    """views: negative steps, flips, rolls and broadcasts composed."""
    x = R(xp, 3, 5)
    return (
        x[::-1, 4:0:-2][1:, ::-1],
        xp.reshape(xp.flip(x.T, axis=0), (15,))[::-4],
        xp.roll(x, -7, axis=1),
        xp.reshape(xp.broadcast_to(x[:, :1], (3, 2)), (2, 3)),
    )


@case
def strided_host_inputs(xp):
    """views: host arrays assumed contiguous and aligned."""
    h = np.arange(12, dtype=np.float32).reshape(3, 4)
    odd = np.frombuffer(b"\0" + h.tobytes(), np.float32, offset=1)
    return tuple(xp.asarray(v) + 1 for v in (h.T, h[::-1, ::2], np.broadcast_to(h[0], (2, 4)), odd))


@case
def sizes_around_thresholds(xp):
    """views: a vector tail or last tile is wrong at one size."""
    out = []
    for n in (1, 17, 32769):
        x = A(xp, np.arange(3 * n).reshape(n, 3) % 11 + 1)
        m = A(xp, np.eye(3))
        out += [
            xp.sum((x @ m) ** 2, axis=1),
            xp.sum(xp.tensordot(m, x, axes=((1,), (1,))) ** 2, axis=0),
        ]
    return tuple(out)


# ---- patterns that fire without their preconditions
@case
def matmul_bias_broadcasts(xp):
    """patterns: matmul+add fused though the addend or weights are larger."""
    w = R(xp, 2, 3)
    return (
        R(xp, 1, 2) @ w + R(xp, 4, 2) @ w,
        R(xp, 3, 2) @ w + R(xp, 3, 1),
        R(xp, 2, 1, 2) @ w + R(xp, 3),
    )


@case
def intermediate_has_other_users(xp):
    """patterns: a fused-away node is still needed."""
    x, y = R(xp, 2, 2, start=-2), R(xp, 2, 2)
    m, n, k = x @ y, y * -1, x * -1
    return m, m + xp.clip(m, 0.0, None), x + n, n * 3, k + k


@case
def gather_lookalikes(xp):
    """patterns: one-hot sum turned into gather despite axis, transpose or bad index."""
    w = R(xp, 3, 3)
    h = one_hot(xp, A(xp, [2, -1, 3, 0.5]), 3)[:, :, None]
    return xp.sum(h * w, axis=1), xp.sum(h * w, axis=2), xp.sum(h * w.T, axis=1)


@case
def sparse_duplicates_and_padding(xp):
    """patterns: sparse affine with repeated indices, -1 padding and an empty row."""
    idx = A(xp, [[1, 1, 2], [0, -1, 2], [-1, -1, -1]], "int64")
    dense = xp.sum(xp.reshape(one_hot(xp, xp.reshape(idx, (9,)), 3), (3, 3, 3)), axis=1)
    return (xp.clip(dense @ R(xp, 3, 2, start=-2) + A(xp, [0.5, -1]), 0.0, None),)


# ---- empty, 0-d, out of range
@case
def empty_tensors(xp):
    """empty: reductions, reshape and matmul over size 0."""
    e = A(xp, np.zeros((0, 3)))
    return (
        xp.reshape(xp.argmin(e, axis=1), (0, 3)),
        xp.sum(e, axis=0),
        xp.prod(e),
        xp.all(e > 0),
        e.T @ e + 1,
        xp.concat([e, R(xp, 1, 3)]),
    )


@case(raises=IndexError)
def take_out_of_range(xp):
    """bounds: an out-of-range gather reads other memory."""
    return (xp.sum(xp.take(R(xp, 2, 2), A(xp, [0, 2], "int64"), axis=0)),)


# ---- aliasing, caches, graph size
@case
def update_reads_itself(xp):
    """aliasing: an input buffer is reused while still read elsewhere."""
    x, y = R(xp, 33) * 2, R(xp, 5, 5) + 1
    x += xp.flip(x)
    y += y.T * 1
    return x, y


@case
def host_array_changes_later(xp):
    """aliasing: a lazy result sees a later write to its host input."""
    host = np.ones(4096, np.float32)
    y = xp.asarray(host) + 1
    host[:] = 7
    return (y,)


@case
def cache_key_is_complete(xp):
    """caches: keys omit dtype or outputs, or equate 0.0/-0.0 and 1/1.0."""
    x, i = A(xp, [1]), A(xp, [3], "int32")
    out = [xp.astype(A(xp, [10, 20], t), xp.float32) * 2 for t in ("uint16", "int8", "int32")]
    out += [1 / (x * c) for c in (0.0, -0.0)] + [i * c for c in (-1, -2)]  # hash(-1) == hash(-2)
    out += [xp.full((1,), c) for c in (1, 1.0, True)]
    return (*out, -x, xp.abs(-x))


@case
def deep_chain(xp):
    """size: recursion over a 20,000-deep graph."""
    x, one = A(xp, [0, 1]), A(xp, [1, 1])
    for _ in range(10_000):
        x = xp.abs(x + one)
    return (x,)


@case
def diamonds_and_fan_in(xp):
    """size: 2**60 paths through shared nodes, and 600 inputs to one kernel."""
    x, total = R(xp, 4), R(xp, 2)
    for _ in range(60):
        x = x * 0.5 + xp.flip(x) * 0.5
    for k in range(600):
        total = total + A(xp, [k, 1])
    return x, total


# ---- gradients (JAX conventions)
@case(rtol=1e-6)
def grad_singular_points(xp, grad):
    """gradients: norm at 0 and an unselected branch give NaN, the safe form must not."""
    x = A(xp, [0, 4])
    return (
        grad(lambda v: xp.sqrt(xp.sum(v * v)))(A(xp, [0, 0])),
        grad(lambda v: xp.sum(xp.where(v > 0, xp.sqrt(v), 0.0)))(x),
        grad(lambda v: xp.sum(xp.where(v > 0, xp.sqrt(xp.where(v > 0, v, 1.0)), 0.0)))(x),
    )


@case(rtol=1e-6)
def grad_products_with_zero(xp, grad):
    """gradients: prod and cumprod differentiated by division."""

    def f(t):
        return xp.sum(xp.cumulative_prod(xp.stack([t - 1, t + 1, t + 2])))

    g = grad(lambda v: xp.prod(v))
    return g(A(xp, [2, 0, 3])), g(A(xp, [0, 0, 3])), g(A(xp, [])), grad(grad(f))(A(xp, 1))


@case(rtol=1e-6)
def grad_ties_and_kinks(xp, grad):
    """gradients: conventions at ties and kinks must survive fusion."""
    x = A(xp, [0, 1, 1])
    return tuple(
        grad(lambda v, f=f: xp.sum(f(v)))(x)
        for f in (xp.max, xp.abs, lambda v: xp.maximum(v, 0.0), lambda v: xp.clip(v, 0.0, 1.0))
    )


@case(rtol=1e-6)
def grad_with_value_read_inside(xp, grad):
    """gradients: reading a value inside the function cuts the graph."""

    def f(v):
        y = v + A(xp, np.ones((3, 2)))
        return xp.sum(y * y) if bool(xp.all(y > 0)) else xp.sum(y)

    return (grad(f)(A(xp, [1, 2])),)


@case(rtol=1e-6)
def grad_sparse_affine_partly_frozen(xp, grad):
    """gradients: repeated indices, and only weights or only bias trainable."""
    w, b, i = R(xp, 3, 2), A(xp, [0.5, -100]), A(xp, [1, 1, 2], "int64")

    def f(w, b):
        return xp.sum(xp.maximum(xp.sum(xp.take(w, i, axis=0), axis=0) + b, 0.0))

    return grad(lambda v: f(v, b))(w), grad(lambda v: f(w, v))(b)


@case(rtol=1e-6)
def grad_nested_and_captured(xp, grad):
    """gradients: an argument is confused with the same tensor captured by closure."""
    x = A(xp, 3)
    return (
        grad(lambda v: v * x)(x),
        grad(lambda v: v * grad(lambda u: v + u)(v))(x),
        grad(lambda v: x * x)(x),
    )


@case(rtol=1e-6)
def grad_logaddexp_extremes(xp, grad):
    """gradients: softplus and tanh overflow or lose the half at 0."""
    x = A(xp, [-200, 0, 200])
    return (
        grad(lambda v: xp.sum(xp.logaddexp(v, xp.zeros_like(v))))(x),
        grad(lambda v: xp.sum(xp.tanh(v)))(x),
    )
