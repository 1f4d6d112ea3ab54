"""Loops over vectors and register blocks."""
