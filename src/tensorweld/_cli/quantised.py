"""Opening an exported network, for the commands that evaluate one."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

if TYPE_CHECKING:
    from tensorweld.chess import QuantisedNetwork

_FLAGS = ("hidden", "buckets", "activation", "qa", "qb", "scale")
NET_HELP = "A quantised.bin, or the folder that holds one."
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


def open_network(net: Path, command: Context) -> tuple[QuantisedNetwork, str]:
    """The network that the command's flags describe, and lines on what had to be assumed."""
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
