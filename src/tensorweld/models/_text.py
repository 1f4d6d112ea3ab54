"""From text to tokens and back."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import tensorweld as tw
from tensorweld.models._checkpoint import Checkpoint, CheckpointError, optional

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
        stream, held = self._stream(prompt), list[int]()
        for token in ids:
            held.append(token)
            try:
                piece = stream.step(self._tokeniser, token)
            except Exception:  # a stray byte has spoilt the bytes before it, which are already out
                stream, piece = self._stream(held), self.decode(held)
            if piece:
                yield piece
                held = []
        if piece := self.decode(held):  # a stream never gives up an unfinished character
            yield piece

    def _stream(self, before: Sequence[int]) -> Any:
        """A token's leading space depends on whether any text comes before it."""
        if self.decode(before).endswith("\ufffd"):  # the stream would wait, and then repeat it all
            before = self._tokeniser.encode(".", add_special_tokens=False).ids
        return optional("tokenizers.decoders").DecodeStream(list(before), skip_special_tokens=True)

    def _conversation(self, prompt: Prompt) -> str:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not all(isinstance(m, Mapping) and {"role", "content"} <= set(m) for m in messages):
            raise tw.InputError("a prompt is text, or a list of dicts with a role and a content")
        optional("jinja2")
        from tensorweld.models._chat import rendered

        byte_level = isinstance(self._tokeniser.decoder, optional("tokenizers.decoders").ByteLevel)
        return rendered(self._checkpoint, messages, byte_level)
