"""Pretrained networks from Hugging Face checkpoints, written against the public API."""

from tensorweld.models._checkpoint import CheckpointError
from tensorweld.models._conversation import Conversation
from tensorweld.models._language import LanguageModel
from tensorweld.models._transcriber import Transcriber
from tensorweld.models._vit import ImageClassifier

__all__ = ["CheckpointError", "Conversation", "ImageClassifier", "LanguageModel", "Transcriber"]
