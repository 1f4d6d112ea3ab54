"""Other libraries' graphs, translated into our public operations."""
