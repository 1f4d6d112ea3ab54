"""Attention, rotary positions and the cache of keys and values."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.errors import DTypeError, InputError, ShapeError
from tensorweld._core.index import Dim, Index
from tensorweld._flags import check_flags
from tensorweld._graph.node import Node
from tensorweld._tensor import operators
from tensorweld._tensor.creation import asarray, zeros
from tensorweld._tensor.elementwise import cos, exp, sin, stop_gradient, tanh, where
from tensorweld._tensor.manipulation import concat, moveaxis
from tensorweld._tensor.operands import Operand, floating, node_of, promoted, widened
from tensorweld._tensor.tensor import Tensor
from tensorweld.init import Initialiser
from tensorweld.nn import _dropout
from tensorweld.nn._dense import Linear
from tensorweld.nn._module import Module
from tensorweld.nn._parameters import Seed, float_dtype, generator, whole

Position: TypeAlias = "Dim | Tensor"


def attention(
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    soft_cap: float | None = None,
    dropout: float = 0.0,
    dropout_key: Operand | None = None,
) -> Tensor:
    """`softmax(query @ key.mT * scale) @ value`, on tensors `[..., heads, length, width]`.

    Args:
        key, value: may have fewer heads, each of which then serves a group of the query's.
        mask: broadcasts to `[..., heads, queries, keys]`. Bools say which keys a query sees, and
            floats are added to the scores. A query that sees no key gives zeros.
        causal: the queries stand at the last positions of the keys, and see none after their own.
        scale: `1 / sqrt(width)` by default.
        soft_cap: makes each score `soft_cap * tanh(score / soft_cap)`, before the mask.
        dropout: the chance that a weight is zeroed after the softmax; the rest are scaled up.
        dropout_key: the random key that `dropout` needs.
    """
    check_flags("attention", causal=causal)
    if soft_cap is not None and not (isinstance(soft_cap, numbers.Real) and soft_cap > 0):
        raise InputError(f"attention: soft_cap must be a positive number, not {soft_cap!r}")
    if _chance("attention", dropout) and dropout_key is None:
        raise InputError("attention: dropout needs a dropout_key, such as tw.random.key(0)")
    nodes = promoted(query, key, value, floating=True)
    _check_heads(*nodes)
    q, k, v = map(widened, nodes)
    *lead, heads, queries, width = q.shape
    shared, keys = k.shape[-3:-1]
    grouped = (*lead, shared, heads // shared, queries)
    scaled = Tensor(q) * (int(width) ** -0.5 if scale is None else scale)
    q = ops.reshape(scaled._node, (*grouped, width))
    scores = Tensor(operators.stacked_product("attention", q, [-4, -2, -1], k, [-3, -1]))
    if soft_cap is not None and soft_cap < math.inf:
        scores = tanh(scores / soft_cap) * soft_cap
    if mask is not None:
        scores = _masked(scores, node_of(mask), (*lead, heads, queries, keys))
    if causal and queries != 1:
        seen = _count(keys) <= (_count(queries) + (keys - queries))[:, None]
        scores = where(seen, scores, -math.inf)
    top = stop_gradient(scores).max(-1, keepdims=True)
    if mask is not None or causal:
        top = where(top == -math.inf, 0, top)
    weights = exp(scores - top)
    total = weights.sum(-1, keepdims=True)
    if dropout_key is not None:
        weights = _dropout.dropout(weights, float(dropout), dropout_key)
    mixed = Tensor(operators.stacked_product("attention", weights._node, [-4, -2, -1], v, [-1, -3]))
    mixed = mixed / where(total == 0, 1, total)  # dividing last is less work than a softmax
    return mixed.reshape(*lead, heads, queries, v.shape[-1]).astype(nodes[0].dtype)


def _chance(name: str, dropout: object) -> float:
    if not (isinstance(dropout, numbers.Real) and 0 <= float(dropout) <= 1):
        raise InputError(f"{name}: dropout must be a number from 0 to 1, not {dropout!r}")
    return float(dropout)


def _check_heads(q: Node, k: Node, v: Node) -> None:
    if (
        not q.rank == k.rank == v.rank >= 3
        or k.shape[:-1] != v.shape[:-1]
        or q.shape[-1] != k.shape[-1]
        or any(theirs not in (1, own) for own, theirs in zip(q.shape[:-3], k.shape, strict=False))
        or k.shape[-3] == 0
        or q.shape[-3] % k.shape[-3] != 0
    ):
        raise ShapeError(
            "attention takes a query [..., heads, queries, width], and a key and a value "
            f"[..., a divisor of heads, keys, width], not {q.type}, {k.type} and {v.type}"
        )


def _masked(scores: Tensor, mask: Node, shape: Sequence[Dim]) -> Tensor:
    if dtypes.is_integer(mask.dtype):
        raise DTypeError(f"attention: the mask must hold bools or floats, not {mask.type}")
    spread = Tensor(ops.reshape(ops.broadcast_to(mask, shape), scores.shape))
    if mask.dtype == dtypes.bool_:
        return where(spread, scores, -math.inf)
    return scores + spread.astype(scores.dtype)


def _count(size: Dim) -> Tensor:
    return Tensor(ops.Iota(size, dtypes.int32)())


def rotary(x: Operand, positions: Operand, base: float | Sequence[float] = 10000.0) -> Tensor:
    """`x`, `[..., length, width]`, with elements `i` and `i + width / 2` turned as a pair.

    The angle is the position times `base ** (-2 * i / width)`; `base` may also list those
    frequencies. `positions` broadcasts to the axes of `x` but the last.
    """
    node = floating(x)
    width = node.shape[-1] if node.rank else None
    if not isinstance(width, int) or width % 2:
        raise ShapeError(f"rotary: the last axis of {node.type} must have an even size")
    wide, half = Tensor(widened(node)), width // 2
    frequencies = np.asarray(base, np.float64)
    if not frequencies.ndim:
        frequencies = frequencies ** (-np.arange(half) / half)
    if frequencies.shape != (half,):
        raise ShapeError(f"rotary: {node.type} needs {half} frequencies, not {frequencies.shape}")
    # A constant is known by its bits, so all layers share one table of angles.
    rates = Tensor(ops.constant(frequencies, wide.dtype))
    angles = asarray(positions, dtype=wide.dtype)[..., None] * rates
    first, second, along, across = wide[..., :half], wide[..., half:], cos(angles), sin(angles)
    turned = concat([first * along - second * across, second * along + first * across], axis=-1)
    return turned.astype(node.dtype)


class KeyValueCache(NamedTuple):
    """Room for keys and values, `[..., heads, capacity, width]`. Donate it to write in place."""

    keys: Tensor
    values: Tensor

    def written(self, keys: Operand, values: Operand, start: Position) -> KeyValueCache:
        """The cache with these from position `start` on. Overflow raises `IndexRangeError`."""
        return KeyValueCache(_written(self.keys, keys, start), _written(self.values, values, start))


def _written(cached: Tensor, new: Operand, start: Position) -> Tensor:
    table = node_of(cached)
    rows = node_of(new, table.dtype)
    if rows.rank < 2 or (rows.shape[:-2], rows.shape[-1]) != (table.shape[:-2], table.shape[-1]):
        raise ShapeError(f"a cache {table.type} cannot take {rows.type}")
    places = _places(start, rows.shape[-2])._node
    ids = ops.CheckIndex(0, table.shape[-2], "position in the cache")(places)
    ids = ops.broadcast_to(ids, rows.shape[:-1])
    return Tensor(ops.ScatterSet(shared=table.rank - 2)(table, ids, rows))


def _places(start: Position, length: Dim) -> Tensor:
    first = node_of(start)
    if first.rank or not dtypes.is_integer(first.dtype):
        raise DTypeError(f"start must be one integer, not {first.type}")
    return _count(length) + start


class MultiHeadAttention(Module):
    """Attention over `[..., length, width]`, between `q_proj`, `k_proj`, `v_proj` and `o_proj`.

    Args:
        kv_heads: fewer heads for keys and values, which makes it grouped attention.
        head_width: `width / heads` by default.
        output_bias: whether `o_proj` has a bias; by default, as `bias` says for the others.
        rotary: the `base` of rotary positions, if there are to be any.
        dropout: `attention`'s. In training each call then needs a `key`; `extend` drops nothing.
    """

    _dropout = 0.0

    def __init__(
        self,
        width: int,
        heads: int,
        kv_heads: int | None = None,
        *,
        head_width: int | None = None,
        bias: bool = True,
        output_bias: bool | None = None,
        rotary: float | Sequence[float] | None = None,
        dropout: float = 0.0,
        init: Initialiser | None = None,
        seed: Seed = None,
        dtype: Any = dtypes.float32,
    ) -> None:
        check_flags(type(self).__name__, bias=bias, output_bias=output_bias)
        name = type(self).__name__
        self.heads = whole(name, "heads", heads)
        self.kv_heads = heads if kv_heads is None else whole(name, "kv_heads", kv_heads)
        if heads % self.kv_heads:
            raise InputError(f"{name}: kv_heads, {kv_heads}, must divide heads, {heads}")
        if head_width is None and whole(name, "width", width) % heads:
            raise InputError(f"{name}: heads, {heads}, must divide width, {width}")
        each = width // heads if head_width is None else whole(name, "head_width", head_width)
        self.head_width = each
        self.rotary = None if rotary is None else np.asarray(rotary, float).tolist()
        if chance := _chance(name, dropout):
            self._dropout = chance
        how: dict[str, Any] = {"init": init, "seed": generator(seed), "dtype": dtype}
        self.q_proj = Linear(width, heads * each, bias, **how)
        self.k_proj = Linear(width, self.kv_heads * each, bias, **how)
        self.v_proj = Linear(width, self.kv_heads * each, bias, **how)
        self.o_proj = Linear(
            heads * each, width, bias if output_bias is None else output_bias, **how
        )

    def __call__(
        self,
        x: Operand,
        context: Operand | None = None,
        mask: Operand | None = None,
        *,
        causal: bool = False,
        key: Operand | None = None,
    ) -> Tensor:
        """Attend from `x` to `context`, or to itself. `mask` and `causal` are `attention`'s."""
        chance = self._dropout if self.training else 0.0
        if chance and key is None:
            raise InputError(
                f"{type(self).__name__} with dropout needs a key in training: pass "
                "key=tw.random.fold_in(key, step), or call eval() on the model"
            )
        heads = self._project(x, x if context is None else context, 0)
        return self._output(attention(*heads, mask, causal=causal, dropout=chance, dropout_key=key))

    def cache(
        self, capacity: int, batch: Sequence[int] = (), dtype: Any = dtypes.float32
    ) -> KeyValueCache:
        """An empty cache for `extend`. `batch` is the leading axes of the inputs."""
        shape = (*batch, self.kv_heads, whole("cache", "capacity", capacity), self.head_width)
        dtype = float_dtype("cache", dtype)
        return KeyValueCache(zeros(shape, dtype=dtype), zeros(shape, dtype=dtype))

    def extend(
        self, x: Operand, cache: KeyValueCache, start: Position
    ) -> tuple[Tensor, KeyValueCache]:
        """Causal attention of `x`, which follows the first `start` positions of `cache`.

        Returns the result and the cache with `x` in it. If `start` is a size, be it a run-time
        one, only the filled part is read. If it is a tensor, all is read and the rest is masked.
        """
        query, key, value = self._project(x, x, start)
        keys, values = cache = cache.written(key, value, start)
        length = query.shape[-2]
        if isinstance(start, numbers.Integral | Index):
            end = start + length
            mixed = attention(query, keys[..., :end, :], values[..., :end, :], causal=True)
        else:
            seen = _count(keys.shape[-2]) <= _places(start, length)[:, None]
            mixed = attention(query, keys, values, seen)
        return self._output(mixed), cache

    def _project(
        self, x: Operand, context: Operand, start: Position
    ) -> tuple[Tensor, Tensor, Tensor]:
        query = self._split(self.q_proj(x), self.heads)
        key = self._split(self.k_proj(context), self.kv_heads)
        if self.rotary is not None:
            query, key = (rotary(v, _places(start, v.shape[-2]), self.rotary) for v in (query, key))
        return query, key, self._split(self.v_proj(context), self.kv_heads)

    def _split(self, x: Tensor, heads: int) -> Tensor:
        if x.ndim < 2:
            raise ShapeError(f"{type(self).__name__} takes [..., length, width], not one vector")
        return moveaxis(x.reshape(*x.shape[:-1], heads, self.head_width), -2, -3)

    def _output(self, mixed: Tensor) -> Tensor:
        mixed = moveaxis(mixed, -3, -2)
        return self.o_proj(mixed.reshape(*mixed.shape[:-2], self.heads * self.head_width))
