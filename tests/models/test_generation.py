"""Sampling, stop strings, batches and conversations."""

import io
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensorweld as tw
from tensorweld._cli.main import main
from tensorweld._runtime.executable import Executable
from tensorweld.models import CheckpointError, Conversation, LanguageModel, _continuation
from tensorweld.models._context import Batch, Context
from tensorweld.models._sampling import Sampler, Sampling
from tensorweld.models._stopping import until

PROMPTS = ["hi", "a longer prompt", "é"]


@pytest.fixture
def model(checkpoint, tokeniser, tmp_path):
    checkpoint()
    return LanguageModel(tmp_path)


@pytest.mark.parametrize(
    "how",
    [
        {"top_k": 5},
        {"min_p": 0.2},
        {"repetition_penalty": 1.7},
        {"top_k": 30, "top_p": 0.7, "min_p": 0.05, "repetition_penalty": 0.6},
        {"top_k": 1000, "top_p": 0.95, "min_p": 0.1},
    ],
)
def test_chances_are_those_of_transformers(oracle, how):
    torch, transformers = oracle
    logits, prompt = (
        np.random.default_rng(0).normal(0, 2, 100).astype(np.float32),
        [*range(0, 99, 2)],
    )
    sampling = Sampling(temperature=1.3, **how)
    theirs = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
            transformers.TemperatureLogitsWarper(sampling.temperature),
            transformers.TopKLogitsWarper(sampling.top_k or len(logits)),
            transformers.TopPLogitsWarper(sampling.top_p),
            transformers.MinPLogitsWarper(sampling.min_p),
        ]
    )
    expected = theirs(torch.tensor([prompt]), torch.tensor(logits[None])).softmax(-1)[0]
    tokens, weights = Sampler(sampling, prompt).candidates(logits)
    assert_allclose(np.bincount(tokens, weights, 100) / weights.sum(), expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("stops", "pieces", "expected"),
    [
        (["END"], ["a E", "N", "D b", "c"], ["a "]),
        (["END"], ["a E", "N", "E", "x", "EN"], ["a ", "EN", "Ex", "EN"]),
        (["aab"], ["a", "a", "a", "b"], ["a"]),
        (["cd", "b"], ["abcd"], ["a"]),
        ([], ["a", "b"], ["a", "b"]),
    ],
)
def test_no_part_of_a_stop_string_is_given(stops, pieces, expected):
    assert list(until(stops, pieces)) == expected


def test_stop_strings_end_the_text_and_the_tokens(model, monkeypatch):
    ids, reply = model.encode("END"), [*model.encode("né END x")[1:], 257, 5]
    script = iter(reply * 3)
    monkeypatch.setattr(Sampler, "__call__", lambda *_: next(script))
    assert list(model.tokens(ids, stop=["END", "never"])) == reply[:7]
    assert model.generate("END", stop="</s>") == " x"  # a special token has no text
    assert model.generate("END", stop="é EN") == model.decode([5]) + "n"


def test_the_generation_config_counts_only_when_asked_for(model, tmp_path):
    def made(**how):
        return list(model.tokens([1, 2], seed=0, **how))

    def store(**settings):
        (tmp_path / "generation_config.json").write_text(json.dumps(settings))

    with pytest.raises(CheckpointError, match=r"has no generation_config\.json"):
        made(generation_config=True)
    greedy, own = made(max_tokens=9), {"temperature": 3.0, "repetition_penalty": 2.0}
    store(do_sample=True, max_new_tokens=9, num_beams=1, top_p=None, **own)
    assert made(max_tokens=9) == greedy
    assert made(generation_config=True) == made(max_tokens=9, top_k=50, **own) != greedy
    assert made(generation_config=True, temperature=0, repetition_penalty=1) == greedy
    store(temperature=3.0, typical_p=0.5, max_length=11)
    assert made(generation_config=True) == greedy
    with pytest.raises(CheckpointError, match="'typical_p' is not supported"):
        made(generation_config=True, temperature=1)
    for settings, message in ({"num_beams": 4}, "'num_beams' is not"), ({"top_k": "a"}, "top_k"):
        store(**settings)
        with pytest.raises(CheckpointError, match=message):
            made(generation_config=True)


@pytest.mark.parametrize(
    "options",
    [{"top_k": -1}, {"top_k": 0.5}, {"min_p": 2}, {"repetition_penalty": 0}, {"stop": ["a", ""]}],
)
def test_bad_options_are_named(model, options):
    with pytest.raises(tw.InputError, match=f"{next(iter(options))} must be"):
        model.generate("hi", **options)


