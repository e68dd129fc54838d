"""Text to token ids and back, with the model's own tokenizer and chat template. It never runs the model's code."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..loaders import VOCABULARY_FILES, QinferError, first_line
from .template_limits import limited_rendering
from .tokenizer_files import load_tokenizer

Message = Mapping[str, Any]

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
# For each type of a message's part that is text, the key that holds it.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MEDIA = ("image", "audio", "video", "file")

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)).difference(_PRINTABLE)))
}


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self.inner = load_tokenizer(folder)
        # Like special tokens, the added tokens that the template uses must not come from a message's text.
        # <think> is exempt, because templates look for it in messages.
        if getattr(self.inner, "chat_control_tokens", None) is None:
            added, template = self.inner.get_added_vocab(), str(self.inner.chat_template)
            self.inner.chat_control_tokens = [t for t in added if t.strip() and t in template and "think" not in t]
        self._pieces: dict[int, str] = {token: piece for piece, token in self.inner.get_vocab().items()}
        self.longest_piece = max(map(len, self._pieces.values()), default=1)
        added_tokens = self.inner.added_tokens_decoder.items()
        self.added_tokens: dict[str, int] = {added.content: token for token, added in added_tokens}
        self._special: dict[int, str] = {token: added.content for token, added in added_tokens if added.special}
        self._skipped: frozenset[int] | None = None  # None is all special tokens
        self._keeping: dict[str, Tokenizer] = {}
        self._bytes: dict[int, bytes] = {}
        self._has_text: dict[tuple[int, bool], bool] = {}
        # The first call clears any padding or truncation, which must not happen while another thread encodes.
        self._letter = self.encode("a", add_special_tokens=False)

    @classmethod
    def of(cls, folder: Path) -> "Tokenizer | None":
        return cls(folder) if any((folder / name).exists() for name in VOCABULARY_FILES) else None

    @property
    def opening_tokens(self) -> list[int]:
        """The beginning-of-sequence token, if `encode` puts one first."""
        return [token for token in self.encode("a")[:1] if token == self.inner.bos_token_id]

    @property
    def end_tokens(self) -> frozenset[int]:
        return frozenset({self.inner.eos_token_id} - {None})

    @property
    def has_chat_template(self) -> bool:
        return bool(self.inner.chat_template)

    def keeping(self, markers: str) -> "Tokenizer":
        """Return a tokenizer that never skips the special tokens that are spelt out in `markers`."""
        if markers not in self._keeping:
            skipped, other = frozenset(token for token, text in self._special.items() if text not in markers), self
            if len(skipped) < len(self._special):
                other = copy.copy(self)
                other._skipped, other._has_text, other._keeping = skipped, {}, {}
            self._keeping[markers] = other
        return self._keeping[markers]

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        _check_text(text)
        return list(self.inner.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool) -> str:
        # A model's vocabulary is often padded beyond its tokenizer's.
        known = [token for token in token_ids if token in self._pieces]
        if skip_special_tokens and self._skipped is not None:
            known, skip_special_tokens = [token for token in known if token not in self._skipped], False
        return str(
            self.inner.decode(known, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)
        )

    def has_text(self, token: int, skip_special_tokens: bool) -> bool:
        """False for a token that `decode` leaves out."""
        if (key := (token, skip_special_tokens)) not in self._has_text:
            before, after = (self.decode(ids, skip_special_tokens) for ids in (self._letter, [*self._letter, token]))
            self._has_text[key] = before != after
        return self._has_text[key]

    def bytes_of(self, token: int) -> bytes:
        """Return the bytes that a token adds in the middle of a text. They may be only part of a character."""
        if token not in self._bytes:
            before, after = (
                self.decode(ids, skip_special_tokens=False) for ids in (self._letter, [*self._letter, token])
            )
            text = after.removeprefix(before)
            self._bytes[token] = (_raw_bytes(self._pieces[token]) if "\ufffd" in text else None) or text.encode()
        return self._bytes[token]

    def render_chat(
        self, messages: Sequence[Message], while_slow: Callable[[], None] | None = None, /, **template_options: Any
    ) -> str:
        """Return the chat as text, with every special token that the model expects.

        A template that takes long calls `while_slow` now and then, which may wait, or raise an error to end it.
        """
        text = str(self._apply_template(messages, {**template_options, "tokenize": False}, while_slow))
        _check_text(text)
        return text

    def encode_chat(self, messages: Sequence[Message], /, **template_options: Any) -> list[int]:
        """Return the chat's token ids. A special token in a message is encoded as text, so it cannot fake a turn."""
        own = {
            "tokenize": True,
            "return_dict": False,
            "sanitize_control_tokens": True,
            "tokenizer_kwargs": {"verbose": False},
        }
        try:
            return list(self._apply_template(messages, template_options | own))
        except QinferError:
            self.render_chat(messages, **template_options)  # its error is clearer if the text is not valid
            raise

    def _apply_template(
        self, messages: Sequence[Message], options: Mapping[str, Any], while_slow: Callable[[], None] | None = None
    ) -> Any:
        """Apply the chat template, which transformers renders in Jinja's sandbox."""
        if not (self.has_chat_template or options.get("chat_template")):
            raise QinferError("This model has no chat template. Pass chat_template=, or use generate().")
        check_messages(messages)
        if options.get("continue_final_message") and options.get("add_generation_prompt"):
            raise QinferError("continue_final_message and add_generation_prompt exclude each other. Leave one out.")
        plain = list(map(_for_template, messages))
        try:
            with limited_rendering(len(plain), while_slow):
                return self.inner.apply_chat_template(plain, **options)
        # A template is a program, and may fail in any way.
        except Exception as error:
            raise QinferError(
                f"The chat template failed ({first_line(error)}). Check the messages, or give a plain prompt."
            ) from None


