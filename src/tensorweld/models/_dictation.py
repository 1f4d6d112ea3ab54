"""The rules for what Whisper writes: its prompt, the tokens that it may choose, its timestamps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import tensorweld as tw
from tensorweld.models._audio import Floats
from tensorweld.models._checkpoint import Checkpoint, CheckpointError, check_logits
from tensorweld.models._languages import language_code

_SETTINGS = "generation_config.json"
_FRAMES_PER_TIMESTAMP = 2  # the encoder's stride
# Settings that would change the tokens, and the value with which each does nothing.
_NEUTRAL: dict[str, object] = {
    "bad_words_ids": [],
    "compression_ratio_threshold": None,
    "condition_on_prev_tokens": False,
    "logprob_threshold": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "no_speech_threshold": None,
    "num_beams": 1,
    "repetition_penalty": 1,
    "sequence_bias": [],
}


class Rules:
    """What a checkpoint's `generation_config.json` says.

    Attributes:
        languages: the token of each language's code. It is empty for an English-only checkpoint.
        timed: whether even a short recording is written with timestamps.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        settings = checkpoint.settings(_SETTINGS, required=True)
        for key, neutral in _NEUTRAL.items():
            if settings.get(key) not in (None, neutral):
                raise checkpoint.unsupported("the setting", key)
        self._name, self.vocabulary = checkpoint.name, checkpoint.size("vocab_size", 51865)
        self.start, self.end, self.untimed = (
            self._ids(key, [settings.get(key, checkpoint.config.get(key))])[0]
            for key in ("decoder_start_token_id", "eos_token_id", "no_timestamps_token_id")
        )
        self._never, self._never_first = (
            self._ids(key, settings.get(key) or [])
            for key in ("suppress_tokens", "begin_suppress_tokens")
        )
        self.timed = bool(settings.get("return_timestamps"))
        self._latest_first = settings.get("max_initial_timestamp_index")
        if self._latest_first is not None:
            self._ids("max_initial_timestamp_index", [self._latest_first])
        self.languages: dict[str, int] = {}
        self._tasks: dict[str, int] = {}
        if settings.get("is_multilingual", "lang_to_id" in settings):
            self.languages = self._table("lang_to_id", settings)
            self._tasks = self._table("task_to_id", settings)
        self._language, self._task = settings.get("language"), settings.get("task")
        if self._language is None and self._task is None:
            self._read_forced(checkpoint, settings)

    def _ids(self, key: str, ids: Any) -> list[int]:
        if isinstance(ids, list) and all(type(x) is int and 0 <= x < self.vocabulary for x in ids):
            return ids
        raise CheckpointError(
            f"{self._name}: {key} in {_SETTINGS} must hold whole numbers below "
            f"{self.vocabulary:,}, not {ids!r:.60}"
        )

    def _table(self, key: str, settings: dict[str, Any]) -> dict[str, int]:
        if not isinstance(table := settings.get(key), dict) or not table:
            raise CheckpointError(f"{self._name} is multilingual, but its {_SETTINGS} has no {key}")
        self._ids(key, list(table.values()))
        return {name.strip("<|>"): token for name, token in table.items()}

    def _read_forced(self, checkpoint: Checkpoint, settings: dict[str, Any]) -> None:
        """Older checkpoints give their language and task as tokens at places in the prompt."""
        forced = settings.get("forced_decoder_ids") or checkpoint.config.get("forced_decoder_ids")
        languages, tasks = ({n: x for x, n in t.items()} for t in (self.languages, self._tasks))
        for pair in forced if isinstance(forced, list) else [forced] if forced else []:
            match pair:
                case [1, int(token)] if token in languages:
                    self._language = languages[token]
                case [2, int(token)] if token in tasks:
                    self._task = tasks[token]
                case [_, token] if token in (None, self.untimed):
                    pass
                case _:
                    raise checkpoint.unsupported("the entry of forced_decoder_ids", pair)

    def language(self, asked: str | None) -> str | None:
        """The code of the language to listen for, or None if it is to be detected."""
        if not self.languages:
            if asked is not None and language_code(asked) != "en":
                raise tw.InputError(f"{self._name} knows only English, not {asked!r}")
            return "en"
        if (named := self._language if asked is None else asked) is None:
            return None
        if (code := language_code(named)) not in self.languages:
            raise tw.InputError(
                f"{self._name} does not know the language {named!r}; "
                f"choose from {' '.join(sorted(self.languages))}"
            )
        return code

    def task(self, translate: bool | None) -> list[int]:
        """The part of the prompt that follows the language."""
        if not self.languages:
            if translate:
                raise tw.InputError(f"{self._name} knows only English, and cannot translate")
            return []
        task = self._task if translate is None else "translate" if translate else None
        if (task := str(task or "transcribe")) not in self._tasks:
            raise CheckpointError(f"{self._name}: task_to_id in {_SETTINGS} has no {task!r}")
        return [self._tasks[task]]

    def prompt(self, language: str, task: Sequence[int]) -> list[int]:
        return [self.start, self.languages[language], *task] if self.languages else [self.start]

    def choose(self, logits: Floats, written: Sequence[int], timed: bool) -> int:
        """The likeliest token that may follow `written`. This overwrites `logits`."""
        check_logits(self._name, logits)
        logits[self._never] = -math.inf
        if not written:
            logits[self._never_first] = -math.inf
        if timed:
            self._keep_time(logits, written)
        return int(logits.argmax())

    def _keep_time(self, logits: Floats, written: Sequence[int]) -> None:
        """Each phrase stands between two timestamps, and time never goes back."""
        zero = self.untimed + 1
        words, times = logits[:zero], logits[zero:]
        words[self.untimed] = -math.inf
        if not written:
            words[:] = -math.inf
            if self._latest_first is not None:
                times[self._latest_first + 1 :] = -math.inf
        elif written[-1] < zero:
            times[: max(written) - zero + 1] = -math.inf
        elif len(written) > 1 and written[-2] < zero:  # a phrase has ended
            words[: self.end] = times[: written[-1] - zero] = -math.inf
        else:
            times[:] = -math.inf
        if np.logaddexp.reduce(times, dtype=np.float64) > words.max():  # any time beats each word
            words[:] = -math.inf

    def settled(self, written: list[int], ended: bool) -> tuple[list[int], int | None]:
        """The tokens to keep of a window, and the frame to go on from if not from its end.

        A phrase that the window's end has cut is dropped, to be heard whole in the next window.
        `ended` says that Whisper stopped by itself, and not for want of room.
        """
        times = [token > self.untimed for token in written]
        if times[-2:] == [False, True]:
            if ended:
                return written, None
            return written, (written[-1] - self.untimed - 1) * _FRAMES_PER_TIMESTAMP
        for n in reversed(range(1, len(written))):
            if times[n - 1] and times[n]:
                return written[: n + 1], (written[n - 1] - self.untimed - 1) * _FRAMES_PER_TIMESTAMP
        return written, None
