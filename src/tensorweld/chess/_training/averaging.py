"""The running mean of the weights at the ends of superbatches."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

import tensorweld as tw

from .._data.records import Array
from .recipe import Recipe
from .tensor_file import pieces


class Average:
    def __init__(self, recipe: Recipe) -> None:
        self._first, self._decay = recipe.average_from, recipe.average_decay
        self.weights: dict[str, Array] = {}  # empty until it begins

    def add(self, graph: tw.Graph, superbatch: int) -> None:
        if self._first is None or superbatch < self._first:
            return
        share = max(1 / (superbatch - self._first + 1), 1 - self._decay)
        for name, weight in graph.get_weights(copy=False).items():
            if name not in self.weights:  # in 16 bits, a long mean would stop moving
                self.weights[name] = weight.astype(
                    np.float64 if weight.itemsize > 4 else np.float32
                )
                continue
            for mean, new in zip(pieces(self.weights[name]), pieces(weight), strict=True):
                mean += (new.astype(mean.dtype) - mean) * share

    @contextmanager
    def in_place_of_weights(self, graph: tw.Graph) -> Iterator[None]:
        own = graph.get_weights() if self.weights else {}
        if own:
            graph.set_weights(self.weights)
        yield
        if own:
            graph.set_weights(own)
