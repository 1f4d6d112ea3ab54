import json
import sys

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

import tensorweld as tw
from tensorweld._cli.main import main
from tensorweld._runtime.executable import Executable
from tensorweld.models import CheckpointError, LanguageModel

IDS = np.random.default_rng(0).integers(0, 256, 300).tolist()  # more than one chunk
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def by_numpy(weights, ids):
    """The tiny decoder's logits in float64, with no cache."""
    w = {name.removeprefix("model."): x.astype(np.float64) for name, x in weights.items()}

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w[f"{name}.weight"]

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def heads(x, name, turn):
        y = linear(x, name).reshape(len(ids), -1, 4).transpose(1, 0, 2)
        angles = turn * np.arange(len(ids))[:, None] / [1, 500**0.5]
        z = (y[..., :2] + 1j * y[..., 2:]) * np.exp(1j * angles)
        return np.repeat(np.concatenate([z.real, z.imag], -1), 4 // len(y), axis=0)

    x = w["embed_tokens.weight"][ids]
    for at in ("layers.0", "layers.1"):
        h = norm(x, f"{at}.input_layernorm")
        q, k, v = (heads(h, f"{at}.self_attn.{c}_proj", c != "v") for c in "qkv")
        p = np.exp(q @ k.mT / 2) * np.tri(len(ids))
        mixed = (p / p.sum(-1, keepdims=True) @ v).transpose(1, 0, 2).reshape(len(ids), -1)
        x = x + linear(mixed, f"{at}.self_attn.o_proj")
        h = norm(x, f"{at}.post_attention_layernorm")
        gate, up = linear(h, f"{at}.mlp.gate_proj"), linear(h, f"{at}.mlp.up_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{at}.mlp.down_proj")
    return linear(norm(x, "norm"), "lm_head")


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_logits_and_greedy_tokens_match_numpy(checkpoint, tmp_path, family):
    weights, model = checkpoint(model_type=family), LanguageModel(tmp_path)
    assert_allclose(np.asarray(model.logits(IDS)), by_numpy(weights, IDS), atol=2e-4)
    made = list(model.tokens(IDS[:3], 300))  # outgrows the first cache
    assert made == by_numpy(weights, IDS[:3] + made)[2:-1].argmax(-1).tolist()
    assert len(made) == 300


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_scaling": LLAMA3, "head_dim": 8, "num_hidden_layers": 4},
        {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "tie_word_embeddings": True},
        {"model_type": "qwen2"},
        {
            "rope_theta": 50.0,
            "rope_parameters": LLAMA3 | {"rope_theta": 9000.0},
            "rope_scaling": {"type": "linear", "factor": 2.0},
        },
        {"rope_parameters": {k: x for k, x in LLAMA3.items() if "original" not in k}},
    ],
)
def test_tiny_checkpoints_match_transformers(checkpoint, tmp_path, oracle, settings):
    torch, transformers = oracle
    checkpoint(**settings)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    expected = theirs(torch.tensor([IDS])).logits[0]
    assert_allclose(np.asarray(LanguageModel(tmp_path).logits(IDS)), expected, atol=5e-4)
    theirs.to(torch.bfloat16).save_pretrained(tmp_path / "resaved", max_shard_size="8KB")
    assert not (tmp_path / "resaved" / "model.safetensors").exists()
    assert_allclose(
        np.asarray(LanguageModel(tmp_path / "resaved").logits(IDS)), expected, atol=5e-4
    )


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_the_context_is_that_of_transformers_unless_given(checkpoint, tmp_path, oracle, family):
    checkpoint(model_type=family)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["max_position_embeddings"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    theirs = oracle[1].AutoConfig.from_pretrained(tmp_path)
    assert LanguageModel(tmp_path).max_length == theirs.max_position_embeddings


def test_only_linear_scaling_lengthens_the_context(checkpoint, tmp_path):
    for scaling, length in ({"type": "linear", "factor": 2.5}, 1500), (LLAMA3, 600):
        checkpoint(rope_scaling=scaling)
        assert LanguageModel(tmp_path).max_length == length


@pytest.mark.parametrize("kept", ["model.embed_tokens.weight", "lm_head.weight"])
def test_tied_weights_under_either_name_beside_a_stale_index(checkpoint, tmp_path, kept):
    weights = checkpoint(tie_word_embeddings=True)
    table = weights.pop("model.embed_tokens.weight")
    safetensors.numpy.save_file(weights | {kept: table}, tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"x": "gone"}}')
    expected = by_numpy(weights | {"embed_tokens.weight": table, "lm_head.weight": table}, IDS[:9])
    assert_allclose(np.asarray(LanguageModel(tmp_path).logits(IDS[:9])), expected, atol=2e-4)


@pytest.mark.thorough
def test_smollm_gives_the_tokens_of_transformers(downloaded, oracle):
    torch, transformers = oracle
    name = downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")
    ours, question = LanguageModel(name), "Why is the sky blue? Answer in détail."
    ids = ours.encode(question, chat=True)
    words = transformers.AutoTokenizer.from_pretrained(name)
    chat = [{"role": "user", "content": question}]
    assert ids == words.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = theirs.generate(torch.tensor([ids]), max_new_tokens=24, do_sample=False)[0]
    assert ids + list(ours.tokens(ids, 24)) == expected.tolist()
    assert ours.generate(question, 24, chat=True) == words.decode(expected[len(ids) :])
    assert {x.dtype for x in tw.tree.leaves(ours._programs.decoder)} == {tw.bfloat16}


