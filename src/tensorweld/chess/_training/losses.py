"""From a network's output to the loss that a recipe asks for."""

from __future__ import annotations

from collections.abc import Mapping

import tensorweld as tw
from tensorweld import nn

from .._errors import ChessError
from .._networks.board import Board
from .loss_inputs import LossInputs
from .recipe import Recipe


def schedule_inputs(builder: tw.GraphBuilder, recipe: Recipe) -> dict[str, tw.Tensor]:
    """An input for each schedule. As inputs, their values change with no new compile."""
    names = "wdl", "lr", *(recipe.schedules or ())
    return {name: builder.dense_input(input_name(name)) for name in names}


def input_name(schedule: str) -> str:
    return schedule if schedule == "wdl" else f"schedule {schedule}"


def target_of(recipe: Recipe, board: Board, output: tw.Tensor, wdl: tw.Tensor) -> tw.Tensor:
    shape = output.shape if isinstance(output, tw.Tensor) else None
    if shape == (*wdl.shape, 3):
        return (board.result[:, None] == tw.arange(3, dtype=tw.int32)).astype(output.dtype)
    if shape != (*wdl.shape, 1):
        raise ChessError(f"a network's output must be [batch, 1] or [batch, 3], not {output!r}")
    result, score = board.result.astype(tw.float32) / 2, board.score.astype(tw.float32)
    if recipe.win_rate:
        offset, scale = recipe.win_rate_offset, recipe.win_rate_scale
        win, loss = nn.sigmoid((score - offset) / scale), nn.sigmoid((-score - offset) / scale)
        expected = (1 + win - loss) / 2
    else:
        expected = nn.sigmoid(score / recipe.eval_scale)
    return (wdl * result + (1 - wdl) * expected)[:, None]


def loss_of(
    recipe: Recipe,
    board: Board,
    output: tw.Tensor,
    target: tw.Tensor,
    schedules: Mapping[str, tw.Tensor],
) -> tw.Tensor:
    batch, single = output.shape[:1], output.shape[1] == 1
    usual = _squared_error if single else nn.softmax_cross_entropy
    loss = (recipe.loss or usual)(output, target)
    if recipe.objective is not None:
        # Without the axis of one, so that no two of them broadcast to [batch, batch].
        output, target = (output[:, 0], target[:, 0]) if single else (output, target)
        each = loss.sum(axis=tuple(range(1, loss.ndim))) if loss.ndim > 1 else loss
        loss = recipe.objective(LossInputs(output, target, each, board, schedules))
        if getattr(loss, "shape", None) not in ((), batch, (*batch, 1)):
            raise ChessError(f"objective must give a [batch] tensor or a scalar, not {loss!r}")
    if recipe.position_weight is None:
        return loss
    if recipe.objective is not None and not loss.ndim:
        raise ChessError("position_weight needs a loss for each position, not one for the batch")
    weight = recipe.position_weight(board)
    if getattr(weight, "shape", None) not in (batch, (*batch, 1)):
        raise ChessError(f"position_weight must give a [batch] tensor, not {weight!r}")
    return loss * weight.astype(loss.dtype).reshape(*batch, *[1] * (loss.ndim - 1))


def _squared_error(output: tw.Tensor, target: tw.Tensor) -> tw.Tensor:
    return (nn.sigmoid(output) - target) ** 2
