"""`tensorweld train`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_type_hints

from typer import Argument, Context, Option

from .filtering import Preset, filters
from .launcher import launched_ranks
from .messages import plain_warnings
from .waiting import hush

if TYPE_CHECKING:
    from tensorweld import chess

Count = int | None
Number = float | None
Text = str | None
Switch = bool | None


def train(
    context: Context,
    data: Annotated[
        list[Path] | None, Argument(help="Data files in any formats, or a .toml file of settings.")
    ] = None,
    config: Annotated[Path | None, Option(help="A TOML file; flags override it.")] = None,
    out: Annotated[Path | None, Option(help="Folder for checkpoints [checkpoints].")] = None,
    net: Annotated[
        Text, Option(help="small, wide, kings, deep, threats, stockfish or file.py:name [small].")
    ] = None,
    name: Annotated[Text, Option(help="Names the checkpoints [the net's name].")] = None,
    hidden: Annotated[Count, Option(help="First layer's width [small: 128, else 1024].")] = None,
    activation: Annotated[Text, Option(help="screlu or crelu [screlu].")] = None,
    slots: Annotated[Count, Option(help="threats: room for a position's attacks [128].")] = None,
    superbatches: Annotated[Count, Option(help="The last superbatch [10].")] = None,
    batches: Annotated[
        Count, Option(help="Batches in a superbatch [one pass over the data, 32 to 6104].")
    ] = None,
    batch_size: Annotated[Count, Option(help="Positions in a batch [16384].")] = None,
    lr: Annotated[
        Text, Option(help="Learning rate, or a schedule like 'CosineDecay(1e-3, 1e-5)' [0.001].")
    ] = None,
    wdl: Annotated[
        Text, Option(help="Weight of the game's result, or a schedule like 'Linear(0, 0.5)' [0.2].")
    ] = None,
    optimiser: Annotated[Text, Option(help="adamw, radam or ranger [adamw].")] = None,
    seed: Annotated[Count, Option(help="For the weights and the data's order [0].")] = None,
    eval_scale: Annotated[float | None, Option(help="The score at an output of 1 [400].")] = None,
    win_rate: Annotated[Switch, Option(help="Use Stockfish's win-rate model.")] = None,
    win_rate_offset: Annotated[Number, Option(help="Its score for an even chance [270].")] = None,
    win_rate_scale: Annotated[Number, Option(help="The width of its sigmoids [380].")] = None,
    three_way: Annotated[Switch, Option(help="Predict loss, draw and win, from results.")] = None,
    quantisation_aware: Annotated[Switch, Option(help="Train on rounded weights.")] = None,
    freeze: Annotated[
        list[str] | None, Option(help="A weight not to train, such as l0w or 'l0*'; repeatable.")
    ] = None,
    average_from: Annotated[
        Count, Option(help="Export the mean of the weights from this superbatch on.")
    ] = None,
    average_decay: Annotated[Number, Option(help="Below 1, that mean forgets [1].")] = None,
    validation: Annotated[
        list[Path] | None, Option(help="Held-out data; repeat for several files.")
    ] = None,
    validation_size: Annotated[Count, Option(help="The most of it to use [1000000].")] = None,
    save_every: Annotated[Count, Option(help="Superbatches between checkpoints [10].")] = None,
    keep_last: Annotated[Count, Option(help="Keep only this many checkpoints [all].")] = None,
    resume: Annotated[Switch, Option("--resume", help="Go on from the newest checkpoint.")] = None,
    overwrite: Annotated[Switch, Option("--overwrite", help="Replace an earlier run.")] = None,
    start_from: Annotated[
        Path | None, Option(help="Begin with what fits of a checkpoint or a released network.")
    ] = None,
    bullet_state: Annotated[Switch, Option(help="Also save bullet's optimiser_state.")] = None,
    format: Annotated[Text, Option(help="The data's format [detected].")] = None,
    no_filter: Annotated[Switch, Option("--no-filter", help="Keep every position.")] = None,
    filter_preset: Preset = None,
    data_weights: Annotated[
        list[float] | None, Option(help="A file's share of the positions; repeat for each file.")
    ] = None,
    skip_bad: Annotated[Switch, Option("--skip-bad", help="Count corrupt data and go on.")] = None,
    buffer_size: Annotated[Count, Option(help="Positions shuffled together [1000000].")] = None,
    device: Annotated[Text, Option(help="Where to train [cpu].")] = None,
    threads: Annotated[Count, Option(help="How many threads [every core].")] = None,
    precision: Annotated[
        Text, Option(help="float32, or mixed for 16-bit tables [float32].")
    ] = None,
    deterministic: Annotated[
        Switch, Option(help="The same bits on every run on a GPU [off, or as the resumed run].")
    ] = None,
    loader_threads: Annotated[Count, Option(help="How many read data [1 for 4 cores].")] = None,
    tune: Annotated[Switch, Option(help="Search 30 s for a faster step.")] = None,
    tune_seconds: Annotated[Number, Option(help="Search for this long instead.")] = None,
    quiet: Annotated[Switch, Option("--quiet", help="Print only warnings and errors.")] = None,
) -> None:
    """Train a chess network, and export it as OUT/<net>-<superbatch>/quantised.bin."""
    from .settings import gathered  # late, like chess itself, so that --help is quick

    with plain_warnings(), launched_ranks() as comm:
        _run(gathered(context.params, get_type_hints(train)), comm)


def _run(settings: dict[str, Any], comm: Any) -> None:
    from tensorweld import chess

    from .networks import chosen, overridden

    if settings.get("quiet") or (comm is not None and comm.rank):
        hush()

    def some(*names: str) -> dict[str, Any]:
        return {name: settings[name] for name in names if name in settings}

    design = some("hidden", "name", "activation", "three_way", "quantisation_aware", "slots")
    network, recipe = chosen(settings.get("net", "small"), design)
    settings.setdefault("seed", recipe.seed)  # the data's order needs it too
    if not (settings.get("data") or settings.get("stage") or recipe.stages):
        raise chess.ChessError(
            "name the data files to train on; `tensorweld train --help` says how"
        )
    if "stage" in settings:
        settings["stages"] = _stages(settings)
    else:
        recipe = replace(recipe, stages=[_read_as_set(x, settings) for x in recipe.stages])
    held_out = settings.get("validation")
    chess.train(
        network,
        _dataset(settings["data"], settings) if settings.get("data") else None,
        settings.get("out", "checkpoints"),
        overridden(recipe, settings),
        validation=_dataset(held_out, settings | {"data_weights": None}) if held_out else None,
        comm=comm,
        **some("start_from", "resume", "overwrite", "bullet_state", "device", "threads", "quiet"),
        deterministic=settings.get("deterministic"),
    )


def _dataset(paths: Any, settings: dict[str, Any]) -> chess.Dataset:
    from tensorweld import chess

    preset, bare = settings.get("filter_preset"), bool(settings.get("no_filter"))
    options = {name: settings[name] for name in ("format", "skip_bad", "seed") if name in settings}
    return chess.Dataset(
        paths,
        filter=filters(preset, bare, settings.get("filter", {})),
        weights=settings.get("data_weights"),
        threads=settings.get("loader_threads"),
        **options,
    )


def _read_as_set(stage: chess.Stage, settings: dict[str, Any]) -> chess.Stage:
    """A `Dataset` says itself how it is read, but bare files follow the settings."""
    from tensorweld import chess

    if stage.data is None or isinstance(stage.data, chess.Dataset):
        return stage
    return replace(stage, data=_dataset(stage.data, settings | {"data_weights": None}))


def _stages(settings: dict[str, Any]) -> list[chess.Stage]:
    from tensorweld import chess

    from .settings import DATA_KEYS

    stages = []
    for number, own in enumerate(settings["stage"], 1):
        whole, data = settings | own, None
        if "data" in own:  # the run's weights are for the run's files
            whole["data_weights"] = own.get("data_weights")
        if own.get("no_filter") or "filter_preset" in own:  # either replaces the run's choice
            whole |= {name: own.get(name) for name in ("no_filter", "filter_preset")}
        if not whole.get("data"):
            raise chess.ChessError(f"stage {number} has no data; name some in it, or for the run")
        if own.keys() & DATA_KEYS:
            try:
                data = _dataset(whole["data"], whole)
            except chess.ChessError as error:
                raise chess.ChessError(f"stage {number}: {error}") from None
        stages.append(chess.Stage(data=data, **{n: own[n] for n in own if n not in DATA_KEYS}))
    return stages
