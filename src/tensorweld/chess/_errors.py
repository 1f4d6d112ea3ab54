"""What the chess tools raise."""

from __future__ import annotations

from tensorweld import TensorweldError


class ChessError(TensorweldError, ValueError):
    """A position, a setting or a network file that cannot be used."""


class DataError(ChessError):
    """A fault in a file. `line` counts from 1 and `offset` is in bytes; either may be None."""

    def __init__(
        self, path: object, cause: str, offset: int | None = None, line: int | None = None
    ) -> None:
        super().__init__(str(path), cause, offset, line)
        self.path, self.cause, self.offset, self.line = str(path), cause, offset, line

    def __str__(self) -> str:
        if self.line is not None:
            return f"{self.path}, line {self.line}: {self.cause}"
        if self.offset is not None:
            return f"{self.path}, byte {self.offset}: {self.cause}"
        return f"{self.path}: {self.cause}"


class QuantisationError(ChessError):
    """A tensor's values do not fit the type that the save list gives it."""

    def __init__(self, tensor: str, cause: str) -> None:
        super().__init__(tensor, cause)
        self.tensor, self.cause = tensor, cause

    def __str__(self) -> str:
        return f"cannot export {self.tensor}: {self.cause}"


class QuantisationWarning(UserWarning):
    """The weight limits allow values that the save list cannot hold."""


class DivergedError(ChessError):
    """Training met a loss or a weight that is not finite."""


class TrainingWarning(UserWarning):
    """Something went wrong that a training run can go on without."""
