"""Network architectures, each with the layout in which it is exported."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import tensorweld as tw
from tensorweld import nn
from tensorweld._flags import check_flags

from .._errors import ChessError
from .board import SLOTS, Board
from .export import SaveEntry, SaveList, standard_save_list
from .features import BLOCK, FeatureSet, OutputBuckets, chess768, king_buckets, material_count

KING_BUCKETS = (0, 1, 2, 3, 4, 4, 5, 5, *[6] * 4, *[7] * 4, *[8] * 8, *[9] * 8)
NETWORKS = ("small", "wide", "kings", "deep")
ACTIVATIONS = {"screlu": nn.screlu, "crelu": nn.crelu}
MOST_HIDDEN = 1 << 20
HALF_LIMITS = (-0.99, 0.99)  # a table and its factoriser are added up on export


@dataclass(frozen=True)
class Network:
    """An architecture and its export.

    Args:
        name: names its checkpoints.
        forward: declares the weights and returns the output for a board: `[batch, 1]`, which is
            the score over the evaluation scale, or `[batch, 3]`, logits of a loss, draw and win.
        save_list: the layout of `quantised.bin`.
        weight_limits: limits for some weights, which replace the optimiser's general ones.
        settings: whatever else tells this network from others. A resumed run is checked against
            these and the weights' shapes, since code cannot be compared.
    """

    name: str
    forward: Callable[[tw.GraphBuilder, Board], tw.Tensor]
    save_list: SaveList
    _: KW_ONLY
    weight_limits: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.-]{0,149}", self.name):
            raise ChessError(
                f"the name {self.name!r} goes into file names, so it must be up to 150 letters, "
                "digits, '_', '.' and '-'"
            )


def fake_quantise(x: tw.Tensor, scale: float) -> tw.Tensor:
    """`x` rounded to multiples of `1 / scale` as the export rounds it, with the gradient of `x`."""
    scaled = tw.stop_gradient(x) * scale
    whole = tw.trunc(scaled)
    return (whole + tw.trunc(2 * (scaled - whole))) / scale + (x - tw.stop_gradient(x))


def perspective_network(
    name: str,
    hidden: int,
    *,
    features: FeatureSet | None = None,
    buckets: OutputBuckets | None = None,
    factorised: bool = False,
    layers: Sequence[int] = (),
    activation: str = "screlu",
    three_way: bool = False,
    quantisation_aware: bool = False,
    qa: int = 255,
    qb: int = 64,
) -> Network:
    """The usual design: both perspectives go through layer `l0`, are joined, and go through `l1`.

    Args:
        hidden: the width of `l0`.
        features: `chess768()` by default.
        buckets: output buckets, for every layer after `l0`.
        factorised: add a shared block `l0f` of 768 rows to each block of `l0w`.
        layers: the widths of further hidden layers. With any, each perspective is taken through
            crelu and `pairwise_mul`, and the export has `l1w` as i8 and all that follows as f32.
        activation: screlu or crelu.
        three_way: three outputs, for a loss, a draw and a win.
        quantisation_aware: train on the weights as they will be rounded by the export.
        qa: the export's scale for `l0`.
        qb: the export's scale for `l1w`.
    """
    check_flags(
        "perspective_network",
        factorised=factorised,
        three_way=three_way,
        quantisation_aware=quantisation_aware,
    )
    features = features or chess768()
    if activation not in ACTIVATIONS:
        raise ChessError(f"activation {activation!r} is not one of {', '.join(ACTIVATIONS)}")
    if hidden < 1 or (layers and hidden % 2):
        raise ChessError(f"hidden must be positive{' and even' * bool(layers)}, not {hidden}")
    if max([hidden, *layers]) > MOST_HIDDEN:
        raise ChessError(f"hidden, and each later layer's width, may be at most {MOST_HIDDEN:,}")
    if factorised and features.size % BLOCK:
        raise ChessError(f"a factoriser needs blocks of {BLOCK} inputs, not {features.size}")
    widths, activate = [*layers, 3 if three_way else 1], ACTIVATIONS[activation]
    save_list = _save_list(len(widths), buckets is not None, factorised, qa, qb)
    scales = {e.name: e.scale for e in save_list if quantisation_aware and e.dtype != "f32"}

    def exported(layer: tw.Affine) -> tw.Affine:
        tensors = {f"{layer.name}w": layer.weights, f"{layer.name}b": layer.bias}
        rounded = [fake_quantise(x, scales[n]) if n in scales else x for n, x in tensors.items()]
        return tw.Affine(layer.name, *rounded)

    def forward(b: tw.GraphBuilder, board: Board) -> tw.Tensor:
        first = exported(_first_layer(b, features.size, hidden, factorised))
        sides = [first(side) for side in features(board)]
        halves = [nn.pairwise_mul(nn.crelu(x)) if layers else activate(x) for x in sides]
        x, count = tw.concat(halves, axis=-1), buckets.count if buckets else 1
        bucket = buckets.bucket(board) if buckets else None
        for number, width in enumerate(widths, 1):
            board.activations[f"l{number - 1}"] = x
            x = exported(b.affine(f"l{number}", x.shape[-1], width * count))(x)
            x = x if bucket is None else nn.select(x, bucket, count)
            x = activate(x) if number < len(widths) else x
        return x

    settings = {
        "hidden": hidden,
        "features": str(features),
        "buckets": buckets and f"{buckets.count} by {buckets}",
        "activation": activation,
        "three_way": three_way,
        "quantisation_aware": quantisation_aware and f"on, with scales {qa} and {qb}",
    }
    limits = dict.fromkeys(["l0w", "l0f"] if factorised else [], HALF_LIMITS)
    return Network(name, forward, save_list, weight_limits=limits, settings=settings)


def standard_network(
    net: str, hidden: int | None = None, *, name: str | None = None, **options: Any
) -> Network:
    """One of `NETWORKS`. `options` are those of `perspective_network`.

    - small: (768 → 128)×2 → 1.
    - wide: (768 → 1024)×2 → 1, in 8 material buckets.
    - kings: the same, with 10 mirrored, factorised king buckets.
    - deep: those inputs → 1024, multiplied pairwise → 16 → 32 → 1, in 8 material buckets.
    """
    if net not in NETWORKS:
        raise ChessError(f"there is no network {net!r}; choose from {', '.join(NETWORKS)}")
    design: dict[str, Any] = {} if net == "small" else {"buckets": material_count(8)}
    if net in ("kings", "deep"):
        design |= {"features": king_buckets(KING_BUCKETS, mirrored=True), "factorised": True}
    if net == "deep":
        design["layers"] = (16, 32)
    if hidden is None:
        hidden = 128 if net == "small" else 1024
    return perspective_network(net if name is None else name, hidden, **design | options)


def _first_layer(b: tw.GraphBuilder, inputs: int, hidden: int, factorised: bool) -> tw.Affine:
    layer = b.affine("l0", inputs, hidden, effective_inputs=SLOTS if inputs > BLOCK else None)
    if not factorised:
        return layer
    shared = tw.tile(b.weights("l0f", (BLOCK, hidden)), (inputs // BLOCK, 1))
    return tw.Affine(layer.name, layer.weights + shared, layer.bias)


def _save_list(depth: int, bucketed: bool, factorised: bool, qa: int, qb: int) -> list[SaveEntry]:
    factoriser = "l0f" if factorised else None
    entries = standard_save_list(qa=qa, qb=qb, output_buckets=bucketed, factoriser=factoriser)
    if depth > 1:
        entries[2:] = [SaveEntry("l1w", "i8", qb, transpose=True), SaveEntry("l1b")]
    for number in range(2, depth + 1):
        entries += [SaveEntry(f"l{number}w", transpose=True), SaveEntry(f"l{number}b")]
    return entries
