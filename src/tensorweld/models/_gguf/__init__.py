"""GGUF files, which llama.cpp writes, presented as Hugging Face checkpoints."""

from tensorweld.models._gguf.checkpoint import checkpoint_type

__all__ = ["checkpoint_type"]
