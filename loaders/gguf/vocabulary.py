"""A GGUF file's tokens, and the generation settings that go with them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from ..errors import QinferError
from ..settings import Settings
from ..stored import FETCH_AGAIN
from .file import GgufFile

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = range(1, 6)
SPACE = "▁"
# A file has room for only a few end tokens, and often names just one. These end a turn in any model that has them.
_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|end|>"}
_ENDS |= {"<end_of_turn>", "<turn|>", "<eos>", "<|tool_response>", "<|return|>", "<|call|>"}
_OF_TURNS = _ENDS | {"<|im_start|>", "<start_of_turn>"}
# From a key of generation_config.json to its name after "general.sampling.".
_SAMPLERS = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


@dataclass(frozen=True, slots=True)
class Vocabulary:
    file: GgufFile
    tokens: list[str]
    types: list[int]
    added: frozenset[int]  # the tokens that are found in a text before it is split

    @classmethod
    def read(cls, file: GgufFile) -> Self:
        tokens = _items(file, "tokens", str)
        has_types = "tokenizer.ggml.token_type" in file.settings
        types = _items(file, "token_type", int, len(tokens)) if has_types else [NORMAL] * len(tokens)
        # The converter pads the tokens to the embedding's height.
        while types and types[-1] == UNUSED:
            del tokens[-1], types[-1]
        # Some files have the tokens around a turn as ordinary ones, which no text would then produce.
        types = [CONTROL if kind == NORMAL and x in _OF_TURNS else kind for x, kind in zip(tokens, types, strict=True)]
        if file.settings.get("tokenizer.ggml.model") == "llama":
            # These are looked for before spaces are marked. Early converters left the marks in them.
            tokens = [x.replace(SPACE, " ") if types[id_] == USER_DEFINED else x for id_, x in enumerate(tokens)]
        added = (id_ for id_, kind in enumerate(types) if kind in (UNKNOWN, CONTROL, USER_DEFINED) and tokens[id_])
        return cls(file, tokens, types, frozenset(added))

    def special_id(self, role: str) -> int | None:
        usual = {"bos": 1, "eos": 2} if self.file.settings.get("tokenizer.ggml.model") == "llama" else {}
        id_ = self.file.settings.get(f"tokenizer.ggml.{role}_token_id", usual.get(role))
        return id_ if type(id_) is int and 0 <= id_ < len(self.tokens) else None

    def scores(self) -> list[float]:
        return _items(self.file, "scores", int | float, len(self.tokens))

    def merges(self) -> Sequence[Sequence[str]]:
        # The first of the two tokens may itself be a space.
        cuts = ((merge, merge.find(" ", 1)) for merge in _items(self.file, "merges", str))
        merges, known = [(merge[:cut], merge[cut + 1 :]) for merge, cut in cuts], set(self.tokens)
        for left, right in merges:
            if not (left in known and right in known and left + right in known):
                merge = f"{left} {right}"
                raise QinferError(f"{self.file.path} has the merge {merge!r:.40}, but not its tokens. {FETCH_AGAIN}")
        return merges

    def end_tokens(self) -> list[int]:
        known = {self.tokens[id_]: id_ for id_ in self.added if self.tokens[id_] in _ENDS}
        if "<|return|>" in known:  # in gpt-oss, the other ends only one message of a turn
            known.pop("<|end|>", None)
        named = [self.special_id(role) for role in ("eos", "eot", "eom")]
        named += (id_ for id_ in self.file.settings.integers("tokenizer.ggml.eos_token_ids") if id_ in self.added)
        return list(dict.fromkeys(id_ for id_ in (*named, *sorted(known.values())) if id_ is not None))


def generation_settings(file: GgufFile) -> Settings:
    """Return what the model's generation_config.json would hold."""
    settings = file.settings
    values = {key: settings.get(f"general.sampling.{name}") for key, name in _SAMPLERS.items()}
    if any(value is not None for value in values.values()):
        values["do_sample"] = True
    values["repetition_penalty"] = settings.get("general.sampling.penalty_repeat")
    if "tokenizer.ggml.suppress_tokens" in settings:
        values["suppress_tokens"] = _items(file, "suppress_tokens", int)
    if "tokenizer.ggml.tokens" in settings:
        values["eos_token_id"] = Vocabulary.read(file).end_tokens()
    return Settings(file.path, {key: value for key, value in values.items() if value is not None})


def _items(file: GgufFile, name: str, item_type: Any, length: int | None = None) -> list[Any]:
    array = file.arrays.get(key := f"tokenizer.ggml.{name}")
    items = array.items() if array else []
    if not array or len(items) < (length or 0) or not all(isinstance(each, item_type) for each in items[:1]):
        kind = "strings" if item_type is str else "numbers"
        file.settings.refuse(key, f"a list of {kind}{', one for each token' if length else ''}")
    return items[:length]
