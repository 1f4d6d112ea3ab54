"""`tensorweld eval`."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

START = "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w KQkq - 0 1"


def evaluate(
    net: Annotated[Path, Argument(help="A quantised.bin, or the folder that holds one.")],
    fen: Annotated[list[str], Argument(help="A FEN, quoted or not, or startpos.")],
    activation: Annotated[
        str | None, Option(help="screlu or crelu [its checkpoint's, or screlu].")
    ] = None,
    hidden: Annotated[int | None, Option(help="Hidden size; by default, from the file.")] = None,
    buckets: Annotated[int | None, Option(help="Output buckets; likewise.")] = None,
    qa: Annotated[int, Option(help="The first layer's quantisation.")] = 255,
    qb: Annotated[int, Option(help="The output layer's quantisation.")] = 64,
    scale: Annotated[
        int | None, Option(help="Centipawns for an output of 1 [its checkpoint's, or 400].")
    ] = None,
) -> None:
    """Print an engine's integer evaluation, in centipawns for the side to move."""
    from tensorweld.chess import QuantisedNetwork

    path = net / "quantised.bin" if net.is_dir() else net
    trained = _training_settings(path)
    network = QuantisedNetwork(
        path,
        hidden=hidden,
        buckets=buckets,
        activation=trained.get("activation", "screlu") if activation is None else activation,
        qa=qa,
        qb=qb,
        scale=round(float(trained.get("eval_scale", 400))) if scale is None else scale,
    )
    fens: list[str] = []
    for word in fen:
        if fens and "/" not in word and word != "startpos":  # a later field of an unquoted FEN
            fens[-1] += f" {word}"
        else:
            fens.append(START if word == "startpos" else word)
    print(*network.evaluate(fens), sep="\n")


def _training_settings(export: Path) -> dict[str, str]:
    """The settings of the checkpoint beside `export`, if it is that checkpoint's own."""
    try:
        index = json.loads(export.with_name("checkpoint.json").read_bytes())
        own = index["files"]["quantised.bin"] == hashlib.sha256(export.read_bytes()).hexdigest()
        return dict(index["settings"]) if own else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}
