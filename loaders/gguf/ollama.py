"""Respells what Ollama's own converter writes, so that the rest of the package knows only llama.cpp's spelling."""

import re
from collections.abc import Mapping
from typing import Any

from .tensors import FileTensor

_ARCHITECTURES = {"gptoss": "gpt-oss", "glm4moelite": "deepseek2"}
# Its files hold the encoders of images and sound too. Its prediction head is in a layout of its own.
_OTHER_TENSORS = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")
_OTHER_KEYS = re.compile(r"vision[._]|audio\.|mm\.|image_token_|spatial_merge_size|(rope\.)?mrope_")
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
# By what follows "blk.N.".
_TENSORS = {"ssm_dt": "ssm_dt.bias", "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"}
_GPT_OSS_TENSORS = {
    "attn_sinks": "attn_sinks.weight",
    "attn_out.weight": "attn_output.weight",
    "attn_out.bias": "attn_output.bias",
}
# Where it knows no name for a pattern, its code for the architecture has one.
_SPLITTINGS = {"gptoss": "gpt-4o", "glm4moelite": "glm4", "mistral3": "tekken"}
_GEMMA3_LONG_CONTEXT = 131_072


def respelled(
    metadata: dict[str, Any], tensors: Mapping[str, FileTensor]
) -> tuple[dict[str, Any], dict[str, FileTensor]]:
    """Return the metadata and tensors of the language model. Those of llama.cpp's converter come back as they are."""
    if not isinstance(written := metadata.get("general.architecture"), str):
        return metadata, dict(tensors)
    architecture = _ARCHITECTURES.get(written, written)
    if written == "qwen35moe" and tensors.keys() >= {"blk.0.ssm_dt", "blk.0.ssm_ba.weight"}:
        architecture = "qwen3next"  # whose value heads are not reordered

    prefix = f"{written}."
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    others = {key: value for key, value in metadata.items() if not key.startswith(prefix)}
    keys = _unwritten(written, own) | {_KEYS.get(key, key): own[key] for key in own if not _OTHER_KEYS.match(key)}
    if keys.get("rope.scaling.type") in ("", "default"):
        del keys["rope.scaling.type"]
    if written == "glm4moelite":  # they are the cache's widths here, and the usual keys have a head's
        keys = {key: value for key, value in keys.items() if not key.endswith("_length_mla")}
    if written in _SPLITTINGS and others.get("tokenizer.ggml.pre", "default") == "default":
        others["tokenizer.ggml.pre"] = _SPLITTINGS[written]
    if (others.get("tokenizer.ggml.model"), others.get("tokenizer.ggml.pre")) == ("llama", "gemma4"):
        others["tokenizer.ggml.model"] = "gemma4"
    others["general.architecture"] = architecture
    return others | {f"{architecture}.{key}": value for key, value in keys.items()}, _renamed(written, tensors)


def _unwritten(architecture: str, keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that Ollama has in its code, and not in the file."""
    if architecture == "gptoss":
        return {"rope.scaling.type": "yarn"}
    epsilon = "attention.layer_norm_rms_epsilon"
    if architecture != "gemma3" or (epsilon in keys and "rope.local.freq_base" not in keys):
        return {}
    # Only the smallest models, which read no images and have a short context, leave RoPE unscaled.
    is_scaled = "vision.block_count" in keys or keys.get("context_length") == _GEMMA3_LONG_CONTEXT
    scaling = {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0} if is_scaled else {}
    return {epsilon: 1e-6, "rope.freq_base": 1_000_000.0} | scaling


def _renamed(architecture: str, tensors: Mapping[str, FileTensor]) -> dict[str, FileTensor]:
    names, renamed = _GPT_OSS_TENSORS if architecture == "gptoss" else _TENSORS, dict[str, FileTensor]()
    for name, tensor in tensors.items():
        if name.startswith(_OTHER_TENSORS):
            continue
        if architecture == "gptoss" and "ffn_gate_up_exps" in name:
            raise tensor.error("has the interleaved rows of early files of Ollama", "Run `ollama pull` again.")
        *layer, own = name.split(".", 2)
        if renamed.setdefault(".".join([*layer, names.get(own, own)]), tensor) is not tensor:
            raise tensor.error("is stored twice")
    return renamed
