"""Networks: a board as tensors, the features, the layers, and the list that exports them."""

from .network import Network, fake_quantise, perspective_network
from .standard import standard_network

__all__ = ["Network", "fake_quantise", "perspective_network", "standard_network"]  # see _old_names
