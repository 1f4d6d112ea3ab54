"""Translations of torch's operations. Importing a file enters its own in the table."""

from tensorweld._frontends.torch.operators import (  # noqa: F401
    attention,
    elementwise,
    indexing,
    layers,
    making,
    reductions,
    shapes,
    sliding,
)
from tensorweld._frontends.torch.operators.table import IMMATERIAL, LackingError, Operator, find

__all__ = ["IMMATERIAL", "LackingError", "Operator", "find"]
