"""`tensorweld generate`."""

from __future__ import annotations

from typing import Annotated

from typer import Argument, Option

from .messages import plain_warnings


def generate(
    model: Annotated[str, Argument(help="A Hugging Face name, or a folder with config.json.")],
    prompt: Annotated[str, Option(help="The text to continue.")],
    max_tokens: Annotated[int, Option(min=0, help="The most tokens to add.")] = 256,
    temperature: Annotated[float, Option(min=0, help="0 takes the likeliest token.")] = 0.0,
    top_p: Annotated[float, Option(help="Sample within this much of the probability.")] = 1.0,
    seed: Annotated[int | None, Option(min=0, help="Makes sampling repeatable.")] = None,
    chat: Annotated[bool, Option("--chat", help="Put the prompt in the chat template.")] = False,
    device: Annotated[str | None, Option(help="Where to run; by default, the CPU.")] = None,
    threads: Annotated[int | None, Option(min=1, help="Cores to use; by default, all.")] = None,
) -> None:
    """Stream text from a checkpoint of the Llama or Qwen2 family."""
    from tensorweld.models import LanguageModel

    with plain_warnings():
        pieces = LanguageModel(model, device=device, threads=threads).stream(
            prompt, max_tokens, chat=chat, temperature=temperature, top_p=top_p, seed=seed
        )
    for piece in pieces:
        print(piece, end="", flush=True)
    print()
