"""An engine whose model says what a test tells it to. Its tokenizer, settings and grammars are the real ones."""

import asyncio
import json
from types import SimpleNamespace

from qinfer.chat.conversation import Chats
from qinfer.chat.request import ChatRequest
from qinfer.config.options import parse_options
from qinfer.engine.engine import Engine
from qinfer.engine.model_settings import ModelSettings
from qinfer.executor.client import Acceptance
from qinfer.loaders import read_spec
from qinfer.text.tokenizer import Tokenizer
from qinfer.worker.grammar import Constraint
from qinfer.worker.messages import Occupancy, Token
from tests.models import byte_level_tokenizer
from tests.qinfer.chat.families import ADDED, FAMILIES, SPECIAL, TOOLS

HI = [{"role": "user", "content": "Hi"}]


class ForbiddenError(AssertionError):
    pass


class ScriptedEngine(Engine):
    def __init__(self, model, folder):
        inner = byte_level_tokenizer()
        inner.add_special_tokens({"additional_special_tokens": SPECIAL})
        inner.add_tokens(ADDED)
        inner.save_pretrained(folder)
        self.tokenizer_if_any, self.spec, self.context = Tokenizer(folder), read_spec(model), 4096
        assert len(inner) <= self.spec.vocab_size
        self._settings = ModelSettings(model, self.spec, parse_options("model"))
        self.defaults = self._settings.defaults
        self.client = SimpleNamespace(close=lambda: None, ending=None, occupancy=Occupancy(), acceptance=Acceptance())
        self.script, self.chats = "", Chats(self)
        self.pause_s = 0  # after each token of a server's answer

    def constraint(self, completion):
        params = completion.params
        return params.grammar and Constraint(params.grammar, self._settings.grammars.vocabulary, params.end_tokens)

    def generate(self, completions):
        script = [*self.tokenizer.encode(self.script, add_special_tokens=False), *self.tokenizer.end_tokens]
        for place, completion in enumerate(completions):
            self.prompt, constraint = self.tokenizer.decode(completion.prompt, False), self.constraint(completion)
            self.params = completion.params
            for count, token in enumerate(script, 1):
                if constraint and not constraint.allowed()[token // 8] >> token % 8 & 1:
                    raise ForbiddenError(self.tokenizer.decode(script[:count], False))
                is_full = len(completion.prompt) + count == completion.max_length
                yield (
                    place,
                    completion.add(Token(token, "stop" if count == len(script) else "length" * is_full or None)),
                )
                if completion.output.finished():
                    break
                if constraint:
                    constraint.count(token)

    async def generate_async(self, completions):
        for update in self.generate(completions):
            yield update
            await asyncio.sleep(self.pause_s)

    def start_chat(self, family, messages=HI, tools=TOOLS, sampling=None, **fields):
        template = FAMILIES[family].template if family in FAMILIES else family
        conversation = self.chats.start(ChatRequest(messages=messages, tools=tools, **fields), template)
        params = self.model_sampling(**{"max_tokens": None} | (sampling or {}))
        return conversation, conversation.prepare(conversation.prompt.tokens(), params)[0]

    def answer(self, family, script, **fields):
        """Return the events of the answer, and how it ended."""
        (conversation, completion), self.script = self.start_chat(family, **fields), script
        parser, output = conversation.parser(), completion.output
        events = [each for _, text in self.generate([completion]) for each in parser.feed(text, output.finish_reason)]
        return events, parser.ending


def parts(message):
    """Return a message's reasoning, its text, and each call's name and arguments."""
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    return (
        message.get("reasoning_content"),
        message["content"],
        [(f["name"], json.loads(f["arguments"])) for f in calls],
    )
