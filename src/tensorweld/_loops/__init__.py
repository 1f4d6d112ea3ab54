"""The kernel IR, and the generators that turn scheduled stages into vector loops."""
