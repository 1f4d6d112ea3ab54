"""Networks with named inputs and weights, described once and compiled for any batch size."""
