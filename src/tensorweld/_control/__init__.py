"""Loops, branches and checkpoints: the operations, and the means to take them apart."""
