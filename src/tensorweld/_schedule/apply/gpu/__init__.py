"""The GPU schedule: stages made parallel, chained by their rows, and bundled into launches."""
