"""Generating text."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

import tensorweld as tw
from tensorweld._flags import check_flags
from tensorweld.models._checkpoint import Checkpoint, CheckpointError
from tensorweld.models._context import CHUNK, Context, Programs
from tensorweld.models._llama import FAMILIES, context_length, load_decoder
from tensorweld.models._text import TEXT_FILES, Prompt, Tokeniser

_FIRST_ROOM = 256  # for new tokens; a context grows if more come


class LanguageModel:
    """A checkpoint of the Llama or Qwen2 family, from a folder or by its Hugging Face name.

    Weights keep their stored dtype, and arithmetic is float32. `device` and `threads` are `jit`'s.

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
    ) -> None:
        tw.jit(tw.positive, device=device, threads=threads)  # refuses them before any download
        self._checkpoint = checkpoint = Checkpoint(source, FAMILIES)
        self.max_length = context_length(checkpoint)
        self.stop_tokens = _stop_tokens(checkpoint)
        self._programs = Programs(load_decoder(checkpoint, device), device, threads)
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
        context = Context(self._programs, len(ids))
        hidden = [context.hidden(ids[n : n + CHUNK]) for n in range(0, len(ids), CHUNK)]
        logits: tw.Tensor = self._programs.all_logits(tw.concat(hidden))
        return logits

    def tokens(
        self,
        ids: Sequence[int],
        max_tokens: int = 256,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> Iterator[int]:
        """The tokens that follow `ids`, as they are made.

        They end before a stop token, after `max_tokens`, or when the context is full.

        Args:
            temperature: divides the logits before sampling. At 0 the likeliest token is taken.
            top_p: sample among the fewest likeliest tokens that hold this much probability.
            seed: makes the sampling repeatable.
        """
        if not isinstance(max_tokens, numbers.Integral) or max_tokens < 0:
            raise tw.InputError(f"max_tokens must be a whole number from 0 up, not {max_tokens!r}")
        choose, ids = _chooser(temperature, top_p, seed), self._checked(ids, 1)
        return self._continued(ids, min(max_tokens, self.max_length - len(ids)), choose)

    def stream(
        self, prompt: Prompt, max_tokens: int = 256, *, chat: bool = False, **sampling: Any
    ) -> Iterator[str]:
        """The text that follows `prompt`, piece by piece. See `encode` and `tokens`."""
        ids = self.encode(prompt, chat=chat)
        return self._tokeniser.pieces(ids, self.tokens(ids, max_tokens, **sampling))

    def generate(
        self, prompt: Prompt, max_tokens: int = 256, *, chat: bool = False, **sampling: Any
    ) -> str:
        """All that `stream` gives, as one string."""
        return "".join(self.stream(prompt, max_tokens, chat=chat, **sampling))

    def _continued(self, ids: list[int], count: int, choose: Callable[[Any], int]) -> Iterator[int]:
        context = Context(self._programs, len(ids) + min(count, _FIRST_ROOM))
        for _ in range(count):
            logits = np.asarray(context.feed(ids), copy=False)
            if not math.isfinite(logits.max()):
                raise CheckpointError(f"{self._checkpoint.name} gives logits that are not finite")
            if (token := choose(logits)) in self.stop_tokens:
                return
            yield token
            ids = [token]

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


def _chooser(temperature: float, top_p: float, seed: int | None) -> Callable[[Any], int]:
    if not 0 <= temperature < math.inf:
        raise tw.InputError(f"the temperature must be finite and 0 or more, not {temperature!r}")
    if not 0 < top_p <= 1:
        raise tw.InputError(f"top_p must be above 0 and at most 1, not {top_p!r}")
    if temperature == 0:
        return lambda logits: int(logits.argmax())
    random = np.random.default_rng(seed)

    def sample(logits: Any) -> int:
        with np.errstate(over="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits.max()) / temperature)
        if top_p < 1:
            falling = np.sort(weights)[::-1]
            held = np.cumsum(falling)
            weights[weights < falling[np.searchsorted(held, top_p * held[-1])]] = 0
        held = np.cumsum(weights)
        return int(np.searchsorted(held, (1 - random.random()) * held[-1]))

    return sample
