"""Optimisers. Each is a pure function of tensors, which is compiled into the training step."""

from tensorweld.optim._adam import AdamW, RAdam, Ranger
from tensorweld.optim._base import Optimiser
from tensorweld.optim._classic import SGD, Adagrad, Adam
from tensorweld.optim._clipping import clip_by_global_norm, clip_by_value, global_norm
from tensorweld.optim._functional import State, init, step, update

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Optimiser",
    "RAdam",
    "Ranger",
    "State",
    "clip_by_global_norm",
    "clip_by_value",
    "global_norm",
    "init",
    "step",
    "update",
]
