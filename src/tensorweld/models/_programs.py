"""A decoder's compiled functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import tensorweld as tw
from tensorweld import nn
from tensorweld.models._decoder import Decoder
from tensorweld.models._places import Abreast, Places, Run

# One program serves all like groups of layers, so tracing takes the same time at any depth.
GROUP = 6
# Another call for every token is taken to cost as much as tracing so many layers.
_CALL = 1

# Longer chunks make better products; shorter ones skip more of what the causal mask hides.
CHUNK = 256
_USUAL = {"tokens": CHUNK, "past": 512, "end": 512}

_Flat: TypeAlias = tuple[list[tw.Tensor], Any]  # a layer's leaves and its structure


class Steps(NamedTuple):
    """A group of layers for a single token, for any other number, and for several sequences.

    Each takes the rows, where they stand and the caches, and gives the rows and the
    caches. The arguments are all arrays, which `jit` is quickest to take.
    """

    one: Callable[..., Any]
    many: Callable[..., Any]
    abreast: Callable[..., Any]


class Group(NamedTuple):
    steps: Steps
    caches: slice  # of the keys and the values of all layers, in turn


class Programs:
    """The functions, and what a cache of keys and values must know of the layers.

    Attributes:
        layers: groups of one, for prompts, which wait for tracing and hardly notice more calls.
        groups: larger ones, for the tokens that follow.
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
        flat = [tw.tree.flatten(layer) for layer in decoder.layers]
        kinds = _kinds(flat)
        self.layers = _groups(flat, kinds, 1, where)
        self.groups = _groups(flat, kinds, group_size(kinds), where)
        rows = {0: "tokens"}
        self.embed = tw.jit(decoder.embed, dynamic_axes={"ids": rows, "positions": rows}, **where)
        self.all_logits = tw.jit(decoder.logits, dynamic_axes={"x": rows}, **where)
        self.last_logits = tw.jit(
            lambda x: decoder.logits(x[-1]), dynamic_axes={"x": rows}, **where
        )
        self.logits_abreast = tw.jit(decoder.logits, **where)


def _groups(
    layers: Sequence[_Flat], kinds: Sequence[int], count: int, where: dict[str, Any]
) -> list[Group]:
    steps: dict[Hashable, Any] = {}
    groups = []
    for start in range(0, len(layers), count):
        members, key = layers[start : start + count], tuple(kinds[start : start + count])
        if key not in steps:
            steps[key] = _steps([(len(leaves), structure) for leaves, structure in members], where)
        weights = [x for leaves, _ in members for x in leaves]
        own = Steps(*(step._ending_in(*weights) for step in steps[key]))
        groups.append(Group(own, slice(2 * start, 2 * (start + len(members)))))
    return groups


def _kinds(layers: Sequence[_Flat]) -> list[int]:
    """A number for each layer. They may differ in their windows, and in how weights are stored."""
    numbers: dict[Hashable, int] = {}
    return [
        numbers.setdefault((structure, *[x.dtype for x in leaves]), len(numbers))
        for leaves, structure in layers
    ]


def group_size(kinds: Sequence[int]) -> int:
    """How many layers to run in a call, where like layers have the same kind."""

    def cost(count: int) -> float:
        groups = [tuple(kinds[n : n + count]) for n in range(0, len(kinds), count)]
        return sum(map(len, set(groups))) + _CALL * len(groups)

    return min(range(GROUP, 0, -1), key=cost)


def _steps(layouts: Sequence[tuple[int, Any]], where: dict[str, Any]) -> Steps:
    """Without their weights, which they take last."""

    def layers(x: tw.Tensor, places: Places, rest: Sequence[tw.Tensor]) -> Any:
        written: list[tw.Tensor] = []
        weights = rest[2 * len(layouts) :]
        for n, (count, structure) in enumerate(layouts):
            layer, weights = tw.tree.unflatten(structure, weights[:count]), weights[count:]
            x, cache = layer(x, nn.KeyValueCache(*rest[2 * n : 2 * n + 2]), places)
            written += cache
        return x, *written

    def one(x: Any, position: Any, end: Any, skipped: Any, long: Any, *rest: Any) -> Any:
        return layers(x, Run(1, position, end.shape[0], skipped.shape[0], long != 0), rest)

    def many(x: Any, past: Any, skipped: Any, long: Any, *rest: Any) -> Any:
        rows, start = x.shape[0], past.shape[0]
        return layers(x, Run(rows, start, start + rows, skipped.shape[0], long != 0), rest)

    def abreast(x: Any, positions: Any, end: Any, long: Any, *rest: Any) -> Any:
        return layers(x, Abreast(positions, end.shape[0], long), rest)

    def compiled(step: Callable[..., Any], first: int, axis: int, sizes: dict[int, str]) -> Any:
        """The caches are the arguments from `first` on, and their capacity is along `axis`."""
        caches = range(first, first + 2 * len(layouts))
        axes = {n: {0: name} for n, name in sizes.items()} | {n: {axis: "room"} for n in caches}
        usual = {name: _USUAL[name] for name in sizes.values() if name in _USUAL}
        return tw.jit(
            step, donate_argnums=tuple(caches), dynamic_axes=axes, usual_sizes=usual, **where
        )

    return Steps(
        compiled(one, 5, 1, {2: "end", 3: "skipped"}),
        compiled(many, 4, 1, {0: "tokens", 1: "past", 2: "skipped"}),
        compiled(abreast, 4, 2, {2: "end"}),
    )
