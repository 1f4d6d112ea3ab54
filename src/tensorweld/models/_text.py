"""From text to tokens and back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import tensorweld as tw
from tensorweld.models._checkpoint import Checkpoint, CheckpointError, optional
from tensorweld.models._stopping import Cutter

Prompt: TypeAlias = str | Sequence[Mapping[str, str]]
TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


class Tokeniser:
    def __init__(self, checkpoint: Checkpoint) -> None:
        tokenizers, path = optional("tokenizers"), checkpoint.file("tokenizer.json")
        try:
            self._tokeniser = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(f"{path} is not a tokeniser: {error}") from None
        # A stored limit would cut a long prompt short without a word.
        self._tokeniser.no_truncation()
        self._tokeniser.no_padding()
        self._checkpoint = checkpoint

    def encode(self, prompt: Prompt, chat: bool) -> list[int]:
        plain = isinstance(prompt, str) and not chat
        text = str(prompt) if plain else self._conversation(prompt)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise tw.InputError(f"the prompt is not valid Unicode: {error}") from None
        # A chat template writes the special tokens itself.
        return list(self._tokeniser.encode(text, add_special_tokens=plain).ids)

    def decode(self, ids: Iterable[int]) -> str:
        return str(self._tokeniser.decode(list(ids)))

    def pieces(self, prompt: Sequence[int], ids: Iterable[int]) -> Iterator[str]:
        """The text of `ids`, as soon as each character is whole."""
        speller = _Speller(self._tokeniser, prompt)
        for token in ids:
            if piece := speller.add(token):
                yield piece
        if piece := self.decode(speller.held):  # a stream never gives up an unfinished character
            yield piece

    def watch(self, prompt: Sequence[int], stops: Sequence[str]) -> Callable[[int], bool]:
        """A function to tell each token, which says whether it completes one of `stops`."""
        speller, cutter = _Speller(self._tokeniser, prompt), Cutter(stops)
        added = self._tokeniser.get_added_tokens_decoder()
        # Special tokens leave no text, so their names are searched here.
        named = {n for n, x in added.items() if x.special and any(s in x.content for s in stops)}

        def completes(token: int) -> bool:
            cutter.add(speller.add(token))
            return cutter.found or token in named

        return completes

    def _conversation(self, prompt: Prompt) -> str:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not all(isinstance(m, Mapping) and {"role", "content"} <= set(m) for m in messages):
            raise tw.InputError("a prompt is text, or a list of dicts with a role and a content")
        optional("jinja2")
        from tensorweld.models._chat import rendered

        byte_level = isinstance(self._tokeniser.decoder, optional("tokenizers.decoders").ByteLevel)
        return rendered(self._checkpoint, messages, byte_level)


class _Speller:
    """The text that each token adds. `held` are those whose character is not yet whole."""

    def __init__(self, tokeniser: Any, prompt: Sequence[int]) -> None:
        self._tokeniser = tokeniser
        self._stream, self.held = self._after(prompt), list[int]()

    def add(self, token: int) -> str:
        self.held.append(token)
        try:
            piece = self._stream.step(self._tokeniser, token)
        except Exception:  # a stray byte has spoilt the bytes before it, which are already out
            self._stream, piece = self._after(self.held), self._tokeniser.decode(self.held)
        if piece:
            self.held = []
        return piece or ""

    def _after(self, before: Sequence[int]) -> Any:
        """A token's leading space depends on whether any text comes before it."""
        # After part of a character the stream would wait, and then repeat it all.
        if self._tokeniser.decode(list(before)).endswith("\ufffd"):
            before = self._tokeniser.encode(".", add_special_tokens=False).ids
        return optional("tokenizers.decoders").DecodeStream(list(before), skip_special_tokens=True)
