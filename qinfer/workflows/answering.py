"""What the modes of `qinfer run` share: turning messages into completions, and streaming them."""

import logging
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from ..chat.conversation import Chats, Conversation
from ..chat.events import Event, Reasoning, Text, message_of
from ..chat.request import ChatRequest
from ..engine.detokenizer import Completion
from ..engine.engine import Engine
from ..loaders import QinferError
from ..sampling_params import SamplingParams
from ..text.tokenizer import Message, text_of
from ..utils.terminal import escape_controls, print_answer

_log = logging.getLogger("qinfer")

# Tokenizing needs about 400 bytes of memory per character, so a long text is first counted in pieces of this length.
_PIECE_CHARACTERS = 1 << 16
_MAX_TOKENS = 512


@dataclass(frozen=True, slots=True)
class Encoded:
    tokens: list[int]
    conversation: Conversation | None  # None if no chat template was applied

    def prepare(self, engine: Engine, params: SamplingParams) -> Completion:
        """Return the completion for `report`."""
        return (self.conversation.prepare_plain if self.conversation else engine.prepare)(self.tokens, params)[0]

    def report(self, completion: Completion) -> dict[str, Any]:
        """Return a finished answer as JSON. If it has reasoning, that and the rest are also given apart."""
        output, message = completion.output, self.conversation.message_of(completion) if self.conversation else {}
        report = {"text": output.text, "token_ids": output.token_ids, "finish_reason": output.finish_reason}
        return report | {"message": message} if "reasoning_content" in message else report


class Prompter:
    """Applies the flags of `qinfer run` to each prompt."""

    def __init__(self, engine: Engine, sampling: Mapping[str, Any], raw: bool, system: str | None) -> None:
        self.engine, self._sampling, self._system = engine, sampling, system
        self.params, self._chats = self.params_with({}), Chats(engine)
        self.raw = raw or not engine.tokenizer.has_chat_template
        if system is not None:
            self.encode([user_message("Hi")])  # a model that takes no system message is refused before it loads
        elif self.raw and not raw:
            _log.warning("The model has no chat template, so it continues the prompt as with --raw.")

    def params_with(self, overrides: Mapping[str, Any]) -> SamplingParams:
        sampling = {
            "max_tokens": self.engine.defaults.sampling.get("max_tokens", _MAX_TOKENS),
            **self._sampling,
            **overrides,
        }
        # Asking for any kind of sampling turns it on, also for a model whose default is greedy.
        asks_to_sample = sampling.keys() & {"temperature", "top_p", "top_k"} or sampling.get("min_p")
        if self.engine.defaults.greedy and not asks_to_sample:
            sampling["temperature"] = 0
        return self.engine.model_sampling(**sampling)

    def encode(self, messages: Sequence[Message], is_raw: bool = False) -> Encoded:
        """Encode a conversation. It gets --system, unless it has a system message of its own."""
        if self._system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._system}, *messages]
        self._refuse_far_too_long("".join(text_of(message.get("content")) or "" for message in messages))
        tokenizer = self.engine.tokenizer
        if self.raw or is_raw:
            if len(messages) > 1 or messages[0]["role"] != "user":
                asker = "--raw" if self.raw else "/v1/completions"
                cause = f"{asker} leaves it out" if tokenizer.has_chat_template else "the model has none"
                raise QinferError(
                    f"A system message or a conversation needs a chat template, and {cause}. Give a plain prompt."
                )
            return Encoded(tokenizer.encode(text_of(messages[0].get("content")) or ""), None)
        if messages[0]["role"] == "system" and messages[0].get("content"):
            self._check_system_message(messages)
        conversation = self._chats.start(ChatRequest(messages=messages))
        return Encoded(conversation.prompt.tokens(), conversation)

    def most_tokens(self, prompt: Sequence[int], params: SamplingParams) -> int:
        """Return the length that a prompt and its answer may reach together."""
        return min(len(prompt) + (params.max_tokens or self.engine.context), self.engine.context)

    def _check_system_message(self, messages: Sequence[Message]) -> None:
        other = [{**messages[0], "content": f"Not {text_of(messages[0]['content'])}"}, *messages[1:]]
        if self.engine.tokenizer.render_chat(messages) == self.engine.tokenizer.render_chat(other):
            raise QinferError("The model's chat template ignores a system message. Put its text in the prompt.")

    def _refuse_far_too_long(self, text: str) -> None:
        if len(text) <= _PIECE_CHARACTERS:
            return
        tokens, context = 0, self.engine.context
        for start in range(0, len(text), _PIECE_CHARACTERS):
            tokens += len(self.engine.tokenizer.encode(text[start : start + _PIECE_CHARACTERS]))
            # The margin covers the cuts between the pieces, and text that a template leaves out.
            if tokens > 2 * context:
                raise QinferError(
                    f"The prompt has {len(text):,} characters, far more than the context of {context} tokens holds. "
                    "Shorten it."
                )


def user_message(text: str) -> Message:
    return {"role": "user", "content": text}


class PrintedAnswer:
    """An answer that goes to stdout as it comes. Its reasoning goes to stderr, dimmed in a terminal."""

    def __init__(self, engine: Engine, prompt: Encoded, params: SamplingParams) -> None:
        conversation = prompt.conversation
        [self.completion] = (conversation.prepare if conversation else engine.prepare)(prompt.tokens, params)
        self._parser, self._events, self._shown = conversation and conversation.parser(), list[Event](), 0

    @property
    def message(self) -> Message:
        """What has been printed, for the history."""
        return message_of(self._events)

    def print_more(self) -> None:
        output = self.completion.output
        text, self._shown = output.text[self._shown :], len(output.text)
        events: Sequence[Event] = self._parser.feed(text, output.finish_reason) if self._parser else [Text(text)]
        for event in events:
            follows_reasoning = bool(self._events) and isinstance(self._events[-1], Reasoning)
            self._events.append(event)
            if isinstance(event, Reasoning):
                _print_reasoning(event.text)
            elif isinstance(event, Text):
                if follows_reasoning:
                    _print_reasoning("\n\n")
                print_answer(event.text)


def _print_reasoning(text: str) -> None:
    # Each piece ends the dimming again, so that Ctrl-C cannot leave it on.
    print(
        f"\x1b[2m{escape_controls(text)}\x1b[0m" if sys.stderr.isatty() else text, end="", file=sys.stderr, flush=True
    )


def stream_in_order(engine: Engine, answers: Sequence[PrintedAnswer]) -> None:
    """Generate the answers as one batch and print them in order, streaming the first unfinished one."""
    current = 0
    with closing(engine.generate([answer.completion for answer in answers])) as updates:
        for _ in updates:
            while current < len(answers):
                answers[current].print_more()
                if not answers[current].completion.output.finish_reason:
                    break
                current += 1
                print("\n" if current < len(answers) else "", flush=True)
