"""Filling in the middle: the prompt for a completion with a `suffix`, chosen by the markers in the vocabulary."""

# ruff: noqa: RUF001  # DeepSeek's markers have full-width bars

from typing import NamedTuple

from ..text.tokenizer import Tokenizer
from .errors import ApiError
from .protocol import CompletionBody

# Each has the markers before the prefix, before the suffix and before the middle.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # Granite 3, StarCoder
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("[PREFIX]", "[SUFFIX]", ""),  # Mistral, which has the suffix first
)
# A chat model's own end token is that of a turn, and a middle ends with one of these.
_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|fim_pad|>", "<|file_sep|>", "<|file_separator|>")


class Infill(NamedTuple):
    markers: tuple[str, str, str]
    end_tokens: list[int]

    def prompt(self, prefix: str | list[int], suffix: str) -> str:
        if not isinstance(prefix, str):
            raise ApiError(400, "suffix needs a prompt that is text, and not token ids.", "suffix")
        before, after, middle = self.markers
        return before + prefix + after + suffix + middle if middle else after + suffix + before + prefix


def infill_format(tokenizer: Tokenizer | None, body: CompletionBody) -> Infill:
    if clash := next((name for name in ("echo", "truncate_prompt_tokens") if getattr(body, name)), None):
        raise ApiError(400, f"suffix and {clash} exclude each other. Leave one out.", "suffix")
    added = tokenizer.added_tokens if tokenizer else {}
    for markers in _MARKERS:
        if all(each in added for each in markers if each):
            return Infill(markers, [added[each] for each in (*markers, *_ENDS) if each in added])
    message = "This model has no tokens for filling in the middle. Leave out suffix, or use a model for code."
    raise ApiError(400, message, "suffix", "unsupported_parameter")
