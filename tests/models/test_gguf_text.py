"""A GGUF file's tokeniser, chat template and stop tokens."""

import pytest
from models.gguf_files import byte_level, sentencepiece, write_gguf
from typer.testing import CliRunner

from tensorweld._cli.main import app
from tensorweld.models import CheckpointError, LanguageModel
from tensorweld.models._gguf.words import WORDS

pytest.importorskip("tokenizers", reason="it is in the models extra")
pytest.importorskip("jinja2", reason="it is in the models extra")

TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
AWKWARD = "  Ünï 日本語 🦙\r\n\n\tit's 1234567 <think>x  "


@pytest.fixture
def loaded(tmp_path):
    """Gives a model with this tokeniser, and a function from a prompt to its tokens' texts."""

    def load(settings):
        model = LanguageModel(write_gguf(tmp_path / "a.gguf", other=settings), device="reference")
        texts = settings["tokenizer.ggml.tokens"]
        return model, lambda *prompt, **how: " ".join(
            texts[n] for n in model.encode(*prompt, **how)
        )

    return load


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpt-2", "12 34 Ċ x y z Ċ aB Ġab"),
        ("smollm", "1 2 3 4 Ċ x y z Ċ aB Ġab"),
        ("qwen2", "1 2 3 4 Ċ x y z Ċ aB Ġab"),
        ("llama-bpe", "<s> 123 4 Ċ xyz Ċ aB Ġab"),
        ("tekken", "<s> 1 2 3 4 Ċ xyz Ċ a B Ġab"),
        ("gpt-4o", "123 4 Ċ x y z Ċ a B Ġab"),
    ],
)
def test_the_pre_tokeniser_decides_where_merges_stop(name, expected, loaded):
    _, cut = loaded(byte_level(pre=name))
    assert cut("1234\nxyz\naB ab") == expected


@pytest.mark.parametrize("name", {words: name for name, words in WORDS.items()}.values())
def test_byte_level_text_comes_back_whole(name, loaded):
    model, _ = loaded(byte_level(pre=name))
    assert model.decode(model.encode(AWKWARD)) == AWKWARD


def test_control_and_padding_tokens_are_not_printed(loaded):
    model, cut = loaded(byte_level(add_bos_token=True))
    assert cut("a<|turn|><think>[PAD269]").startswith("<s> a <|turn|> <think> [ P A D")
    assert model.decode([*model.encode("a<|turn|><think>"), 269]) == "a<think>"


def test_a_missing_pre_tokeniser_gets_a_warning(loaded):
    for _ in ("parsed", "from the cache"):
        with pytest.warns(UserWarning, match="does not name its pre-tokeniser"):
            cut = loaded(byte_level(pre=None))[1]
        assert cut("1234") == "123 4"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "<s> ▁a bc ▁ <0xC3> <0xA9> <|user|> ▁ b"),
        ({"add_space_prefix": False}, "<s> a bc ▁ <0xC3> <0xA9> <|user|> b"),
        ({"metaspace.prepend_scheme": "first"}, "<s> ▁a bc ▁ <0xC3> <0xA9> <|user|> b"),
        ({"add_bos_token": False}, "▁a bc ▁ <0xC3> <0xA9> <|user|> ▁ b"),
        ({"scores": [-1000.0] * 270}, "<s> ▁ ab c ▁ <0xC3> <0xA9> <|user|> ▁ b"),
    ],
)
def test_sentencepiece_merges_by_score(settings, expected, loaded):
    model, cut = loaded(sentencepiece(**settings))
    assert cut("abc é<|user|>b") == expected
    assert model.decode(model.encode(AWKWARD.strip())) == AWKWARD.strip()


def test_phi3s_markers_swallow_the_spaces_after_them(loaded):
    _, cut = loaded(sentencepiece() | {"general.name": "Phi-3-mini"})
    assert cut("<|user|>\n a") == "<s> <|user|> ▁a"


def test_the_chat_template_and_stop_tokens_are_the_files(loaded):
    settings = byte_level(add_bos_token=True, eot_token_id=266)
    model, cut = loaded(settings | {"tokenizer.chat_template": TEMPLATE})
    assert cut("b", chat=True) == "<s> b <|over|>"
    assert model.stop_tokens == {264, 265, 266}
    with pytest.raises(CheckpointError, match="has no chat template"):
        loaded(settings)[1]("b", chat=True)


def test_a_file_without_a_tokeniser_takes_only_ids(tmp_path):
    model = LanguageModel(write_gguf(tmp_path / "a.gguf"), device="reference")
    assert len(list(model.tokens([1, 2], 2))) == 2
    with pytest.raises(CheckpointError, match="has no tokeniser"):
        model.encode("a")


def test_the_command_streams_from_a_quantised_file(tmp_path):
    settings = byte_level() | {"tokenizer.chat_template": TEMPLATE}
    path = write_gguf(tmp_path / "a.gguf", other=settings, kind="Q8_0")
    expected = LanguageModel(path, device="reference").generate("ab", 5, chat=True)
    options = ["--prompt", "ab", "--chat", "--max-tokens", "5", "--device", "reference"]
    result = CliRunner().invoke(app, ["generate", str(path), *options])
    assert expected
    assert (result.exit_code, result.stdout) == (0, expected + "\n")
