"""How each byte-level tokeniser cuts text into words, by its `tokenizer.ggml.pre`."""

from __future__ import annotations

from typing import NamedTuple


class Words(NamedTuple):
    """
    Attributes:
        patterns: each in turn cuts what those before it have left.
        whole: a word that is in the vocabulary is one token, whatever the merges say.
        starts: a prompt gets the start token, unless the file says otherwise.
    """

    patterns: tuple[str, ...]
    whole: bool = False
    starts: bool = False


_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = _ENDINGS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_letters(digits: str) -> str:
    return rf"(?i:{_ENDINGS})|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_ASIAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"

_SHARED = {
    "gpt-2 phi-2 mpt olmo jais gigachat trillion": Words((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Words((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3": Words((_by_letters(_THREE_DIGITS),), True, True),
    "dbrx smaug-bpe": Words((_by_letters(_THREE_DIGITS),)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez": Words((_by_letters(_DIGIT),)),
    "tekken pixtral": Words((_by_case(_DIGIT),), True, True),
    "gpt-4o llama4": Words((_by_case(_THREE_DIGITS, f"(?i:{_ENDINGS})?"),)),
    "falcon": Words((r"[\p{P}\$\+<=>\^~\|`]+", _GPT2, "[0-9][0-9][0-9]")),
    "deepseek-coder": Words((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, _DIGIT)),
    "default": Words((r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),
}
WORDS = {name: words for names, words in _SHARED.items() for name in names.split()}
