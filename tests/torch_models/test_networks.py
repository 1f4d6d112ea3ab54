"""Whole networks in strict mode, against eager torch."""

import pytest
from torch_models.comparing import assert_matches, torch

nn = torch.nn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_an_mlp_at_changing_batch_sizes():
    layers = nn.Linear(9, 16), nn.BatchNorm1d(16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 3)
    assert_matches(nn.Sequential(*layers), *([torch.randn(n, 9)] for n in (8, 5, 33, 4)))


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(
            nn.EmbeddingBag(12, 8, mode=mode, padding_idx=padding)
            for mode in ("sum", "mean", "max")
            for padding in (None, -2)
        )
        self.weighted = nn.EmbeddingBag(12, 8, mode="sum", include_last_offset=True)
        self.shares = nn.Parameter(torch.randn(12))

    def forward(self, ids, offsets=None):
        return [x(ids, offsets) for x in self.bags], self.weighted(ids, offsets, self.shares[ids])


def test_embedding_bags_of_rows():
    calls = [[torch.randint(8, 12, (n, 3))] for n in (7, 20)]
    calls[0][0][2] = 10
    assert_matches(Bags(), *calls)


def test_embedding_bags_with_offsets():
    ids = torch.randint(7, 12, (30,))
    offsets = [0, 0, 4, 5, 5, 17, 30], [0, 1, 2, 19]
    assert_matches(Bags(), *([ids[: each[-1]], torch.tensor(each)] for each in offsets))


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"),
            nn.BatchNorm2d(8),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, 2, 1),
            nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8),
            nn.GroupNorm(2, 8),
            nn.Hardswish(),
            nn.AvgPool2d(2, ceil_mode=True),
        )
        self.up = nn.Sequential(
            nn.ConvTranspose2d(8, 4, 3, 2, 1, output_padding=1, groups=2, bias=False),
            nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.SiLU(),
            nn.Upsample(scale_factor=1.5),
            nn.AdaptiveAvgPool2d(5),
        )
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))

    def forward(self, x):
        return self.up(y := self.down(x)), self.head(y)


@pytest.mark.thorough
def test_a_convolutional_network_trains_with_channels_last():
    layout = {"memory_format": torch.channels_last}
    calls = ([torch.randn(n, 3, 12, 10).to(**layout)] for n in (2, 3))
    assert_matches(Convolutional().to(**layout), *calls, dynamic=True)


def test_a_convolutional_network_in_inference():
    with torch.no_grad():
        assert_matches(Convolutional().eval(), [torch.randn(2, 3, 9, 9)])


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)
        self.early = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", 1e-3, True, True)
        self.attention = nn.MultiheadAttention(16, 4, batch_first=True)

    def forward(self, x, padding, later):
        x = self.early(self.plain(x, src_key_padding_mask=padding), later, padding)
        return self.attention(x, x, x, attn_mask=later)


@pytest.mark.parametrize("training", [True, False])
def test_torchs_own_transformer_layers(training):
    padding, later = torch.arange(6) >= torch.tensor([[6], [4]]), torch.ones(6, 6).triu(1) > 0
    with torch.set_grad_enabled(training):
        assert_matches(Encoder().train(training), [torch.randn(2, 6, 16), padding, later])


SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
PRETRAINED = {
    "bert": ("AutoModelForMaskedLM", {"intermediate_size": 24}),
    "gpt2": ("AutoModelForCausalLM", {"bos_token_id": 0, "eos_token_id": 0}),
    "llama": ("AutoModelForCausalLM", {"intermediate_size": 24, "num_key_value_heads": 2}),
    "t5": ("AutoModelForSeq2SeqLM", {"d_ff": 24, "d_kv": 4, "decoder_start_token_id": 0}),
}


@pytest.mark.parametrize("kind", PRETRAINED)
@pytest.mark.thorough(but="bert")
def test_hugging_face_models(kind):
    transformers = pytest.importorskip("transformers", reason="the models are its own")
    head, settings = PRETRAINED[kind]
    config = transformers.AutoConfig.for_model(kind, **SIZES, **settings, use_cache=False)
    model = getattr(transformers, head).from_config(config).eval()
    calls = []
    for shape in [(2, 7), (3, 9)][: 1 + (kind == "llama")]:
        ids, mask = torch.randint(1, 50, shape), torch.ones(shape, dtype=torch.int64)
        mask[0, -2:] = ids[0, -2:] = 0
        calls.append({"input_ids": ids, "attention_mask": mask, "labels": ids.clone()})
    assert_matches(model, *calls, dynamic=len(calls) > 1)
