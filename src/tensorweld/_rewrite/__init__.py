"""Patterns, the rewrite driver and the built-in rules."""