def test_nothing_is_compiled_after_the_second_token(checkpoint, tmp_path, monkeypatch):
    checkpoint()
    model = LanguageModel(tmp_path)
    list(model.tokens(IDS[:5], 2))
    monkeypatch.setattr(Executable, "__init__", lambda *_: pytest.fail("compiled again"))
    for length in (1, 2, 257, 300):
        assert len(list(model.tokens(IDS[:length], 290))) == 290


def test_generation_ends_at_a_stop_token_or_a_full_context(checkpoint, tmp_path):
    checkpoint(max_position_embeddings=12)
    made = list(LanguageModel(tmp_path).tokens(IDS[:4], 100))
    assert len(made) == 8
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [999, made[3]]}))
    assert list(LanguageModel(tmp_path).tokens(IDS[:4])) == made[: made.index(made[3])]


def test_sampling_follows_the_probabilities(checkpoint, tmp_path):
    weights, model = checkpoint(), LanguageModel(tmp_path)
    chances = np.exp(by_numpy(weights, IDS[:2])[-1] / 0.3)
    chances /= chances.sum()

    def drawn(count, **how):
        return [
            next(model.tokens(IDS[:2], 1, temperature=0.3, seed=n, **how)) for n in range(count)
        ]

    assert abs(np.bincount(drawn(600), minlength=258) / 600 - chances).max() < 0.06
    first, second = np.argsort(-chances)[:2]
    assert set(drawn(60, top_p=chances[first] + chances[second] / 2)) == {first, second}
    assert drawn(10) == drawn(10)


def test_prompts_are_plain_unless_they_are_chats(checkpoint, tokeniser, tmp_path):
    checkpoint()
    model = LanguageModel(tmp_path)
    assert model.encode("hi") == tokeniser.encode("hi").ids
    assert model.encode("hi", chat=True) == tokeniser.encode("user: hi;assistant:").ids
    assert model.decode(model.encode([{"role": "a", "content": "b"}])) == "a: b;assistant:"
    (tmp_path / "tokenizer_config.json").unlink()
    with pytest.raises(CheckpointError, match="no chat template"):
        model.encode("hi", chat=True)


def test_a_stream_holds_back_parts_of_characters(checkpoint, tokeniser, tmp_path, monkeypatch):
    checkpoint()
    model = LanguageModel(tmp_path)
    monkeypatch.setattr(model, "tokens", lambda *_: iter(tokeniser.encode("né 🙂!🙂").ids[:-1]))
    assert list(model.stream("日本語")) == ["n", "é", " ", "🙂", "!", "\ufffd"]


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["generate", *map(str, arguments)])
    return stop.value.code, *capsys.readouterr()


def test_the_command(checkpoint, tokeniser, tmp_path, capsys):
    checkpoint()
    model = LanguageModel(tmp_path)
    text = model.decode(model.tokens(model.encode("hi"), 20, temperature=0.5, seed=1))
    options = ["--prompt", "hi", "--max-tokens", 20, "--temperature", 0.5, "--seed", 1]
    assert command(capsys, tmp_path, *options) == (0, f"{text}\n", "")
    code, out, error = command(capsys, tmp_path, "--prompt", "x" * 599)
    assert (code, out) == (1, "")
    assert "too long: it has 600 tokens" in error


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "bert"}, "architecture 'bert' is not supported; supported: llama, mistral"),
        ({"rope_scaling": {"type": "yarn"}}, "'yarn' is not supported"),
        ({"rope_scaling": {"type": "linear"}}, "factor in config.json must be a positive number"),
        ({"rope_theta": None}, "rope_theta in config.json must be a positive number"),
        ({"eos_token_id": "</s>"}, "eos_token_id must hold integers"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"hidden_act": "relu"}, "activation 'relu'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantisation 'gptq'"),
        ({"hidden_size": "wide"}, "hidden_size in config.json"),
        ({"attention_bias": True}, "missing: 'layers.0.self_attn.q_proj.bias'"),
        ({"vocab_size": 9}, r"'embed_tokens.weight' is \(258, 16\), not \(9, 16\)"),
    ],
)
def test_unsupported_checkpoints_are_refused(checkpoint, tmp_path, settings, message):
    checkpoint(**settings)
    with pytest.raises(CheckpointError, match=message):
        LanguageModel(tmp_path)


def test_absent_and_damaged_files(checkpoint, tmp_path, monkeypatch):
    weights = checkpoint()
    weights["model.norm.weight"][0] = np.nan
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match="not finite"):
        next(LanguageModel(tmp_path).tokens([1, 2]))
    for source, message in [(tmp_path / "absent", "not a folder"), (tmp_path.parent, "no config")]:
        with pytest.raises(CheckpointError, match=message):
            LanguageModel(str(source))
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(CheckpointError, match="is not JSON"):
        LanguageModel(tmp_path)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ImportError, match=r"tensorweld\[models\]"):
        LanguageModel("owner/model")


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([], {}, "empty"),
        ([0.5], {}, "integers"),
        ([258], {}, "index 258 is out of range"),
        ([1], {"temperature": float("nan")}, "temperature"),
        ([1], {"top_p": 0}, "top_p"),
        ([1], {"max_tokens": -1}, "max_tokens"),
    ],
)
def test_bad_requests(checkpoint, tmp_path, ids, options, message):
    checkpoint()
    with pytest.raises(tw.TensorweldError, match=message):
        list(LanguageModel(tmp_path).tokens(ids, **options))
