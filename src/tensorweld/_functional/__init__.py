"""Transforms of Python functions over trees of tensors."""
