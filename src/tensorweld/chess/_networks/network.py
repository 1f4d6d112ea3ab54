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
from .accumulators import Accumulators, Rounding
from .board import Board
from .export import SaveEntry, SaveList, standard_save_list
from .features import FeatureSet, OutputBuckets, chess768
from .rescaling import marker, rescale

ACTIVATIONS = {"screlu": nn.screlu, "crelu": nn.crelu}
MOST_HIDDEN = 1 << 20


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
    if marker.get():  # integers are rounded already
        return x
    scaled = tw.stop_gradient(x) * scale
    whole = tw.trunc(scaled)
    return (whole + tw.trunc(2 * (scaled - whole))) / scale + (x - tw.stop_gradient(x))


def export_rounding(entries: Sequence[SaveEntry]) -> Rounding:
    """What rounds a tensor as its entry will, and leaves one without an entry as it is."""
    scales = {entry.name: entry.scale for entry in entries if entry.dtype != "f32"}
    return lambda name, x: fake_quantise(x, scales[name]) if name in scales else x


def bucketed_layer(
    b: tw.GraphBuilder,
    board: Board,
    number: int,
    x: tw.Tensor,
    width: int,
    rounded: Rounding,
    choice: tuple[tw.Tensor, int] | None,
    shift: int = 0,
) -> tw.Tensor:
    """Layer `l<number>`. `choice` is each position's bucket, and how many there are.

    An engine shifts the product by `shift` before it adds the bias.
    """
    board.activations[f"l{number - 1}"] = x
    name = f"l{number}"
    layer = b.affine(name, x.shape[-1], width * (choice[1] if choice else 1))
    x = rescale(x @ rounded(f"{name}w", layer.weights), shift=shift) + rounded(
        f"{name}b", layer.bias
    )
    return nn.select(x, *choice) if choice else x


def perspective_network(
    name: str,
    hidden: int,
    *,
    features: FeatureSet | Sequence[FeatureSet] | None = None,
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
        features: `chess768()` by default. Several add into one accumulator, each from a table of
            its own: `l0w`, `l0w2` and so on, which are exported in that order.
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
    features = chess768() if features is None else features
    if activation not in ACTIVATIONS:
        raise ChessError(f"activation {activation!r} is not one of {', '.join(ACTIVATIONS)}")
    if hidden < 1 or (layers and hidden % 2):
        raise ChessError(f"hidden must be positive{' and even' * bool(layers)}, not {hidden}")
    if max([hidden, *layers]) > MOST_HIDDEN:
        raise ChessError(f"hidden, and each later layer's width, may be at most {MOST_HIDDEN:,}")
    first = Accumulators(
        list(features) if isinstance(features, Sequence) else [features], hidden, factorised
    )
    widths, activate = [*layers, 3 if three_way else 1], ACTIVATIONS[activation]
    save_list = first.save_list(qa) + _later_entries(len(widths), buckets is not None, qa, qb)
    rounded = export_rounding(save_list if quantisation_aware else [])

    def forward(b: tw.GraphBuilder, board: Board) -> tw.Tensor:
        sides = first(b, board, rounded)
        halves = [nn.pairwise_mul(nn.crelu(x)) if layers else activate(x) for x in sides]
        x = tw.concat(halves, axis=-1)
        choice = (buckets.bucket(board), buckets.count) if buckets else None
        for number, width in enumerate(widths, 1):
            x = bucketed_layer(b, board, number, x, width, rounded, choice)
            x = activate(x) if number < len(widths) else x
        return x

    settings = {
        "hidden": hidden,
        "features": str(first),
        "buckets": buckets and f"{buckets.count} by {buckets}",
        "activation": activation,
        "three_way": three_way,
        "quantisation_aware": quantisation_aware and f"on, with scales {qa} and {qb}",
    }
    return Network(name, forward, save_list, weight_limits=first.limits, settings=settings)


def _later_entries(depth: int, bucketed: bool, qa: int, qb: int) -> list[SaveEntry]:
    if depth == 1:
        return standard_save_list(qa=qa, qb=qb, output_buckets=bucketed)[2:]
    entries = [SaveEntry("l1w", "i8", qb, transpose=True), SaveEntry("l1b")]
    for number in range(2, depth + 1):
        entries += [SaveEntry(f"l{number}w", transpose=True), SaveEntry(f"l{number}b")]
    return entries
