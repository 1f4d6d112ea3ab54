"""Order the first layer's neurons so that zeros cluster, which an engine's sparse product skips."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

import tensorweld as tw

from .._data.records import Array
from .._errors import ChessError
from .._integers.description import Description, Step
from .._integers.files import write_tensor
from .._integers.opening import Opened
from .evaluator import Evaluator

GROUP = 4  # engines test four bytes at a time
_MOST_POSITIONS, _MOST_NEURONS = 16_384, 16_384


def sorted_plain(
    opened: Opened, evaluator: Evaluator, tensors: Mapping[str, tw.Tensor], records: Array
) -> bytes:
    description = opened.description
    steps, products = first_layer(description)
    # Neurons that meet, as in a pairwise product, lie a multiple of this apart and move together.
    count = math.gcd(*(x.width for x in steps), *(x.start for x in steps))
    if count > _MOST_NEURONS or not len(records):
        raise ChessError(f"sorting needs positions, and takes up to {_MOST_NEURONS:,} neurons")
    names = [*{x.inputs[0] for x in products}]
    chunks = evaluator.chunks(records[:_MOST_POSITIONS], tensors, names)
    order = _clustered(
        np.concatenate([x[n].reshape(-1, count) != 0 for x in chunks for n in names])
    )
    plain = bytearray(opened.plain)
    for name in {name for step in (*steps, *products) for name in step.tensors}:
        values, by_rows = opened.integers[name], any(name in x.tensors for x in products)
        blocks = values.reshape(-1, count, math.prod(values.shape[1:]) if by_rows else 1)
        write_tensor(plain, description.tensor(name), blocks.take(order, axis=1))
    return bytes(plain)


def first_layer(description: Description) -> tuple[list[Step], list[Step]]:
    """The steps between the accumulators and the first products, and those products."""
    origins: dict[str, list[Step]] = {}  # of the steps that no product comes before
    products = []
    for step in description.steps:
        earlier = [origins.get(name) for name in step.inputs if step.op != "accumulate"]
        if None not in earlier and step.op == "product":
            products.append(step)
        elif None not in earlier:
            origins[step.name] = [*{x.name: x for y in earlier for x in y or ()}.values(), step]
    steps = [*{x.name: x for product in products for x in origins[product.inputs[0]]}.values()]
    inside, tensors = {x.name for x in steps}, {y for x in (*steps, *products) for y in x.tensors}
    for step in (x for x in description.steps if x not in products):
        meets = not (inside.isdisjoint(step.inputs) and tensors.isdisjoint(step.tensors))
        if (step.op == "sum") if step.name in inside else meets:
            raise ChessError(
                f"the neurons cannot be sorted, since {step.name} depends on their order"
            )
    if not products:
        raise ChessError("the neurons cannot be sorted, since no layer follows the first")
    return steps, products


def _clustered(active: Array) -> Array:
    """Start each group with the quietest neuron left, and add those that wake it least often."""
    bits = np.ascontiguousarray(np.packbits(active.T, axis=1))
    bits = np.pad(bits, [(0, 0), (0, -bits.shape[1] % 8)]).view(np.uint64)
    left, order = np.arange(len(bits)), list[int]()
    while len(left):
        if len(order) % GROUP == 0:
            awake = np.zeros_like(bits[0])
        best = np.bitwise_count(bits[left] | awake).sum(axis=1).argmin()
        order.append(left[best])
        awake, left = awake | bits[left[best]], np.delete(left, best)
    return np.array(order)


def silent_share(values: Array) -> float:
    """Of the groups in a layer's inputs, those that are all zero."""
    whole = values[:, : values.shape[1] // GROUP * GROUP]
    return float((whole.reshape(-1, GROUP) == 0).all(axis=1).mean()) if whole.size else 0.0
