"""The networks that `tensorweld train --net` knows by name."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from .._errors import ChessError
from .features import king_buckets, material_count
from .network import Network, perspective_network
from .stockfish import stockfish_network
from .threat_network import threat_network

KING_BUCKETS = (0, 1, 2, 3, 4, 4, 5, 5, *[6] * 4, *[7] * 4, *[8] * 8, *[9] * 8)
NETWORKS = ("small", "wide", "kings", "deep", "threats", "stockfish")
_ENGINES: dict[str, Callable[..., Network]] = {
    "threats": threat_network,
    "stockfish": stockfish_network,
}


def standard_network(
    net: str, hidden: int | None = None, *, name: str | None = None, **options: Any
) -> Network:
    """One of `NETWORKS`. `options` are those of `perspective_network`.

    - small: (768 → 128)×2 → 1.
    - wide: (768 → 1024)×2 → 1, in 8 material buckets.
    - kings: the same, with 10 mirrored, factorised king buckets.
    - deep: those inputs → 1024, multiplied pairwise → 16 → 32 → 1, in 8 material buckets.
    - threats: Stormphrax's, with threats and pawn pairs. Its options are `quantisation_aware`,
      and the `slots` of `threats`.
    - stockfish: Stockfish 15.1's. Its one option is `quantisation_aware`.
    """
    if net not in NETWORKS:
        raise ChessError(f"there is no network {net!r}; choose from {', '.join(NETWORKS)}")
    name = net if name is None else name
    if hidden is None:
        hidden = 128 if net == "small" else 1024
    if net in _ENGINES:
        return _ENGINES[net](name, hidden, **_engines_options(net, options))
    if "slots" in options:
        raise ChessError(f"slots is a setting of threats; {net} has room for any position")
    design: dict[str, Any] = {} if net == "small" else {"buckets": material_count(8)}
    if net in ("kings", "deep"):
        design |= {"features": king_buckets(KING_BUCKETS, mirrored=True), "factorised": True}
    if net == "deep":
        design["layers"] = (16, 32)
    return perspective_network(name, hidden, **design | options)


def _engines_options(net: str, options: dict[str, Any]) -> dict[str, Any]:
    fixed = {"activation": "crelu", "three_way": False}
    own = {name: x for name, x in options.items() if name not in fixed or x != fixed[name]}
    for name in own.keys() - inspect.signature(_ENGINES[net]).parameters.keys():
        raise ChessError(
            f"the engine's file fixes the design of {net}, so {name} cannot be {own[name]!r}"
        )
    return own
