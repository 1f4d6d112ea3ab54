"""`tensorweld data`: convert, rescore, info, validate, shuffle and interleave."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Context, Option

from .filtering import Preset, filters
from .progress import progress_bar
from .quantised import NET_HELP, Activation, Buckets, Device, Hidden, Qa, Qb, Scale, open_network
from .signals import exit_on_termination

if TYPE_CHECKING:
    from tensorweld.chess import Counts, Dataset, Summary

app = typer.Typer(no_args_is_help=True, help="Convert, inspect and shuffle chess training data.")

Inputs = Annotated[list[Path], Argument(help="Data files, in any formats.")]
Output = Annotated[Path, Argument(help="The file to write.")]
Format = Annotated[
    str | None,
    Option(
        help="The inputs' format, if it is not to be detected: bulletformat, marlinformat, "
        "viriformat, binpack, montyformat, plain, text, book or pgn."
    ),
]
NoFilter = Annotated[bool, Option("--no-filter", help="Keep every record of a game format.")]
SkipBad = Annotated[bool, Option("--skip-bad", help="Count corrupt data and go on.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")]
Seed = Annotated[int, Option(min=0, help="The same seed gives the same order.")]
To = Annotated[
    str, Option(help="bulletformat or text; or viriformat or binpack, which keep whole games.")
]
_FORMAT_OF_SUFFIX = dict.fromkeys([".txt", ".epd", ".fen"], "text")
_FORMAT_OF_SUFFIX |= {".vf": "viriformat", ".binpack": "binpack"}


@app.command()
def convert(
    inputs: Inputs,
    output: Output,
    to: To = "bulletformat",
    format: Format = None,
    no_filter: NoFilter = False,
    min_ply: Annotated[int | None, Option(min=0, help="Drop earlier positions.")] = None,
    min_pieces: Annotated[int | None, Option(min=0, help="Drop emptier boards.")] = None,
    max_eval: Annotated[int | None, Option(min=0, help="Drop scores this far from 0.")] = None,
    skip_bad: SkipBad = False,
    overwrite: Overwrite = False,
    filter_preset: Preset = None,
) -> None:
    """Join files, in order, into one file of positions or of games."""
    from tensorweld import chess

    rules = {"min_ply": min_ply, "min_pieces": min_pieces, "max_eval": max_eval}
    data = _dataset(inputs, format, no_filter, filter_preset, skip_bad, 0, to, **rules)
    with exit_on_termination(), progress_bar("converting") as progress:
        counts = chess.convert(data, output, to=to, overwrite=overwrite, progress=progress)
    _report(counts, output, to)


@app.command()
def rescore(
    context: Context,
    inputs: Inputs,
    output: Output,
    net: Annotated[Path, Option(help=NET_HELP)],
    to: To = "bulletformat",
    activation: Activation = None,
    hidden: Hidden = None,
    buckets: Buckets = None,
    qa: Qa = None,
    qb: Qb = None,
    scale: Scale = None,
    format: Format = None,
    no_filter: NoFilter = False,
    filter_preset: Preset = None,
    skip_bad: SkipBad = False,
    overwrite: Overwrite = False,
    device: Device = "cpu",
) -> None:
    """Convert, with a network's evaluations in place of the scores."""
    from tensorweld import chess

    network, notes = open_network(net, context)
    data = _dataset(inputs, format, no_filter, filter_preset, skip_bad, 0, to)
    sys.stderr.write(notes)
    with exit_on_termination(), progress_bar("rescoring") as progress:
        counts = chess.rescore(
            data, network.evaluate, output, to=to, overwrite=overwrite, progress=progress
        )
    _report(counts, output, to)


@app.command()
def shuffle(
    inputs: Inputs,
    output: Output,
    seed: Seed = 0,
    memory: Annotated[int, Option(min=1, help="MiB of memory for records.")] = 128,
    format: Format = None,
    no_filter: NoFilter = False,
    skip_bad: SkipBad = False,
    overwrite: Overwrite = False,
    filter_preset: Preset = None,
) -> None:
    """Shuffle files of any size into one bulletformat file."""
    from tensorweld import chess

    data = _dataset(inputs, format, no_filter, filter_preset, skip_bad, seed)
    with exit_on_termination(), progress_bar("shuffling") as progress:
        counts = chess.shuffle(
            data, output, memory=memory << 20, overwrite=overwrite, progress=progress
        )
    _report(counts, output)


