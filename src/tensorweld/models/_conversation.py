"""A conversation that keeps its keys and values between turns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import tensorweld as tw
from tensorweld.models._context import Context
from tensorweld.models._continuation import Continuation
from tensorweld.models._language import LanguageModel


class Conversation:
    """Turns of chat with `model`. Each computes only the tokens that the cache does not begin with.

    Attributes:
        messages: the turns so far, as dicts with a role and a content. They may be edited.
    """

    def __init__(self, model: LanguageModel, messages: Iterable[Mapping[str, str]] = ()) -> None:
        if not isinstance(model, LanguageModel):
            raise tw.InputError(f"a Conversation needs a LanguageModel, not {model!r:.60}")
        self._model, self.messages = model, list(messages)
        self._context: Context | None = None

    def stream(self, text: str, max_tokens: int | None = None, **sampling: Any) -> Iterator[str]:
        """The reply to a user's message, piece by piece. See `LanguageModel.tokens`.

        Both join `messages` once the reply has been read to its end.
        """
        if not isinstance(text, str):
            raise tw.InputError(f"a message must be text, not {text!r:.60}")
        message = {"role": "user", "content": text}
        ids = self._model.encode([*self.messages, message])
        return self._reply(message, self._model._continuation(ids, max_tokens, sampling))

    def generate(self, text: str, max_tokens: int | None = None, **sampling: Any) -> str:
        """All that `stream` gives, as one string."""
        return "".join(self.stream(text, max_tokens, **sampling))

    def _reply(self, message: dict[str, str], continuation: Continuation) -> Iterator[str]:
        model, pieces = self._model, []
        # The turn owns the cache, so one that fails or is left unfinished cannot spoil the next.
        context, self._context = self._context or continuation.context(model._programs), None
        tokens = continuation.alone(model._programs, context)
        for piece in model._text(continuation.prompt, tokens, continuation.stop):
            pieces.append(piece)
            yield piece
        self.messages += [message, {"role": "assistant", "content": "".join(pieces)}]
        self._context = context
