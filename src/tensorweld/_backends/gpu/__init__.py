"""What the GPU back ends share: memory, the calling sequence and the form of their source."""
