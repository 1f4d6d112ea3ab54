"""The cost model for a CPU."""
