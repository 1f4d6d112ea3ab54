"""The loops that make tokens, for one sequence and for several together."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any

import numpy as np

from tensorweld.models._checkpoint import check_logits
from tensorweld.models._context import Batch, Context
from tensorweld.models._programs import Programs
from tensorweld.models._sampling import Sampler, Sampling

_FIRST_ROOM = 256  # for new tokens; a cache grows if more come
# By this size the products no longer wait for memory, and more rows would only take more cache.
MOST_ABREAST = 16


class Continuation:
    """The choice of the tokens that follow `prompt`, and of when they end.

    Args:
        name: the model's, for errors.
        room: how many more tokens the model's context holds.
        completes_stop: is told each token, and says whether the text now holds a stop string.
    """

    def __init__(
        self,
        name: str,
        prompt: list[int],
        sampling: Sampling,
        room: int,
        stop_tokens: Set[int],
        completes_stop: Callable[[int], bool] | None,
    ) -> None:
        self.prompt, self.stop, self.left = prompt, sampling.stop, min(sampling.max_tokens, room)
        self._name, self._sampler = name, Sampler(sampling, prompt)
        self._stop_tokens, self._completes_stop = stop_tokens, completes_stop

    def choose(self, logits: Any) -> int | None:
        """The next token, or None in place of a stop token."""
        check_logits(self._name, logits)
        if (token := self._sampler(logits)) in self._stop_tokens:
            self.left = 0
            return None
        self.left = 0 if self._completes_stop and self._completes_stop(token) else self.left - 1
        return token

    def context(self, programs: Programs) -> Context:
        return Context(programs, len(self.prompt) + min(self.left, _FIRST_ROOM))

    def alone(self, programs: Programs, context: Context | None = None) -> Iterator[int]:
        """The tokens, as they are made. What `context` shares with the prompt is not done again."""
        context = context or self.context(programs)
        ids = context.rewind(self.prompt)
        while self.left:
            if (token := self.choose(np.asarray(context.feed(ids), copy=False))) is not None:
                yield token
                ids = [token]


def together(programs: Programs, continuations: Sequence[Continuation]) -> list[list[int]]:
    """The tokens of each continuation."""
    if not continuations:
        return []
    size = math.ceil(len(continuations) / math.ceil(len(continuations) / MOST_ABREAST))
    batches = (continuations[n : n + size] for n in range(0, len(continuations), size))
    return [tokens for batch in batches for tokens in _abreast(programs, batch)]


def _abreast(programs: Programs, continuations: Sequence[Continuation]) -> list[list[int]]:
    most = max(each.left for each in continuations)
    if len(continuations) == 1 or most <= 1:
        return [list(each.alone(programs)) for each in continuations]
    batch = Batch(programs, [each.prompt for each in continuations], min(most, _FIRST_ROOM))
    logits: Any = [np.asarray(row, copy=False) for row in batch.first_logits]
    made: list[list[int]] = [[] for _ in continuations]
    while True:
        for each, row, tokens in zip(continuations, logits, made, strict=True):
            if each.left and (token := each.choose(row)) is not None:
                tokens.append(token)
        going = [x[-1] if each.left else None for each, x in zip(continuations, made, strict=True)]
        if all(token is None for token in going):
            return made
        logits = np.asarray(batch.feed(going), copy=False)
