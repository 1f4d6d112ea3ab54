"""Positions: their formats, the readers and filters, and the stream of batches."""
