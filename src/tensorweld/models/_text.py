"""From text to tokens and back."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn, TypeAlias

import tensorweld as tw
from tensorweld.models._checkpoint import Checkpoint, CheckpointError, optional

Prompt: TypeAlias = str | Sequence[Mapping[str, str]]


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
        """The text of `ids`, as soon as each character is whole.

        A token is decoded behind those before it, on which its leading space may depend.
        """
        known, pending = list(prompt[-8:]), list[int]()
        for token in ids:
            pending.append(token)
            piece = self.decode(known + pending)[len(self.decode(known)) :]
            if piece and not piece.endswith("\ufffd"):
                yield piece
                known, pending = pending, []
        if piece := self.decode(known + pending)[len(self.decode(known)) :]:
            yield piece

    def _conversation(self, prompt: Prompt) -> str:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not all(isinstance(m, Mapping) and {"role", "content"} <= set(m) for m in messages):
            raise tw.InputError("a prompt is text, or a list of dicts with a role and a content")
        settings = self._checkpoint.settings("tokenizer_config.json")
        special = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in settings.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        jinja, sandbox = optional("jinja2"), optional("jinja2.sandbox")
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda x, **how: json.dumps(x, ensure_ascii=False, **how)
        environment.globals.update(raise_exception=_refuse, strftime_now=datetime.now().strftime)
        try:
            template = environment.from_string(self._template(settings))
            return str(template.render(messages=messages, add_generation_prompt=True, **special))
        except jinja.TemplateError as error:
            raise CheckpointError(f"{self._checkpoint.name}: its chat template: {error}") from None

    def _template(self, settings: Mapping[str, Any]) -> str:
        if (path := self._checkpoint.folder / "chat_template.jinja").is_file():
            return path.read_text("utf-8")
        template = settings.get("chat_template")
        if isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}.get("default")
        if not isinstance(template, str):
            raise CheckpointError(
                f"{self._checkpoint.name} has no chat template; give it a plain prompt"
            )
        return template


def _refuse(message: str) -> NoReturn:
    raise tw.InputError(f"the chat template refuses these messages: {message}")
