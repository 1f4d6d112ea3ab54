"""Generating text."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

import tensorweld as tw
from tensorweld._flags import check_flags
from tensorweld.models._checkpoint import Checkpoint, CheckpointError
from tensorweld.models._context import Context
from tensorweld.models._continuation import Continuation, together
from tensorweld.models._decoder import load_decoder
from tensorweld.models._families import FAMILIES, Settings
from tensorweld.models._gguf import checkpoint_type
from tensorweld.models._programs import Programs
from tensorweld.models._rotary import context_length
from tensorweld.models._sampling import Sampling, recommended
from tensorweld.models._stopping import until
from tensorweld.models._text import TEXT_FILES, Prompt, Tokeniser


class LanguageModel:
    """A Llama, Mistral, Qwen, Gemma, Phi or GPT-2, from a folder or by its Hugging Face name.

    Weights keep their stored dtype unless `quantise` is "int8" or "int4". `device` and `threads`
    are `jit`'s.

    Attributes:
        max_length: the most tokens that a prompt and its continuation can have together.
        stop_tokens: the ids that end a continuation.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        device: str | None = None,
        threads: int | None = None,
        quantise: str | None = None,
    ) -> None:
        tw.jit(tw.positive, device=device, threads=threads)  # refuses them before any download
        self._checkpoint = checkpoint = checkpoint_type(source)(source, FAMILIES, quantise=quantise)
        settings = Settings(checkpoint)
        self.max_length = context_length(settings)
        self.stop_tokens = _stop_tokens(checkpoint)
        self._programs = Programs(load_decoder(settings, device), device, threads)
        checkpoint.fetch(*TEXT_FILES)
        self._loaded_tokeniser: Tokeniser | None = None

    @property
    def _tokeniser(self) -> Tokeniser:
        # Python 3.11's cached_property holds a lock, which a forked child could inherit.
        self._loaded_tokeniser = self._loaded_tokeniser or Tokeniser(self._checkpoint)
        return self._loaded_tokeniser

    def encode(self, prompt: Prompt, *, chat: bool = False) -> list[int]:
        """The tokens of `prompt`.

        With `chat`, text is a user's message. It goes through the model's chat template, as does
        a list of messages such as `[{"role": "user", "content": "Hello"}]`.
        """
        check_flags("LanguageModel", chat=chat)
        return self._tokeniser.encode(prompt, chat)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of these tokens, without the special ones."""
        return self._tokeniser.decode(ids)

    def logits(self, ids: Sequence[int]) -> tw.Tensor:
        """After each token, the logits of the next: `[len(ids), vocabulary]`."""
        ids = self._checked(ids, 0)
        hidden = Context(self._programs, len(ids)).hidden(ids)
        logits: tw.Tensor = self._programs.all_logits(tw.concat(hidden))
        return logits

    def tokens(
        self,
        ids: Sequence[int],
        max_tokens: int | None = None,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        stop: str | Sequence[str] | None = None,
        seed: int | None = None,
        generation_config: bool = False,
    ) -> Iterator[int]:
        """The tokens that follow `ids`, as they are made.

        They end before a stop token, after `max_tokens` (256 by default), with the token that
        completes a stop string, or when the context is full. The penalty is applied first, then
        the temperature, `top_k`, `top_p` and `min_p`. By default none has any effect.

        Args:
            temperature: divides the logits before sampling. At 0 the likeliest token is taken.
            top_k: sample among this many likeliest tokens, or with 0, among all.
            top_p: sample among the fewest likeliest tokens that hold this much probability.
            min_p: leave out tokens that are less likely than this part of the likeliest's chance.
            repetition_penalty: divides the positive logits of the tokens so far, the prompt's
                included, and multiplies their negative ones.
            stop: one stop string or several, which are looked for in the continuation.
            seed: makes the sampling repeatable.
            generation_config: take what is not given from the model's generation_config.json.
        """
        options = {
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "min_p": min_p,
            "repetition_penalty": repetition_penalty,
            "stop": stop,
            "seed": seed,
            "generation_config": generation_config,
        }
        return self._continuation(ids, max_tokens, options).alone(self._programs)

    def stream(
        self, prompt: Prompt, max_tokens: int | None = None, *, chat: bool = False, **sampling: Any
    ) -> Iterator[str]:
        """The text that follows `prompt`, piece by piece, and no part of a stop string.

        See `encode` and `tokens`.
        """
        ids = self.encode(prompt, chat=chat)
        tokens = self.tokens(ids, max_tokens, **sampling)
        return self._text(ids, tokens, self._sampling(len(ids), max_tokens, sampling).stop)

    def generate(
        self, prompt: Prompt, max_tokens: int | None = None, *, chat: bool = False, **sampling: Any
    ) -> str:
        """All that `stream` gives, as one string."""
        return "".join(self.stream(prompt, max_tokens, chat=chat, **sampling))

    def tokens_batch(
        self, prompts: Iterable[Sequence[int]], max_tokens: int | None = None, **sampling: Any
    ) -> list[list[int]]:
        """What `tokens` gives for each list of ids, with one reading of the weights for a step."""
        each = [self._continuation(ids, max_tokens, sampling) for ids in _listed(prompts)]
        return together(self._programs, each)

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        max_tokens: int | None = None,
        *,
        chat: bool = False,
        **sampling: Any,
    ) -> list[str]:
        """What `generate` gives for each prompt, with one reading of the weights for a step."""
        encoded = [self.encode(prompt, chat=chat) for prompt in _listed(prompts)]
        each = [self._continuation(ids, max_tokens, sampling) for ids in encoded]
        made = zip(each, together(self._programs, each), strict=True)
        return ["".join(self._text(x.prompt, tokens, x.stop)) for x, tokens in made]

    def _sampling(self, length: int, max_tokens: Any, options: Mapping[str, Any]) -> Sampling:
        given = {k: x for k, x in {**options, "max_tokens": max_tokens}.items() if x is not None}
        if unknown := given.keys() - {"generation_config", *(x.name for x in fields(Sampling))}:
            raise TypeError(f"LanguageModel has no option {min(unknown)!r}; see `tokens`")
        if given.pop("generation_config", False):
            return recommended(self._checkpoint, given, length)
        return Sampling(**given)

    def _continuation(
        self, ids: Sequence[int], max_tokens: int | None, options: Mapping[str, Any]
    ) -> Continuation:
        check_flags("LanguageModel", generation_config=options.get("generation_config"))
        ids = self._checked(ids, 1)
        sampling, room = self._sampling(len(ids), max_tokens, options), self.max_length - len(ids)
        watch = self._tokeniser.watch(ids, sampling.stop) if sampling.stop else None
        return Continuation(self._checkpoint.name, ids, sampling, room, self.stop_tokens, watch)

    def _text(self, prompt: list[int], tokens: Iterable[int], stop: Sequence[str]) -> Iterator[str]:
        return until(stop, self._tokeniser.pieces(prompt, tokens))

    def _checked(self, ids: Sequence[int], room: int) -> list[int]:
        array = np.asarray(ids)
        if not array.size:
            raise tw.InputError("the prompt is empty; it needs at least one token")
        if array.ndim != 1 or array.dtype.kind not in "iu":
            raise tw.InputError(f"token ids must be a list of integers, not {ids!r:.60}")
        if len(array) + room > self.max_length:
            raise tw.InputError(
                f"the prompt is too long: it has {len(array):,} tokens, and the context of "
                f"{self._checkpoint.name} holds {self.max_length:,}, the continuation included"
            )
        return [int(token) for token in array]


def _stop_tokens(checkpoint: Checkpoint) -> set[int]:
    stop = (checkpoint.config | checkpoint.settings("generation_config.json")).get("eos_token_id")
    tokens = [x for x in (stop if isinstance(stop, list) else [stop]) if x is not None]
    if not all(type(token) is int for token in tokens):
        raise CheckpointError(f"{checkpoint.name}: eos_token_id must hold integers, not {stop!r}")
    return set(tokens)


def _listed(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        raise tw.InputError(f"a batch is a list of prompts, not {prompts!r:.60}")
    return list(prompts)
