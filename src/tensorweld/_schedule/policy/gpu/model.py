"""The answer of the cost model to each kind of question."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorweld._schedule import choices
from tensorweld._schedule.chooser import Policy
from tensorweld._schedule.policy.gpu import chains, lookups, sums, workgroups
from tensorweld._schedule.target import GpuTarget

_DECIDERS: dict[type[choices.Choice], Callable[[Any, GpuTarget], choices.Choice]] = {
    choices.Transposes: lookups.choose_transposes,
    choices.Ends: lookups.choose_ends,
    choices.Link: chains.choose_link,
    choices.Grouping: lookups.choose_grouping,
    choices.Waiting: chains.choose_waiting,
    choices.Holding: chains.choose_holding,
    choices.Bundles: chains.choose_bundles,
    choices.Buckets: sums.choose_buckets,
    choices.Chunks: sums.choose_chunks,
    choices.Workgroups: workgroups.choose_workgroups,
}


def model(target: GpuTarget) -> Policy:
    return lambda question: _DECIDERS[question.kind](question, target)
