"""Optimisers. Each is a pure function of tensors, which is compiled into the training step."""

from tensorweld.optim._adam import AdamW, RAdam, Ranger
from tensorweld.optim._base import Optimiser

__all__ = ["AdamW", "Optimiser", "RAdam", "Ranger"]
