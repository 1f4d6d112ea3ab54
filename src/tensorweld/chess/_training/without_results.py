"""Whether a run can train on data that has scores but no results."""

from __future__ import annotations

import copy
from typing import Any

import tensorweld as tw

from .._data.positions import PositionsWithoutResults
from .._data.reading import Dataset
from .._errors import ChessError
from .._networks.board import Board, example_positions
from .._networks.network import Network
from .losses import loss_of, schedule_inputs, target_of
from .timetable import PlannedStage


class _WatchedBoard(Board):
    result_was_read = False

    def __getattribute__(self, name: str) -> Any:
        if name == "result":
            self.result_was_read = True
        return super().__getattribute__(name)


def checked_for_results(data: Dataset, network: Network, stage: PlannedStage) -> Dataset:
    """`data`, unless a file lacks results and the run would use them.

    A schedule is looked at here only at each superbatch's ends, so each step checks its own wdl.
    """
    if not data._without_results:
        return data
    for start in stage.sampled_starts():
        for step in (start, start + stage.batches - 1):
            check_wdl(data, stage.at(step)["wdl"])
    builder = tw.GraphBuilder()
    board = _WatchedBoard(builder)
    output, schedules = network.forward(builder, board), schedule_inputs(builder, stage.recipe)
    if output.shape[-1] == 3:
        data._require_results("a network with three outputs learns from results alone")
    target = target_of(stage.recipe, Board(tw.GraphBuilder()), output, schedules["wdl"])
    loss_of(stage.recipe, board, output, target, schedules)
    if board.result_was_read or _host_reads_results(board):
        data._require_results("the network, the objective or position_weight reads results")
    data = copy.copy(data)
    data._results_unused = True
    return data


def check_wdl(data: Dataset, wdl: float) -> None:
    if wdl:
        data._require_results(f"wdl is {wdl:g}; --wdl 0 trains on the scores alone")


def _host_reads_results(board: Board) -> bool:
    """These functions have run on such a position already, so only its result can be at fault."""
    probe = example_positions(PositionsWithoutResults)
    try:
        for function in board._host:
            function(probe)
    except ChessError:
        return True
    return False
