"""Rotary positions, and the ways of stretching them over a longer context."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import tensorweld as tw
from tensorweld import nn
from tensorweld.models._families import Settings

_SCALINGS = ("linear", "llama3", "longrope", "factors")


@dataclass(frozen=True)
class Rotary:
    """Turns the first `2 * len(frequencies)` elements of a head, and multiplies them by `gain`.

    A sequence of more than `short_length` tokens uses `long_frequencies` at all its positions.
    """

    frequencies: tuple[float, ...]
    gain: float = 1.0
    long_frequencies: tuple[float, ...] = ()
    short_length: float = math.inf

    def __call__(self, x: tw.Tensor, positions: tw.Tensor, long: tw.Tensor) -> tw.Tensor:
        width = 2 * len(self.frequencies)
        part = x if width == x.shape[-1] else x[..., :width]
        turned = nn.rotary(part, positions, self.frequencies)
        if self.long_frequencies:
            turned = tw.where(long, nn.rotary(part, positions, self.long_frequencies), turned)
        if self.gain != 1:
            turned = turned * self.gain
        return turned if part is x else tw.concat([turned, x[..., width:]], axis=-1)


def context_length(settings: Settings) -> int:
    """Linear scaling stretches the configured length. Under the others it is already stretched."""
    factor = 1.0
    if settings.family.positions == "rotary" and not settings.knows("rope_local_base_freq"):
        rope = _parameters(settings, sliding=False)
        factor = settings.checkpoint.number(rope, "factor") if rope["rope_type"] == "linear" else 1
    return int(_positions(settings) * max(factor, 1))


def rotary_of(settings: Settings, head_width: int, sliding: bool) -> Rotary:
    """The frequencies are rounded step by step, as they were in training."""
    rope = _parameters(settings, sliding)
    number = partial(settings.checkpoint.number, rope)
    width = int(head_width * number("partial_rotary_factor", 1))
    if width % 2 or not 0 < width <= head_width:
        wanted = "an even number of a head's elements"
        raise settings.invalid("head_dim times partial_rotary_factor", wanted, width)
    exponents = np.arange(0, width, 2, dtype=np.float32) / width
    rates = 1 / (np.float64(number("rope_theta", 10000.0)) ** exponents).astype(np.float32)
    if rope["rope_type"] == "longrope":
        return _longrope(settings, rope, rates)
    if rope["rope_type"] == "linear":
        rates = rates / number("factor")
    elif rope["rope_type"] == "factors":
        rates = _divided(settings, rates, rope, "factors")
    elif rope["rope_type"] == "llama3":
        # Slow waves are stretched, fast ones kept, and the rest blended.
        turns = _trained_length(settings, rope) * rates / (2 * math.pi)
        low, high = number("low_freq_factor"), number("high_freq_factor")
        kept = np.clip((turns - low) / (high - low), 0, 1)
        rates = (1 - kept) * rates / number("factor") + kept * rates
    return Rotary(tuple(rates.tolist()))


def _longrope(settings: Settings, rope: dict[str, Any], rates: Any) -> Rotary:
    given = {key: value for key, value in rope.items() if value is not None}
    number, trained = partial(settings.checkpoint.number, given), _trained_length(settings, rope)
    if trained <= 1:
        raise settings.invalid("original_max_position_embeddings", "more than 1", trained)
    stretch = max(number("factor", _positions(settings) / trained), 1)
    gain = number("attention_factor", math.sqrt(1 + math.log(stretch) / math.log(trained)))
    short, long = (_divided(settings, rates, rope, f"{x}_factor") for x in ("short", "long"))
    return Rotary(tuple(short.tolist()), gain, tuple(long.tolist()), trained)


def _divided(settings: Settings, rates: Any, rope: dict[str, Any], key: str) -> Any:
    if not isinstance(factors := rope.get(key), list) or len(factors) != len(rates):
        raise settings.invalid(key, f"a list of {len(rates)} numbers", factors)
    return rates / np.array([settings.checkpoint.number({key: x}, key) for x in factors], "float32")


def _positions(settings: Settings) -> int:
    return settings.size("max_position_embeddings", most=math.inf)


def _trained_length(settings: Settings, rope: dict[str, Any]) -> float:
    key, checkpoint = "original_max_position_embeddings", settings.checkpoint
    usual = settings.number(key) or checkpoint.number(rope, key, _positions(settings))
    return checkpoint.number(checkpoint.config, key, usual)


def _parameters(settings: Settings, sliding: bool) -> dict[str, Any]:
    checkpoint, config = settings.checkpoint, settings.checkpoint.config
    rope: dict[str, Any] = {
        key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config
    }
    if settings.knows("rope_local_base_freq"):
        rope["rope_theta"] = settings.get("rope_local_base_freq" if sliding else "rope_theta")
        kinds = _part(settings, config.get("rope_parameters"))
        if stray := kinds.keys() - {"sliding_attention", "full_attention"}:
            raise settings.invalid("rope_parameters", "given for each type of layer", sorted(stray))
        own = _part(settings, kinds.get("sliding_attention" if sliding else "full_attention"))
        own = own if sliding else own | _part(settings, config.get("rope_scaling"))
    else:  # as in transformers, `rope_scaling` takes the place of all of `rope_parameters`
        own = _part(settings, config.get("rope_scaling") or config.get("rope_parameters"))
    if nested := [key for key, value in own.items() if isinstance(value, dict)]:
        raise checkpoint.unsupported("a rotary scaling for", nested[0])
    rope |= {"rope_type": own.get("type", "default")} | own
    if rope.get("partial_rotary_factor") is None:
        rope["partial_rotary_factor"] = settings.get("partial_rotary_factor") or 1
    elif rope["partial_rotary_factor"] != 1 and not settings.knows("partial_rotary_factor"):
        raise checkpoint.unsupported("the setting", "partial_rotary_factor")
    if settings.kind == "phi3" and rope["rope_type"] in ("su", "yarn"):  # its earlier names
        rope["rope_type"] = "longrope"
    known = [x for x in _SCALINGS if x != "longrope" or not settings.knows("rope_local_base_freq")]
    if rope["rope_type"] not in ("default", *known):
        raise checkpoint.unsupported("the rotary scaling", rope["rope_type"], known)
    return rope


def _part(settings: Settings, value: Any) -> dict[str, Any]:
    if not isinstance(value or {}, dict):
        raise settings.checkpoint.unsupported("the rotary scaling", value)
    return value or {}
