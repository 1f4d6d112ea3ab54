"""The positions whose loss is measured after each superbatch."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence

from .._data.reading import Dataset
from .._data.stream import Stream
from .._errors import ChessError
from .._networks.network import Network
from .model import Model
from .timetable import PlannedStage
from .without_results import checked_for_results

_CHECKED = 16_384  # positions at a time


class HeldOut:
    """The first `size` positions of `data`, which must serve each of `stages`."""

    def __init__(
        self, data: Dataset, size: int, network: Network, stages: Sequence[PlannedStage]
    ) -> None:
        for stage in stages:
            data = checked_for_results(data, network, stage)
        details = any(stage.needs_details for stage in stages)
        with Stream(data, size, buffer_size=0, loop=False, details=details) as stream:
            self._positions = stream.next_positions()
        try:
            for stage in (stage for stage in stages if stage.needs_details):
                stage.board.inputs(self._positions[:1])
        except ChessError as error:
            raise ChessError(f"validation: {error}") from None

    def check_slots(self, model: Model, values: Mapping[str, float]) -> None:
        """Name a position that overfills its slots before it can cost a superbatch."""
        starts = range(0, len(self._positions), _CHECKED) if model.board._source.limits else ()
        parts = ((start, self._positions[start : start + _CHECKED]) for start in starts)
        try:
            for start, part in parts:
                model.board._check_slots(model.batch(part, values["wdl"], values), start)
        except ChessError as error:
            raise ChessError(f"validation: {error}") from None

    def __str__(self) -> str:
        digest = hashlib.sha256(self._positions.records.tobytes()).hexdigest()[:12]
        return f"{len(self._positions):,} positions with hash {digest}"

    def loss(self, model: Model, batch_size: int, values: Mapping[str, float]) -> float:
        """The mean over all of them. MPI ranks share the work."""
        size, ranks, total = max(batch_size, 4096), model.trainer.ranks, 0.0
        for start in range(0, len(self._positions), size)[ranks.rank :: ranks.size]:
            part = self._positions[start : start + size]
            batch = model.batch(part, values["wdl"], values)
            with model.board.naming_positions(batch, first=start):
                total += model.graph.loss(batch) * len(part)
        return ranks.total(total) / len(self._positions)
