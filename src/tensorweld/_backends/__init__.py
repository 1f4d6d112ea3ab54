"""Back ends render and launch, and do nothing else."""
