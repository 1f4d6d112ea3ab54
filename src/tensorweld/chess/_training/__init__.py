"""A training run: its recipe, its loop, its checkpoints and its display."""

from .run import TrainingResult, train

__all__ = ["TrainingResult", "train"]  # see _old_names
