"""What quantisation does to a network on real positions: its error, its sums and its neurons."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from .._data.records import Array
from .._integers.description import Step, Stored, unpacked
from .._networks.export import SaveEntry, transformed
from .evaluator import Evaluator
from .loading import IntegerNetwork
from .ranges import product_limits, worst_cases

_GROWING = ("accumulate", "product", "sum", "multiply", "add", "subtract")


class Room(NamedTuple):
    """A step's lowest and highest number, before any wrapping."""

    name: str
    type: str
    seen: tuple[float, float]
    worst: tuple[float, float]
    limits: tuple[float, float]

    def exceeds(self, span: tuple[float, float]) -> bool:
        return bool(span[0] < self.limits[0] or span[1] > self.limits[1])


class Neurons(NamedTuple):
    """For each neuron of a clamp, the share of the positions that hold it at either end."""

    name: str
    low: Array
    high: Array


class Survey(NamedTuple):
    integers: Array
    exact: Array
    has_floats: bool  # whether `exact` had the weights from before their rounding
    rooms: list[Room]
    neurons: list[Neurons]


def survey(network: IntegerNetwork, records: Array, floats: Mapping[str, Array] | None) -> Survey:
    description, steps = network._description, network._steps
    sums = [x for x in steps if x.type != "f64" and (x.op in _GROWING or x.times > 1)]
    clamps, last = [x for x in steps if x.op == "clamp"], steps[-1].name
    # On the CPU, since many a GPU has no float64.
    exact = Evaluator(description, network._inputs(), network._threads, exact=True)
    # A rescaling is watched at its product, and so through its input.
    watched = {x.name: (x.inputs[0], x.times) if x.op == "rescale" else (x.name, 1) for x in sums}
    names = [*dict.fromkeys([last, *(name for name, _ in watched.values())])]
    seen, reals = {name: [np.inf, -np.inf] for name in watched}, []
    for chunk in exact.chunks(records, exact.prepared(dict(_unrounded(network, floats))), names):
        reals.append(chunk[last])
        for name, (source, times) in watched.items():
            low, high = seen[name]
            seen[name] = [
                min(low, chunk[source].min() * times),
                max(high, chunk[source].max() * times),
            ]
    worst = worst_cases(description, network._opened.integers)
    rooms = [
        Room(
            x.name,
            "i64" if x.bits == 64 else x.type,
            (seen[x.name][0], seen[x.name][1]),
            (worst[x.name][0].min(), worst[x.name][1].max()),
            product_limits(x),
        )
        for x in sums
    ]
    integers, neurons = _integers(network, records, clamps)
    return Survey(integers, np.concatenate(reals), floats is not None, rooms, neurons)


def _integers(
    network: IntegerNetwork, records: Array, clamps: list[Step]
) -> tuple[Array, list[Neurons]]:
    last, scores = network._steps[-1].name, []
    neurons = [Neurons(x.name, np.zeros(x.width), np.zeros(x.width)) for x in clamps]
    for chunk in network._evaluator.chunks(
        records, network._tensors, [last, *(x.name for x in clamps)]
    ):
        scores.append(chunk[last])
        for step, (name, low, high) in zip(clamps, neurons, strict=True):
            low += (chunk[name] == (step.low or 0)).sum(axis=0)
            high += 0 if step.high is None else (chunk[name] == step.high).sum(axis=0)
    shares = [Neurons(name, low / len(records), high / len(records)) for name, low, high in neurons]
    return np.concatenate(scores), shares


def _unrounded(
    network: IntegerNetwork, floats: Mapping[str, Array] | None
) -> Iterator[tuple[str, Array]]:
    for tensor in network._description.tensors:
        if floats is None:
            yield tensor.name, network._opened.integers[tensor.name].astype(np.float32)
        else:
            yield tensor.name, transformed(_merging(tensor), floats) * np.float32(tensor.scale)


def _merging(tensor: Stored) -> SaveEntry:
    factors = unpacked(tensor.factors, "int32").tolist() if tensor.factors else None
    return SaveEntry(tensor.name, factoriser=tensor.factoriser, factors=factors)
