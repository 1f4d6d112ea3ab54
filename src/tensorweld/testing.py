"""Checks for values and derivatives. Each raises `AssertionError` and says what differed.

Derivatives are compared with central differences along seeded random directions, so choose
arguments away from kinks. float64 makes the checks far sharper than float32.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorweld._core import dtypes
from tensorweld._core.dtypes import Array, DType
from tensorweld._core.errors import DTypeError, InputError
from tensorweld._flags import check_flags
from tensorweld._functional import trees
from tensorweld._functional.boundary import Flat, as_tensor
from tensorweld._functional.derivatives import jvp, vjp
from tensorweld._graph.node import Node
from tensorweld._tensor.evaluation import materialise
from tensorweld._tensor.operands import stored
from tensorweld._tensor.tensor import Tensor

__all__ = ["assert_all_close", "check_grads", "check_jvp", "check_vjp", "numerical_jvp"]

_Function = Callable[..., Any]
_TOLERANCES = {  # relative and absolute
    "bfloat16": (1.6e-2, 1e-3),
    "float16": (2e-3, 1e-4),
    "float32": (1e-5, 1e-6),
    "float64": (1e-10, 1e-12),
}


def assert_all_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = True,
) -> None:
    """Require `|actual - expected| <= atol + rtol * max(|actual|, |expected|)` throughout.

    Both are tensors, arrays or trees of them, and must agree in structure, shape and dtype; only
    a Python number takes the other side's dtype. An infinity matches only itself, and NaN only
    NaN, or nothing without `equal_nan`. The default tolerances suit the dtype: 0 for integers.
    """
    check_flags("assert_all_close", equal_nan=equal_nan)
    leaves, layout = trees.flatten(actual)
    try:
        others = trees.matching(layout, expected, "assert_all_close")
    except InputError as error:
        raise AssertionError(str(error)) from None
    materialise([x for x in leaves + others if isinstance(x, Tensor)])
    for title, x, y in zip(trees.titles(layout, "actual"), leaves, others, strict=True):
        _compare(title, _array(x, like=y), _array(y, like=x), rtol, atol, equal_nan)


def _array(x: Any, like: Any) -> Array:
    dtype = getattr(like, "dtype", None)
    if type(x) in (int, float) and isinstance(dtype, np.dtype):
        if dtypes.is_float(dtype):
            return np.asarray(float(x), dtype)
        if type(x) is int and dtypes.is_integer(dtype):
            low, high = dtypes.extremes(dtype)
            return np.asarray(x, dtype if low <= x <= high else None)
    return np.asarray(x)


def _compare(
    title: str, x: Array, y: Array, rtol: float | None, atol: float | None, equal_nan: bool
) -> None:
    if (x.dtype, x.shape) != (y.dtype, y.shape):
        raise AssertionError(
            f"{title} is {x.dtype} of shape {x.shape}; expected {y.dtype} of shape {y.shape}"
        )
    relative, absolute = _TOLERANCES.get(dtypes.as_dtype(x.dtype).name, (0, 0))
    rtol, atol = relative if rtol is None else rtol, absolute if atol is None else atol
    with np.errstate(all="ignore"):
        a, b = x.astype(np.float64), y.astype(np.float64)
        if dtypes.is_float(x.dtype):
            gap = np.abs(a - b)
        else:  # float64 cannot tell neighbouring 64-bit integers apart
            gap = np.maximum(x, y).astype(np.uint64) - np.minimum(x, y).astype(np.uint64)
        near = np.isfinite(a) & np.isfinite(b) & (gap <= atol + rtol * np.maximum(abs(a), abs(b)))
        wrong = ~(near | (x == y) | (np.isnan(a) & np.isnan(b) & equal_nan))
    if wrong.any():
        worst = np.argmax(np.where(wrong, np.nan_to_num(gap, nan=np.inf), -1.0))
        index = tuple(map(int, np.unravel_index(worst, x.shape)))
        raise AssertionError(
            f"{title} differs in {wrong.sum()} of {x.size} elements (rtol={rtol:.3g}, "
            f"atol={atol:.3g}); at {index} it is {x[index]}, expected {y[index]}"
        )


def numerical_jvp(
    f: _Function, primals: Sequence[Any], tangents: Sequence[Any], eps: float | None = None
) -> Any:
    """The derivative of `f(*primals)` along `tangents`, by central differences of step `eps`.

    The default step is the cube root of the precision of the least precise float argument.
    """
    inputs = Flat.of(tuple(primals), "primals", "numerical_jvp")
    directions = inputs.partners(tuple(tangents), "numerical_jvp: the tangent")
    step = _precision(inputs.nodes) ** (1 / 3) if eps is None else eps

    def moved(by: float) -> Flat:
        nodes = [
            (Tensor(x) + Tensor(t) * by)._node if t and dtypes.is_float(x.dtype) else x
            for x, t in zip(inputs.nodes, directions, strict=True)
        ]
        return Flat.of(f(*inputs.tree(nodes)), "result", "numerical_jvp")

    above, below = moved(step), moved(-step)
    slopes = [
        stored((_wide(a) - _wide(b)) / (2 * step) * dtypes.is_float(a.dtype), a.dtype, a.device)
        for a, b in zip(above.nodes, below.nodes, strict=True)
    ]
    return above.tree(slopes)


def _wide(x: Node) -> Array:
    return materialise([Tensor(x)])[0].astype(np.float64)


def _precision(nodes: Sequence[Node]) -> float:
    floats: list[DType] = [x.dtype for x in nodes if dtypes.is_float(x.dtype)]
    if not floats or any(map(dtypes.is_half, floats)):
        found = ", ".join(str(x.type) for x in nodes) or "nothing"
        raise DTypeError(f"finite differences need float32 or float64, but found {found}")
    return max(float(np.finfo(dtype).eps) for dtype in floats)


def _random_like(flat: Flat, generator: np.random.Generator) -> Any:
    def draw(x: Node) -> Array:
        # Away from zero, so that no element's derivative can go unnoticed.
        shape = x.type.sized({})
        size = generator.uniform(0.5, 1.5, shape) * dtypes.is_float(x.dtype)
        return np.asarray(size * generator.choice([-1, 1], shape))

    return flat.tree([stored(draw(x), x.dtype, x.device) for x in flat.nodes])


class _Probe(NamedTuple):
    """A function's finite differences along one direction, and how far they can be trusted."""

    value: Any
    direction: tuple[Any, ...]
    slopes: list[Array]
    rtol: float
    noise: list[float]  # for each result, the absolute error that rounding may cause


