"""`tensorweld export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from .quantised import (
    NET_HELP,
    Activation,
    Data,
    Definition,
    Device,
    Hidden,
    Scale,
    described_network,
)

_SORTING_POSITIONS = 8192


def export(
    context: Context,
    source: Annotated[Path, Argument(metavar="CHECKPOINT", help=NET_HELP)],
    c: Annotated[Path | None, Option("--c", help="A folder for the network and its C.")] = None,
    out: Annotated[Path | None, Option(help="A file for the network alone.")] = None,
    no_padding: Annotated[bool, Option("--no-padding", help="Leave out bullet's padding.")] = False,
    compress: Annotated[
        list[str] | None, Option(help="A tensor to store as LEB128; repeat for each.")
    ] = None,
    sort_neurons: Annotated[
        bool, Option("--sort-neurons", help="Put neurons that are zero together side by side.")
    ] = False,
    data: Data = None,
    definition: Definition = None,
    hidden: Hidden = None,
    activation: Activation = None,
    scale: Scale = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace files that exist.")] = False,
    device: Device = "cpu",
) -> None:
    """Write a network for an engine, with its description and, if asked, its reference C."""
    from tensorweld import chess
    from tensorweld._errors import OutputExistsError
    from tensorweld._files import atomic_output
    from tensorweld.chess._engines import checking, neurons
    from tensorweld.chess._integers.description import beside

    if not (file := out or (c and c / "quantised.bin")):
        raise chess.ChessError("say where to write: --c FOLDER, --out FILE or both")
    written = [file, beside(file), *([c / "evaluate.c"] if c else [])]
    for path in written:
        if path.with_name("checkpoint.json").exists() and path.stem == "quantised":
            raise chess.ChessError(f"{path} belongs to a checkpoint; write somewhere else")
        if path.exists() and not overwrite:
            raise OutputExistsError(f"{path} exists; replace it with --overwrite")
    network = described_network(source, context, anew=True)
    if sort_neurons:
        records = checking.some_records(chess.Dataset(data) if data else None, _SORTING_POSITIONS)
        before, network = network, network.with_sorted_neurons(records)
        name = neurons.first_layer(network._description)[1][0].inputs[0]
        shares = (neurons.silent_share(x.trace(records[::8])[name]) for x in (before, network))
        print("groups of four zeros in {}: {:.1%}, and now {:.1%}".format(name, *shares))
    network = network.stored_as(padding=False if no_padding else None, compress=compress or None)
    text = network.c_source() if c else ""  # first, so that a refusal leaves nothing behind
    network.save(file)
    if c:
        with atomic_output(written[-1]) as output:
            output.write(text.encode())
    print("wrote", ", ".join(map(str, written)))
