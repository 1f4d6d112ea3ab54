"""Which compiled code serves a call on arrays.

The first shapes get code of their own. Axes that then differ become run-time sizes. A few numbers
that shapes depend on are compiled in; if more data decides a shape, the graph runs in pieces.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np

import tensorweld as tw
from tensorweld._frontends import values
from tensorweld._frontends.compiling import Bound, Compiled, Input, Options
from tensorweld._frontends.sizes import Dim, Sizes, Symbol

Feeds = Mapping[str, np.ndarray]

_FEW = 16  # elements of an input that may be compiled in
_MOST_PROGRAMS, _MOST_SITES = 64, 4096
_MOST_PACKED = 4  # programs that each keep a copy of the weights, in the order that suits them


class Runner:
    """For one set of input names, and one list of outputs."""

    def __init__(
        self, translate: Callable[[dict[str, tw.Tensor]], list[tw.Tensor]], options: Options
    ) -> None:
        self._translate, self._options = translate, options
        self._compiled_in: frozenset[str] = frozenset()
        self._in_pieces = ""  # why
        self._first: dict[str, tuple[int, ...]] = {}
        self._varying: set[tuple[str, int]] = set()
        self._programs: list[tuple[Hashable, Compiled]] = []
        self._sites: dict[Hashable, tuple[Bound, list[str]]] = {}

    def __call__(self, feeds: Feeds) -> list[np.ndarray]:
        site = self._sites.get(self._key(feeds))
        if not site and (found := self._program(feeds)):
            if len(self._sites) >= _MOST_SITES:
                self._sites.clear()
            program, sizes = found
            site = program.bound(sizes), [x.title for x in program.inputs]
            self._sites[self._key(feeds)] = site
        if site:
            return site[0]([feeds[name] for name in site[1]])
        device = self._options.device
        results = self._translate({name: tw.asarray(x, device=device) for name, x in feeds.items()})
        tw.eval(results)
        return [*map(np.array, results)]

    def plan(self, feeds: Feeds) -> tw.Plan:
        if not (found := self._program(feeds)):
            raise tw.TraceError(f"the model runs in pieces, and has no one plan: {self._in_pieces}")
        program, sizes = found
        return program.plan(sizes, [feeds[x.title] for x in program.inputs])

    def _key(self, feeds: Feeds) -> Hashable:
        return *(x.shape for x in feeds.values()), self._numbers(feeds)

    def _numbers(self, feeds: Feeds) -> Hashable:
        return tuple((name, feeds[name].shape, feeds[name].tobytes()) for name in self._compiled_in)

    def _program(self, feeds: Feeds) -> tuple[Compiled, Sizes] | None:
        while not self._in_pieces:
            numbers = self._numbers(feeds)
            for key, program in self._programs:
                sizes = _sizes(program.inputs, feeds) if key == numbers else None
                if sizes is not None and program.serves(sizes):
                    return program, sizes
            try:
                program, sizes = self._compile(feeds)
            except values.UnknownValueError as error:
                self._adapt(error, feeds)
            else:
                if len(self._programs) == _MOST_PROGRAMS:
                    self._sites.clear()
                self._programs = [*self._programs[1 - _MOST_PROGRAMS :], (numbers, program)]
                return program, sizes
        return None

    def _adapt(self, error: values.UnknownValueError, feeds: Feeds) -> None:
        wanted = set(error.inputs) - self._compiled_in
        if wanted and all(name in feeds and _is_setting(feeds[name]) for name in wanted):
            self._compiled_in |= wanted
        else:
            self._in_pieces = str(error)
            warnings.warn(f"the model runs in pieces, which is slower: {error}", stacklevel=5)

    def _compile(self, feeds: Feeds) -> tuple[Compiled, Sizes]:
        given = {name: x for name, x in feeds.items() if name not in self._compiled_in}
        known = {name: values.constant(feeds[name]) for name in self._compiled_in}

        def translate(tensors: list[tw.Tensor]) -> list[tw.Tensor]:
            return self._translate(known | dict(zip(given, tensors, strict=True)))

        inputs, sizes = self._generalised(given)
        options = replace(self._options, keeps_packs=len(self._programs) < _MOST_PACKED)
        if sizes:
            try:
                return Compiled(translate, inputs, sizes, options), sizes
            except tw.TensorweldError:
                pass  # an error of the caller's comes again, in numbers that they know
        return Compiled(translate, [x.at(sizes) for x in inputs], {}, options), {}

    def _generalised(self, feeds: Feeds) -> tuple[list[Input], Sizes]:
        """Axes that were and are equal share a symbol. 0 and 1 broadcast, and so stay numbers."""
        symbols: dict[tuple[int, int], Symbol] = {}
        inputs = []
        for name, x in feeds.items():
            first = self._first.setdefault(name, x.shape)
            shape: list[Dim] = [*x.shape]
            for axis, pair in enumerate(zip(first, x.shape, strict=False)):
                if pair[0] != pair[1]:
                    self._varying.add((name, axis))
                if (name, axis) in self._varying and pair[1] > 1:
                    shape[axis] = symbols.setdefault(pair, Symbol(f"size{len(symbols)}")).index
            inputs.append(Input(name, x.dtype, tuple(shape)))
        return inputs, {symbol: size for (_, size), symbol in symbols.items()}


def _is_setting(x: np.ndarray) -> bool:
    """Floats are likely to be data, with other values in every call."""
    return x.size <= _FEW and x.ndim <= 1 and x.dtype.kind in "biu"


def _sizes(inputs: Sequence[Input], feeds: Feeds) -> Sizes | None:
    found: dict[Dim, int] = {}
    for name, _, shape, _ in inputs:
        if len(shape) != feeds[name].ndim:
            return None
        for size, now in zip(shape, feeds[name].shape, strict=True):
            if (size if isinstance(size, int) else found.setdefault(size, max(now, 2))) != now:
                return None
    return {Symbol(str(size)): now for size, now in found.items()}
