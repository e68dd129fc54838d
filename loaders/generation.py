"""Reads generation_config.json: a model's end tokens, its default sampling parameters and its rules for tokens."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .config import read_text_config
from .errors import QinferError
from .files import user_path
from .gguf.file import gguf_at
from .gguf.vocabulary import generation_settings
from .settings import Settings

_FILE = "generation_config.json"

_SAMPLERS = ("temperature", "top_p", "top_k", "min_p", "typical_p")
# From a key of the file to the field of SamplingParams whose default it sets.
_FIELDS = {
    **{key: key for key in (*_SAMPLERS, "repetition_penalty", "presence_penalty", "frequency_penalty")},
    "skip_special_tokens": "skip_special_tokens",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
}
_OBEYED = {*_FIELDS, "do_sample", "eos_token_id", "stop_strings", "min_length"} | {
    "suppress_tokens",
    "begin_suppress_tokens",
    "bad_words_ids",
    "sequence_bias",
}
_HARMLESS = {"bos_token_id", "pad_token_id", "use_cache", "transformers_version", "_from_model_config"}
# The keys that change transformers' answer and that qinfer lacks, each with the value that switches it off. Its other
# keys concern speed, the form of the result, or a kind of search that one of these turns on.
_LACKING: dict[str, object] = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty", "max_time")),
    **dict.fromkeys(("constraints", "force_words_ids", "dola_layers", "watermarking_config")),
}
_LACKING_SAMPLERS: dict[str, object] = {"epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
# Older versions of transformers wrote this default into the files that they saved.
_UNSET_MAX_LENGTH = 20


@dataclass(frozen=True, slots=True)
class GenerationDefaults:
    end_tokens: frozenset[int]
    spare_end_tokens: frozenset[int]  # config.json's, for a model that names none anywhere else
    stop_strings: list[str]
    do_sample: bool | None  # None if nothing says
    sampling: dict[str, Any]  # not validated; the keys are SamplingParams' field names
    most_tokens: int | None  # a limit that the user set on every answer of a server
    min_length: int  # with the prompt
    max_length: int | None
    biases: dict[tuple[int, ...], float]  # of a sequence's last token, after its others; -inf bans it
    banned_first: frozenset[int]  # as the first token of an answer
    lacking: list[str]  # keys that would change the answer, and that qinfer cannot obey

    @property
    def greedy(self) -> bool:
        """True if transformers would decode greedily."""
        return not self.do_sample


def read_generation_defaults(
    folder: Path, source: str = "auto", overrides: Mapping[str, Any] | None = None, config: Settings | None = None
) -> GenerationDefaults:
    """Read a model's settings. `source` and `overrides` are vLLM's `generation_config` and its override.

    `config` is the model's config.json, if the caller has it with the user's changes.
    """
    overrides, config = overrides or {}, config or read_text_config(folder, gguf=gguf_at(folder))
    if is_users := source not in ("auto", "vllm"):
        path = user_path(source) / _FILE
        if not path.is_file():
            raise QinferError(f"--generation-config {source} has no {_FILE}. Give a folder with one, auto or vllm.")
        settings = Settings.read(path)
        if "eos_token_id" not in settings:  # a file of sampling defaults must not make the answers run on
            settings = settings.overlaid({"eos_token_id": _own_settings(folder, config).get("eos_token_id")})
    else:
        settings = _own_settings(folder, config)
    if source == "vllm":
        settings = Settings(settings.path, {"eos_token_id": settings.get("eos_token_id"), "do_sample": True})
    if overrides:
        settings = _overridden(settings, overrides)

    end_tokens = frozenset(settings.integers("eos_token_id"))
    do_sample = settings.flag("do_sample") if "do_sample" in settings else None
    lacking = _LACKING | (_LACKING_SAMPLERS if do_sample else {})
    is_limited = (is_users or "max_new_tokens" in overrides) and "max_new_tokens" in settings
    has_max_length = "max_new_tokens" not in settings and settings.get("max_length") not in (None, _UNSET_MAX_LENGTH)
    return GenerationDefaults(
        end_tokens=end_tokens,
        spare_end_tokens=frozenset(config.integers("eos_token_id")),
        stop_strings=_stop_strings(settings),
        do_sample=do_sample,
        sampling={name: settings.get(key) for key, name in _FIELDS.items() if key in settings},
        most_tokens=settings.count("max_new_tokens") if is_limited else None,
        min_length=0 if "min_new_tokens" in settings else settings.count("min_length", 0, least=0),
        max_length=length if has_max_length and type(length := settings.get("max_length")) is int else None,
        biases=_biases(settings, end_tokens),
        banned_first=frozenset(settings.integers("begin_suppress_tokens")),
        lacking=[key for key, off in lacking.items() if settings.get(key) not in (None, [], off)],
    )


def warn_of_misplaced_overrides(folder: Path, config_overrides: Mapping[str, Any]) -> None:
    """Warn of overrides of config.json that the model's generation_config.json takes the place of."""
    if (folder.is_file() or (folder / _FILE).exists()) and (keys := sorted(_OBEYED & config_overrides.keys())):
        logging.getLogger("qinfer").warning(
            f"--hf-overrides has no effect on {', '.join(keys)}, since the model has a {_FILE}. "
            "Use --override-generation-config."
        )


