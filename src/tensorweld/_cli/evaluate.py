"""`tensorweld eval`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Context

from .quantised import NET_HELP, Activation, Buckets, Hidden, Qa, Qb, Scale, open_network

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
) -> None:
    """Print an engine's integer evaluation, in centipawns for the side to move."""
    network, notes = open_network(net, context)
    fens: list[str] = []
    for word in fen:
        if fens and "/" not in word and word != "startpos":  # a later field of an unquoted FEN
            fens[-1] += f" {word}"
        else:
            fens.append(START if word == "startpos" else word)
    scores = network.evaluate(fens)
    sys.stderr.write(notes)
    print(*scores, sep="\n")
