"""Errors that users need no name for: they catch the built-in, or `TensorweldError`."""

from tensorweld._core.errors import TensorweldError


class MissingPackageError(TensorweldError, ImportError):
    """An optional package is absent, or cannot be used."""


class OutputExistsError(TensorweldError, FileExistsError):
    """Something is in an output's place, and may not be replaced."""
