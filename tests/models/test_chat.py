"""Chat templates against transformers' rendering, and text as a stream."""

import importlib
import importlib.util
import json
import random
from pathlib import Path

import pytest

import tensorweld as tw
from tensorweld.models import CheckpointError, LanguageModel

USER = {"role": "user", "content": "Grüße, <b> & 'co'\n"}
CALL = {"type": "function", "function": {"name": "f", "arguments": {"z": "é", "a": [1]}}}
CHATS = [
    [USER],
    [{"role": "system", "content": "Be brief."}, USER],
    [USER, {"role": "assistant", "content": " Two ", "tool_calls": None}, USER],
    [
        USER,
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "3"},
    ],
]


@pytest.fixture
def compare(checkpoint, tokeniser, tmp_path, oracle):
    """Holds each chat to transformers' tokens or its refusal, and counts those that it took."""

    def run(template, old_file=None, **settings):
        checkpoint()
        settings = {"chat_template": template, "tokenizer_class": "TokenizersBackend", **settings}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
        if old_file:
            (tmp_path / "special_tokens_map.json").write_text(json.dumps(old_file))
        theirs, ours = oracle[1].AutoTokenizer.from_pretrained(tmp_path), LanguageModel(tmp_path)
        taken = 0
        for chat in CHATS:
            try:
                text = theirs.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
            except Exception:
                with pytest.raises(tw.TensorweldError, match="chat template"):
                    ours.encode(chat)
            else:
                assert ours.encode(chat) == tokeniser.encode(text, add_special_tokens=False).ids
                taken += 1
        return taken

    return run


@pytest.mark.parametrize(
    "template",
    [
        "{{ tools is none }} {{ documents is none }} {{ tools is defined }}",
        "{{ messages | tojson }}{{ messages | tojson(true, 1) }}{{ messages | tojson(indent=2) }}",
        "{{ messages | tojson(ensure_ascii=False, sort_keys=True, separators=(',', ':')) }}",
        "{% set x = 1 %}{% for m in messages %}\n  {% generation %}\n{% set x = 2 %}{{ m.content }}"
        "{{ loop.index }}{% endgeneration %}\n{{ x }}{{ 'tool_calls' in m }}{% endfor %}",
        [{"name": "other", "template": "no"}, {"name": "default", "template": "yes"}],
    ],
)
def test_the_template_language(compare, template):
    assert compare(template) == len(CHATS)


def test_a_failing_template_is_an_error_of_ours(compare):
    template = "{{ 1 // (messages | length - 1) }}{{ messages[2] or raise_exception('short') }}"
    assert compare(template) == 2


@pytest.mark.parametrize(
    "settings",
    [
        {"old_file": {"bos_token": {"content": "<s>"}, "eos_token": "</s>"}, "eos_token": "<s>"},
        {"old_file": {"bos_token": "<s>"}, "added_tokens_decoder": {}, "eos_token": "</s>"},
        {"tokenizer_class": "LlamaTokenizerFast", "unk_token": None},
        {"tokenizer_class": "Qwen2Tokenizer"},
        {"tokenizer_class": "GPT2Tokenizer"},
        {"tokenizer_class": "GemmaTokenizer"},
        {"extra_special_tokens": {"image_token": "<s>"}},
    ],
)
def test_special_tokens(compare, settings):
    template = "{{ bos_token }},{{ eos_token }},{{ unk_token }},{{ pad_token }},{{ image_token }}"
    assert compare(template, **settings) == len(CHATS)


def test_the_tokens_that_a_llama_tokeniser_implies(compare, tokeniser, tmp_path):
    tokeniser.pre_tokenizer = tokeniser.decoder = None
    tokeniser.save(str(tmp_path / "tokenizer.json"))
    assert compare("{{ bos_token }},{{ eos_token }}", tokenizer_class="LlamaTokenizer")


@pytest.mark.parametrize(
    ("family", "name"), [("llama4", "chat_template"), ("smolvlm", "DEFAULT_CHAT_TEMPLATE")]
)
def test_templates_that_come_with_transformers(compare, family, name):
    module = pytest.importorskip(f"transformers.models.{family}.processing_{family}")
    assert compare(getattr(module, name), bos_token="<s>", eos_token="</s>")


def test_the_template_of_smollm(compare, downloaded):
    name = downloaded("HuggingFaceTB/SmolLM2-135M-Instruct", ["tokenizer_config.json"])
    path = importlib.import_module("huggingface_hub").hf_hub_download(name, "tokenizer_config.json")
    assert compare(json.loads(Path(path).read_bytes())["chat_template"])


def test_templates_that_come_with_trl(compare):
    if not (package := importlib.util.find_spec("trl")):
        pytest.skip("trl, which holds the templates of many models, is not installed")
    paths = sorted(Path(package.origin).parent.rglob("*.jinja"))
    taken = [compare(x.read_text("utf-8"), bos_token="<s>", eos_token="</s>") for x in paths]
    assert sum(map(bool, taken)) > len(paths) / 2


def test_a_template_file_as_windows_saves_it(checkpoint, tokeniser, tmp_path):
    checkpoint()
    model, path = LanguageModel(tmp_path), tmp_path / "chat_template.jinja"
    path.write_bytes("é\r\n{{ messages[0].content }}".encode("utf-8-sig"))
    assert model.decode(model.encode("hi", chat=True)) == "é\nhi"
    path.write_text("é", "cp1252")
    with pytest.raises(CheckpointError, match=r"chat_template\.jinja is not UTF-8"):
        model.encode("hi", chat=True)


@pytest.fixture
def streamed(checkpoint, tmp_path):
    """The pieces of a reply, from a tokeniser that falls back on bytes as Llama 2's does."""
    tokenizers = pytest.importorskip("tokenizers", reason="it is in the models extra")
    symbols = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁a", "."]
    vocabulary, steps = {x: n for n, x in enumerate(symbols)}, tokenizers.decoders
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    made.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    made.save(str(tmp_path / "tokenizer.json"))
    checkpoint()
    model = LanguageModel(tmp_path)

    def run(prompt, reply):
        model.tokens = lambda *_: iter(reply)
        return list(model.stream(prompt))

    return run


def test_a_stream_spells_its_tokens_after_any_prompt(streamed):
    draw = random.Random(0)
    for _ in range(200):
        prompt = "".join(draw.choices("日é🙂.x\ufffd", k=draw.randint(1, 6)))
        reply = draw.choices(["本", "ü", "🙂", " a", "b"], k=draw.randint(1, 6))
        ids = [token for x in reply for token in ([256] if x == " a" else x.encode())]
        assert streamed(prompt, ids) == reply


def test_a_stream_outlives_a_stray_byte(streamed):
    reply = [*"本".encode(), 0xFF, 256, *"は".encode(), 0xE3]
    assert streamed("日", reply) == ["本", "\ufffd a", "は", "\ufffd"]
