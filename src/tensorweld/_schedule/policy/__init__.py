"""Who chooses. Every tuning number of the scheduler stands here; none can change a result."""
