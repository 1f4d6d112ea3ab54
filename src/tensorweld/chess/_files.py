"""Paths, and the writer of outputs that appear whole or not at all."""

from tensorweld._files import PathLike, atomic_output

__all__ = ["PathLike", "atomic_output"]
