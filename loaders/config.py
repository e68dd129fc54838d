"""Reads config.json, with what users add to it by hand or override."""

import logging
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from .errors import QinferError
from .families import FAMILIES, TEXT_PARTS
from .gguf.config import config_of
from .gguf.file import GgufFile
from .settings import Settings

NO_OVERRIDES: Mapping[str, Any] = MappingProxyType({})

# What a rope keeps when its scaling is replaced. transformers 4 has these at the top level, and 5 in the section.
_UNSCALED_KEYS = ("rope_theta", "partial_rotary_factor")
# The top-level key for the base of each type of layer, in a family with two ropes.
_LAYER_BASES = {"full_attention": "rope_theta", "sliding_attention": "rope_local_base_freq"}
_ROPE_KEYS = {"rope_scaling", "rope_parameters", *_UNSCALED_KEYS, *_LAYER_BASES.values()}
# In a model that also reads images, these apply to the text part too.
_OUTER_KEYS = ("dtype", "torch_dtype", "eos_token_id", "quantization_config", "tie_word_embeddings")
_SYNONYMS = ({"dtype", "torch_dtype"}, {"num_experts", "num_local_experts", "n_routed_experts"})


def read_text_config(
    folder: Path, overrides: Mapping[str, Any] = NO_OVERRIDES, gguf: GgufFile | None = None
) -> Settings:
    """Read config.json, or make one for a GGUF file. For a model that also reads images, return its text model's.

    As in vLLM, each key of `overrides` replaces the config's, and those under "text_config" are the text model's.
    """
    config = config_of(gguf) if gguf else Settings.read(folder / "config.json")
    if (model_type := str(config.get("model_type"))) in TEXT_PARTS:
        text = Settings(config.path, config.section("text_config"))
        text_type = text.get("model_type") if model_type == "mistral3" else None
        outer = {key: config.get(key) for key in _OUTER_KEYS}
        config = text.overlaid(outer | {"model_type": text_type or TEXT_PARTS[model_type]})
    if config.get("rope_scaling") and config.get("rope_parameters"):
        config = _with_one_scaling(config)
    return _overridden(config, Settings(config.path, overrides)) if overrides else config


def warn_of_unused_rope_keys(config: Settings) -> None:
    """Warn where a key contradicts the rope's section. Either may be the user's, so the section wins as usual."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = Settings(config.path, config.section(key))
    unused = [name for name in _UNSCALED_KEYS if name in config and rope.get(name) not in (None, config.get(name))]
    if rope.get("rope_type") == "default" and rope.get("type", "default") != "default":
        unused.append("type")
    for name in unused:
        used = "rope_type" if name == "type" else name
        logging.getLogger("qinfer").warning(
            f'In {config.path}, "{name}" has no effect, since "{key}" sets "{used}" to {rope.get(used)!r:.40}. '
            "Change it there."
        )


def _overridden(config: Settings, overrides: Settings) -> Settings:
    changes = {**overrides.values, **overrides.section("text_config")}
    changes.pop("text_config", None)
    if "transformers_weights" in changes:
        overrides.refuse("transformers_weights", "in the file itself")
    if "model_type" not in changes and changes.get("architectures") not in (None, config.get("architectures")):
        changes["model_type"] = _model_type_of(changes["architectures"])
    replaced = {key for synonyms in _SYNONYMS if synonyms & changes.keys() for key in synonyms}
    if "rope_parameters" in changes:
        replaced.add("rope_scaling")
    changes_rope = not _ROPE_KEYS.isdisjoint(changes)
    kept = (_with_one_scaling(config) if changes_rope else config).values
    config = Settings(config.path, {key: value for key, value in kept.items() if key not in replaced} | changes)
    return _with_one_scaling(config) if changes_rope else config


def _model_type_of(architectures: object) -> str:
    """vLLM picks the architecture by its class name."""
    for model_type in FAMILIES:
        name = model_type.removesuffix("_text").replace("_", "")
        if str(architectures).lower().replace("_", "") in (
            f"['{name}forcausallm']",
            f"['{name}forconditionalgeneration']",
        ):
            return model_type
    raise QinferError(f'"architectures" is {architectures!r:.60}, which names no supported model that generates text.')


def _with_one_scaling(config: Settings) -> Settings:
    """Return the config with its scaling in `rope_scaling` and its bases at the top level, as every tool reads them.

    Model cards tell users to add `rope_scaling`. If transformers 5 saved the config, the base is in `rope_parameters`,
    which must not be lost with the scaling that it replaces.
    """
    values = {key: value for key, value in config.values.items() if key not in ("rope_scaling", "rope_parameters")}
    added, stored = dict(config.section("rope_scaling")), dict(config.section("rope_parameters"))
    if not _LAYER_BASES.keys().isdisjoint(stored):
        by_layer = {kind: dict(Settings(config.path, stored).section(kind)) for kind in _LAYER_BASES}
        for kind, key in _LAYER_BASES.items():
            values |= {key: base} if (base := by_layer[kind].pop("rope_theta", None)) else {}
        values["rope_parameters"] = stored | by_layer | {"full_attention": {"rope_type": "default"}}
        stored = by_layer["full_attention"]
    for key in _UNSCALED_KEYS:
        own, old = added.pop(key, None), stored.pop(key, None)
        found = (own, values.get(key), old) if config.get("rope_scaling") else (old, values.get(key))
        if (value := next((each for each in found if each is not None), None)) is not None:
            values[key] = value
    scaling = added or stored
    if "type" in scaling:
        scaling.setdefault("rope_type", scaling["type"])
    return Settings(config.path, values | {"rope_scaling": scaling or None})
