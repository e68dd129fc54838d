"""Reads `draft`, and vLLM's `speculative_config`, which is another way to say it."""

from collections.abc import Mapping
from typing import Any

from ..loaders import QinferError
from .validation import json_object, name_or_folder, refuse, whole_number

DRAFT_WORDS = ("auto", "lookup", "mtp", "none")
_LOOKUP_METHODS = ("ngram", "[ngram]", "ngram_gpu", "suffix")
# These only tune vLLM's own machinery.
_IDLE_KEYS = ("prompt_lookup_m", "suffix_decoding_", "draft_tensor_parallel_size", "disable_", "enforce_eager")


def read_draft(draft: str, speculative_config: object) -> tuple[str, int | None]:
    """Return one of DRAFT_WORDS or a model's name, and the most tokens in a draft, if that is given."""
    draft = draft.lower() if draft.lower() in DRAFT_WORDS else draft
    if speculative_config is None:
        return draft, None
    if draft != "auto":
        raise QinferError("--draft and --speculative-config say the same thing. Leave one out.")
    given = json_object("--speculative-config", speculative_config)
    given = {key: value for key, value in given.items() if value is not None and not key.startswith(_IDLE_KEYS)}
    if unknown := sorted(given.keys() - {"method", "model", "num_speculative_tokens"}):
        raise QinferError(f"qinfer has no setting {unknown[0]!r:.80} in --speculative-config. Leave it out.")
    longest = given.get("num_speculative_tokens")
    return _drafter(given), None if longest is None else whole_number("num_speculative_tokens", longest, 1)


def _drafter(given: Mapping[str, Any]) -> str:
    model = given.get("model")
    method = given.get("method", model if model in _LOOKUP_METHODS else "draft_model")
    if method == "draft_model":
        return name_or_folder('"model" in --speculative-config', model)
    if method not in _LOOKUP_METHODS and str(method).rpartition("_")[2] != "mtp":
        refuse('"method" in --speculative-config', method, "ngram, suffix, mtp or draft_model")
    if model not in (None, *_LOOKUP_METHODS):
        raise QinferError(f'The method {method} in --speculative-config takes no "model". Leave it out.')
    return "lookup" if method in _LOOKUP_METHODS else "mtp"
