"""Networks: a board as tensors, the features, the layers, and the list that exports them."""
