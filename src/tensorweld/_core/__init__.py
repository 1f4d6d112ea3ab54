"""Dtypes, errors and index algebra: what every other layer is written in."""
