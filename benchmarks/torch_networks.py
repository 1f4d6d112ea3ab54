"""torch modules that take tensors and give one, for the benchmarks of the front ends."""

from __future__ import annotations

import torch
import transformers
from torch import nn


class Logits(nn.Module):
    """One of Hugging Face's models, with these inputs by position."""

    def __init__(self, model: nn.Module, *names: str, **settings: object) -> None:
        super().__init__()
        self.model, self.names, self.settings = model, names, settings

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.settings).logits


def resnet18() -> nn.Module:
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    return Logits(transformers.ResNetForImageClassification(config), "pixel_values")


def whisper() -> nn.Module:
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    return Logits(model, "input_features", "decoder_input_ids", use_cache=False)


def transformer() -> nn.Module:
    """A decoder of four layers, 256 wide."""
    config = transformers.LlamaConfig(
        vocab_size=2048,
        hidden_size=256,
        intermediate_size=704,
        num_hidden_layers=4,
        num_attention_heads=4,
    )
    return Logits(transformers.LlamaForCausalLM(config), "input_ids", use_cache=False)


class Bags(nn.Module):
    """Two bags of one table, as in a chess network."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.bag = nn.EmbeddingBag(rows + 1, width, mode="sum", padding_idx=rows)
        nn.init.normal_(self.bag.weight, std=0.05)
        self.out = nn.Linear(2 * width, 1)

    def forward(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        return self.out(torch.cat([self.bag(first), self.bag(second)], 1).clamp(0, 1) ** 2)


class Fields(nn.Module):
    """A table for each field, with bags of any length, and an MLP."""

    def __init__(self, fields: int, rows: int, width: int) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(rows, width) for _ in range(fields))
        self.head = nn.Sequential(nn.Linear(fields * width, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, ids: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        return self.head(torch.cat([bag(ids[n], offsets[n]) for n, bag in enumerate(self.bags)], 1))
