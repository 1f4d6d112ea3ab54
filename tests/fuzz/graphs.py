"""Random programs, each a pure function of its seed."""

import math
import random
from dataclasses import dataclass

import numpy as np

from tensorweld import _ops as ops
from tensorweld._core import dtypes
from tensorweld._core.errors import ShapeError
from tensorweld._core.index import Symbol, known
from tensorweld._graph.node import Type
from tensorweld._graph.walk import ordered

SYMBOLS = Symbol("n"), Symbol("m")
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 1e-40, 3e38, -1e30, 6e-8]
SMALL_SIZES = [0, 1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 7, 8, 9, 16, 17, 33]
WIDTHS = [1, 3, 8, 15, 16, 24, 32, 33, 64, 65, 96, 128, 130, 192, 256, 300]


@dataclass
class Case:
    inputs: dict  # parameter -> array
    outputs: list
    sizes: dict
    donations: dict  # position of an output -> position of an input
    threads: int


class Pool:
    """The nodes made so far, and the random choices from which more are made."""

    def __init__(self, seed, large):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.large, self.nodes, self.values = large, [], {}
        self.moves, self.depth = [], 0  # for growing bodies, and how many are being grown
        self.most_elements = 400_000 if large else 4000
        if large:
            self.sizes = {SYMBOLS[0]: self.choice([self.between(100, 3000), 256, 1024, 0, 1, 517])}
            self.rows = self.choice([SYMBOLS[0].index] * 2 + [self.between(100, 3000)])
            self.palette = [self.choice([*WIDTHS, self.between(2, 300)]) for _ in range(3)]
        else:
            self.sizes = {symbol: self.choice([0, *SMALL_SIZES]) for symbol in SYMBOLS}
            self.palette = [self.choice(SMALL_SIZES) for _ in range(3)]
            self.palette += [symbol.index for symbol in SYMBOLS if self.chance(0.35)]
            self.rows = self.choice(self.palette)
        self.main_dtype = self.choice([dtypes.float32] * (40 if large else 12) + [*dtypes.ALL])
        self.oddness = self.choice([0, 0, 0, 1e-5] if large else [0, 0, 0.05, 0.3])
        self.whole = self.chance(0.4)  # whole numbers sum exactly, so bits can be compared

    def chance(self, probability):
        return self.random.random() < probability

    def choice(self, options):
        return self.random.choice(list(options))

    def between(self, low, high):
        return self.random.randint(low, high)

    def subset(self, options):
        return tuple(option for option in options if self.chance(0.5))

    def shuffled(self, options):
        return self.random.sample(list(options), len(options))

    def size(self):
        return self.choice(self.palette)

    def static_size(self):
        return max(1, self.choice(size for size in self.palette if isinstance(size, int)))

    def shape(self):
        if self.large:
            return self.choice([(self.rows, self.size())] * 4 + [(self.size(), self.size())])
        return tuple(self.size() for _ in range(self.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 4])))

    def dtype(self, kinds="biuf"):
        if dtypes.kind(self.main_dtype) in kinds and self.chance(0.8):
            return self.main_dtype
        return self.choice(dtype for dtype in dtypes.ALL if dtypes.kind(dtype) in kinds)

    def concrete(self, shape):
        return tuple(known(size, self.sizes) for size in shape)

    def fit(self, shape):
        if min(self.concrete(shape), default=0) < 0:
            raise ShapeError("at these run-time sizes there is no such tensor")
        if math.prod(max(size, 1) for size in self.concrete(shape)) > self.most_elements:
            raise TooLargeError

    def array(self, shape, dtype):
        shape, rng = self.concrete(shape), self.rng
        if dtype == dtypes.bool_:
            return np.asarray(rng.random(shape) < 0.5)
        odd = rng.random(shape) < self.oddness
        if dtypes.is_integer(dtype):
            limits = np.iinfo(dtype)
            values = np.asarray(rng.integers(-4, 9, shape)).astype(dtype)
            wide = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
            ends = rng.choice(np.array([limits.min, limits.max], dtype), shape)
            return np.where(odd, np.where(rng.random(shape) < 0.5, wide, ends), values)
        values = rng.integers(-2, 3, shape) if self.whole else rng.normal(size=shape)
        with np.errstate(all="ignore"):
            return np.where(odd, rng.choice(SPECIAL, shape), values).astype(dtype)

    def given(self, shape, array):
        node = ops.parameter(f"x{len(self.values)}", Type(array.dtype, tuple(shape)))
        self.values[node] = array
        return node

    def parameter(self, shape, dtype):
        self.fit(shape)
        return self.given(shape, self.array(shape, dtype))

    def filled(self, shape, dtype):
        numbers = [0, 1, 1, 2, 3] + [-1] * (dtypes.kind(dtype) in "if")
        if dtypes.is_float(dtype):
            numbers += [0.5, -0.0, 0.1] + SPECIAL * (self.oddness > 0.01)
        return ops.full(shape, self.choice(numbers), dtype)

    def leaf(self, shape, dtype):
        self.fit(shape)
        draw = self.random.random()
        if draw < 0.1:
            return self.filled(shape, dtype)
        if draw < 0.14 and all(isinstance(size, int) for size in shape) and not self.large:
            return self.choice([ops.data, lambda x: ops.constant(x, dtype)])(
                self.array(shape, dtype)
            )
        if draw < 0.18 and shape and dtype != dtypes.bool_:
            axis = self.between(0, len(shape) - 1)
            others = [other for other in range(len(shape)) if other != axis]
            return ops.broadcast(ops.Iota(shape[axis], dtype)(), shape, others)
        if draw < 0.2:
            return ops.broadcast_to(ops.cast(ops.Size(self.size())(), dtype), shape)
        return self.parameter(shape, dtype)

    def pick(self, kinds="biuf", rank=0):
        """Mostly a recent node, so that graphs grow deep."""
        options = [x for x in self.nodes if x.rank >= rank]
        if not options or self.chance(0.08):
            shape = self.shape()
            shape += tuple(self.size() for _ in range(rank - len(shape)))
            self.nodes.append(self.leaf(shape, self.dtype(kinds)))
            return self.nodes[-1]
        x = options[-1] if self.chance(0.6) else self.choice(options)
        return x if dtypes.kind(x.dtype) in kinds else ops.cast(x, self.dtype(kinds))

    def like(self, shape, dtype):
        """Some node of this type: an old one, a broadcast, a transposed input or a new leaf."""
        shape = tuple(shape)
        self.fit(shape)
        if (old := [x for x in self.nodes if x.shape == shape]) and self.chance(0.5):
            return ops.cast(self.choice(old), dtype)
        if (axes := self.subset(range(len(shape)))) and self.chance(0.5):
            kept = [size for axis, size in enumerate(shape) if axis not in axes]
            return ops.broadcast(self.like(kept, dtype), shape, axes)
        if len(shape) > 1 and self.chance(0.2):
            return ops.transpose(self.leaf(shape[::-1], dtype), range(len(shape))[::-1])
        return self.leaf(shape, dtype)

    def ids(self, shape, size, masked):
        """Checked indices into `size` rows. Now and then one is out of range."""
        self.fit(shape)
        dtype = self.choice([dtypes.int32] * 8 + [*dtypes.SIGNED, *dtypes.UNSIGNED])
        low = -1 if masked and dtypes.kind(dtype) == "i" else 0
        high = min(max(known(size, self.sizes), 1), np.iinfo(dtype).max)
        if isinstance(size, int) and size and self.chance(0.15):
            computed = ops.Remainder()(self.like(shape, dtype), ops.full(shape, high, dtype))
            return ops.CheckIndex(low, size, "ids")(computed)
        array = np.asarray(self.rng.integers(0, high, self.concrete(shape)))
        array = np.where(self.rng.random(array.shape) < self.choice([0, 0.3, 0.9]), low, array)
        if array.size and self.chance(0.03):
            array.flat[self.between(0, array.size - 1)] = self.choice([high, -2, 2**31, 2**40])
        return ops.CheckIndex(low, size, "ids")(self.given(shape, array.astype(dtype)))

    def case(self, outputs, updated):
        used = set(ordered(outputs))
        inputs = {x: array for x, array in self.values.items() if x in used}
        donations = {}
        for position, x in enumerate(outputs):
            options = [
                n for n, p in enumerate(inputs) if p.type == x.type and n not in donations.values()
            ]
            if options and self.chance(0.8 if x in updated else 0.25):
                own = [n for n in options if list(inputs)[n] is updated.get(x)]
                donations[position] = self.choice(own or options)
        return Case(inputs, outputs, self.sizes, donations, self.choice([1, 2, 3, 16]))


class TooLargeError(Exception):
    """The move would make a tensor too large to be quick."""
