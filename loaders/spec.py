"""Reads config.json into a ModelSpec, which is all that the plan and the forward pass know of a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from qkernels import Activation

from .blocks import STATE, AttentionSpec, LayerInputSpec, LayerSpec, MlpSpec, MoeSpec, Part, Pool
from .config import NO_OVERRIDES, read_text_config, warn_of_unused_rope_keys
from .converted import read_manifest
from .errors import QinferError
from .families import FAMILIES, TEXT_PARTS, Family
from .formats import Format, read_format
from .gguf.config import GgufIndex, is_quantized
from .gguf.file import GgufFile, gguf_at
from .gguf.matrices import Gguf
from .rope import Rope, read_rope
from .settings import LARGEST_COUNT, Settings

_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
}
_LARGEST_HEAD_DIM = 1024
_MOST_LAYERS = 1024


@dataclass(frozen=True)
class ModelSpec:
    family: Family
    format: Format | None  # None if the checkpoint is not quantized
    layers: tuple[LayerSpec, ...]
    hidden_size: int
    vocab_size: int
    max_context: int
    norm_eps: float
    embedding_scale: float
    logit_scale: float
    logit_cap: float | None
    tied_head: bool
    biased_parts: frozenset[Part]
    dtype: torch.dtype | None
    # The text model's config.json, with the user's overrides and without the family's defaults.
    config: Settings = field(compare=False, repr=False)
    gguf: GgufIndex | None = field(default=None, compare=False, repr=False)

    @cached_property
    def pools(self) -> tuple[Pool, ...]:
        """The layers' page pools. There is always one of keys and values, by whose pages prefixes are known."""
        pools = tuple(dict.fromkeys(layer.mixer.pool for layer in self.layers))
        return (None, STATE) if pools == (STATE,) else pools

    @property
    def windows(self) -> tuple[int | None, ...]:
        """The pools of keys and values, by their sliding windows. None is full attention."""
        return tuple(pool for pool in self.pools if pool != STATE)

    @property
    def ropes(self) -> frozenset[Rope]:
        return frozenset(rope for layer in self.layers for rope in layer.mixer.ropes)

    @cached_property
    def layer_input_width(self) -> int:
        """The width of the embedding that each layer has of its own, or 0."""
        return sum(block.width for block in self.layers[0].blocks if isinstance(block, LayerInputSpec))

    @property
    def needs_one_stage(self) -> bool:
        """True if layers read more of earlier ones than the hidden state, so that a pipeline cannot run them."""
        return bool(self.layer_input_width) or any(layer.mixer.cache_owner is not None for layer in self.layers)

    @property
    def embedded_width(self) -> int:
        """The width of all of a token's embeddings together."""
        return self.hidden_size + len(self.layers) * self.layer_input_width


def read_spec(folder: Path, overrides: Mapping[str, Any] = NO_OVERRIDES, gguf: GgufFile | None = None) -> ModelSpec:
    """Read a model's config. `gguf` is needed only for a GGUF file that is not downloaded yet."""
    gguf = gguf or gguf_at(folder)
    # The manifest comes first: a later version of the format may need a later config.
    manifest, written = read_manifest(folder), read_text_config(folder, overrides, gguf)
    if (manifest or gguf) and "quantization_config" in overrides:
        owner = "a GGUF file" if gguf else "a converted folder"
        written.refuse("quantization_config", f"left alone, since {owner} has its own")
    if gguf:
        quantization: Format | None = Gguf() if is_quantized(gguf) else None
    else:
        quantization = manifest.format if manifest else read_format(written)
    family = _family_of(written)
    if manifest and manifest.format.quantization == "none":
        quantization = None
    warn_of_unused_rope_keys(written)
    config = written.with_defaults(family.defaults)
    _refuse_unsupported(config, family)

    indices = range(config.count("num_hidden_layers", most=_MOST_LAYERS))
    configs = [family.layer_config(config, index) if family.layer_config else config for index in indices]
    attentions = [_usual_attention(family, configs[index], index) for index in indices]
    stretch = max(min(each.rope.stretch for each in attentions), 1)
    max_context = round(min(config.count("max_position_embeddings") * stretch, LARGEST_COUNT))
    # A window that no sequence can outgrow needs no pool of its own.
    attentions = [each if (each.window or 0) < max_context else replace(each, window=None) for each in attentions]
    scales = family.scales(config)
    switched_on = (part for key, parts in family.bias_keys.items() if config.flag(key) for part in parts)
    return ModelSpec(
        family=family,
        format=quantization,
        layers=tuple(_layer(family, configs[index], index, attentions[index]) for index in indices),
        hidden_size=config.count("hidden_size"),
        vocab_size=config.count("vocab_size"),
        max_context=max_context,
        norm_eps=config.number("rms_norm_eps"),
        embedding_scale=scales.embedding,
        logit_scale=scales.logits,
        logit_cap=_optional(family, config, "final_logit_softcapping"),
        tied_head=config.flag("tie_word_embeddings"),
        biased_parts=frozenset({*family.biased, *switched_on}),
        dtype=_DTYPES.get(config.text("dtype", config.text("torch_dtype", "")).removeprefix("torch.")),
        config=written,
        gguf=GgufIndex.of(gguf) if gguf else None,
    )


