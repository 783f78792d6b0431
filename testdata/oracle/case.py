"""What describes one reference checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]

LENGTH, WINDOW = 48, 16


@dataclass
class Edit:
    """An ablation of the weights: apply `change` to each parameter whose name matches."""
    pattern: str
    change: Callable[[Any], Any] = lambda w: w * 0


Ablations = dict[str, Json | Edit]  # a dict overrides config keys


@dataclass
class Case:
    model_type: str
    config: Json  # in the pre-5 spelling, which both libraries read
    ablations: Ablations
    gains: dict[str, float] = field(default_factory=dict)  # name pattern -> weight multiplier
    dtype: str = "bfloat16"
    quant: Json | None = None  # arguments of mlx_lm.convert; None for a transformers case
    extras: tuple[str, ...] = ()  # any of "v4", "shards", "lora", "wrapped"
    packing: str | None = None  # a key of PACKINGS
    wrapper: Json | None = None  # the rest of a multimodal config, whose text_config is `config`

    def has_experts(self) -> bool:
        return bool(self.config.get("num_experts_per_tok") or self.config.get("top_k_experts"))
