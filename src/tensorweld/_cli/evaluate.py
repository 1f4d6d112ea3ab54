"""`tensorweld eval`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

START = "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w KQkq - 0 1"


def evaluate(
    net: Annotated[Path, Argument(help="A quantised.bin, or the folder that holds one.")],
    fen: Annotated[list[str], Argument(help="A FEN, quoted or not, or startpos.")],
    activation: Annotated[str, Option(help="screlu or crelu.")] = "screlu",
    hidden: Annotated[int | None, Option(help="Hidden size; by default, from the file.")] = None,
    buckets: Annotated[int | None, Option(help="Output buckets; likewise.")] = None,
    qa: Annotated[int, Option(help="The first layer's quantisation.")] = 255,
    qb: Annotated[int, Option(help="The output layer's quantisation.")] = 64,
    scale: Annotated[int, Option(help="Centipawns for an output of 1.")] = 400,
) -> None:
    """Print an engine's integer evaluation, in centipawns for the side to move."""
    from tensorweld.chess import QuantisedNetwork

    network = QuantisedNetwork(
        net / "quantised.bin" if net.is_dir() else net,
        hidden=hidden,
        buckets=buckets,
        activation=activation,
        qa=qa,
        qb=qb,
        scale=scale,
    )
    fens: list[str] = []
    for word in fen:
        if fens and "/" not in word and word != "startpos":  # a later field of an unquoted FEN
            fens[-1] += f" {word}"
        else:
            fens.append(START if word == "startpos" else word)
    print(*network.evaluate(fens), sep="\n")
