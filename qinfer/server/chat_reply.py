"""Puts the events of a chat's answers in OpenAI's shape."""

from collections.abc import Iterable, Iterator, Sequence

from ..chat.events import Arguments, Call, Event, Reasoning, Text, message_of
from ..chat.parser import Parser
from ..engine.detokenizer import Completion
from ..text.tokenizer import Tokenizer
from .chat_protocol import ChatBody
from .choices import ChoicesReply
from .logprobs import chat_logprobs
from .replies import Json, Update


class ChatReply(ChoicesReply):
    def __init__(
        self,
        body: ChatBody,
        completions: Sequence[Completion],
        parsers: Sequence[Parser],
        model: str,
        tokenizer: Tokenizer,
    ) -> None:
        super().__init__(body, completions, model, "chatcmpl", "chat.completion" + ".chunk" * body.stream)
        self._parsers, self._tokenizer, self._has_logprobs = parsers, tokenizer, body.logprobs
        self._has_reasoning = body.include_reasoning and not body.reasoning.exclude

    def whole(self) -> Json:
        return super().whole() | self._prompt_ids()

    def opening_events(self) -> Iterator[Json]:
        for place in range(len(self.completions)):
            delta = {"role": "assistant", "content": ""}
            chunk = self._chunk_of({"index": place, "delta": delta, "logprobs": None, "finish_reason": None})
            yield chunk if place else chunk | self._prompt_ids()

    def _content(self, completion: Completion, update: Update, tokens: slice) -> Json:
        parser = self._parsers[update.place]
        events = parser.feed(update.text, completion.output.finish_reason if update.is_last else None)
        events = [event for event in events if self._has_reasoning or not isinstance(event, Reasoning)]
        logprobs = chat_logprobs(completion.scores[tokens], self._tokenizer) if self._has_logprobs else None
        content = {"delta": _delta(events)} if self.is_streamed else {"message": message_of(events) | {"refusal": None}}
        return content | {"logprobs": logprobs, "finish_reason": parser.ending}

    def _prompt_ids(self) -> Json:
        return {"prompt_token_ids": self.completions[0].prompt} if self._returns_ids else {}


def _delta(events: Iterable[Event]) -> Json:
    delta: Json = {}
    calls: dict[int, Json] = {}
    for event in events:
        match event:
            case Reasoning(text) | Text(text):
                key = "content" if isinstance(event, Text) else "reasoning_content"
                delta[key] = delta.get(key, "") + text
            case Call(index, call_id, name):
                function = {"name": name, "arguments": ""}
                calls[index] = {"index": index, "id": call_id, "type": "function", "function": function}
            case Arguments(index, text):
                calls.setdefault(index, {"index": index, "function": {"arguments": ""}})["function"]["arguments"] += (
                    text
                )
    return delta | {"tool_calls": list(calls.values())} if calls else delta or {"content": ""}
