"""The names by which blocks know their parameters. A family maps them to the names in its checkpoints."""

from typing import Literal

# A matrix, or some rows of a fused one.
Part = Literal[
    "query",
    "key",
    "value",
    "out_gate",
    "out",
    "gate",
    "up",
    "down",
    "router",
    "shared_gate",
    "shared_up",
    "shared_down",
    "shared_switch",
    "delta_query",
    "delta_key",
    "delta_value",
    "delta_gate",
    "delta_heads",
    "delta_strength",
    "delta_decay",
    "delta_rates",
    "delta_out",
    "query_down",
    "query_up",
    "latent",
    "expansion",
    "input_gate",
    "input_out",
]
NormName = Literal[
    "before_attention",
    "after_attention",
    "before_mlp",
    "after_mlp",
    "query",
    "key",
    "delta",
    "query_latent",
    "latent",
    "before_experts",
    "after_experts",
    "after_shared",
    "after_input",
]
# Any other small tensor.
VectorName = Literal[
    "sinks",
    "convolution",
    "log_decays",
    "decay_biases",
    "choice_bias",
    "router_scale",
    "expert_scales",
    "layer_scale",
]
