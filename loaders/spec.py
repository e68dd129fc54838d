"""config.json to ModelSpec: all that the planner and the decoder know of a model."""

from dataclasses import dataclass
from pathlib import Path

import torch

from .errors import QinferError
from .families import FAMILIES, Family, Part
from .rope import Rope, read_rope
from .settings import Settings

_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
_LARGEST_HEAD_DIM = 1024


@dataclass(frozen=True, slots=True)
class ModelSpec:
    family: Family
    layer_count: int
    hidden_size: int
    mlp_size: int
    query_heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    max_context: int
    window: int | None
    norm_eps: float
    rope: Rope
    tied_head: bool
    biased_parts: frozenset[Part]
    dtype: torch.dtype | None

    @property
    def group_size(self) -> int:
        """Query heads for each KV head."""
        return self.query_heads // self.kv_heads

    def shape_of(self, part: Part) -> tuple[int, int]:
        query_size, kv_size = self.query_heads * self.head_dim, self.kv_heads * self.head_dim
        if part in ("out", "down"):
            return self.hidden_size, query_size if part == "out" else self.mlp_size
        return {"query": query_size, "key": kv_size, "value": kv_size}.get(part, self.mlp_size), self.hidden_size


def read_spec(folder: Path) -> ModelSpec:
    config = Settings.read(folder / "config.json")
    family = _family_of(config)
    config = config.with_defaults(family.defaults)
    _refuse_unsupported(config)

    hidden_size, query_heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", query_heads)
    if query_heads % kv_heads:
        config.refuse("num_key_value_heads", f"a divisor of the {query_heads} attention heads")
    head_dim = config.count("head_dim", hidden_size // query_heads)
    if head_dim > _LARGEST_HEAD_DIM:
        config.refuse("head_dim", f"at most {_LARGEST_HEAD_DIM}")

    def obeys(key: str) -> bool:
        return key in family.optional_keys and key in config

    biased_parts: set[Part] = set()
    if obeys("attention_bias") and config.flag("attention_bias"):
        biased_parts |= {"query", "key", "value", "out"}
    if obeys("mlp_bias") and config.flag("mlp_bias"):
        biased_parts |= {"gate", "up", "down"}

    return ModelSpec(
        family=family,
        layer_count=config.count("num_hidden_layers"),
        hidden_size=hidden_size,
        mlp_size=config.count("intermediate_size"),
        query_heads=query_heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab_size=config.count("vocab_size"),
        max_context=config.count("max_position_embeddings"),
        window=config.count("sliding_window") if obeys("sliding_window") else None,
        norm_eps=config.number("rms_norm_eps"),
        rope=read_rope(config, head_dim, partial="partial_rotary_factor" in family.optional_keys),
        tied_head=config.flag("tie_word_embeddings"),
        biased_parts=frozenset(biased_parts),
        dtype=_DTYPES.get(config.text("dtype", config.text("torch_dtype", "")).removeprefix("torch.")),
    )


def _family_of(config: Settings) -> Family:
    model_type = config.text("model_type")
    if model_type not in FAMILIES:
        raise QinferError(
            f'The architecture "{model_type}" in {config.path} is not supported. '
            f"Use a model whose model_type is {' or '.join(FAMILIES)}."
        )
    return FAMILIES[model_type]


def _refuse_unsupported(config: Settings) -> None:
    if quantization := config.section("quantization_config"):
        raise QinferError(
            f"{config.path.parent} is already quantized ({quantization.get('quant_method', 'unnamed method')}), which "
            "qinfer cannot read. Use the model's 16-bit checkpoint with --quant fp8 or --quant nf4."
        )
    if config.text("hidden_act", "silu") not in ("silu", "swish"):
        config.refuse("hidden_act", '"silu", the activation that qinfer implements')
    classes = config.values.get("architectures")
    if isinstance(classes, list) and any(str(name).endswith(("Classification", "Answering")) for name in classes):
        config.refuse("architectures", "a model that generates text (...ForCausalLM)")
