"""The GPU schedule: one launch for each stage, and what it takes to make that parallel."""
