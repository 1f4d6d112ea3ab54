"""Regions, tiles, partial sums, lists, register blocks and layouts."""
