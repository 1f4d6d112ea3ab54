"""From speech to text."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import tensorweld as tw
from tensorweld._flags import check_flags
from tensorweld.models._audio import Floats
from tensorweld.models._checkpoint import Checkpoint, CheckpointError, optional
from tensorweld.models._dictation import Rules
from tensorweld.models._listener import Listener, Programs
from tensorweld.models._spectrogram import Analyser, Spectrogram
from tensorweld.models._whisper import load_whisper

_LONGEST_PROMPT = 4  # the start, the language, the task, and "no timestamps"


class Transcriber:
    """A Whisper checkpoint, from a folder or by its Hugging Face name.

    `audio` is a file's path, or floats `[time]` or `[time, channels]` at `rate` samples a second;
    without `rate` they are taken to be at the model's own, which is 16,000.

    Weights keep their stored dtype, and arithmetic is float32. `device` and `threads` are `jit`'s.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        device: str | None = None,
        threads: int | None = None,
    ) -> None:
        tw.jit(tw.positive, device=device, threads=threads)  # refuses them before any download
        self._checkpoint = checkpoint = Checkpoint(source, ["whisper"])
        self._rules, self._analyser = Rules(checkpoint), Analyser(checkpoint)
        self._room = checkpoint.size("max_target_positions", 448)
        if self._room <= _LONGEST_PROMPT:
            raise checkpoint.unsupported("the max_target_positions", self._room)
        self._programs = Programs(load_whisper(checkpoint, device), device, threads)
        checkpoint.fetch("vocab.json")
        self._spellings: dict[int, str] = {}

    def transcribe(
        self,
        audio: Any,
        *,
        rate: int | None = None,
        language: str | None = None,
        translate: bool | None = None,
    ) -> str:
        """What is said in a recording of any length.

        Args:
            language: the one that is spoken, as `fr` or `French`. By default it is the
                checkpoint's own, if that names one, or is detected in the first 30 seconds.
            translate: whether to write English. By default, only if the checkpoint says so.
        """
        return "".join(self.stream(audio, rate=rate, language=language, translate=translate))

    def stream(
        self,
        audio: Any,
        *,
        rate: int | None = None,
        language: str | None = None,
        translate: bool | None = None,
    ) -> Iterator[str]:
        """The text of `transcribe`, in a piece for each window of up to 30 seconds."""
        windows = self._windows(audio, rate, language, translate)
        self._spellings = self._spellings or _spellings(self._checkpoint)
        return self._pieces(windows)

    def tokens(
        self,
        audio: Any,
        *,
        rate: int | None = None,
        language: str | None = None,
        translate: bool | None = None,
    ) -> Iterator[int]:
        """The tokens behind `transcribe`, with any timestamps, without prompts and stop tokens."""
        windows = self._windows(audio, rate, language, translate)
        return (token for window in windows for token in window)

    def detect_language(self, audio: Any, *, rate: int | None = None) -> str:
        """The code of the likeliest language of the first 30 seconds, such as `fr`."""
        features = self.features(audio, rate=rate)
        return self._detected(Listener(self._programs, features)) if self._rules.languages else "en"

    def features(self, audio: Any, *, rate: int | None = None) -> Floats:
        """The log-mel spectrogram of the first 30 seconds: `[bands, frames]`."""
        with self._analyser.analysed(audio, rate) as spectrogram:
            return spectrogram.window(0)

    def logits(self, features: Any, ids: Sequence[int]) -> tw.Tensor:
        """After each token, the logits of the next: `[len(ids), vocabulary]`."""
        features, tokens = np.asarray(features), np.asarray(ids)
        shape = self._analyser.bands, self._analyser.frames
        if features.shape != shape or features.dtype.kind != "f":
            raise tw.InputError(
                f"the features must be floats of shape {shape}, not {features.dtype} of shape "
                f"{features.shape}; `features` makes them from a recording"
            )
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu" or not 0 < len(tokens) <= self._room:
            raise tw.InputError(f"ids must be a list of 1 to {self._room} integers: {ids!r:.60}")
        if tokens.min() < 0 or tokens.max() >= self._rules.vocabulary:
            raise tw.InputError(f"ids must be from 0 to {self._rules.vocabulary - 1}: {ids!r:.60}")
        listener = Listener(self._programs, np.ascontiguousarray(features, np.float32))
        rows = [listener.logits([token], n) for n, token in enumerate(tokens)]
        return tw.asarray(np.stack(rows), device=self._programs.device)

    def _windows(
        self, audio: Any, rate: int | None, language: str | None, translate: bool | None
    ) -> Iterator[list[int]]:
        """The tokens of each window. The options are checked at once, and the audio later."""
        check_flags("Transcriber", translate=translate)
        code, task = self._rules.language(language), self._rules.task(translate)

        def windows() -> Iterator[list[int]]:
            with self._analyser.analysed(audio, rate) as spectrogram:
                yield from self._followed(spectrogram, code, task)

        return windows()

    def _followed(
        self, spectrogram: Spectrogram, language: str | None, task: list[int]
    ) -> Iterator[list[int]]:
        rules, width, start = self._rules, self._analyser.frames, 0
        listener = Listener(self._programs, spectrogram.window(0))
        prompt = rules.prompt(language or self._detected(listener), task)
        if spectrogram.frames <= width and not rules.timed:
            written, ended = self._written(listener, [*prompt, rules.untimed], timed=False)
            if ended:  # or else there is more text than room, and timestamps say where to go on
                yield written
                return
        while True:
            written, ended = self._written(listener, prompt, timed=True)
            kept, advance = rules.settled(written, ended)
            if not ended and not advance:
                seconds = start * self._analyser.hop / self._analyser.rate
                warnings.warn(
                    f"the window at {seconds:.0f} s filled all {self._room} tokens without ending "
                    "a phrase, so its text may repeat itself or lack an end",
                    stacklevel=2,
                )
            yield kept
            if (start := start + (advance or width)) >= spectrogram.frames:
                return
            del listener  # so that two windows' keys and values are never held together
            listener = Listener(self._programs, spectrogram.window(start))

    def _written(
        self, listener: Listener, prompt: list[int], timed: bool
    ) -> tuple[list[int], bool]:
        """The likeliest tokens, and whether they ended before the room did."""
        written: list[int] = []
        logits = listener.logits(prompt)
        while (token := self._rules.choose(logits, written, timed)) != self._rules.end:
            written.append(token)
            if (length := len(prompt) + len(written)) == self._room:
                return written, False
            logits = listener.logits([token], length - 1)
        return written, True

    def _detected(self, listener: Listener) -> str:
        logits, languages = listener.logits([self._rules.start]), self._rules.languages
        return max(languages, key=lambda code: float(logits[languages[code]]))

    def _pieces(self, windows: Iterator[list[int]]) -> Iterator[str]:
        decoder, begun = optional("tokenizers.decoders").ByteLevel(), False
        for window in windows:
            words = [self._spellings.get(token, "") for token in window if token < self._rules.end]
            text = decoder.decode(words)
            if text := text if begun else text.lstrip():
                begun = True
                yield text


def _spellings(checkpoint: Checkpoint) -> dict[int, str]:
    """Many fine-tuned checkpoints have only one of the two files that list the tokens."""
    tokens: Any = checkpoint.settings("vocab.json")
    if not tokens:
        model = checkpoint.settings("tokenizer.json", required=True).get("model")
        tokens = model.get("vocab") if isinstance(model, dict) else None
    if not isinstance(tokens, dict) or not all(type(n) is int for n in tokens.values()):
        raise CheckpointError(f"{checkpoint.name}: its vocabulary must give each token a number")
    return {number: spelling for spelling, number in tokens.items()}
