"""Which parameters may be dropped although qinfer does not have them: only those that cannot change the answer."""

import re
from typing import Any

from ..config.vllm_flags import ANY, OffValues, is_off

_OFF_VALUES: OffValues = {
    # Labels, and hints for scheduling, caching and transport.
    **dict.fromkeys(("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"), ANY),
    **dict.fromkeys(("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_prompt"), ANY),
    **dict.fromkeys(("request_id", "session_id", "priority", "stream_interval", "stream_options", "quiet"), ANY),
    **dict.fromkeys(("client_metadata", "cache_control", "inference_geo", "speed", "api_type", "api_server"), ANY),
    # The context that a front end has fitted its prompt to.
    **dict.fromkeys(("truncation_length", "num_ctx"), ANY),
    # Settings of features that a request cannot switch on here.
    **dict.fromkeys(("parallel_tool_calls", "length_penalty", "early_stopping", "watermarking"), ANY),
    **dict.fromkeys(("media_io_kwargs", "mm_processor_kwargs", "mm_payload", "return_mm_kwargs"), ANY),
    **dict.fromkeys(("guided_decoding_backend", "routed_experts_prompt_start"), ANY),
    **dict.fromkeys(("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "smoothing_curve"), ANY),
    **dict.fromkeys(("adaptive_decay", "negative_prompt", "max_tool_calls"), ANY),
    "spaces_between_special_tokens": (True, False),
    # For these, 0, false or empty is not the only way to be off, or is no way.
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("do_sample", "add_bos_token", "include_reasoning"), (True,)),
    **dict.fromkeys(("web_search_options", "prompt_logprobs"), ()),
    "moderation": (False,),
    **dict.fromkeys(("min_keep", "rep_pen_slope", "tfs_z", "guidance_scale"), (0, 1)),
    "tfs": (1,),
    **dict.fromkeys(("thinking_token_budget", "reasoning_budget"), (-1,)),
    **dict.fromkeys(("max_output_tokens", "max_length", "temp"), ()),
    "modalities": (["text"],),
    "truncation": ("disabled", False, ""),
    "verbosity": ("medium", ""),
}
# Clients send these objects with every key null or 0.
_GROUPS = ("repetition_detection",)
# A model that thinks does so by default, so false or 0 asks for a change.
_ABOUT_THINKING = re.compile("think|reason")

# A message's fields that say something to the model. Clients keep their own data in any others.
_IN_MESSAGES = ("function_call", "audio", "images", "videos", "tools", "task", "prefix", "partial")

# Clients switch these off with 0, false or anything empty, whatever their type.
_OFF_IF_EMPTY = (
    *("allowed_token_ids", "bad_words", "banned_strings", "banned_tokens", "ban_eos_token", "min_tokens", "suffix"),
    *("nsigma", "top_n_sigma", "xtc_probability", "dry_multiplier", "repetition_penalty_range", "temperature_last"),
    *("grammar", "grammar_string", "guided_choice", "guided_grammar", "guided_regex", "structured_outputs"),
    *("stop_sequence", "stopping_strings", "tools", "reasoning_effort", "truncate_prompt_tokens", "truncation_side"),
)
_SETTINGS_OF = {
    "xtc_probability": ("xtc_threshold",),
    "dry_multiplier": ("dry_base", "dry_allowed_length", "dry_range", "dry_sequence_breakers"),
}


def without_what_is_off(given: dict[str, Any]) -> dict[str, Any]:
    """Drop the features that are switched off, and their settings, which then need not be valid."""
    off = {name for name in _OFF_IF_EMPTY if not given.get(name)}
    off.update(*(settings for name, settings in _SETTINGS_OF.items() if name in off))
    return {name: value for name, value in given.items() if name not in off}


def is_idle(name: str, value: object) -> bool:
    """True if an unsupported parameter can be dropped. Many clients send every sampler they know, switched off."""
    if name in _OFF_VALUES:
        return is_off(value, _OFF_VALUES[name])
    if name == "adaptive_target":
        return isinstance(value, int | float) and value <= 0
    if name in _GROUPS and isinstance(value, dict):
        return all(each in (None, 0) for each in value.values())
    return not value and (value != 0 or not _ABOUT_THINKING.search(name))


def is_idle_in_message(name: str, value: object) -> bool:
    return not value or name not in _IN_MESSAGES