def test_a_batch_gives_what_each_prompt_gives_alone(model, monkeypatch):
    monkeypatch.setattr(_continuation, "_FIRST_ROOM", 4)  # so that the caches grow
    how = {"temperature": 0.8, "seed": 1}
    prompts = [model.encode(prompt) for prompt in PROMPTS]
    model.stop_tokens = {list(model.tokens(prompts[0], 5, **how))[-1]}
    model.max_length = 45
    alone = [list(model.tokens(ids, 40, **how)) for ids in prompts]
    assert len(set(map(len, alone))) == 3
    model.tokens_batch(prompts, 2, **how)
    monkeypatch.setattr(Executable, "__init__", lambda *_: pytest.fail("compiled again"))
    steps, feed = [], Batch.feed
    monkeypatch.setattr(Batch, "feed", lambda *given: steps.append(1) or feed(*given))
    assert model.tokens_batch(prompts, 40, **how) == alone
    assert 0 < len(steps) <= max(map(len, alone))
    monkeypatch.setattr(_continuation, "MOST_ABREAST", 3)
    how["stop"] = model.generate(PROMPTS[1], 20, **how)[6:8]
    texts = [model.generate(prompt, 20, **how) for prompt in PROMPTS]
    assert model.generate_batch(PROMPTS * 2, 20, **how) == texts * 2
    assert model.generate_batch([]) == []
    with pytest.raises(tw.InputError, match="a batch is a list of prompts"):
        model.generate_batch("hi")


def test_a_conversation_computes_only_what_is_new(model, monkeypatch):
    fed, feed = [], Context.feed
    monkeypatch.setattr(Context, "feed", lambda self, ids: fed.append(len(ids)) or feed(self, ids))
    chat = Conversation(model, [{"role": "system", "content": "Be brief."}])

    def turn(text):
        fed.clear()
        reply, computed = chat.generate(text, 6), fed[0]
        assert chat.messages[-1] == {"role": "assistant", "content": reply}
        assert reply == model.generate(chat.messages[:-1], 6)
        return len(model.encode(chat.messages[:-1])), computed

    first, computed = turn("one")
    assert computed == first
    second, computed = turn("two")
    assert computed <= second - first
    del chat.messages[-2:]
    assert turn("two") == (second, 1)
    chat.messages[0] = {"role": "system", "content": "Be long."}
    length, computed = turn("three")
    assert computed == length - len(model.encode("system: Be "))
    unfinished = chat.stream("four")
    next(unfinished)
    turn("five")
    assert "four" not in [message["content"] for message in chat.messages]


def test_the_command(model, tmp_path, capsys, monkeypatch):
    def command(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["generate", str(tmp_path), "--max-tokens=9", *arguments])
        return stop.value.code, *capsys.readouterr()

    how = {"temperature": 2, "top_k": 9, "min_p": 0.5, "repetition_penalty": 2, "seed": 3}
    how["stop"] = model.generate("hi", 9, **how)[4:6]
    options = [f"--{name.replace('_', '-')}={value}" for name, value in how.items()]
    texts = [model.generate(prompt, 9, **how) for prompt in PROMPTS]
    expected = "".join(f"==> prompt {n} <==\n{text}\n" for n, text in enumerate(texts, 1))
    assert command(*options, *(f"--prompt={x}" for x in PROMPTS)) == (0, expected, "")

    chat = Conversation(model)
    monkeypatch.setattr("sys.stdin", io.StringIO("one\r\n\ntwo"))
    assert command("--chat") == (0, f"{chat.generate('one', 9)}\n{chat.generate('two', 9)}\n", "")
    code, _, error = command("--chat", "--generation-config")
    assert (code, "has no generation_config.json" in error) == (1, True)
    code, _, error = command()
    assert (code, "--chat" in error) == (2, True)


@pytest.mark.parametrize("setting", [{"do_sample": "false"}, {"max_length": "20"}])
def test_settings_written_as_text_are_refused(model, tmp_path, setting):
    (tmp_path / "generation_config.json").write_text(json.dumps(setting))
    with pytest.raises(CheckpointError, match=f"{next(iter(setting))} must be"):
        model.tokens([1], generation_config=True)


def test_counts_may_be_narrow_numpy_integers():
    sampling = Sampling(max_tokens=np.uint8(3), temperature=1, top_k=np.uint8(2))
    assert sampling.max_tokens + 300 == 303
    assert Sampler(sampling, []).candidates(np.arange(300.0))[0].tolist() == [298, 299]