def _usual_attention(family: Family, config: Settings, index: int) -> AttentionSpec:
    hidden_size, query_heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", query_heads)
    if query_heads % kv_heads:
        config.refuse("num_key_value_heads", f"a divisor of the {query_heads} attention heads")
    head_dim = config.count("head_dim", hidden_size // query_heads, most=_LARGEST_HEAD_DIM)
    rope = read_rope(family.rope(config, index), config, head_dim, "partial_rotary_factor" in family.optional_keys)
    scale = (_optional(family, config, "query_pre_attn_scalar") or head_dim) ** -0.5
    soft_cap, window = _optional(family, config, "attn_logit_softcapping"), family.window(config, index)
    return AttentionSpec(hidden_size, query_heads, kv_heads, head_dim, scale, soft_cap, window, rope)


def _layer(family: Family, config: Settings, index: int, attention: AttentionSpec) -> LayerSpec:
    activation, experts = _activation(family, config), family.experts(config, index)
    mlp = MlpSpec(attention.hidden_size, experts.size if experts else config.count(family.mlp_size_key), activation)
    ffn = MoeSpec(attention.hidden_size, mlp, experts) if experts else mlp
    scale, eps = family.scales(config).residual, _optional(family, config, "post_norm_eps")
    return LayerSpec(
        replace(family.mixer(config, index, attention), output_scale=scale, eps_after=eps),
        replace(ffn, output_scale=scale, eps_after=eps),
        tuple(family.norms),
        family.more_blocks(config, index, activation),
        is_scaled="layer_scale" in family.vectors,
    )


def _activation(family: Family, config: Settings) -> Activation:
    if family.activation:
        return family.activation(config)
    default = family.defaults.get(family.activation_key, "silu")
    return _ACTIVATIONS[config.one_of(family.activation_key, _ACTIVATIONS, default)]


def _optional(family: Family, config: Settings, key: str) -> float | None:
    return config.number(key) if key in family.optional_keys and key in config else None


def _family_of(config: Settings) -> Family:
    model_type = config.text("model_type")
    if model_type not in FAMILIES:
        known = {*TEXT_PARTS, *(name.removesuffix("_text") for name in FAMILIES)}
        raise QinferError(
            f'The architecture "{model_type}" in {config.path} is not supported. '
            f"Use a model whose model_type is one of {', '.join(sorted(known))}."
        )
    return FAMILIES[model_type]


def _refuse_unsupported(config: Settings, family: Family) -> None:
    for key, values in {"is_causal": (True,), "use_bidirectional_attention": (False,), **family.fixed}.items():
        config.one_of(key, values, values[0])
    if config.get("per_layer_config") and not family.layer_config:
        config.refuse("per_layer_config", "absent: this family's layers all have one shape")
    if config.get("configuration_files"):
        config.refuse("configuration_files", "absent: copy the config that is meant to config.json")
    classes = config.get("architectures")
    if isinstance(classes, list) and any(str(name).endswith(("Classification", "Answering")) for name in classes):
        config.refuse("architectures", "a model that generates text (...ForCausalLM)")
