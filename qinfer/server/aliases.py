"""Other servers' names for the samplers. A front end such as SillyTavern sends each setting under all of them."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from .errors import ApiError

BANNED = -100  # the lowest logit bias

_NAMES = {
    **dict.fromkeys(("max_new_tokens", "n_predict", "num_predict"), "max_tokens"),
    **dict.fromkeys(("rep_pen", "repeat_penalty"), "repetition_penalty"),
    **dict.fromkeys(("rep_pen_range", "repeat_last_n"), "repetition_penalty_range"),
    **dict.fromkeys(("stopping_strings", "stop_sequence"), "stop"),
    "typical": "typical_p",
    "top_n_sigma": "nsigma",
    "dry_penalty_last_n": "dry_range",
    "sampler_seed": "seed",
    "banned_tokens": "banned_strings",
    "grammar_string": "grammar",
    "bypass_eos": "ignore_eos",
    "use_default_badwordsids": "ban_eos_token",
}
# These are the opposite of a field.
_OPPOSITES = {"trim_stop": "include_stop_str_in_output", "render_special": "skip_special_tokens"}
# An alias that is switched off gives way to its field. Any other is off at 0 or false.
_OFF = {"rep_pen": 1, "repeat_penalty": 1, "typical": 1, "sampler_seed": -1, "trim_stop": True, "add_bos_token": True}
_UNSET = {"n_predict": -1, "num_predict": -1, "n_probs": 0}
# For these, any negative number is what 0 is here: off, or no limit.
_NEGATIVE_IS_ZERO = ("nsigma", "top_n_sigma", "dry_penalty_last_n", "repeat_last_n")
# To llama.cpp, a range of 0 switches its sampler off. To KoboldCpp and Aphrodite it is no limit, and SillyTavern, which
# names the server in `api_type`, sends it to them by default.
_OFF_AT_ZERO = {"dry_penalty_last_n": ("dry_multiplier", 0), "repeat_last_n": ("repeat_penalty", 1)}
# The numbers in Kobold's `sampler_order`. The other two are samplers that qinfer lacks.
_TOP_K, _TOP_P, _TYPICAL, _TEMPERATURE, _REPETITION = 0, 2, 4, 5, 6


def with_own_sampler_names(given: dict[str, Any]) -> dict[str, Any]:
    if given.get("api_type") in (None, "llamacpp"):
        given |= {field: off for name, (field, off) in _OFF_AT_ZERO.items() if given.get(name) == 0 and field in given}
    for name in _NEGATIVE_IS_ZERO:
        if isinstance(value := given.get(name), int | float) and value < 0:
            given[name] = 0
    for name in [name for name, unset in _UNSET.items() if given.get(name) == unset]:
        del given[name]
    if isinstance(breakers := given.get("dry_sequence_breakers"), str):
        given["dry_sequence_breakers"] = _listed(breakers)
    if bans := given.pop("custom_token_bans", None):
        biases = given.get("logit_bias") or {}
        given["logit_bias"] = biases | _biases_of(bans) if isinstance(biases, dict) else biases
    given = renamed(given, _NAMES | _OPPOSITES)
    if order := given.pop("sampler_order", None):
        given["temperature_last"] = _ends_with_temperature(order, given)
    return given


def renamed(given: dict[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Move each alias's value to its field. Two names of one setting must agree."""
    for alias, name in names.items():
        if (value := given.pop(alias, None)) in (None, "", []):
            continue
        meant = not value if alias in _OPPOSITES and isinstance(value, bool) else value
        if given.get(name) in (None, "", [], meant):
            given[name] = meant
        elif value != _OFF.get(alias, 0):
            raise ApiError(400, f"{alias} is another name for {name}, and the two disagree. Leave one out.", alias)
    return given


def _ends_with_temperature(order: object, given: Mapping[str, Any]) -> bool:
    """Read Kobold's order. Only the samplers that are on count, and top-p and typical sampling are one step in it."""
    is_on = {
        _REPETITION: given.get("repetition_penalty") not in (None, 1),
        _TOP_K: given.get("top_k") not in (None, 0, -1),
        _TOP_P: given.get("top_p") not in (None, 1) or bool(given.get("min_p")),
        _TYPICAL: given.get("typical_p") not in (None, 1),
    }
    if isinstance(order, list) and all(type(each) is int for each in order) and _TEMPERATURE in order:
        steps = [min(list(is_on).index(each), 2) for each in order if is_on.get(each)]
        cuts = [at for at, each in enumerate(order) if each in (_TOP_P, _TYPICAL) and is_on[each]]
        place = order.index(_TEMPERATURE)
        if steps == sorted(steps) and not (cuts and cuts[0] < place < cuts[-1]):
            return not cuts or place > cuts[-1]
    message = "In sampler_order, only the temperature can be moved. Use [6, 0, 1, 3, 4, 2, 5] or [6, 5, 0, 1, 3, 4, 2]."
    raise ApiError(400, message, "sampler_order", "unsupported_parameter")


def _listed(text: str) -> Any:
    """Read a list from a text box: JSON, with or without its brackets, or else words with commas between them."""
    with suppress(ValueError, RecursionError):
        return json.loads(text if text.lstrip().startswith("[") else f"[{text}]")
    return text.split(",")


def _biases_of(bans: object) -> dict[str, int]:
    tokens = _listed(bans) if isinstance(bans, str) else bans
    if not (isinstance(tokens, list) and all(type(each) is int for each in tokens)):
        raise ApiError(400, "custom_token_bans must be a list of token ids.", "custom_token_bans")
    return dict.fromkeys(map(str, tokens), BANNED)
