"""The format that an answer must have."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from .validation import refuse
from .vllm_flags import LACKING_IN_STRUCTURED_OUTPUTS, without_idle

_KINDS = ("json", "json_object", "regex", "choice", "grammar")


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """Set one of `json`, `json_object`, `regex`, `choice` and `grammar`. The names are vLLM's.

    `json` is a JSON schema: a dict, its text, or a pydantic model. `grammar` is in Lark or GBNF.
    """

    json: Mapping[str, Any] | str | type | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: None = field(default=None, repr=False)
    _reasoning: tuple[str, str, str, str] = field(default=("", "", "", ""), repr=False)

    def __post_init__(self) -> None:
        without_idle({"structural_tag": self.structural_tag}, LACKING_IN_STRUCTURED_OUTPUTS)
        for name in ("json_object", "disable_any_whitespace", "disable_additional_properties"):
            if not isinstance(getattr(self, name), bool | None):
                refuse(name, getattr(self, name), "true or false")
        self.json_object = self.json_object or None
        if len(kinds := [kind for kind in _KINDS if getattr(self, kind) is not None]) != 1:
            refuse("structured_outputs", kinds, f"exactly one of {', '.join(_KINDS)}")
        if not (isinstance(self.json, Mapping | str | None) or hasattr(self.json, "model_json_schema")):
            refuse("json", self.json, "a JSON schema, as a dict, a string or a pydantic model")
        for name in ("regex", "grammar", "whitespace_pattern"):
            if not isinstance(getattr(self, name), str | None):
                refuse(name, getattr(self, name), "a string")
        if self.choice is not None:
            is_list = isinstance(self.choice, Sequence) and not isinstance(self.choice, str)
            if not (is_list and self.choice and all(isinstance(each, str) for each in self.choice)):
                refuse("choice", self.choice, "a list of at least one string")
        if self.disable_any_whitespace and self.whitespace_pattern is not None:
            refuse("whitespace_pattern", self.whitespace_pattern, "left out with disable_any_whitespace")

    def _after_reasoning(self, end: str, start: str = "", after_end: str = "", header: str = "") -> Self:
        """Return a copy that leaves the model's reasoning free. This is for qinfer's own use.

        The format applies after the text `end`, such as "</think>", and up to two newlines. `end` may hold special
        tokens. With no `start`, the answer begins in the reasoning. With one, such as "<think>", the model chooses
        between writing that first and keeping to the format at once. It cannot end while it reasons.

        If there is a `header`, the model must write it before the format, and `after_end` between `end` and it.
        """
        return dataclasses.replace(self, _reasoning=(start, end, after_end, header))


def GuidedDecodingParams(**keywords: Any) -> StructuredOutputsParams:
    """vLLM's earlier name for `StructuredOutputsParams`."""
    return as_structured_outputs(keywords)


def as_structured_outputs(given: object) -> StructuredOutputsParams:
    """Return a checked copy of a `StructuredOutputsParams`, or of a dict with its fields."""
    if isinstance(given, StructuredOutputsParams):
        return dataclasses.replace(given)
    if not isinstance(given, Mapping):
        refuse("structured_outputs", given, "a StructuredOutputsParams or a dict")
    keywords = without_idle(given, LACKING_IN_STRUCTURED_OUTPUTS)
    names = [each.name for each in dataclasses.fields(StructuredOutputsParams) if each.repr]
    if unknown := [key for key in keywords if key not in names]:
        refuse("A key of structured_outputs", unknown[0], f"one of {', '.join(names)}")
    return StructuredOutputsParams(**keywords)
