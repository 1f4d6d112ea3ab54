"""Exported networks as an engine sees them: their layout and their integer evaluation."""
