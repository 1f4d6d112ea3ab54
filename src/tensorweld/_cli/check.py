"""`tensorweld check`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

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

Text = str | None


def check(
    context: Context,
    net: Annotated[Path, Argument(help=NET_HELP)],
    data: Data = None,
    positions: Annotated[int, Option(help="How many to use.")] = 2000,
    plot: Annotated[Path | None, Option(help="Where to draw [<name>.check.svg].")] = None,
    engine: Annotated[Text, Option(help="The command that starts a UCI engine.")] = None,
    option: Annotated[list[str] | None, Option(help="NAME=VALUE for the engine; repeat.")] = None,
    eval_command: Annotated[str, Option(help="What asks it for an evaluation.")] = "eval",
    eval_pattern: Annotated[
        Text, Option(help="A regular expression around its (number) [the reply's only one].")
    ] = None,
    eval_unit: Annotated[float | None, Option(help="The integers in a printed 1 [1].")] = None,
    eval_side: Annotated[Text, Option(help="stm or white: whom its number is for [stm].")] = None,
    timeout: Annotated[float, Option(help="Seconds to wait for each answer.")] = 10,
    definition: Definition = None,
    hidden: Hidden = None,
    activation: Activation = None,
    scale: Scale = None,
    device: Device = "cpu",
) -> None:
    """Report what quantisation does to a network, and compare it with a real engine."""
    from tensorweld import chess
    from tensorweld._files import atomic_output
    from tensorweld.chess._engines import checking, presets, survey, uci

    if (side := eval_side and eval_side.lower()) not in (None, "stm", "white"):
        raise chess.ChessError(f"--eval-side is stm or white, not {eval_side!r}")
    if not engine and (option or eval_pattern or eval_unit or eval_side):
        raise chess.ChessError("--option and the --eval settings need an --engine")
    pairs = [text.partition("=") for text in option or ()]
    for name, sign, _ in pairs:
        if not sign:
            raise chess.ChessError(
                f"--option takes NAME=VALUE, as in EvalFile=x.nnue, not {name!r}"
            )
    network = described_network(net, context)
    records = checking.some_records(chess.Dataset(data) if data else None, positions)
    found = survey.survey(network, records, presets.floats_beside(net))
    print(*checking.survey_lines(found), sep="\n")
    name = (net if net.is_dir() or net.name != "quantised.bin" else net.parent).resolve().name
    with atomic_output(plot := plot or Path(f"{name}.check.svg")) as file:
        file.write(checking.plot(name, found).encode())
    print(f"\nwrote {plot}", flush=True)
    if engine:
        options = {key.strip(): value.strip() for key, _, value in pairs}
        for_white = side == "white" if side else None
        asked = uci.Engine(
            engine, options, eval_command, eval_pattern, eval_unit, for_white, timeout
        )
        agrees, lines = checking.compare(network, records, asked)
        print("", *lines, sep="\n")
        if not agrees:
            raise Exit(1)
