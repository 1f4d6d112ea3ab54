"""Decoders compiled by numba. Importing any module here needs the `chess` extra."""