def _own_settings(folder: Path, config: Settings) -> Settings:
    """As in transformers, config.json counts only where there is no generation_config.json."""
    if gguf := gguf_at(folder):
        return generation_settings(gguf)
    return Settings.read(folder / _FILE) if (folder / _FILE).exists() else config


def _overridden(settings: Settings, overrides: Mapping[str, Any]) -> Settings:
    """Apply the user's overrides. A null removes a key."""
    off_values = _LACKING | _LACKING_SAMPLERS
    for key, value in overrides.items():
        if key not in _OBEYED | _HARMLESS and value not in (None, off_values.get(key)):
            raise QinferError(
                f"--override-generation-config cannot set {key:.80}. It can set {', '.join(sorted(_OBEYED))}."
            )
    # Whoever sets a sampler wants it used, also with a model whose default is greedy.
    implied = {"do_sample": True} if any(overrides.get(key) is not None for key in _SAMPLERS) else {}
    return Settings(
        Path(f"{settings.path} with --override-generation-config"), {**settings.values, **implied, **overrides}
    )


def _stop_strings(settings: Settings) -> list[str]:
    given = settings.get("stop_strings", [])
    listed = given if isinstance(given, list) else [given]
    if not all(isinstance(each, str) for each in listed):
        settings.refuse("stop_strings", "a string or a list of them")
    return list(filter(None, listed))


def _biases(settings: Settings, end_tokens: frozenset[int]) -> dict[tuple[int, ...], float]:
    def are_ids(value: object) -> bool:
        return isinstance(value, list) and bool(value) and all(type(each) is int for each in value)

    def is_bias(value: object) -> bool:
        match value:
            case [ids, int() | float() as bias]:
                return are_ids(ids) and (abs(bias) < 1e38 or abs(bias) == math.inf)
        return False

    biased, banned = settings.get("sequence_bias", []), settings.get("bad_words_ids", [])
    if not isinstance(biased, list) or not all(map(is_bias, biased)):
        settings.refuse("sequence_bias", "a list of pairs, each of a list of token ids and a number")
    if not isinstance(banned, list) or not all(map(are_ids, banned)):
        settings.refuse("bad_words_ids", "a list of lists of token ids")
    # transformers does not let bad_words_ids ban an end token.
    banned = [ids for ids in banned if len(ids) > 1 or ids[0] not in end_tokens]
    banned += [[token] for token in settings.integers("suppress_tokens")]
    # A bias of +inf is made finite, so that adding a ban to it gives no NaN.
    return {tuple(ids): min(float(bias), 1e38) for ids, bias in biased} | dict.fromkeys(map(tuple, banned), -math.inf)
