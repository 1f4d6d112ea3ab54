"""Random numbers as pure functions of a key and each element's position.

The same key gives the same numbers, so `split` it or `fold_in` a counter for every new draw. A key
is a uint32 tensor of shape (2,), and passes through `jit` and `vmap` like any other. The generator
is Threefry-2x32, which is not meant for cryptography.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorweld._core import dtypes
from tensorweld._core.dtypes import DType, as_dtype, float32, float64, int64, uint32, uint64
from tensorweld._core.errors import DTypeError, ShapeError
from tensorweld._core.index import Index, Shape, product
from tensorweld._flags import check_flags
from tensorweld._tensor import hints as _hints
from tensorweld._tensor.creation import arange, asarray
from tensorweld._tensor.elementwise import (
    bitcast,
    cos,
    isinf,
    log,
    log1p,
    maximum,
    nextafter,
    sqrt,
    where,
)
from tensorweld._tensor.indexing import take
from tensorweld._tensor.manipulation import broadcast_to, moveaxis, reshape, stack
from tensorweld._tensor.operands import (
    DTypeLike,
    Operand,
    ShapeLike,
    as_axis,
    as_shape,
    common_shape,
    floating,
    node_of,
    scalar_kind,
)
from tensorweld._tensor.sorting import argsort, searchsorted
from tensorweld._tensor.statistics import argmax, cumulative_sum
from tensorweld._tensor.tensor import Tensor

__all__ = [
    "bernoulli",
    "bits",
    "categorical",
    "choice",
    "exponential",
    "fold_in",
    "gumbel",
    "key",
    "normal",
    "permutation",
    "randint",
    "split",
    "uniform",
]

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
_LOW = 2**32 - 1


def _threefry(key: Operand, high: Tensor, low: Tensor) -> tuple[Tensor, Tensor]:
    """Twenty rounds of the block cipher of Salmon and others (2011), on a counter's two words."""
    words = asarray(key)
    if (words.dtype, words.shape) != (uint32, (2,)):
        raise DTypeError(
            f"a random key is u32[2], not {words._node.type}; make one with random.key(seed), "
            "and index or vmap over the result of random.split"
        )
    schedule = (words[0], words[1], words[0] ^ words[1] ^ _PARITY)
    x, y = high + schedule[0], low + schedule[1]
    for group in range(1, 6):
        for turn in _ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = ((y << turn) | (y >> (32 - turn))) ^ x
        x, y = x + schedule[group % 3], y + (schedule[(group + 1) % 3] + group)
    return x, y


def _halves(name: str, value: Any) -> tuple[Tensor, Tensor]:
    """The high and low word of an integer. They are stored, so that another reuses the code."""
    if isinstance(value, int | np.integer):
        if not -(2**63) <= value < 2**64:
            raise OverflowError(f"random.{name} takes an integer of 64 bits, not {value}")
        value = np.asarray(int(value) % 2**64, uint64)
    number = asarray(value)
    if number.ndim or not dtypes.is_integer(number.dtype):
        raise DTypeError(f"random.{name} takes one integer, not {number._node.type}")
    return (number.astype(uint64) >> 32).astype(uint32), number.astype(uint32)


def _words(key: Operand, shape: Shape) -> tuple[Tensor, Tensor]:
    """Two random words for each element."""
    count = product(shape)
    if isinstance(count, int) and count <= _LOW:
        return _threefry(key, asarray(0, dtype=uint32), reshape(arange(count, dtype=uint32), shape))
    position = reshape(arange(count), shape)
    return _threefry(key, (position >> 32).astype(uint32), position.astype(uint32))


def key(seed: Any) -> Tensor:
    """The key for an integer seed."""
    return stack(_halves("key", seed))


def split(key: Operand, num: ShapeLike = 2) -> Tensor:
    """`num` new keys, one a row."""
    return stack(_words(key, as_shape(num)), axis=-1)


def fold_in(key: Operand, data: Any) -> Tensor:
    """A new key for each integer, such as the number of a step. It is that row of `split`."""
    return stack(_threefry(key, *_halves("fold_in", data)))


