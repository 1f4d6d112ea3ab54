"""The vision transformer, as a classifier of pictures."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import tensorweld as tw
from tensorweld import nn
from tensorweld.models._checkpoint import Checkpoint, optional

_BLANK = tw.init.Zeros()  # every weight is about to be replaced
_ACTIVATIONS: dict[str, Callable[[tw.Tensor], tw.Tensor]] = {
    "gelu": nn.gelu,
    "gelu_new": partial(nn.gelu, approximate=True),
    "gelu_pytorch_tanh": partial(nn.gelu, approximate=True),
    "relu": nn.relu,
    "silu": nn.silu,
}
# Parts of the stored names, and ours for them. They are replaced in this order.
_RENAMED = {
    "vit.": "",
    "embeddings.patch_embeddings.projection.": "patches.",
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "position_embeddings",
    "encoder.layer.": "layers.",
    "attention.attention.query.": "attention.q_proj.",
    "attention.attention.key.": "attention.k_proj.",
    "attention.attention.value.": "attention.v_proj.",
    "attention.output.dense.": "attention.o_proj.",
    "intermediate.dense.": "up.",
    "output.dense.": "down.",
}


def _norm(checkpoint: Checkpoint) -> nn.LayerNorm:
    eps = checkpoint.epsilon("layer_norm_eps", 1e-12)
    return nn.LayerNorm(checkpoint.size("hidden_size"), eps)


class Layer(nn.Module):
    def __init__(self, checkpoint: Checkpoint) -> None:
        config, size = checkpoint.config, checkpoint.size
        if (activation := config.get("hidden_act", "gelu")) not in _ACTIVATIONS:
            raise checkpoint.unsupported("the activation", activation, list(_ACTIVATIONS))
        width, hidden = size("hidden_size"), size("intermediate_size")
        self.layernorm_before, self.layernorm_after = _norm(checkpoint), _norm(checkpoint)
        self.attention = nn.MultiHeadAttention(
            width,
            size("num_attention_heads"),
            bias=config.get("qkv_bias", True),
            output_bias=True,
            init=_BLANK,
        )
        self.up = nn.Linear(width, hidden, init=_BLANK)
        self.activation = _ACTIVATIONS[activation]
        self.down = nn.Linear(hidden, width, init=_BLANK)

    def __call__(self, x: tw.Tensor, rows: slice = slice(None)) -> tw.Tensor:
        normal = self.layernorm_before(x)
        x = x[..., rows, :] + self.attention(normal[..., rows, :], normal)
        return x + self.down(self.activation(self.up(self.layernorm_after(x))))


class VisionTransformer(nn.Module):
    def __init__(self, checkpoint: Checkpoint, classes: int) -> None:
        size = checkpoint.size
        width, patch = size("hidden_size"), size("patch_size")
        self.patches = nn.Conv2d(size("num_channels", 3), width, patch, patch, init=_BLANK)
        self.cls_token = tw.zeros((1, 1, width), dtype=tw.float32)
        places = (size("image_size") // patch) ** 2 + 1
        self.position_embeddings = tw.zeros((1, places, width), dtype=tw.float32)
        self.layers = [Layer(checkpoint)] * size("num_hidden_layers")
        self.layernorm = _norm(checkpoint)
        self.classifier = nn.Linear(width, classes, init=_BLANK)

    def __call__(self, pixels: tw.Tensor) -> tw.Tensor:
        patches = nn.flatten(self.patches(pixels), -2).mT
        first = tw.broadcast_to(self.cls_token[0], (*patches.shape[:-2], 1, patches.shape[-1]))
        x = tw.concat([first, patches], axis=-2) + self.position_embeddings[0]
        for layer in self.layers[:-1]:
            x = layer(x)
        x = self.layers[-1](x, slice(1))  # the classifier reads only the first position
        return self.classifier(self.layernorm(x[..., 0, :]))


class ImageClassifier:
    """A ViT checkpoint with a classifier, from a folder or by its Hugging Face name.

    Weights keep their stored dtype, and arithmetic is float32. `device` and `threads` are `jit`'s.

    Attributes:
        labels: the name of each class.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        device: str | None = None,
        threads: int | None = None,
    ) -> None:
        tw.jit(tw.positive, device=device, threads=threads)  # refuses them before any download
        self._checkpoint = checkpoint = Checkpoint(source, ["vit"])
        names = checkpoint.config.get("id2label") or {}
        count = len(names) or checkpoint.size("num_labels", 2)
        self.labels = [str(names.get(str(n), f"LABEL_{n}")) for n in range(count)]
        checkpoint.fetch("preprocessor_config.json")
        self._preprocessor: dict[str, Any] | None = None
        self._shape = (checkpoint.size("num_channels", 3), *[checkpoint.size("image_size")] * 2)
        blank = VisionTransformer(checkpoint, len(self.labels))
        tensors = {_renamed(name): tensor for name, tensor in checkpoint.tensors().items()}
        network = checkpoint.filled(blank, tensors, device)
        self._run = tw.jit(lambda x: network(x.astype(tw.float32)), device=device, threads=threads)

    def logits(self, pixels: Any) -> tw.Tensor:
        """The logits of each class, for what `preprocess` gives or a stack of such arrays."""
        if tuple(pixels.shape[-3:]) != self._shape or not tw.isdtype(pixels.dtype, "real floating"):
            raise tw.InputError(
                f"the pixels must be floats whose last axes are {self._shape}, not {pixels.dtype} "
                f"of shape {pixels.shape}; `preprocess` makes them from a picture"
            )
        logits: tw.Tensor = self._run(pixels)
        return logits

    def preprocess(self, picture: Any) -> np.ndarray[Any, np.dtype[np.float32]]:
        """A file or a Pillow image, resized and normalised as the checkpoint says."""
        pillow, settings = optional("PIL.Image"), self._preprocessing
        if not isinstance(picture, pillow.Image):
            with pillow.open(picture) as opened:
                picture = optional("PIL.ImageOps").exif_transpose(opened)
        picture = picture.convert("L" if self._shape[0] == 1 else "RGB")
        if settings.get("do_resize", True):
            picture = picture.resize(self._shape[:0:-1], settings.get("resample", 2))
        pixels = np.atleast_3d(np.asarray(picture, np.float64))
        if settings.get("do_rescale", True):
            pixels = pixels * settings.get("rescale_factor", 1 / 255)
        if settings.get("do_normalize", True):
            pixels = (pixels - settings.get("image_mean", 0.5)) / settings.get("image_std", 0.5)
        return np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32)

    def classify(self, picture: Any, top: int = 5) -> list[tuple[str, float]]:
        """The `top` likeliest labels of a file or a Pillow image, with their probabilities.

        Labels that do not exclude each other get a sigmoid each. A regression gives its outputs.
        """
        if top < 1:
            raise tw.InputError(f"top must be 1 or more, not {top!r}")
        logits = self.logits(self.preprocess(picture))
        problem = self._checkpoint.config.get("problem_type")
        if problem == "regression":
            scores = np.asarray(logits)
        elif problem == "multi_label_classification" or len(self.labels) == 1:
            scores = np.asarray(nn.sigmoid(logits))
        else:
            scores = np.asarray(nn.softmax(logits))
        return [(self.labels[n], float(scores[n])) for n in np.argsort(-scores)[:top]]

    @property
    def _preprocessing(self) -> dict[str, Any]:
        # Python 3.11's cached_property holds a lock, which a forked child could inherit.
        if self._preprocessor is None:
            self._preprocessor = self._checkpoint.settings(
                "preprocessor_config.json", required=True
            )
        if self._preprocessor.get("do_center_crop"):
            raise self._checkpoint.unsupported("the setting", "do_center_crop")
        return self._preprocessor


def _renamed(name: str) -> str:
    for theirs, ours in _RENAMED.items():
        name = name.replace(theirs, ours)
    return name
