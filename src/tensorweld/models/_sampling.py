"""Choosing a token from logits, with transformers' meanings and in its order."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import tensorweld as tw
from tensorweld.models._checkpoint import Checkpoint, CheckpointError

_FILE = "generation_config.json"
# Settings of that file that would change the tokens, each with the value at which it does not.
_ALWAYS: dict[str, Any] = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "max_time": None,
    "penalty_alpha": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "sequence_bias": [],
    "bad_words_ids": [],
    "force_words_ids": [],
    "constraints": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "token_healing": False,
    "watermarking_config": None,
}
_WHEN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_NAMES = {
    "max_new_tokens": "max_tokens",
    "stop_strings": "stop",
    **{x: x for x in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")},
}
_RANGES: dict[str, tuple[Callable[[float], bool], str]] = {
    "temperature": (lambda x: 0 <= x < math.inf, "finite and 0 or more"),
    "top_p": (lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "min_p": (lambda x: 0 <= x <= 1, "from 0 to 1"),
    "repetition_penalty": (lambda x: 0 < x < math.inf, "finite and above 0"),
}


@dataclass(frozen=True)
class Sampling:
    """The options of `LanguageModel.tokens`, checked."""

    max_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop: Sequence[str] = ()
    seed: Any = None

    def __post_init__(self) -> None:
        for name in ("max_tokens", "top_k"):
            if not isinstance(value := getattr(self, name), numbers.Integral) or value < 0:
                raise tw.InputError(f"{name} must be a whole number from 0 up, not {value!r}")
            object.__setattr__(self, name, int(value))  # NumPy's narrow integers would wrap
        for name, (holds, wanted) in _RANGES.items():
            if not hasattr(value := getattr(self, name), "__float__") or not holds(value):
                raise tw.InputError(f"{name} must be {wanted}, not {value!r}")
        stop = self.stop
        stop = tuple(stop) if isinstance(stop, Sequence) and not isinstance(stop, str) else (stop,)
        if not all(isinstance(text, str) and text for text in stop):
            raise tw.InputError(
                f"stop must be text or a list of texts, none of them empty, not {self.stop!r}"
            )
        object.__setattr__(self, "stop", stop)


def recommended(checkpoint: Checkpoint, given: dict[str, Any], length: int) -> Sampling:
    """`given`, and the model's own choice of the other options, for a prompt of this length."""
    stored = checkpoint.settings(_FILE, required=True)
    stored = {key: value for key, value in stored.items() if value is not None}
    own: dict[str, Any] = {"temperature": 1.0, "top_k": 50}  # what transformers samples with
    own |= {ours: stored[theirs] for theirs, ours in _NAMES.items() if theirs in stored}
    if (sampled := stored.get("do_sample", False)) not in (True, False):
        raise _invalid(checkpoint, f"do_sample must be true or false, not {sampled!r:.60}")
    if "max_length" in stored and "max_tokens" not in own | given:
        if type(total := stored["max_length"]) is not int:
            raise _invalid(checkpoint, f"max_length must be an integer, not {total!r:.60}")
        if total <= length:
            raise tw.InputError(
                f"the prompt has {length:,} tokens, and max_length in {_FILE} allows {total:,} in "
                "all; give max_tokens"
            )
        own["max_tokens"] = total - length
    if not sampled:
        own["temperature"] = 0.0
    own = {name: value for name, value in own.items() if name not in given}
    try:
        Sampling(**own)
    except tw.InputError as error:
        raise _invalid(checkpoint, error) from None
    sampling = Sampling(**own | given)
    for key, neutral in (_ALWAYS | (_WHEN_SAMPLING if sampling.temperature else {})).items():
        if stored.get(key, neutral) != neutral:
            raise checkpoint.unsupported(f"in {_FILE}, the setting", key)
    return sampling


def _invalid(checkpoint: Checkpoint, fault: object) -> CheckpointError:
    return CheckpointError(f"{checkpoint.name}: in {_FILE}, {fault}")


class Sampler:
    """Chooses the tokens of one sequence, which begins with `prompt`."""

    def __init__(self, sampling: Sampling, prompt: Iterable[int]) -> None:
        self._sampling, self._seen = sampling, set(prompt)
        self._random = np.random.default_rng(sampling.seed) if sampling.temperature else None

    def __call__(self, logits: Any) -> int:
        if self._random is None:
            token = int(self._penalised(logits).argmax())
        else:
            tokens, weights = self.candidates(logits)
            held = np.cumsum(weights)
            token = int(tokens[np.searchsorted(held, (1 - self._random.random()) * held[-1])])
        self._seen.add(token)
        return token

    def candidates(self, logits: Any) -> tuple[Any, Any]:
        """The tokens that may be drawn, and weights in proportion to their chances."""
        how, logits = self._sampling, self._penalised(logits)
        if 0 < how.top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -how.top_k)[-how.top_k])
            logits = logits[tokens]
        else:
            tokens = np.arange(len(logits))
        with np.errstate(over="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits.max()) / how.temperature)
        least = how.min_p  # the likeliest token weighs 1
        if how.top_p < 1:
            falling = np.sort(weights)[::-1]
            held = np.cumsum(falling)
            least = max(least, falling[np.searchsorted(held, how.top_p * held[-1])])
        return (tokens[kept := weights >= least], weights[kept]) if least else (tokens, weights)

    def _penalised(self, logits: Any) -> Any:
        if (penalty := self._sampling.repetition_penalty) == 1:
            return logits
        logits, seen = logits.copy(), np.fromiter(self._seen, np.int64, len(self._seen))
        old, most = logits[seen].astype(np.float64), np.finfo(logits.dtype).max
        with np.errstate(over="ignore"):
            logits[seen] = np.where(old < 0, old * penalty, old / penalty).clip(-most, most)
        return logits
