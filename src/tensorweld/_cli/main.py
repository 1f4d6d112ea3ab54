"""The entry point, and the one place where an exception becomes a message."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated

import typer

from . import (
    check,
    data,
    demo,
    devices,
    evaluate,
    exporting,
    generate,
    onnx_model,
    train,
    transcribe,
)
from .messages import describe, is_users_error
from .waiting import long_compiles_shown

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("demo")(demo.demo)
app.command("train")(train.train)
app.add_typer(data.app, name="data")
app.command("eval")(evaluate.evaluate)
app.command("export")(exporting.export)
app.command("check")(check.check)
app.command("generate")(generate.generate)
app.command("transcribe")(transcribe.transcribe)
app.command("onnx")(onnx_model.describe_model)
app.command("devices")(devices.devices)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tensorweld {metadata.version('tensorweld')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """An optimising tensor-graph compiler, with a trainer for chess engines' networks."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line and exit: 0 for success, 1 for bad input, 2 for bad usage."""
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")  # not every console has every character
    try:
        with long_compiles_shown():
            app(arguments, prog_name="tensorweld")
    except Exception as error:
        if not is_users_error(error):
            raise
        print(f"error: {describe(error)}", file=sys.stderr)
        sys.exit(1)
