"""A GGUF file's tokeniser, as the files that a Hugging Face checkpoint would have for it."""

from __future__ import annotations

import json
from enum import IntEnum
from typing import Any

from tensorweld.models._gguf.header import Metadata
from tensorweld.models._gguf.words import WORDS

_SPACE = "▁"
_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad", "eot": "", "eom": ""}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# A file keeps one end token of those that the model had, so the rest are known by their text.
_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"}
_ENDS |= {"<end_of_turn>", "<eos>", "</s>"}
_SAMPLING = {"top_k": "top_k", "top_p": "top_p", "min_p": "min_p", "temp": "temperature"}


class _Type(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def text_files(metadata: Metadata) -> tuple[dict[str, dict[str, Any]], bytes]:
    """The small JSON files by name, and tokenizer.json, which is empty if there is no tokeniser."""
    own = metadata.under("tokenizer.ggml")
    generation = _sampling(metadata.under("general.sampling"))
    if (kind := own.get("model", str, "none")) in ("none", "no_vocab"):
        return {"generation_config.json": generation}, b""
    if kind not in ("gpt2", "llama"):
        raise own.unsupported("the tokeniser", kind, ["gpt2", "llama"])
    for key in ("remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents"):
        own.insist(key, False)
    for key in ("precompiled_charsmap", "suppress_tokens"):
        own.insist(key, [])
    vocabulary = _Vocabulary(own, _SENTENCEPIECE_IDS if kind == "llama" else {})
    if kind == "gpt2":
        parts = _byte_level(own, vocabulary)
    else:
        name = metadata.get("general.name", str, "").lower().replace("-", "")
        phi3 = metadata.raw("general.architecture") == "phi3" or "phi3" in name
        parts = _sentencepiece(own, vocabulary, phi3)
    template = {"chat_template": metadata.find("tokenizer.chat_template", str)}
    settings: dict[str, dict[str, Any]] = {
        "generation_config.json": generation | {"eos_token_id": vocabulary.stops()},
        "tokenizer_config.json": template | vocabulary.named(),
    }
    contents = json.dumps({"version": "1.0", **parts}, ensure_ascii=False, separators=(",", ":"))
    return settings, contents.encode()


def _sampling(advice: Metadata) -> dict[str, Any]:
    found = {new: advice.raw(old) for old, new in _SAMPLING.items()}
    found["do_sample"] = any(value is not None for value in found.values()) or None
    found["repetition_penalty"] = advice.raw("penalty_repeat")
    return {key: value for key, value in found.items() if value is not None}


class _Vocabulary:
    def __init__(self, own: Metadata, usual_ids: dict[str, int]) -> None:
        self._own = own
        self.texts = own.each("tokens", str)
        count = len(self.texts)
        typed = own.raw("token_type") is not None
        self.types = own.each("token_type", int, count) if typed else [_Type.NORMAL] * count
        self.roles: dict[str, int] = {}
        for role in _ROLES:
            if (token := own.find(f"{role}_token_id", int)) is None:
                token = usual_ids.get(role)
            if token is not None and 0 <= token < count:  # converters have written -1 for none
                self.roles[role] = token
        for n, text in enumerate(self.texts):
            marked = self.types[n] == _Type.USER_DEFINED and text in _ENDS
            if marked or n in (self.roles.get(role) for role in ("bos", "eos")):
                self.types[n] = _Type.CONTROL
        # Tokens that only pad the vocabulary are left out, and so decode to nothing.
        self.ids: dict[str, int] = {}
        for n, text in enumerate(self.texts):
            if text and self.types[n] != _Type.UNUSED:
                self.ids.setdefault(text, n)

    def of_type(self, *types: _Type) -> dict[str, int]:
        return {text: n for text, n in self.ids.items() if self.types[n] in types}

    def named(self) -> dict[str, str]:
        roles = self.roles.items()
        return {f"{_ROLES[role]}_token": self.texts[n] for role, n in roles if _ROLES[role]}

    def stops(self) -> list[int]:
        stated = {self.roles[role] for role in ("eos", "eot", "eom") if role in self.roles}
        return sorted(stated | {n for x, n in self.of_type(_Type.CONTROL).items() if x in _ENDS})

    def added(self, swallow_spaces: bool = False) -> list[dict[str, Any]]:
        """The tokens that are found in the text before it is cut up."""
        return [
            {
                "id": n,
                "content": text,
                "special": self.types[n] != _Type.USER_DEFINED,
                "rstrip": swallow_spaces and text not in ("<unk>", "<s>", "<|endoftext|>"),
                **dict.fromkeys(["lstrip", "single_word", "normalized"], False),
            }
            for text, n in self.of_type(_Type.UNKNOWN, _Type.CONTROL, _Type.USER_DEFINED).items()
        ]

    def frame(self, starts: bool) -> dict[str, Any]:
        """What goes around a plain prompt."""
        pieces: list[dict[str, Any]] = [{"Sequence": {"id": "A", "type_id": 0}}]
        tokens = {}
        for role, usual, place in (("bos", starts, 0), ("eos", False, 2)):
            if self._own.get(f"add_{role}_token", bool, usual):
                if (n := self.roles.get(role)) is None:
                    raise self._own.fault(f"{role}_token_id", "names no token, and one is needed")
                pieces.insert(place, {"SpecialToken": {"id": role, "type_id": 0}})
                tokens[role] = {"id": role, "ids": [n], "tokens": [self.texts[n]]}
        return _step("TemplateProcessing", single=pieces, pair=pieces, special_tokens=tokens)


def _step(kind: str, **settings: Any) -> dict[str, Any]:
    return {"type": kind, **settings}


def _replace(old: str, new: str) -> dict[str, Any]:
    return _step("Replace", pattern={"String": old}, content=new)


def _normaliser(own: Metadata, *steps: dict[str, Any]) -> dict[str, Any]:
    composing = [_step("NFC")] if own.get("normalizer.nfc", bool, False) else []
    return _step("Sequence", normalizers=[*composing, *steps])


def _byte_level(own: Metadata, vocabulary: _Vocabulary) -> dict[str, Any]:
    name = own.find("pre", str)
    if not (words := WORDS.get(name or "default")):
        raise own.unsupported("the pre-tokeniser", str(name), sorted(WORDS))
    own.insist("add_space_prefix", False)
    ids = vocabulary.ids
    pairs = (merge.partition(" ")[::2] for merge in own.each("merges", str))
    merges = [(a, b) for a, b in pairs if a in ids and b in ids and a + b in ids]
    cuts = [
        _step("Split", pattern={"Regex": pattern}, behavior="Isolated", invert=False)
        for pattern in words.patterns
    ]
    as_bytes = _step("ByteLevel", add_prefix_space=False, trim_offsets=False, use_regex=False)
    return {
        "added_tokens": vocabulary.added(),
        "normalizer": _normaliser(own),
        "pre_tokenizer": _step("Sequence", pretokenizers=[*cuts, as_bytes]),
        "post_processor": vocabulary.frame(words.starts),
        "decoder": as_bytes,
        "model": _step("BPE", ignore_merges=words.whole, vocab=ids, merges=merges),
    }


def _sentencepiece(own: Metadata, vocabulary: _Vocabulary, phi3: bool) -> dict[str, Any]:
    scheme = own.get("metaspace.prepend_scheme", str, "always")
    if scheme not in ("always", "first", "never"):
        raise own.unsupported("the space prefix", scheme, ["always", "first", "never"])
    if not own.get("add_space_prefix", bool, True):
        scheme = "never"
    prefix = [_step("Prepend", prepend=_SPACE)] if scheme == "always" else []
    first = _step("Metaspace", replacement=_SPACE, prepend_scheme="first", split=False)
    decoders = [_replace(_SPACE, " "), _step("ByteFallback"), _step("Fuse")]
    if scheme != "never":
        decoders.append(_step("Strip", content=" ", start=1, stop=0))
    return {
        "added_tokens": vocabulary.added(swallow_spaces=phi3),
        "normalizer": _normaliser(own, *prefix, _replace(" ", _SPACE)),
        "pre_tokenizer": first if scheme == "first" else None,
        "post_processor": vocabulary.frame(starts=True),
        "decoder": _step("Sequence", decoders=decoders),
        "model": _step(
            "BPE",
            unk_token=next(iter(vocabulary.of_type(_Type.UNKNOWN)), None),
            byte_fallback=True,
            vocab=vocabulary.ids,
            merges=_merges(own.each("scores", float, len(vocabulary.texts)), vocabulary),
        ),
    }


def _merges(scores: list[float], vocabulary: _Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours whose union scores best, and of equals the leftmost."""
    pieces = vocabulary.of_type(_Type.NORMAL, _Type.USER_DEFINED)
    # A converter that had no scores writes one for all, and the ids are in the merges' order.
    scored = len({scores[n] for n in vocabulary.of_type(_Type.NORMAL).values()}) > 1
    ranked = sorted(
        (-scores[n] if scored else n, -cut, text)
        for text, n in pieces.items()
        for cut in range(1, len(text))
        if text[:cut] in pieces and text[cut:] in pieces
    )
    return [(text[:-back], text[-back:]) for _, back, text in ranked]