def bits(key: Operand, shape: ShapeLike = (), dtype: DTypeLike = uint32) -> Tensor:
    """Unsigned integers in which every bit is random."""
    dtype = as_dtype(dtype)
    if dtype.kind != "u":
        raise DTypeError(f"random.bits gives unsigned integers, not {dtype}")
    x, y = _words(key, as_shape(shape))
    return (x.astype(uint64) << 32) | y if dtype == uint64 else (x ^ y).astype(dtype)


def _float_dtype(name: str, dtype: DTypeLike) -> DType:
    result = as_dtype(float64 if dtype is None else dtype)
    if not dtypes.is_float(result):
        raise DTypeError(f"random.{name} gives floats, not {result}; use randint or bernoulli")
    return result


def _working(dtype: DType) -> DType:
    return float64 if dtype == float64 else float32


def _unit(word: Tensor, dtype: DType) -> Tensor:
    """A float in [0, 1): the top bits of `word` become the fraction of a number in [1, 2)."""
    fraction = word >> (8 * dtype.itemsize - int(dtypes.finfo(dtype).nmant))
    return bitcast(fraction | np.ones((), dtype).view(word.dtype).item(), dtype) - 1


def _open_unit(key: Operand, shape: ShapeLike, dtype: DType) -> Tensor:
    """A float in (0, 1), whose logarithm is neither infinite nor zero."""
    unit = _unit(bits(key, shape, dtypes.unsigned_like(dtype)), dtype)
    return unit + float(dtypes.finfo(dtype).eps) / 2


def _spread(value: Operand, shape: ShapeLike, dtype: DType) -> Tensor:
    return broadcast_to(asarray(value, dtype=dtype), shape)


def uniform(
    key: Operand,
    shape: ShapeLike = (),
    dtype: DTypeLike = None,
    minval: Operand = 0.0,
    maxval: Operand = 1.0,
) -> Tensor:
    """Floats from `minval` up to but not including `maxval`."""
    dtype = _float_dtype("uniform", dtype)
    unit = _unit(bits(key, shape, dtypes.unsigned_like(dtype)), dtype)
    if all(isinstance(end, int | float) for end in (minval, maxval)) and (minval, maxval) == (0, 1):
        return unit
    low, high = _spread(minval, shape, dtype), _spread(maxval, shape, dtype)
    span = high - low  # may overflow, though every value fits
    wide = isinf(span)
    value = where(wide, unit * high + (1 - unit) * low, unit * where(wide, 0, span) + low)
    return where(value >= high, nextafter(high, low), value)  # rounding can reach the end


def normal(key: Operand, shape: ShapeLike = (), dtype: DTypeLike = None) -> Tensor:
    """Floats with mean 0 and deviation 1, by the Box–Muller transform."""
    dtype = _float_dtype("normal", dtype)
    if dtype == float64:
        radial, angular = (_open_unit(part, shape, dtype) for part in _pair(key))
    else:
        # All 32 bits count near 0, so the tails reach 6.7 deviations.
        radial, angular = ((x.astype(float32) + 0.5) * 2**-32 for x in _words(key, as_shape(shape)))
    return (sqrt(-2 * log(radial)) * cos(math.pi * angular)).astype(dtype)


def _pair(key: Operand) -> tuple[Tensor, Tensor]:
    keys = split(key)
    return keys[0], keys[1]


def exponential(key: Operand, shape: ShapeLike = (), dtype: DTypeLike = None) -> Tensor:
    """Positive floats with density `exp(-x)`."""
    dtype = _float_dtype("exponential", dtype)
    return (-log1p(-_open_unit(key, shape, _working(dtype)))).astype(dtype)


def gumbel(key: Operand, shape: ShapeLike = (), dtype: DTypeLike = None) -> Tensor:
    """Floats from the standard Gumbel distribution."""
    dtype = _float_dtype("gumbel", dtype)
    return (-log(-log(_open_unit(key, shape, _working(dtype))))).astype(dtype)


def bernoulli(key: Operand, p: Operand = 0.5, shape: ShapeLike | None = None) -> Tensor:
    """Bools that are true with probability `p`, which counts in steps of 2**-32."""
    chance = asarray(p, dtype=float64)
    shape = chance.shape if shape is None else shape
    # An integer threshold keeps the work for each element in 32 bits.
    drawn = bits(key, shape) < broadcast_to((chance * 2**32).astype(uint32), shape)
    return drawn | (chance >= 1)


