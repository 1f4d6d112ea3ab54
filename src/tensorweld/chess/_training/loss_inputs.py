"""What a loss of the user's own may see."""

from __future__ import annotations

from collections.abc import Mapping

import tensorweld as tw

from .._errors import ChessError
from .._networks.board import Board


class _Named(dict[str, tw.Tensor]):
    def __init__(self, noun: str, tensors: Mapping[str, tw.Tensor]) -> None:
        super().__init__(tensors)
        self._noun = noun

    def __missing__(self, name: str) -> tw.Tensor:
        known = ", ".join(self) or "none"
        raise ChessError(f"the objective asks for the {self._noun} {name!r}, but there are {known}")


class LossInputs:
    """The argument of a recipe's `objective`. Its tensors are `[batch]` floats, unless noted.

    Attributes:
        output: the network's; `[batch, 3]` for a three-way network.
        target: the usual blend of the result and the score, shaped like `output`.
        loss: what each position's loss would be without an objective.
        board: the `Board`.
        activations: the tensors that the network put in `board.activations`, in their shapes.
        schedules: this batch's values of `"lr"`, `"wdl"` and the recipe's own schedules.
    """

    def __init__(
        self,
        output: tw.Tensor,
        target: tw.Tensor,
        loss: tw.Tensor,
        board: Board,
        schedules: Mapping[str, tw.Tensor],
    ) -> None:
        self.output, self.target, self.loss, self.board = output, target, loss, board
        self.activations: Mapping[str, tw.Tensor] = _Named("activation", board.activations)
        self.schedules: Mapping[str, tw.Tensor] = _Named("schedule", schedules)

    @property
    def score(self) -> tw.Tensor:
        """The engine's score, in the data's own units."""
        return self.board.score.astype(tw.float32)

    @property
    def result(self) -> tw.Tensor:
        """0 for a loss, 0.5 for a draw and 1 for a win."""
        return self.board.result.astype(tw.float32) / 2
