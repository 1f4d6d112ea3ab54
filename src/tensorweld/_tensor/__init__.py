"""Lazy tensors, the array API and the function transforms."""
