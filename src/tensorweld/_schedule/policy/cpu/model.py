"""The answer of the cost model to each kind of question."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorweld._schedule import choices
from tensorweld._schedule.chooser import Policy
from tensorweld._schedule.policy.cpu import (
    blocking,
    columns,
    dots,
    lines,
    lists,
    packing,
    recompute,
    rows,
    sums,
    tiling,
)
from tensorweld._schedule.target import CpuTarget

_DECIDERS: dict[type[choices.Choice], Callable[[Any, CpuTarget], choices.Choice]] = {
    choices.Columns: columns.choose_columns,
    choices.Slabs: columns.choose_slabs,
    choices.Rows: rows.choose_rows,
    choices.Recompute: recompute.choose_recompute,
    choices.Sharing: sums.choose_sharing,
    choices.Tiles: tiling.choose_tiles,
    choices.Pitch: tiling.choose_pitch,
    choices.Strips: lists.choose_strips,
    choices.Sort: lists.choose_sort,
    choices.Slots: lists.choose_slots,
    choices.Prefetch: lists.choose_prefetch,
    choices.Spelling: blocking.choose_spelling,
    choices.Dots: dots.choose_dots,
    choices.Blocks: blocking.choose_blocks,
    choices.Lines: lines.choose_lines,
    choices.Packs: packing.choose_packs,
}


def model(target: CpuTarget) -> Policy:
    return lambda question: _DECIDERS[question.kind](question, target)
