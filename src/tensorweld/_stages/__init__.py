"""Index notation: a graph becomes loop nests that say what to compute, but not yet how."""
