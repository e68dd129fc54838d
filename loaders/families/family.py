from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

Part = Literal["query", "key", "value", "out", "gate", "up", "down"]


@dataclass(frozen=True, slots=True)
class Family:
    """What sets one `model_type` apart, as data for the one decoder."""

    # Each linear module of a layer, with the parts that its rows hold, in order.
    linears: Mapping[str, tuple[Part, ...]]
    # What transformers assumes for keys that config.json leaves out.
    defaults: Mapping[str, Any]
    # Config keys that only some families obey.
    optional_keys: frozenset[str]

    embedding: str = "model.embed_tokens"
    layer: str = "model.layers.{}."
    attention_norm: str = "input_layernorm"
    mlp_norm: str = "post_attention_layernorm"
    final_norm: str = "model.norm"
    head: str = "lm_head"
