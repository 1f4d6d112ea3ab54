"""What a model that cannot be used raises."""

from tensorweld import TensorweldError


class ModelError(TensorweldError, ValueError):
    """An ONNX model is damaged, or needs something that tensorweld lacks."""
