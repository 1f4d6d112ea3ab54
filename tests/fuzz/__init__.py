"""A seeded fuzzer: random graphs, optimised and compiled, against the unoptimised reference."""
