"""`tensorweld eval`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

START = "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w KQkq - 0 1"


def evaluate(
    net: Annotated[Path, Argument(help="A quantised.bin, or the folder that holds one.")],
    fen: Annotated[list[str], Argument(help="A FEN, quoted or not, or startpos.")],
    activation: Annotated[
        str | None, Option(help="screlu or crelu [its checkpoint's, or screlu].")
    ] = None,
    hidden: Annotated[
        int | None, Option(help="Hidden size [its checkpoint's, or from the file's length].")
    ] = None,
    buckets: Annotated[int | None, Option(help="Output buckets; likewise.")] = None,
    qa: Annotated[int | None, Option(help="The first layer's quantisation [255].")] = None,
    qb: Annotated[int | None, Option(help="The output layer's quantisation [64].")] = None,
    scale: Annotated[
        int | None, Option(help="Centipawns for an output of 1 [its checkpoint's, or 400].")
    ] = None,
) -> None:
    """Print an engine's integer evaluation, in centipawns for the side to move."""
    from tensorweld.chess import QuantisedNetwork
    from tensorweld.chess._engines.provenance import has_standard_layout, recorded_options

    path = net / "quantised.bin" if net.is_dir() else net
    flags: dict[str, Any] = {"hidden": hidden, "buckets": buckets, "activation": activation}
    flags |= {"qa": qa, "qb": qb, "scale": scale}
    recorded = recorded_options(path)
    known = recorded | {name: value for name, value in flags.items() if value is not None}
    network = QuantisedNetwork(path, **known)
    fens: list[str] = []
    for word in fen:
        if fens and "/" not in word and word != "startpos":  # a later field of an unquoted FEN
            fens[-1] += f" {word}"
        else:
            fens.append(START if word == "startpos" else word)
    scores = network.evaluate(fens)
    if recorded and not has_standard_layout(path, network):
        print(
            f"warning: {path} is not its checkpoint's weights in the standard layout at --qa "
            f"{network.qa} --qb {network.qb}; if it has other scales, give them",
            file=sys.stderr,
        )
    unknown = {name: f"--{name} {getattr(network, name)}" for name in flags if name not in known}
    if inferred := [unknown.pop(name) for name in ("hidden", "buckets") if name in unknown]:
        note = f"note: inferred {' '.join(inferred)} from the file's length"
        assumed = f", and assumed {' '.join(unknown.values())}" if unknown else ""
        print(note + assumed, file=sys.stderr)
    print(*scores, sep="\n")
