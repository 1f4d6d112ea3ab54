"""Chat templates, with the tags, filters and variables that transformers gives them."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

import tensorweld as tw
from tensorweld.models._checkpoint import Checkpoint, CheckpointError

# The special tokens that each `tokenizer_class` has where no file names them.
_IMPLIED_TOKENS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Qwen2Tokenizer": dict.fromkeys(["eos_token", "pad_token", "unk_token"], "<|endoftext|>"),
    "GemmaTokenizer": {f"{x}_token": f"<{x}>" for x in ("bos", "eos", "unk", "pad", "mask")},
    "GPT2Tokenizer": dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>"),
}


def rendered(
    checkpoint: Checkpoint, messages: Sequence[Mapping[str, Any]], byte_level: bool
) -> str:
    """The text of a conversation, up to where the assistant's next reply begins."""
    settings = checkpoint.settings("tokenizer_config.json")
    source = _template(checkpoint, settings)
    variables = _special_tokens(checkpoint, settings, byte_level)
    # Templates test whether a key is there, and would print a None.
    messages = [{key: x for key, x in message.items() if x is not None} for message in messages]
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=datetime.now().strftime)
    try:
        return environment.from_string(source).render(
            variables, messages=messages, tools=None, documents=None, add_generation_prompt=True
        )
    except tw.InputError:
        raise
    except Exception as error:  # a template is a program, and may fail in any way
        raise CheckpointError(f"{checkpoint.name}: its chat template: {error}") from None


def _template(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> str:
    if path := checkpoint.find("chat_template.jinja"):
        try:
            return path.read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise CheckpointError(f"{path} is not UTF-8: {error}") from None
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {x.get("name"): x.get("template") for x in template if isinstance(x, dict)}
    if isinstance(template, dict):
        template = template.get("default")
    if not isinstance(template, str):
        raise CheckpointError(f"{checkpoint.name} has no chat template; give it a plain prompt")
    return template


def _special_tokens(
    checkpoint: Checkpoint, settings: Mapping[str, Any], byte_level: bool
) -> dict[str, str]:
    kind = str(settings.get("tokenizer_class")).removesuffix("Fast")
    if kind == "LlamaTokenizer" and byte_level:  # mislabelled, and transformers ignores the label
        kind = ""
    named: dict[str, Any] = {**_IMPLIED_TOKENS.get(kind, {}), **settings}
    if "added_tokens_decoder" not in settings:  # which supersedes the older file
        named |= checkpoint.settings("special_tokens_map.json")
    named = {name: value for name, value in named.items() if name.endswith("_token")}
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        named |= extra
    texts = {name: x.get("content") if isinstance(x, dict) else x for name, x in named.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and adds none of its own."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


def _refuse(message: str) -> NoReturn:
    raise tw.InputError(f"the chat template refuses these messages: {message}")
