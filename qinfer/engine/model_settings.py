"""Joins a request's SamplingParams with the model's generation_config.json and tokenizer."""

import dataclasses
import json
import logging
import math
import sys
from array import array
from pathlib import Path
from typing import Any

from ..config.options import Options
from ..config.structured_outputs import StructuredOutputsParams
from ..config.validation import whole_number
from ..loaders import ModelSpec, QinferError, read_generation_defaults
from ..sampling_params import SamplingParams, own_keywords
from ..text.tokenizer import Tokenizer
from ..worker.penalties import RuledParams, TokenRules
from .grammars import Grammars

_log = logging.getLogger("qinfer")

_SAMPLERS = {"temperature", "top_p", "top_k", "min_p", "typical_p"}


class ModelSettings:
    """A key of the file that SamplingParams has too is only a default. The other keys apply to every request."""

    def __init__(self, folder: Path, spec: ModelSpec, options: Options) -> None:
        source, overrides = options.generation_config, options.override_generation_config
        self.defaults = read_generation_defaults(folder, source, overrides, spec.config)
        self._vocab_size = spec.vocab_size
        self.grammars = Grammars(spec.vocab_size)

    def default_params(self, overrides: dict[str, Any]) -> SamplingParams:
        defaults = self.defaults
        if defaults.lacking:
            raise QinferError(
                f"The model's generation_config.json sets {', '.join(defaults.lacking)}, which qinfer lacks. "
                f"To do without, add --override-generation-config '{json.dumps(dict.fromkeys(defaults.lacking))}'."
            )
        inherited = {key: value for key, value in defaults.sampling.items() if key not in overrides}
        if defaults.do_sample is False and not overrides.keys() & _SAMPLERS:
            inherited["temperature"] = 0
        least = inherited.pop("min_tokens", 0)
        try:
            params, least = SamplingParams(**inherited), whole_number("min_new_tokens", least, 0)
        except QinferError as error:
            raise QinferError(f"In the model's generation_config.json or its override, {error}") from None
        params = dataclasses.replace(params, **overrides)
        if "min_tokens" not in overrides:
            params.min_tokens = min(least, params.max_tokens or least)
        return params

    def warn_of_max_length(self, context: int) -> None:
        """Many files keep the length that the model was trained at, and obeying that would cut long chats short."""
        if (length := self.defaults.max_length) and length < context:
            _log.warning(
                f"generation_config.json's max_length of {length} is not applied. Use --max-model-len for that."
            )

    def with_rules(self, params: SamplingParams, tokenizer: Tokenizer | None) -> RuledParams:
        """Return a checked copy of `params`, since the caller may have changed them, or may change them later."""
        defaults, given = self.defaults, own_keywords(vars(params))
        own = RuledParams(**{each.name: given[each.name] for each in dataclasses.fields(SamplingParams)})
        for name in ("logit_bias", "allowed_token_ids"):
            if outside := [token for token in getattr(own, name) or () if token >= self._vocab_size]:
                raise QinferError(f"{name} has token id {outside[0]}, but the vocabulary has {self._vocab_size}.")
        if own.stop and not own.detokenize:
            raise QinferError("stop needs the answer's text. Leave out detokenize=False, or use stop_token_ids.")
        if not (own.ignore_eos or own.structured_outputs):
            own.stop = [*(own.stop or ()), *defaults.stop_strings]
        if own.candidates > own.n and own.logprobs is None:
            own.logprobs = 0  # the answers are ranked by them

        listed = defaults.end_tokens | (tokenizer.end_tokens if tokenizer else frozenset())
        stops = frozenset(own.stop_token_ids or ())
        ends = stops | (listed or defaults.spare_end_tokens)
        own.end_tokens = stops if own.ignore_eos else ends
        own.rules = self._rules(_bad_sequences(own, tokenizer), ends)
        if isinstance(own.structured_outputs, StructuredOutputsParams):
            assert tokenizer is not None
            own.grammar, own.structured_outputs = self.grammars.compile(own.structured_outputs, tokenizer), None
            # Nothing can follow a complete answer, so `ignore_eos` only puts off the end for as long as it can.
            own.end_tokens = ends
            if own.ignore_eos:
                own.rules = dataclasses.replace(own.rules, ends=own.rules.ends - stops, min_length=sys.maxsize)
        if own.needs_vocabulary:
            assert tokenizer is not None
            self.grammars.read_vocabulary(tokenizer)

        banned = {token for token, bias in own.rules.biases.get((), {}).items() if bias == -math.inf}
        if own.allowed_token_ids and banned.union(ends if own.min_tokens else ()) >= set(own.allowed_token_ids):
            raise QinferError(
                "allowed_token_ids has only tokens that bad_words, min_tokens or the model bans. Add more."
            )
        if own.allowed_token_ids:  # the request's sequences can all use an array without a copy
            own.allowed_token_ids = array("q", sorted(set(own.allowed_token_ids)))
        return own

    def _rules(self, bad_sequences: list[tuple[int, ...]], ends: frozenset[int]) -> TokenRules:
        # Tokens beyond the vocabulary are never generated anyway, and have no logit to change.
        known, defaults = range(self._vocab_size), self.defaults
        biases: dict[tuple[int, ...], dict[int, float]] = {}
        for sequence, bias in (defaults.biases | dict.fromkeys(bad_sequences, -math.inf)).items():
            if sequence[-1] in known:
                biases.setdefault(sequence[:-1], {})[sequence[-1]] = bias
        first, ends = (frozenset(t for t in tokens if t in known) for tokens in (defaults.banned_first, ends))
        return TokenRules(biases, first, ends, defaults.min_length)


def needs_tokenizer(params: SamplingParams) -> bool:
    has_format = own_keywords(vars(params))["structured_outputs"] is not None
    has_breakers = params.dry_multiplier and params.dry_sequence_breakers
    return bool(params.stop or params.bad_words or params.banned_strings or has_breakers or has_format)


def _bad_sequences(params: SamplingParams, tokenizer: Tokenizer | None) -> list[tuple[int, ...]]:
    """Return the tokens of each bad word, as it is written at the start of a text and after a space."""
    if not (params.bad_words and tokenizer):
        return []
    spellings = {space + (word.lstrip() or word) for word in params.bad_words for space in ("", " ")}
    return list(filter(None, (tuple(tokenizer.encode(each, add_special_tokens=False)) for each in spellings)))
