"""The filter for each format, from a command's settings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

if TYPE_CHECKING:
    from tensorweld.chess import Filter

Preset = Annotated[
    str | None, Option(help="nnue-pytorch or pawnocchio, in place of each format's own filter.")
]


def filters(preset: str | None, bare: bool, changes: Mapping[str, Any]) -> dict[str, Filter]:
    """`changes` laid over the preset, or over nothing if `bare`, or over each format's default."""
    from tensorweld.chess import FILTERS, FORMATS, ChessError, Filter, default_filter

    base = Filter() if bare else None
    if preset is not None:
        if bare:
            raise ChessError("no_filter and filter_preset contradict each other; give one")
        if (base := FILTERS.get(preset.lower().replace("_", "-"))) is None:
            raise ChessError(f"there is no filter {preset!r}; choose from {', '.join(FILTERS)}")
    return {name: replace(base or default_filter(name), **changes) for name in FORMATS}
