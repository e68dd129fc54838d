"""Makes the config.json that a GGUF file's metadata and tensors stand for."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from ..errors import QinferError
from ..families import FAMILIES
from ..settings import Settings
from ..stored import FLOATS, TYPES
from .architectures import ARCHITECTURES, Architecture
from .file import GgufFile
from .keys import Config, Keys, share
from .names import BIASED, EMBEDDING, HEAD
from .tensors import FileTensor

_MOST_LAYERS = 1024
# They concern only images, embeddings or another kind of norm, or repeat what the tensors' shapes say.
_IDLE_KEYS = (
    *("rope.dimension_sections", "rope.section_order", "n_deepstack_layers", "deepstack_mapping", "pooling_type"),
    *("vocab_size", "tensor_data_layout", "rope.scaling.finetuned", "rope.scaling.original_context_length"),
    *("expert_shared_feed_forward_length", "attention.layer_norm_epsilon"),
)
_YARN_KEYS = {
    "truncate": "yarn_truncate",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
}
_USE_THE_MODEL = "Give the file of a language model."


@dataclass(frozen=True, slots=True)
class GgufIndex:
    """All that is needed to open a file's weights. Workers get this, and not the long arrays of its tokenizer."""

    architecture: str
    tensors: Mapping[str, FileTensor]

    @classmethod
    def of(cls, file: GgufFile) -> "GgufIndex":
        return cls(file.settings.text("general.architecture"), file.tensors)


def _architecture_of(file: GgufFile) -> Architecture:
    settings = file.settings
    if (kind := settings.get("general.type", "model")) != "model":
        raise QinferError(f"{file.path} is of the type {kind!r:.40}, and no model. {_USE_THE_MODEL}")
    if (name := settings.text("general.architecture")) not in ARCHITECTURES:
        raise QinferError(
            f"The architecture {name!r:.40} of {file.path} is not supported. "
            f"Use a GGUF file whose architecture is one of {', '.join(ARCHITECTURES)}."
        )
    if "prism.hadamard.version" in settings:
        settings.refuse("prism.hadamard.version", "absent: qinfer does not implement these rotated weights")
    return ARCHITECTURES[name]


def is_quantized(file: GgufFile) -> bool:
    return any(tensor.type_name not in FLOATS for tensor in file.tensors.values())


def config_of(file: GgufFile) -> Settings:
    architecture = _architecture_of(file)
    keys = Keys(file, file.settings.text("general.architecture"))
    config: Config = {"model_type": architecture.model_type, "architectures": [f"{architecture.class_name}ForCausalLM"]}
    config |= _shapes(keys)
    config["rope_parameters"] = _rope(keys, config)
    config |= {key: value for key, own in architecture.keys.items() if (value := keys.get(own))}
    for more in architecture.more:
        config |= more(keys, config)
    for key, parts in FAMILIES[str(config["model_type"])].bias_keys.items():
        layers = range(keys.count("block_count"))
        config[key] = any(keys.has(layer, f"{name}.bias") for layer in layers for name in BIASED[parts[0]])
    keys.expect("attention.causal", True)
    keys.expect("ssm.v_head_reordered", architecture.deals_value_heads)
    # The tensors' shapes show if values are not as wide as the config has them.
    keys.skip("attention.value_length", *_IDLE_KEYS)
    keys.refuse_unread()
    return Settings(file.path, config)


def _shapes(keys: Keys) -> Config:
    file, blocks = keys.file, keys.count("block_count", most=_MOST_LAYERS)
    if not (embedding := file.tensors.get(EMBEDDING)):
        raise QinferError(f"{file.path} has no tensor {EMBEDDING}, so it is not a whole model. {_USE_THE_MODEL}")
    # The last layers may be there only to predict further tokens.
    layers = blocks - keys.count("nextn_predict_layers", 0, least=0, most=blocks - 1)
    hidden_size, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    # A layer of another width is refused by the shape of its tensors.
    mlp_size = keys.by_layer("feed_forward_length", layers, 0)[0]
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden_size,
        "num_attention_heads": heads,
        "num_key_value_heads": max(keys.by_layer("attention.head_count_kv", layers, heads)),
        "head_dim": keys.count("attention.key_length", hidden_size // heads),
        **({"intermediate_size": mlp_size} if mlp_size else {}),
        "vocab_size": embedding.shape[0],
        "max_position_embeddings": keys.count("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": HEAD not in file.tensors,
        "dtype": _dtype(file),
    }


def _dtype(file: GgufFile) -> str:
    """Return the type of most of the weights. Quantized ones nearly always began as bfloat16."""
    sizes = Counter[str]()
    for tensor in file.tensors.values():
        sizes[tensor.type_name] += tensor.nbytes
    return str(TYPES["BF16" if is_quantized(file) else sizes.most_common(1)[0][0]]).removeprefix("torch.")


def _rope(keys: Keys, config: Config) -> Config:
    rope: Config = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base", 10_000.0)}
    turned = keys.count("rope.dimension_count", config["head_dim"])
    # Families differ in the share that they assume.
    if turned != config["head_dim"] or "partial_rotary_factor" in FAMILIES[config["model_type"]].optional_keys:
        rope["partial_rotary_factor"] = share(turned, config["head_dim"])
    scaling, factor = keys.get("rope.scaling.type"), keys.get("rope.scaling.factor") or keys.get("rope.scale_linear")
    if scaling not in (None, "none", "linear", "yarn", "longrope"):
        keys.refuse("rope.scaling.type", '"none", "linear", "yarn" or "longrope"')
    is_scaled = scaling == "yarn" or (scaling in (None, "linear") and factor not in (None, 1))
    if divided := _divided_rope(keys, config["max_position_embeddings"]):
        if is_scaled:
            keys.refuse("rope.scaling.factor", "absent, since a tensor holds RoPE's scaling")
        return rope | divided
    keys.expect("rope.scaling.attn_factor", 1.0)
    if scaling == "longrope":
        keys.refuse("rope.scaling.type", "another, since the file has no tensors of factors")
    if scaling != "yarn":
        return rope | {"rope_type": "linear", "factor": factor} if is_scaled else rope
    keys.expect("rope.scaling.yarn_ext_factor", 1.0)
    context = keys.count("rope.scaling.original_context_length", config["max_position_embeddings"])
    own = {key: value for key, name in _YARN_KEYS.items() if (value := keys.get(f"rope.scaling.{name}")) is not None}
    return rope | {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": context} | own


def _divided_rope(keys: Keys, context: int) -> Config:
    """Tensors may hold a divisor for each frequency. LongRoPE is the form in which a config.json can hold those."""
    short = long = keys.file.numbers("rope_freqs.weight")
    if not short:
        short, long = (keys.file.numbers(f"rope_factors_{length}.weight") for length in ("short", "long"))
        context = keys.count("rope.scaling.original_context_length", context)
    if not (short or long):
        return {}
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "original_max_position_embeddings": context,
        "factor": keys.count("context_length") / context,
        "attention_factor": keys.number("rope.scaling.attn_factor", 1.0),
    }