def _probe(
    f: _Function, args: Sequence[Any], eps: float | None, generator: np.random.Generator
) -> _Probe:
    if hasattr(args, "shape"):
        raise InputError("args must be a tuple of the function's arguments, as in (x,)")
    inputs = Flat.of(tuple(args), "args", "the check")
    outputs = Flat.of(f(*inputs.tree()), "result", "the check")
    precision = max(_precision(inputs.nodes), _precision(outputs.nodes))
    step = precision ** (1 / 3) if eps is None else eps
    direction = _random_like(inputs, generator)
    slopes = _arrays(numerical_jvp(f, args, direction, step))
    if not all(np.isfinite(slope).all() for slope in slopes):
        raise AssertionError("the finite differences are not finite; check at another point")
    noise = [10 * precision / step * np.abs(_wide(y)).max(initial=1) for y in outputs.nodes]
    return _Probe(outputs.tree(), direction, slopes, 2e-3 if precision > 1e-10 else 1e-6, noise)


def _arrays(tree: Any) -> list[Array]:
    tensors = [as_tensor(leaf, "a leaf") for leaf in trees.flatten(tree)[0]]
    return [array.astype(np.float64) for array in materialise(tensors)]


def check_jvp(
    f: _Function,
    args: Sequence[Any],
    *,
    rtol: float | None = None,
    atol: float | None = None,
    eps: float | None = None,
    seed: int = 0,
) -> None:
    """Require the forward derivative of `f` at `args` to match `numerical_jvp`."""
    probe = _probe(f, args, eps, np.random.default_rng(seed))
    rtol = probe.rtol if rtol is None else rtol
    value, tangent = jvp(f, tuple(args), probe.direction)
    assert_all_close(value, probe.value)
    titles = trees.titles(trees.flatten(tangent)[1], "the tangent of result")
    rows = zip(titles, _arrays(tangent), probe.slopes, probe.noise, strict=True)
    for title, found, slope, noise in rows:
        floor = noise + rtol * np.abs(slope).max(initial=0) if atol is None else atol
        _compare(title, found, slope, rtol, floor, equal_nan=False)


