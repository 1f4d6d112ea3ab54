"""A training run: its recipe, its loop, its checkpoints and its display."""
