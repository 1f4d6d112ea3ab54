"""Opening an exported network, for the commands that evaluate one."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

if TYPE_CHECKING:
    from tensorweld.chess import IntegerNetwork, Network, QuantisedNetwork

_FLAGS = ("hidden", "buckets", "activation", "qa", "qb", "scale")
NET_HELP = "An exported network, or the checkpoint that holds one."
Definition = Annotated[
    str | None, Option("--net", help="Its definition: a standard network, or file.py:name.")
]
Data = Annotated[list[Path] | None, Option(help="Files of positions [the bundled games].")]
Device = Annotated[str, Option(help="Where to evaluate.")]
Activation = Annotated[str | None, Option(help="screlu or crelu [its checkpoint's, or screlu].")]
Hidden = Annotated[
    int | None, Option(help="Hidden size [its checkpoint's, or from the file's length].")
]
Buckets = Annotated[int | None, Option(help="Output buckets; likewise.")]
Qa = Annotated[int | None, Option(help="The first layer's quantisation [255].")]
Qb = Annotated[int | None, Option(help="The output layer's quantisation [64].")]
Scale = Annotated[
    int | None, Option(help="Centipawns for an output of 1 [its checkpoint's, or 400].")
]


def _definition(command: Context) -> tuple[Network | None, float | None]:
    """The network that --net names, and the scale if that or its recipe has a word on it."""
    from tensorweld.chess import ChessError, Recipe

    from .networks import chosen

    given = {name: x for name in _FLAGS if (x := command.params.get(name)) is not None}
    if (name := command.params.get("definition")) is None:
        return None, None
    scale = given.pop("scale", None)
    if "buckets" in given:
        raise ChessError("--buckets cannot go with --net, whose definition has its own")
    network, recipe = chosen(name, given)
    own = None if recipe.eval_scale == Recipe.eval_scale else round(recipe.eval_scale)
    return network, own if scale is None else scale


def described_network(net: Path, command: Context, anew: bool = False) -> IntegerNetwork:
    """`anew` lets a definition make another export of a checkpoint than the one that it has."""
    from tensorweld import chess
    from tensorweld.chess._engines.loading import try_loading

    network, scale = _definition(command)
    for name in () if network else _FLAGS:
        if command.params.get(name) is not None:
            raise chess.ChessError(f"--{name} is a setting of the definition that --net names")
    found = try_loading(net, network, scale, anew=anew, device=command.params["device"])
    return found or chess.load_network(net)  # which says what is missing


def open_network(net: Path, command: Context) -> tuple[IntegerNetwork | QuantisedNetwork, str]:
    """The network, and lines on what had to be assumed where nothing describes it."""
    from tensorweld.chess import ChessError
    from tensorweld.chess._engines.loading import try_loading

    if command.params.get("definition"):
        return described_network(net, command), ""
    by_flags = any(command.params[name] is not None for name in _FLAGS)
    device = command.params["device"]
    found = None if by_flags else try_loading(net, None, None, device=device)
    if not found and device != "cpu":
        raise ChessError(
            f"only a network whose steps are known can be evaluated on {device}; "
            "give its definition, as --net, to eval or to export, which writes them down"
        )
    return (found, "") if found else _by_length(net, command)


def _by_length(net: Path, command: Context) -> tuple[QuantisedNetwork, str]:
    from tensorweld.chess import QuantisedNetwork
    from tensorweld.chess._engines.provenance import has_standard_layout, recorded_options

    flags = {name: command.params[name] for name in _FLAGS}
    path, notes = net / "quantised.bin" if net.is_dir() else net, ""
    recorded = recorded_options(path)
    known = recorded | {name: value for name, value in flags.items() if value is not None}
    network = QuantisedNetwork(path, **known)
    if recorded and not has_standard_layout(path, network):
        notes += (
            f"warning: {path} is not its checkpoint's weights in the standard layout at --qa "
            f"{network.qa} --qb {network.qb}; if it has other scales, give them\n"
        )
    unknown = {name: f"--{name} {getattr(network, name)}" for name in flags if name not in known}
    if inferred := [unknown.pop(name) for name in ("hidden", "buckets") if name in unknown]:
        assumed = f", and assumed {' '.join(unknown.values())}" if unknown else ""
        notes += f"note: inferred {' '.join(inferred)} from the file's length{assumed}\n"
    return network, notes