@app.command()
def interleave(
    inputs: Inputs,
    output: Output,
    seed: Seed = 0,
    format: Format = None,
    no_filter: NoFilter = False,
    skip_bad: SkipBad = False,
    overwrite: Overwrite = False,
    filter_preset: Preset = None,
) -> None:
    """Merge files at random into one bulletformat file, keeping the order within each."""
    from tensorweld import chess

    data = _dataset(inputs, format, no_filter, filter_preset, skip_bad, seed)
    with exit_on_termination(), progress_bar("interleaving") as progress:
        counts = chess.interleave(data, output, overwrite=overwrite, progress=progress)
    _report(counts, output)


@app.command()
def info(inputs: Inputs, format: Format = None, skip_bad: SkipBad = False) -> None:
    """Show each file's format, positions, results and scores, and what the filter would drop."""
    for path in inputs:
        summary = _summarise(path, format)
        if summary.errors and not skip_bad:
            raise summary.errors[0]
        print(f"{path}: {summary.format}, {summary.size:,} bytes")
        if read := summary.described:
            results = {"wins": summary.wins, "draws": summary.draws, "losses": summary.losses}
            shares = ", ".join(f"{n:,} {name} ({n / read:.1%})" for name, n in results.items())
            scores = f"{summary.lowest_score} to {summary.highest_score}"
            scores += f", mean {summary.score_sum / read:.1f}"
            print(f"  results for the side to move: {shares if any(results.values()) else 'none'}")
            print(f"  scores: {'none' if summary.format == 'book' else scores}")
            print(f"  pieces: mean {summary.piece_sum / read:.1f}")
        print(f"  {summary.counts}")


@app.command()
def validate(inputs: Inputs, format: Format = None, skip_bad: SkipBad = False) -> None:
    """Check every record and list the faults. Fails if there are any, unless --skip-bad."""
    from tensorweld.chess import DataError

    failed = False
    for path in inputs:
        try:
            summary = _summarise(path, format)
        except DataError as error:
            print(f"error: {error}", file=sys.stderr)
            failed = True
            continue
        for fault in summary.errors:
            print(f"{'skipped' if skip_bad else 'error'}: {fault}", file=sys.stderr)
        bad = summary.counts.bad.total()
        verdict = f"{bad:,} bad" if bad else "no faults"
        print(f"{path}: {summary.format}, {summary.counts.read:,} sound positions, {verdict}")
        failed |= bool(bad) and not skip_bad
    if failed:
        raise typer.Exit(1)


def _dataset(
    inputs: list[Path],
    format: str | None,
    no_filter: bool,
    preset: str | None,
    skip_bad: bool,
    seed: int,
    to: str = "bulletformat",
    **rules: int | None,
) -> Dataset:
    from tensorweld.chess import Dataset
    from tensorweld.chess._data.writers import GAME_OUTPUTS

    changes = {name: value for name, value in rules.items() if value is not None}
    chosen = filters(preset, no_filter or (to in GAME_OUTPUTS and preset is None), changes)
    return Dataset(inputs, format=format, filter=chosen, skip_bad=skip_bad, seed=seed)


def _summarise(path: Path, format: str | None) -> Summary:
    from tensorweld.chess import summarise

    with progress_bar(path.name) as progress:
        return summarise(path, format=format, progress=progress)


def _report(counts: Counts, output: Path, to: str | None = None) -> None:
    print(f"{counts}\nwrote {output}")
    suffix = output.suffix.lower()
    if to == "bulletformat" and (meant := _FORMAT_OF_SUFFIX.get(suffix)):
        hint = f"--to {meant} writes {meant}"
        print(f"warning: {output} is binary bulletformat; {hint}", file=sys.stderr)
    if suffix in (".gz", ".xz", ".zst", ".bz2"):
        print(f"warning: {output} is not compressed, despite its name", file=sys.stderr)
