"""The immutable graph, its walks and its printers."""
