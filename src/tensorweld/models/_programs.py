"""A decoder's compiled functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import tensorweld as tw
from tensorweld import nn
from tensorweld.models._decoder import Decoder
from tensorweld.models._places import Abreast, Places, Run

# One program serves all like groups of layers, so tracing takes the same time at any depth.
GROUP = 3
# Another call for every token is taken to cost as much as tracing this much of a layer.
_CALL = 0.25


class Steps(NamedTuple):
    """A group of layers for a single token, for any other number, and for several sequences.

    Each takes the rows, the caches that it writes in place, the weights, and where the rows stand.
    """

    one: Callable[..., Any]
    many: Callable[..., Any]
    abreast: Callable[..., Any]


class Group(NamedTuple):
    steps: Steps
    # A flat list, since taking modules apart on every call would show in a token's time.
    weights: list[tw.Tensor]
    layers: int


class Programs:
    """The functions, and what a cache of keys and values must know of the layers.

    Attributes:
        window: how many tokens the sliding layers see, or 0 if there are none.
        short_length: beyond this, a sequence's rotary frequencies change.
    """

    def __init__(self, decoder: Decoder, device: str | None, threads: int | None) -> None:
        self.decoder, self.device = decoder, device
        attention = decoder.layers[0].self_attn
        self.kv_heads, self.head_width = attention.kv_heads, attention.head_width
        self.window = max(layer.self_attn.window or 0 for layer in decoder.layers)
        self.short_length = attention.rotary.short_length if attention.rotary else math.inf

        where: dict[str, Any] = {"device": device, "threads": threads}
        self.groups = _groups(decoder, where)
        rows = {0: "tokens"}
        self.embed = tw.jit(decoder.embed, dynamic_axes={"ids": rows, "positions": rows}, **where)
        self.all_logits = tw.jit(decoder.logits, dynamic_axes={"x": rows}, **where)
        self.last_logits = tw.jit(
            lambda x: decoder.logits(x[-1]), dynamic_axes={"x": rows}, **where
        )
        self.logits_abreast = tw.jit(decoder.logits, **where)


def _groups(decoder: Decoder, where: dict[str, Any]) -> list[Group]:
    """Layers may differ in their windows, and in how their weights are stored."""
    flat = [tw.tree.flatten(layer) for layer in decoder.layers]
    numbers: dict[Hashable, int] = {}
    kinds = [
        numbers.setdefault((structure, *[x.dtype for x in leaves]), len(numbers))
        for leaves, structure in flat
    ]
    count = group_size(kinds)
    steps: dict[Hashable, Steps] = {}
    groups = []
    for start in range(0, len(flat), count):
        members, key = flat[start : start + count], tuple(kinds[start : start + count])
        if key not in steps:
            steps[key] = _steps([(len(leaves), structure) for leaves, structure in members], where)
        groups.append(Group(steps[key], [x for leaves, _ in members for x in leaves], len(members)))
    return groups


def group_size(kinds: Sequence[int]) -> int:
    """How many layers to run in a call, where like layers have the same kind."""

    def cost(count: int) -> float:
        groups = [tuple(kinds[n : n + count]) for n in range(0, len(kinds), count)]
        return sum(map(len, set(groups))) + _CALL * len(groups)

    return min(range(GROUP, 0, -1), key=cost)


def _steps(layouts: Sequence[tuple[int, Any]], where: dict[str, Any]) -> Steps:
    def layers(x: tw.Tensor, caches: Any, weights: Any, places: Places) -> Any:
        written: list[tw.Tensor] = []
        for n, (count, structure) in enumerate(layouts):
            layer, weights = tw.tree.unflatten(structure, weights[:count]), weights[count:]
            x, cache = layer(x, nn.KeyValueCache(*caches[2 * n : 2 * n + 2]), places)
            written += cache
        return x, written

    def run(
        x: tw.Tensor, caches: Any, weights: Any, past: Any, skipped: Any = None, long: Any = None
    ) -> Any:
        first = 0 if skipped is None else skipped.shape[0]
        return layers(x, caches, weights, Run(x.shape[0], past.shape[0], first, long))

    def abreast(
        x: tw.Tensor, caches: Any, weights: Any, positions: Any, end: Any, long: Any = None
    ) -> Any:
        return layers(x, caches, weights, Abreast(positions, end.shape[0], long))

    how = where | {"donate_argnames": "caches"}
    sizes = {"caches": {1: "capacity"}, "past": {0: "past"}, "skipped": {0: "skipped"}}
    return Steps(
        tw.jit(run, dynamic_axes=sizes, **how),
        tw.jit(run, dynamic_axes=sizes | {"x": {0: "tokens"}}, **how),
        tw.jit(abreast, dynamic_axes={"caches": {2: "capacity"}, "end": {0: "end"}}, **how),
    )