def check_messages(messages: Sequence[object]) -> None:
    def is_message(each: object) -> bool:
        return isinstance(each, Mapping) and "role" in each and ("content" in each or bool(each.get("tool_calls")))

    if not (messages and all(map(is_message, messages))):
        raise QinferError('A chat must be a list of messages such as {"role": "user", "content": "Hi"}.')


def _for_template(message: Message) -> Message:
    """Return a message with its content as text, and any reasoning under each name that templates read."""
    reasoning = next(filter(None, map(message.get, REASONING_FIELDS)), None)
    aliases = dict.fromkeys(REASONING_FIELDS, reasoning) if reasoning else {}
    return {**message, **aliases, "content": text_of(message.get("content"))}


def _check_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise QinferError(f"The prompt is not valid text at character {error.start}. Pass it as UTF-8.") from None


def _raw_bytes(piece: str) -> bytes | None:
    """Return a piece's bytes. SentencePiece writes a byte as <0xE6>, and byte-level BPE as a printable character."""
    if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
        return bytes.fromhex(byte[1])
    return bytes(map(_BYTE_OF.__getitem__, piece)) if _BYTE_OF.keys() >= set(piece) else None


def text_of(content: Any) -> str | None:
    """Return a message's content as text. OpenAI allows a list of parts, which most templates would print as a list."""
    if content is None or isinstance(content, str):
        return content
    texts = list(map(_text_of_part, content)) if isinstance(content, list) else [None]
    if not all(isinstance(text, str) for text in texts):
        # The content is not quoted, since a server logs this.
        parts = content if isinstance(content, list) else [content]
        kinds = " ".join(str(part.get("type") or list(part)) for part in parts if isinstance(part, Mapping))
        if medium := next((each for each in _MEDIA if each in kinds), None):
            raise QinferError(f"A message has a part with {medium} data, but qinfer takes only text. Leave it out.")
        raise QinferError(
            'A message\'s content must be text, or a list of parts such as {"type": "text", "text": "Hi"}.'
        )
    return "\n".join(map(str, texts))


def _text_of_part(part: object) -> object:
    if not isinstance(part, Mapping):
        return part
    return part.get(key) if (key := _TEXT_KEYS.get(str(part.get("type") or "text"))) else None
