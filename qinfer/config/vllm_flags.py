"""vLLM's options that qinfer does not have: those that cannot change an answer, and those that must be off."""

from collections.abc import Mapping
from typing import Any

# These only tune vLLM's own machinery, so `LLM` and `serve` ignore them.
SWITCHES = (
    "async_scheduling",
    "disable_custom_all_reduce",
    "disable_log_requests",
    "disable_log_stats",
    "enable_chunked_prefill",
    "enable_log_requests",
    "enable_prefix_caching",
    "language_model_only",
    "use_tqdm_on_load",
    "worker_use_ray",
)
WITH_VALUES = (
    "block_size",
    "compilation_config",
    "distributed_executor_backend",
    "limit_mm_per_prompt",
    "mamba_cache_mode",
    "max_context_len_to_capture",
    "max_cpu_loras",
    "max_log_len",
    "max_lora_rank",
    "max_loras",
    "max_paddings",
    "max_seq_len_to_capture",
    "swap_space",
    "tokenizer_mode",
    "uvicorn_log_level",
)

# Each table gives a keyword's values that leave its feature off. None always does, and ANY allows every value.
OffValues = Mapping[str, tuple[object, ...]]
ANY = (...,)

LACKING_IN_LLM: OffValues = {
    **dict.fromkeys((*SWITCHES, *WITH_VALUES), ANY),
    **dict.fromkeys(("allowed_local_media_path", "allowed_media_domains"), ANY),
    **dict.fromkeys(("mm_processor_kwargs", "offload_num_in_group", "offload_prefetch_step"), ANY),
    **dict.fromkeys(("enable_lora", "skip_tokenizer_init", "enable_sleep_mode", "enable_expert_parallel"), (False,)),
    **dict.fromkeys(("enable_return_routed_experts", "return_sampling_mask", "enable_extensible_kv_cache"), (False,)),
    **dict.fromkeys(("tokenizer_revision", "chat_template", "chat_template_config", "hf_token", "offload_params"), ()),
    **dict.fromkeys(("pooler_config", "structured_outputs_config", "profiler_config", "attention_config"), ()),
    **dict.fromkeys(("spec_method", "spec_model", "spec_tokens", "quantization_config"), ()),
    **dict.fromkeys(("runner", "task"), ("auto", "generate")),
    "convert": ("auto", "none"),
    "data_parallel_size": (1,),
    "kv_cache_memory_bytes": (),
    "logits_processors": ([],),
    "offload_group_size": (0,),
}
LACKING_IN_CALLS: OffValues = {
    "lora_request": (),
    "priority": ANY,
    "tokenization_kwargs": ({},),
    "mm_processor_kwargs": ANY,
    "chat_template_content_format": ("auto", "string"),
}
LACKING_IN_SAMPLING: OffValues = {
    **dict.fromkeys(("spaces_between_special_tokens", "watermarking", "output_kind", "stream_interval"), ANY),
    **dict.fromkeys(("skip_clone", "skip_reading_prefix_cache", "length_penalty", "early_stopping"), ANY),
    **dict.fromkeys(("repetition_detection", "truncate_prompt_tokens"), ()),
    **dict.fromkeys(("prompt_logprob_token_ids", "trace_decode_token_ids"), ()),
    **dict.fromkeys(("use_beam_search", "flat_logprobs"), (False,)),
    **dict.fromkeys(("prompt_logprob_start", "routed_experts_prompt_start"), (0,)),
    **dict.fromkeys(("logits_processors", "logprob_token_ids"), ([],)),
    "extra_args": ({},),
    "thinking_token_budget": (-1,),
}
LACKING_IN_STRUCTURED_OUTPUTS: OffValues = {
    **dict.fromkeys(("backend", "backend_was_auto", "disable_fallback"), ANY),
    "structural_tag": (),
}

_INSTEAD = dict.fromkeys(("enable_lora", "lora_request"), "LLM(lora=ADAPTER) applies one adapter to every request.")


def is_off(value: object, off_values: tuple[object, ...]) -> bool:
    # An array would be compared item by item.
    return value is None or off_values == ANY or (not hasattr(value, "shape") and value in off_values)


def without_idle(keywords: Mapping[str, Any], lacking: OffValues) -> dict[str, Any]:
    """Return the keywords that are not in `lacking`, and refuse one that is in it and switched on."""
    for name, value in keywords.items():
        if name in lacking and not is_off(value, lacking[name]):
            from ..loaders import QinferError  # here, because it imports PyTorch and `qinfer --help` imports this file

            way_out = _INSTEAD.get(name, "Leave it out.")
            raise QinferError(f"qinfer has no option {name}, so it takes that only switched off. {way_out}")
    return {name: value for name, value in keywords.items() if name not in lacking}
