"""`tensorweld generate`."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from tensorweld import InputError

from .messages import plain_warnings
from .waiting import hush


def generate(
    model: Annotated[
        str, Argument(help="A Hugging Face name, a folder with config.json, or a GGUF file.")
    ],
    prompt: Annotated[
        list[str] | None, Option(help="The text to continue. Several run as a batch.")
    ] = None,
    max_tokens: Annotated[
        int | None, Option(min=0, help="The most tokens to add; by default, 256.")
    ] = None,
    temperature: Annotated[
        float | None, Option(min=0, help="0, the default, takes the likeliest token.")
    ] = None,
    top_k: Annotated[
        int | None, Option(min=0, help="Sample among this many likeliest tokens.")
    ] = None,
    top_p: Annotated[
        float | None, Option(help="Sample within this much of the probability.")
    ] = None,
    min_p: Annotated[
        float | None, Option(help="Leave out tokens under this part of the best one's chance.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, Option(help="Above 1, makes the tokens so far less likely.")
    ] = None,
    stop: Annotated[list[str] | None, Option(help="End before this text. May be repeated.")] = None,
    seed: Annotated[int | None, Option(min=0, help="Makes sampling repeatable.")] = None,
    generation_config: Annotated[
        bool,
        Option("--generation-config", help="Take defaults from the model's generation config."),
    ] = False,
    chat: Annotated[
        bool, Option("--chat", help="Use the chat template. Without a prompt, hold a conversation.")
    ] = False,
    quantise: Annotated[
        str | None, Option(metavar="int8|int4", help="Quantise the weights, and keep the result.")
    ] = None,
    device: Annotated[str | None, Option(help="Where to run; by default, the CPU.")] = None,
    threads: Annotated[int | None, Option(min=1, help="Cores to use; by default, all.")] = None,
) -> None:
    """Stream text from a Llama, Mistral, Qwen, Gemma, Phi or GPT-2 model."""
    if not prompt and not chat:
        raise BadParameter("give one, or --chat to hold a conversation", param_hint="'--prompt'")
    from tensorweld.models import Conversation, LanguageModel

    options: dict[str, Any] = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "stop": stop or None,
        "seed": seed,
        "generation_config": generation_config,
    }
    with plain_warnings():
        loaded = LanguageModel(model, device=device, threads=threads, quantise=quantise)
        if not prompt:
            conversation = Conversation(loaded)
            conversation.stream("Hello", **options)  # refuses bad options before anyone has typed
            for message in _messages():
                _show(conversation.stream(message, **options))
        elif len(prompt) == 1:
            _show(loaded.stream(prompt[0], chat=chat, **options))
        else:
            for number, text in enumerate(loaded.generate_batch(prompt, chat=chat, **options), 1):
                print(f"==> prompt {number} <==\n{text}")


def _messages() -> Iterator[str]:
    """Each line of the standard input that is not blank."""
    while sys.stdin is not None:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = sys.stdin.readline()
        except UnicodeDecodeError as error:
            raise InputError(f"the standard input is not {error.encoding} text") from None
        if not line:
            return
        if message := line.removeprefix("\ufeff").strip():
            yield message


def _show(pieces: Iterable[str]) -> None:
    for piece in pieces:
        hush()
        print(piece, end="", flush=True)
    print(flush=True)
