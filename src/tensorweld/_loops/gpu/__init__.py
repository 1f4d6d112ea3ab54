"""Thread mapping: GPU launches in the kernel IR."""
