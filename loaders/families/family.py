"""Family, which describes one model architecture, and helpers for defining one. The defaults are Llama's."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from qkernels import Activation

from ..blocks import SHARED_MLP, AttentionSpec, BlockSpec, Experts, MixerSpec, NormName, Part, VectorName
from ..settings import Settings

# Maps a linear module's name to the parts in its rows, in order. Modules that hold the same part are alternatives.
Linears = Mapping[str, tuple[Part, ...]]

ATTENTION: tuple[Part, ...] = ("query", "key", "value", "out")
LINEARS: Linears = {
    "self_attn.q_proj": ("query",),
    "self_attn.k_proj": ("key",),
    "self_attn.v_proj": ("value",),
    "self_attn.o_proj": ("out",),
    "mlp.gate_proj": ("gate",),
    "mlp.up_proj": ("up",),
    "mlp.down_proj": ("down",),
}
EXPERT_LINEARS: Linears = {
    "mlp.experts.{}.gate_proj": ("gate",),
    "mlp.experts.{}.up_proj": ("up",),
    "mlp.experts.{}.gate_up_proj": ("gate", "up"),
    "mlp.experts.{}.down_proj": ("down",),
}
NORMS: Mapping[NormName, str] = {"before_attention": "input_layernorm", "before_mlp": "post_attention_layernorm"}
HEAD_NORMS: Mapping[NormName, str] = {"query": "self_attn.q_norm", "key": "self_attn.k_norm"}

_MOST_EXPERTS = 4096


class Scales(NamedTuple):
    """Factors for the embeddings, for each block's result, and for the logits before any cap."""

    embedding: float = 1.0
    residual: float = 1.0
    logits: float = 1.0


class PredictionNames(NamedTuple):
    """The modules of a checkpoint's prediction head. `{}` stands for the number of the model's own layers."""

    layer: str
    embedding_norm: str
    state_norm: str
    projection: str  # of the two normed halves, in that order
    final_norm: str


def read_experts(config: Settings, size_key: str, normalized: bool, active_key: str = "num_experts_per_tok") -> Experts:
    spellings = ("num_local_experts", "n_routed_experts")
    count = config.count(next((key for key in spellings if key in config), "num_experts"), most=_MOST_EXPERTS)
    return Experts(count, config.count(active_key, most=count), config.count(size_key), normalized)


def shared_expert(module: str) -> Linears:
    return {f"{module}.{name}_proj": (part,) for name, part in zip(("gate", "up", "down"), SHARED_MLP, strict=True)}


def listed_for(config: Settings, key: str, layer: int, allowed: tuple[Any, ...], otherwise: Any) -> Any:
    """Return this layer's entry in a list that has one for each layer. Without that key, return `otherwise`."""
    if key not in config:
        return otherwise
    listed = config.get(key)
    if not isinstance(listed, list) or len(listed) <= layer or listed[layer] not in allowed:
        config.refuse(key, f"{' or '.join(map(json.dumps, allowed))} for each layer")
    return listed[layer]


def window_everywhere(config: Settings, layer: int) -> int | None:
    # Some configs switch it off with 0.
    return config.count("sliding_window", 0, least=0) or None


def slides(config: Settings, layer: int, otherwise: bool) -> bool:
    """True if `layer_types` gives this layer a sliding window. Without that key, return `otherwise`."""
    kinds = ("full_attention", "sliding_attention")
    return bool(listed_for(config, "layer_types", layer, kinds, kinds[otherwise]) == "sliding_attention")


def shared_rope(config: Settings, layer: int) -> Settings:
    # transformers 4 keeps some of these settings at the top level, and 5 all of them in the section.
    return config.overlaid(config.section("rope_scaling") or config.section("rope_parameters"))


def _never(config: Settings, layer: int) -> None:
    return None


@dataclass(frozen=True, slots=True)
class Family:
    """How one `model_type` differs from Llama. Its callables take the config and a layer index."""

    # What transformers assumes for keys that config.json leaves out.
    defaults: Mapping[str, Any]

    # The values that qinfer implements, for keys that it does not otherwise read. The first is the default.
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)

    # The config as one layer sees it, in a family whose layers differ in shape.
    layer_config: Callable[[Settings, int], Settings] | None = None
    window: Callable[[Settings, int], int | None] = _never
    experts: Callable[[Settings, int], Experts | None] = _never
    rope: Callable[[Settings, int], Settings] = shared_rope
    # Given Llama's attention, with this family's window and rope, it returns the block that mixes the layer's tokens.
    mixer: Callable[[Settings, int, AttentionSpec], MixerSpec] = lambda config, layer, usual: usual
    more_blocks: Callable[[Settings, int, Activation], tuple[BlockSpec, ...]] = lambda config, layer, activation: ()
    activation: Callable[[Settings], Activation] | None = None  # in place of the one under `activation_key`
    scales: Callable[[Settings], Scales] = lambda config: Scales()

    # Config keys that switch biases on, and the parts that always have one.
    bias_keys: Mapping[str, tuple[Part, ...]] = field(default_factory=dict)
    biased: tuple[Part, ...] = ()
    # Config keys that only some families obey.
    optional_keys: frozenset[str] = frozenset()
    activation_key: str = "hidden_act"
    mlp_size_key: str = "intermediate_size"

    norm_offset: float = 0.0  # added to every norm's weights
    plain_norms: frozenset[str] = frozenset()  # but for these, which may include "final_norm"
    norms_embedding: bool = False  # without weights
    outgrows_float16: bool = False  # its activations overflow float16

    linears: Linears = field(default_factory=lambda: LINEARS)
    shared_linears: Linears = field(default_factory=dict)
    expert_linears: Linears = field(default_factory=lambda: EXPERT_LINEARS)
    alternates_gate_and_up: bool = False  # row by row, where the experts are stacked in one tensor
    routers: tuple[str, ...] = ("mlp.gate",)
    norms: Mapping[NormName, str] = field(default_factory=lambda: NORMS)
    vectors: Mapping[VectorName, str] = field(default_factory=dict)
    embedding: str = "model.embed_tokens"
    layer: str = "model.layers.{}."
    final_norm: str = "model.norm"
    head: str = "lm_head"
    prediction_head: PredictionNames | None = None
    # Modules of a layer that checkpoints hold even where the model does not use them.
    idle_modules: tuple[str, ...] = ()
    # A tensor in a layer that no block uses is refused. For the families that released versions ran, it is a warning.
    allows_unused_tensors: bool = False

    # Its class in transformers, if the family is the text part of a model that also reads images.
    text_class: str | None = None
    # Why other tools cannot read what `--format hf` would write: for any model, and for one with experts.
    why_no_export: str | None = None
    exports_experts: bool = True

    def modules(self, of_an_expert: bool) -> list[tuple[str, tuple[Part, ...]]]:
        """Return the linear modules of a layer, or of an expert. An expert's names have `{}` for its index."""
        if of_an_expert:
            return [*self.expert_linears.items()]
        routers: Linears = dict.fromkeys(self.routers, ("router",))
        return [*self.linears.items(), *self.shared_linears.items(), *routers.items()]

    def offset_of(self, norm: str) -> float:
        return 0.0 if norm in self.plain_norms else self.norm_offset
