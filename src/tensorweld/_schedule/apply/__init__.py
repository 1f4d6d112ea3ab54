"""Stages and choices give steps. Nothing here weighs one legal choice against another."""