def _high_product(x: Tensor, y: Tensor) -> Tensor:
    """The top half of the 128-bit product of two uint64."""
    x_high, x_low, y_high, y_low = x >> 32, x & _LOW, y >> 32, y & _LOW
    first = x_high * y_low + ((x_low * y_low) >> 32)
    second = x_low * y_high + (first & _LOW)
    return x_high * y_high + (first >> 32) + (second >> 32)


def randint(
    key: Operand, shape: ShapeLike, minval: Operand, maxval: Operand, dtype: DTypeLike = int64
) -> Tensor:
    """Integers from `minval` up to but not including `maxval`."""
    dtype = as_dtype(dtype)
    given = [scalar_kind(end) or node_of(end).dtype.kind for end in (minval, maxval)]
    if not {dtype.kind, *given} <= {"i", "u"}:
        raise DTypeError("random.randint takes and gives integers; use uniform for floats")
    if isinstance(minval, int) and isinstance(maxval, int) and minval >= maxval:
        raise ValueError(f"random.randint: there is no integer from {minval} to below {maxval}")
    last = maxval - 1 if isinstance(maxval, int) else asarray(maxval) - 1
    low = _spread(minval, shape, dtype)
    span = maximum(_spread(last, shape, dtype), low).astype(uint64) - low.astype(uint64) + 1
    # A fraction of 128 bits times the span, whose bias no number of draws could show.
    upper, lower = (bits(part, shape, uint64) for part in _pair(key))
    carry = upper * span + _high_product(lower, span) < upper * span
    offset = where(span == 0, upper, _high_product(upper, span) + carry)
    return (low.astype(uint64) + offset).astype(dtype)


def categorical(
    key: Operand, logits: Operand, axis: int = -1, shape: ShapeLike | None = None
) -> Tensor:
    """Positions along `axis`, drawn with the probabilities `softmax(logits)`."""
    node = floating(logits)
    scores = moveaxis(node, as_axis("categorical", axis, node.rank), -1)
    shape = scores.shape[:-1] if shape is None else as_shape(shape)
    if common_shape(shape, scores.shape[:-1]) != shape:
        raise ShapeError(f"random.categorical: logits {node.type} do not broadcast to {shape}")
    return argmax(scores + gumbel(key, (*shape, scores.shape[-1]), _working(node.dtype)), axis=-1)


def _population(name: str, x: Any, axis: int) -> tuple[Tensor, Any]:
    items = arange(x) if isinstance(x, int | np.integer | Index) else asarray(x)
    return items, items.shape[as_axis(name, axis, items.ndim)]


def permutation(key: Operand, x: Any, axis: int = 0) -> Tensor:
    """`x` shuffled along `axis`; for an integer, a shuffled `arange(x)`."""
    items, count = _population("permutation", x, axis)
    return take(items, argsort(bits(key, (count,), uint64)), axis=axis)


def choice(
    key: Operand,
    a: Any,
    shape: ShapeLike = (),
    replace: bool = True,
    p: Operand | None = None,
    axis: int = 0,
) -> Tensor:
    """Draws from `a` along `axis`, or from `arange(a)`, in proportion to `p` if that is given."""
    check_flags("random.choice", replace=replace)
    items, count = _population("choice", a, axis)
    shape = as_shape(shape)
    weights = None if p is None else asarray(p, dtype=float64)
    if weights is not None and weights.shape != (count,):
        raise ShapeError(f"random.choice: p has shape {weights.shape}, but there are {count} items")
    if not replace:
        if isinstance(count - product(shape), int) and count - product(shape) < 0:
            raise ShapeError(f"random.choice: {count} items cannot fill {shape} without repeats")
        waits = exponential(key, (count,))
        order = argsort(waits if weights is None else waits / weights)
        picks = reshape(order[: product(shape)], shape)
    elif weights is None:
        picks = randint(key, shape, 0, count)
    else:
        totals = cumulative_sum(weights)
        picks = searchsorted(totals, totals[-1] * (1 - uniform(key, shape)))
    return take(items, picks, axis=axis)


if not TYPE_CHECKING:  # or a type checker would accept every name

    def __getattr__(name):
        raise _hints.missing(__name__, name, __all__)
