"""Where applying and choosing meet: `apply` asks questions, and stored choices or a policy answer.

Later questions depend on earlier answers, so they cannot all be asked at the start. The answers
that were given are a `Choices`; with those alone, the same stages give the same steps again.
"""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

from tensorweld._schedule.choices import Choice, Choices
from tensorweld._stages.canonical import form
from tensorweld._stages.stage import Stage

_C = TypeVar("_C", bound=Choice)


class Question(ABC, Generic[_C]):
    kind: ClassVar[type[Choice]]

    @property
    @abstractmethod
    def key(self) -> Hashable:
        """All that an answer may depend on. Its `repr` is the same in every process."""

    @property
    @abstractmethod
    def subject(self) -> str:
        """What it is about, for people."""

    @abstractmethod
    def allows(self, choice: _C) -> bool:
        """Whether `choice` is legal. Any legal one gives right results."""


@dataclass(frozen=True, eq=False)
class StageQuestion(Question[_C]):
    """About one stage. If an answer may depend on more than that, extend the `key`."""

    stage: Stage

    @property
    def key(self) -> Hashable:
        return form(self.stage)

    @property
    def subject(self) -> str:
        return self.stage.name


Policy: TypeAlias = Callable[[Any], Any]  # from a question to a choice of its kind


class Chooser:
    """Answers each distinct question once: as in `given` if that is legal, and else by `policy`."""

    def __init__(self, target: object, policy: Policy, given: Choices | None = None) -> None:
        self._target, self._policy = str(target), policy
        self._given = given.by_site if given and given.target == self._target else {}
        self._sites: dict[Hashable, str] = {}
        self._made: dict[str, Choice] = {}
        self.questions: dict[str, Question[Any]] = {}
        self.trail: list[str] = []  # every site that was asked, in order

    def ask(self, question: Question[_C]) -> _C:
        key = (question.kind.__name__, question.key)
        site = self._sites.get(key)
        if site is None:
            site = self._sites[key] = hashlib.blake2b(repr(key).encode(), digest_size=8).hexdigest()
            choice: Any = self._given.get(site)
            is_kind = type(choice) is question.kind
            if not (is_kind and question.allows(choice)):
                choice = self._policy(question)
                assert question.allows(choice), f"{choice} is not legal for {question.subject}"
            self._made[site], self.questions[site] = choice, question
        self.trail.append(site)
        return self._made[site]  # type: ignore[return-value]

    @property
    def choices(self) -> Choices:
        return Choices(self._target, self._made)
