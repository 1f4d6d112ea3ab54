"""A stretch of torch's graph that we compile, as a function of torch's tensors."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx

import tensorweld as tw
from tensorweld import Tensor
from tensorweld._core.index import known
from tensorweld._frontends.compiling import Bound, Compiled, Input, Options
from tensorweld._frontends.sizes import Dim, Sizes
from tensorweld._frontends.torch import memory
from tensorweld._frontends.torch.nodes import example, is_random, translated
from tensorweld._frontends.torch.symbols import Symbols, evaluated, expression

_MOST_PROGRAMS, _MOST_SITES = 64, 4096


class _Site(NamedTuple):
    """For one set of sizes."""

    run: Bound
    readers: list[Callable[[Any], np.ndarray]]
    writers: list[memory.Writer]


class Segment:
    """It takes the values of `arguments`, and gives those of `outputs` with torch's strides.

    At sizes for which it cannot be translated, it tells `lacks` and runs in torch.
    """

    def __init__(
        self,
        nodes: Sequence[fx.Node],
        outputs: Sequence[fx.Node],
        options: Options,
        lacks: Callable[[Sequence[str]], None],
    ) -> None:
        self._nodes, self._outputs, self._options, self._lacks = nodes, outputs, options, lacks
        inside = set(nodes)
        read = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside)
        self._tensors, self._floats, self._integers = (
            [x for x in read if isinstance(example(x), kind)]
            for kind in (torch.Tensor, torch.SymFloat | float, torch.SymInt | int)
        )
        self.arguments = [*self._tensors, *self._floats, *self._integers]
        self._orders = {x: memory.order_of(example(x)) for x in (*self._tensors, *outputs)}
        self._free = [
            (n, axis)
            for n, x in enumerate(self._tensors)
            for axis, size in enumerate(example(x).shape)
            if not expression(size).is_Integer
        ]
        self._expressions = [
            *(expression(example(self._tensors[n]).shape[axis]) for n, axis in self._free),
            *(expression(example(x)) for x in self._integers),
        ]
        self._symbols = Symbols(self._expressions)
        self._dims = [*map(self._symbols.of, self._expressions)]
        self._random = any(map(is_random, nodes))
        self._general: list[Compiled] = []
        self._sites: dict[tuple[int, ...], _Site | None] = {}

    def run(self, *given: Any) -> list[Any]:
        first = len(given) - len(self._integers)
        numbers = (*(given[n].shape[axis] for n, axis in self._free), *given[first:])
        try:
            site = self._sites[numbers]
        except KeyError:
            if len(self._sites) >= _MOST_SITES:
                self._sites.clear()
            site = self._sites[numbers] = self._site(numbers)
        if site is None:
            return self._in_torch(given)
        run, readers, writers = site
        arrays = [read(x) for read, x in zip(readers, given, strict=False)]
        if self._random:  # from torch's generator, so that `torch.manual_seed` governs it
            arrays.append(torch.empty((), dtype=torch.int64, device="cpu").random_().numpy())
        return [write(y) for write, y in zip(writers, run(arrays), strict=True)]

    def _in_torch(self, given: Sequence[Any]) -> list[Any]:
        values = dict(zip(self.arguments, given, strict=True))
        for node in self._nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)
        return [values[y] for y in self._outputs]

    def _site(self, numbers: tuple[int, ...]) -> _Site | None:
        try:
            program, sizes = self._program(numbers)
        except (tw.ShapeError, tw.TraceError) as error:
            self._lacks([f"a translation at these sizes ({error})"])
            return None
        readers: list[Callable[[Any], np.ndarray]] = [
            memory.Reader(example(x).dtype, shape, self._orders[x])
            for x, shape in zip(self._tensors, self._shapes(numbers), strict=True)
        ]
        readers += [lambda x: np.asarray(x, np.float64)] * len(self._floats)
        values = dict(zip(self._expressions, map(expression, numbers), strict=True))
        writers = [
            memory.Writer(self._orders[y], evaluated(example(y).stride(), values))
            for y in self._outputs
        ]
        return _Site(program.bound(sizes), readers, writers)

    def _program(self, numbers: tuple[int, ...]) -> tuple[Compiled, Sizes]:
        sizes = self._symbols.bound(zip(self._expressions, numbers, strict=True))
        possible = all(x.low <= size <= x.high for x, size in sizes.items())
        if sizes and possible and tuple(known(x, sizes) for x in self._dims) == numbers:
            for program in self._general:
                if program.serves(sizes):
                    return program, sizes
            try:
                program = self._compiled(self._dims, sizes)
            except tw.TensorweldError:
                pass  # torch knows more about these sizes than their expressions tell
            else:
                self._general = [*self._general[1 - _MOST_PROGRAMS :], program]
                return program, sizes
        return self._compiled(numbers, {}), {}

    def _shapes(self, dims: Sequence[Dim]) -> list[list[Any]]:
        free = dict(zip(self._free, dims, strict=False))
        return [
            [
                free[n, axis] if (n, axis) in free else int(expression(size))
                for axis, size in enumerate(example(x).shape)
            ]
            for n, x in enumerate(self._tensors)
        ]

    def _compiled(self, dims: Sequence[Dim], sizes: Sizes) -> Compiled:
        inputs = [
            Input(x.name, memory.DTYPES[example(x).dtype], tuple(shape[n] for n in self._orders[x]))
            for x, shape in zip(self._tensors, self._shapes(dims), strict=True)
        ]
        inputs += [Input(x.name, tw.float64, (), weak=True) for x in self._floats]
        inputs += [Input("seed", tw.int64, ())] * self._random

        def translate(given: list[Tensor]) -> list[Tensor]:
            values: dict[fx.Node, Any] = dict(zip(self.arguments, given, strict=False))
            values.update(zip(self._integers, dims[len(self._free) :], strict=True))
            for x in self._tensors:
                values[x] = tw.permute_dims(values[x], memory.inverse(self._orders[x]))
            keys = (tw.random.fold_in(tw.random.key(given[-1]), n) for n in itertools.count())
            for node in self._nodes:
                values[node] = translated(node, values, keys.__next__)
            return [tw.permute_dims(values[y], self._orders[y]) for y in self._outputs]

        return Compiled(translate, inputs, sizes, self._options)
