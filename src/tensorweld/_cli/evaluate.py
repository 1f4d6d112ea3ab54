"""`tensorweld eval`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from .quantised import (
    NET_HELP,
    Activation,
    Buckets,
    Definition,
    Device,
    Hidden,
    Qa,
    Qb,
    Scale,
    described_network,
    open_network,
)

if TYPE_CHECKING:
    from tensorweld.chess import IntegerNetwork

START = "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w KQkq - 0 1"


def evaluate(
    context: Context,
    net: Annotated[Path, Argument(help=NET_HELP)],
    fen: Annotated[list[str], Argument(help="A FEN, quoted or not, or startpos.")],
    activation: Activation = None,
    hidden: Hidden = None,
    buckets: Buckets = None,
    qa: Qa = None,
    qb: Qb = None,
    scale: Scale = None,
    definition: Definition = None,
    trace: Annotated[
        bool, Option("--trace", help="Print the active inputs and every step's values too.")
    ] = False,
    device: Device = "cpu",
) -> None:
    """Print an engine's integer evaluation, in centipawns for the side to move."""
    network, notes = (None, "") if trace else open_network(net, context)
    fens: list[str] = []
    for word in fen:
        if fens and "/" not in word and word != "startpos":  # a later field of an unquoted FEN
            fens[-1] += f" {word}"
        else:
            fens.append(START if word == "startpos" else word)
    if network is None:
        print(*_traced(described_network(net, context), fens), sep="\n")
        return
    scores = network.evaluate(fens)
    sys.stderr.write(notes)
    for row in scores.reshape(len(fens), -1):
        print(*row)


def _traced(network: IntegerNetwork, fens: list[str]) -> Iterator[str]:
    values, description = network.trace(fens), network._description
    for number, fen in enumerate(fens):
        yield "\n" * bool(number) + fen
        for given in description.inputs:
            found = sorted(x for x in values[given.name][number].reshape(-1).tolist() if x >= 0)
            count = f" ({len(found)} active)" * bool(given.slots)
            yield f"{given.name}{count}: {' '.join(map(str, found))}"
        for step in description.steps:
            numbers = " ".join(f"{x:.10g}" for x in values[step.name][number].tolist())
            yield f"{step.name} ({step.type}, 1 is {step.scale:.9g}): {numbers}"
