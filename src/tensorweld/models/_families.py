"""How the families of decoders differ, and what transformers assumes where a config is silent."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tensorweld.models._checkpoint import Checkpoint, CheckpointError


@dataclass(frozen=True)
class Family:
    """The differences from Llama.

    Attributes:
        defaults: settings that config.json may leave out. Optional ones, such as a window or a
            soft cap, count only in the families that have a default for them.
        aliases: the family's own names for Llama's settings.
        refused: settings that must be off.
        renamed: parts of the names of stored tensors, with the decoder's names for them.
        transposed: the ends of the names of matrices that are stored as `[inputs, outputs]`.
        biases: which of "qkv", "output", "mlp" and "head" always have one.
        norm: "offset" is RMS with a weight that is stored less one.
        block: the norms stand before each branch, also after it, or once for both side by side.
        fused: one matrix gives queries, keys and values, and one the gate and what it gates.
        head_norms: whether each head's query and key are normalised.
    """

    defaults: Mapping[str, Any]
    aliases: Mapping[str, str] = field(default_factory=dict)
    refused: tuple[str, ...] = ()
    renamed: Mapping[str, str] = field(default_factory=dict)
    transposed: tuple[str, ...] = ()
    biases: tuple[str, ...] = ()
    norm: Literal["rms", "offset", "layer"] = "rms"
    block: Literal["before", "around", "parallel"] = "before"
    positions: Literal["rotary", "learnt"] = "rotary"
    gated: bool = True
    fused: bool = False
    head_norms: bool = False
    scaled_embedding: bool = False


_COMMON = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
_QWEN = {
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_GEMMA = Family(
    {
        "max_position_embeddings": 8192,
        "num_key_value_heads": 16,
        "head_dim": 256,
        "hidden_act": "gelu_pytorch_tanh",
        "attention_bias": False,
        "tie_word_embeddings": True,
    },
    refused=("use_bidirectional_attention",),
    norm="offset",
    scaled_embedding=True,
)
_LATER_GEMMA = {
    **_GEMMA.defaults,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_GEMMA2 = replace(
    _GEMMA,
    defaults=_LATER_GEMMA | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    aliases={"hidden_act": "hidden_activation"},
    block="around",
)
_FAMILIES = {
    "llama": Family(
        {"max_position_embeddings": 2048, "attention_bias": False, "mlp_bias": False},
        refused=("use_sliding_window",),
    ),
    "mistral": Family(
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
    ),
    "qwen2": Family(_QWEN, biases=("qkv",)),
    "qwen3": Family(_QWEN | {"head_dim": 128, "attention_bias": False}, head_norms=True),
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3_text": replace(
        _GEMMA2,
        defaults=_LATER_GEMMA
        | {
            "max_position_embeddings": 131072,
            "sliding_window_pattern": 6,
            "final_logit_softcapping": None,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
        },
        refused=(*_GEMMA.refused, "attn_logit_softcapping"),
        head_norms=True,
    ),
    "phi": Family(
        {
            "max_position_embeddings": 2048,
            "hidden_act": "gelu_new",
            "rms_norm_eps": 1e-5,
            "partial_rotary_factor": 0.5,
            "qk_layernorm": False,
        },
        aliases={"rms_norm_eps": "layer_norm_eps"},
        renamed={
            "dense": "o_proj",
            "fc1": "up_proj",
            "fc2": "down_proj",
            "q_layernorm": "q_norm",
            "k_layernorm": "k_norm",
            "final_layernorm": "norm",
        },
        biases=("qkv", "output", "mlp", "head"),
        norm="layer",
        block="parallel",
        gated=False,
    ),
    "phi3": Family(
        {
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "partial_rotary_factor": 1.0,
            "sliding_window": None,
        },
        refused=("layer_types",),
        fused=True,
    ),
    "gpt2": Family(
        {
            "vocab_size": 50257,
            "hidden_size": 768,
            "num_hidden_layers": 12,
            "num_attention_heads": 12,
            "max_position_embeddings": 1024,
            "intermediate_size": None,
            "hidden_act": "gelu_new",
            "rms_norm_eps": 1e-5,
            "tie_word_embeddings": True,
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
        },
        aliases={
            "hidden_size": "n_embd",
            "num_hidden_layers": "n_layer",
            "num_attention_heads": "n_head",
            "max_position_embeddings": "n_positions",
            "intermediate_size": "n_inner",
            "hidden_act": "activation_function",
            "rms_norm_eps": "layer_norm_epsilon",
        },
        refused=("add_cross_attention",),
        renamed={
            "wte": "embed_tokens",
            "wpe": "embed_positions",
            "h": "layers",
            "ln_1": "input_layernorm",
            "ln_2": "post_attention_layernorm",
            "ln_f": "norm",
            "attn.c_attn": "self_attn.qkv_proj",
            "attn.c_proj": "self_attn.o_proj",
            "mlp.c_fc": "mlp.up_proj",
            "mlp.c_proj": "mlp.down_proj",
        },
        transposed=(".c_attn.weight", ".c_proj.weight", ".c_fc.weight"),
        biases=("qkv", "output", "mlp"),
        norm="layer",
        positions="learnt",
        gated=False,
        fused=True,
    ),
}
FAMILIES = tuple(_FAMILIES)
# transformers lets these stand in for GPT-2's own names, and prefers them.
_INTERCHANGEABLE = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "max_position_embeddings",
)
_SLIDING, _FULL = "sliding_attention", "full_attention"


class Settings:
    """A checkpoint's config.json under Llama's names, with its family's defaults."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.kind = checkpoint, checkpoint.config["model_type"]
        self.family = _FAMILIES[self.kind]
        self._defaults = {**_COMMON, **self.family.defaults}
        for key in (*self.family.refused, "per_layer_config"):
            if checkpoint.config.get(key):
                raise checkpoint.unsupported("the setting", key)
        if checkpoint.config.get("is_causal") is False:
            raise checkpoint.unsupported("the setting", "is_causal")

    def _stored(self, key: str) -> str:
        if key in _INTERCHANGEABLE and key in self.checkpoint.config:
            return key
        return self.family.aliases.get(key, key)

    def knows(self, key: str) -> bool:
        return key in self._defaults

    def get(self, key: str) -> Any:
        """An optional setting. It is None in the families that do not know it."""
        if not self.knows(key):
            return None
        return self.checkpoint.config.get(self._stored(key), self._defaults[key])

    def flag(self, key: str) -> bool:
        if (value := self.get(key)) not in (None, True, False):
            raise self.invalid(key, "true or false", value)
        return bool(value)

    def number(self, key: str) -> float | None:
        """An optional positive number."""
        value = self.get(key)
        return None if value is None else self.checkpoint.number({key: value}, key)

    def size(self, key: str, implied: int | None = None, most: float = 1 << 24) -> int:
        """`implied` follows from other sizes. A null asks for it in place of the default."""
        stored, default = self._stored(key), self._defaults.get(key)
        if default is None or (stored in self.checkpoint.config and implied is not None):
            default = implied
        return self.checkpoint.size(stored, default, most)

    def epsilon(self) -> float:
        return self.checkpoint.epsilon(self._stored("rms_norm_eps"), self._defaults["rms_norm_eps"])

    def invalid(self, key: str, wanted: str, value: Any) -> CheckpointError:
        return CheckpointError(
            f"{self.checkpoint.name}: {key} in config.json must be {wanted}, not {value!r:.60}"
        )

    def window(self) -> int | None:
        """How many tokens a sliding layer sees, its own included."""
        switched_off = self.knows("use_sliding_window") and not self.flag("use_sliding_window")
        if switched_off or self.get("sliding_window") is None:
            return None
        return self.size("sliding_window", most=float("inf"))

    def sliding_layers(self) -> list[bool]:
        """For each layer, whether it sees only a window."""
        count = self.size("num_hidden_layers")
        kinds = self.checkpoint.config.get("layer_types") if self.knows("sliding_window") else None
        if kinds is None:
            return self._usually_sliding(count)
        if not isinstance(kinds, list) or len(kinds) != count:
            raise self.invalid("layer_types", f"a list of {count} names", kinds)
        for kind in kinds:
            if kind not in (_FULL, _SLIDING):
                raise self.checkpoint.unsupported("the layer type", kind, [_FULL, _SLIDING])
        if _SLIDING in kinds and self.window() is None:
            raise self.invalid("sliding_window", "in use if layer_types has sliding layers", None)
        return [kind == _SLIDING for kind in kinds]

    def _usually_sliding(self, count: int) -> list[bool]:
        if self.kind in ("gemma2", "gemma3_text"):
            period = 2 if self.kind == "gemma2" else self.size("sliding_window_pattern")
            return [(n + 1) % period != 0 for n in range(count)]
        if self.window() is None:
            return [False] * count
        first = self.size("max_window_layers") if self.get("max_window_layers") else 0
        return [n >= first for n in range(count)]
