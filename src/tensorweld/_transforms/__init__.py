"""Graph-to-graph transforms: differentiation and batching."""