def check_vjp(
    f: _Function,
    args: Sequence[Any],
    *,
    rtol: float | None = None,
    atol: float | None = None,
    eps: float | None = None,
    seed: int = 0,
) -> None:
    """Require `<pullback(c), t> = <c, numerical_jvp(t)>` for a random `c` and `t`."""
    generator = np.random.default_rng(seed)
    probe = _probe(f, args, eps, generator)
    rtol = probe.rtol if rtol is None else rtol
    value, pullback = vjp(f, *args)
    assert_all_close(value, probe.value)
    cotangent = _random_like(Flat.of(value, "result", "check_vjp"), generator)
    weights, shares = _arrays(cotangent), _arrays(pullback(cotangent))
    terms = [c * slope for c, slope in zip(weights, probe.slopes, strict=True)]
    backwards = sum(np.sum(s * t) for s, t in zip(shares, _arrays(probe.direction), strict=True))
    if atol is None:  # the errors of the terms are independent, so they add as squares
        parts = zip(terms, weights, probe.noise, strict=True)
        atol = sum(float(rtol * np.linalg.norm(x) + e * np.linalg.norm(c)) for x, c, e in parts)
    found, expected = np.float64(backwards), np.float64(sum(map(np.sum, terms)))
    title = "the pullback's inner product with a tangent"
    _compare(title, np.asarray(found), np.asarray(expected), rtol, atol, equal_nan=False)


def check_grads(
    f: _Function,
    args: Sequence[Any],
    order: int = 2,
    modes: Sequence[str] = ("fwd", "rev"),
    *,
    rtol: float | None = None,
    atol: float | None = None,
    eps: float | None = None,
    seed: int = 0,
) -> None:
    """Check every derivative of `f` at `args` up to `order`, in every nesting of the `modes`."""
    if order < 1 or not modes or not set(modes) <= {"fwd", "rev"}:
        raise InputError(
            f"check_grads needs an order from 1 up and modes among 'fwd' and 'rev', not {order} "
            f"and {modes}"
        )
    generator = np.random.default_rng(seed)

    def check(g: _Function, path: tuple[str, ...]) -> None:
        for mode in modes:
            try:
                checker = check_jvp if mode == "fwd" else check_vjp
                checker(g, args, rtol=rtol, atol=atol, eps=eps, seed=seed + 1 + len(path))
            except AssertionError as error:
                raise AssertionError(f"{' over '.join([mode, *path])}: {error}") from None
        for mode in modes if len(path) + 1 < order else ():
            check(_derivative(g, args, mode, generator), (mode, *path))

    check(f, ())


def _derivative(
    f: _Function, args: Sequence[Any], mode: str, generator: np.random.Generator
) -> _Function:
    inputs = Flat.of(tuple(args), "args", "check_grads")
    if mode == "fwd":
        direction = _random_like(inputs, generator)
        return lambda *xs: jvp(f, xs, direction)[1]
    cotangent = _random_like(Flat.of(f(*inputs.tree()), "result", "check_grads"), generator)
    return lambda *xs: vjp(f, *xs)[1](cotangent)
