"""Turns a request's body into checked token ids and settings. Tokenizing is slow, so this runs on a thread."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..chat.conversation import Chats, Conversation
from ..chat.parser import Parser
from ..chat.prompt import THINKING_VARIABLES
from ..chat.request import ChatError, ChatRequest
from ..config.structured_outputs import as_structured_outputs
from ..engine.detokenizer import Completion
from ..engine.engine import Engine, check_token_ids
from ..loaders import QinferError
from ..sampling_params import SamplingParams
from ..text.tokenizer import Message, text_of
from .admission import MOST_BYTES_EACH, PROMPT_TOKEN_BYTES, TOO_LARGE
from .aliases import BANNED
from .chat_protocol import ChatBody, TokenizeBody
from .chat_reply import ChatReply
from .choices import CompletionReply
from .errors import ApiError, PromptTooLongError
from .infill import infill_format
from .protocol import SAMPLING_FIELDS, CompletionBody, DetokenizeBody, Generating, Sampled
from .settings import ServerSettings
from .threads import Job

_DEFAULT_COMPLETION_TOKENS = 16
_LONGEST_TEXT, _CHARACTERS_PER_TOKEN = 1 << 20, 16
# Tokenizing takes hundreds of bytes for each token. This many are allowed where a text need not fit the context.
_MOST_TOKENS = 320_000
# A text is counted in parts of this length first. Each cut may add a few tokens that the whole text does not have.
_PART_CHARACTERS, _TOKENS_PER_CUT = 1 << 14, 16


class Intake:
    def __init__(self, engine: Engine, settings: ServerSettings) -> None:
        self._engine, self._settings, self._chats = engine, settings, Chats(engine)
        self.model_name, self.context = settings.model_names[0], engine.context

    def chat(self, body: ChatBody, job: Job) -> ChatReply:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        sampling = body.sampling(self._engine.defaults.sampling.get("max_tokens"))
        sampling["logprobs"] = body.top_logprobs if body.logprobs else None

        def edit(prompt: list[int], max_tokens: int | None) -> list[int]:
            return self._truncated(self._opened(prompt, body.add_special_tokens), body, max_tokens)

        is_edited = body.truncate_prompt_tokens or body.add_special_tokens
        with _calling_the_format(body.format_field):
            completions, parsers = self.start_chat(body.chat_request(), sampling, job, edit if is_edited else None)
        return ChatReply(body, completions, parsers, self.model_name, self._engine.tokenizer)

    def start_chat(
        self,
        request: ChatRequest,
        sampling: Mapping[str, Any],
        job: Job,
        edit: Callable[[list[int], int | None], list[int]] | None = None,
    ) -> tuple[list[Completion], list[Parser]]:
        """Check a chat of any API. Return the answers to generate, and a parser for the text of each.

        `sampling` has the arguments of SamplingParams. `edit` may change the prompt, given `max_tokens`.
        """
        params = self._params(sampling, prompts=1)
        with _blaming("messages"):
            conversation = self._conversation(request, job, must_fit=not edit)
            prompt = conversation.prompt.tokens()
            prompt = edit(prompt, params.max_tokens) if edit else prompt
            self._check_fit(prompt, params.max_tokens, "messages")
            completions = conversation.prepare(prompt, params)
            return completions, [conversation.parser() for _ in completions]

    def start_one_answer(self, request: ChatRequest, body: Sampled, job: Job) -> tuple[Completion, Parser]:
        """Do that for an API that has no `n`."""
        with _calling_the_format(body.format_field):
            sampling = body.sampling(self._engine.defaults.sampling.get("max_tokens"))
            [completion], [parser] = self.start_chat(request, sampling, job)
        return completion, parser

    def start_story(self, memory: str, story: str, context: int, body: Sampled, max_tokens: int) -> list[Completion]:
        """Continue a text as Kobold does. It keeps `memory`, and as much of the story's end as fits."""
        with _calling_the_format(body.format_field):
            params = self._params(body.sampling(max_tokens), prompts=1)
            context = min(context, self.context)
            with _blaming("prompt"):
                first = self._engine.tokenizer.opening_tokens + self.encode_text(memory, add_special_tokens=False)
                rest = self.encode_text(story, add_special_tokens=False)
                # A limit near the context must not cost the whole story. The answer then ends when the context is full.
                if (room := context - min(params.max_tokens or 0, context // 2) - len(first)) < 1:
                    message = f"memory has {len(first)} tokens, and leaves no room in a context of {context}."
                    raise ApiError(400, f"{message} Shorten it, or raise max_context_length.", "memory")
                return self._engine.prepare(first + rest[-room:], params)

    def encode_text(self, text: str, add_special_tokens: bool) -> list[int]:
        """Return the tokens of a text, which need not fit the context."""
        with _blaming("prompt"):
            return self._encode(text, add_special_tokens, must_fit=False)

    def encode_chat(self, request: ChatRequest, job: Job) -> list[int]:
        """Return the prompt of a chat of any API, which need not fit the context."""
        with _blaming("messages"):
            return self._conversation(request, job, must_fit=False).prompt.tokens()

    def completions(self, body: CompletionBody, job: Job) -> CompletionReply:
        with _calling_the_format(body.format_field):
            return self._completions(body)

    def _completions(self, body: CompletionBody) -> CompletionReply:
        models_default = self._engine.defaults.sampling.get("max_tokens", _DEFAULT_COMPLETION_TOKENS)
        given, sampling = body.prompts(), body.sampling(min(models_default, _DEFAULT_COMPLETION_TOKENS))
        if body.suffix:
            infill = infill_format(self._engine.tokenizer_if_any, body)
            given = [infill.prompt(each, body.suffix) for each in given]
            sampling["stop_token_ids"] = [*body.stop_token_ids, *infill.end_tokens]
        only_score = body.echo and sampling["max_tokens"] == 0
        sampling |= {"logprobs": body.logprobs, "prompt_logprobs": body.logprobs if body.echo else None}
        params = self._params(sampling | {"max_tokens": 1} if only_score else sampling, len(given))
        max_tokens = 0 if only_score else params.max_tokens
        prompts, echoed, total = [], [], 0
        with _blaming("prompt"):
            for each in given:
                whole = self._encode(each, body.add_special_tokens, must_fit=not body.truncate_prompt_tokens)
                prompts.append(self._truncated(whole, body, max_tokens))
                self._check_fit(prompts[-1], max_tokens, "prompt")
                echoed.append(each if isinstance(each, str) and len(prompts[-1]) == len(whole) else None)
                if (total := total + len(whole)) * PROMPT_TOKEN_BYTES > MOST_BYTES_EACH:
                    raise ApiError(400, TOO_LARGE, "prompt")
            completions = self._engine.prepare_all(prompts, params, only_score)
        name, tokenizer = self.model_name, self._engine.tokenizer_if_any
        return CompletionReply(body, completions, name, tokenizer, echoed if body.echo else ())

    def tokenize(self, body: TokenizeBody, job: Job) -> dict[str, Any]:
        if (body.prompt is None) != bool(body.messages):
            raise ApiError(400, "Give either prompt or messages.", "prompt")
        with _blaming("messages" if body.messages else "prompt"):
            if body.prompt is None:
                tokens = self._opened(self.encode_chat(body.chat_request(), job), body.add_special_tokens)
            else:
                tokens = self._encode(body.prompt, body.add_special_tokens is not False, must_fit=False)
        pieces = self._engine.tokenizer.inner.convert_ids_to_tokens(tokens) if body.return_token_strs else None
        return {"count": len(tokens), "max_model_len": self._engine.context, "tokens": tokens, "token_strs": pieces}

    def detokenize(self, body: DetokenizeBody, job: Job) -> dict[str, Any]:
        if len(body.tokens) > (most := max(self._engine.context, _MOST_TOKENS)):
            raise ApiError(400, f"There are {len(body.tokens)} tokens. Send at most {most} at a time.", "tokens")
        with _blaming("tokens"):
            check_token_ids(body.tokens, self._engine.spec)
            return {"prompt": self._engine.tokenizer.decode(body.tokens, skip_special_tokens=False)}

    def tokenizer_info(self) -> dict[str, Any]:
        with _blaming(None):
            inner = self._engine.tokenizer.inner
        tokens = {name: getattr(inner, name, None) for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
        info = {"tokenizer_class": type(inner).__name__, "vocab_size": len(inner), "model_max_length": self.context}
        return info | tokens | {"chat_template": self._settings.chat_template or inner.chat_template}

    def _params(self, sampling: Mapping[str, Any], prompts: int) -> SamplingParams:
        if outputs := sampling.get("structured_outputs"):
            with _blaming("structured_outputs"):  # its errors begin with one of its own keys
                as_structured_outputs(outputs)
        sampling = dict(sampling)
        if sampling.pop("ban_eos_token", False):
            tokenizer = self._engine.tokenizer_if_any
            ends = self._engine.defaults.end_tokens.union(tokenizer.end_tokens if tokenizer else ())
            sampling["logit_bias"] = sampling.get("logit_bias", {}) | dict.fromkeys(ends, BANNED)
        with _blaming(None):
            params = self._engine.model_sampling(**sampling)
        if most_tokens := self._engine.defaults.most_tokens:
            params.max_tokens = min(params.max_tokens or most_tokens, most_tokens)
            params.min_tokens = min(params.min_tokens, most_tokens)
        if (count := prompts * params.candidates) > (most := self._settings.most_sequences):
            raise ApiError(400, f"The request asks for {count} answers, and the queue holds {most}. Split it.", "n")
        return params

    def _truncated(self, prompt: list[int], body: Generating, max_tokens: int | None) -> list[int]:
        if not (kept := body.truncate_prompt_tokens):
            return prompt
        kept = kept if kept > 0 else self._engine.context - (1 if max_tokens is None else max_tokens)
        if kept < 1:
            raise ApiError(400, "max_tokens leaves no room for a truncated prompt. Lower it.", "max_tokens")
        return prompt[:kept] if body.truncation_side == "right" else prompt[-kept:]

    def _check_fit(self, prompt: list[int], max_tokens: int | None, source: str) -> None:
        if len(prompt) + int(max_tokens != 0) > self._engine.context:
            raise PromptTooLongError(len(prompt), self._engine.context, source)

    def _opened(self, prompt: list[int], add_special_tokens: bool | None) -> list[int]:
        return self._engine.tokenizer.opening_tokens + prompt if add_special_tokens else prompt

    def _encode(self, prompt: str | list[int], add_special_tokens: bool, must_fit: bool) -> list[int]:
        if not isinstance(prompt, str):
            return prompt
        self._check_size(prompt, "prompt", must_fit)
        return self._engine.tokenizer.encode(prompt, add_special_tokens)

    def _conversation(self, request: ChatRequest, job: Job, must_fit: bool) -> Conversation:
        tokenizer, template = self._engine.tokenizer_if_any, self._settings.chat_template
        if not (tokenizer and (template or tokenizer.has_chat_template)):
            lack = "chat template" if tokenizer else "tokenizer, and so no use for a chat template"
            raise QinferError(
                f"This model has no {lack}. Start the server with --chat-template FILE, or use /v1/completions."
            )
        # The template copies the text several times, so a hopeless amount is refused before it runs.
        contents = [text for message in request.messages for text in _texts_in(message)]
        if (characters := sum(map(len, contents))) > self._most_characters:
            self._check_size("\n".join(contents)[: self._most_characters + 1], "messages", must_fit, characters)
        defaults = dict(self._settings.template_variables)
        if request.thinking is not None or request.reasoning_effort:  # the request's own switch wins
            defaults = {name: value for name, value in defaults.items() if name not in THINKING_VARIABLES}
        request = dataclasses.replace(request, variables=defaults | dict(request.variables))
        request = dataclasses.replace(request, leaves_reasoning_in_text=self._settings.leaves_reasoning_in_text)
        conversation = self._chats.start(request, template)
        conversation.check_tools()
        self._check_size(conversation.prompt.text(job.while_slow), "messages", must_fit)
        return conversation

    @property
    def _most_characters(self) -> int:
        return max(_LONGEST_TEXT, _CHARACTERS_PER_TOKEN * self._engine.context)

    def _check_size(self, text: str, source: str, must_fit: bool, characters: int = 0) -> None:
        """Refuse a text that is far too long, without the time and memory that tokenizing all of it would take.

        If `text` is only the start, `characters` is the length of the whole.
        """
        context, characters = self._engine.context, characters or len(text)
        most = context if must_fit else max(context, _MOST_TOKENS)
        # A character has at most four bytes, and a byte at most one token.
        if characters <= max(_PART_CHARACTERS, most // 4):
            return
        count = stop = 0
        while stop < len(text) and count <= most:
            part = text[stop : stop + _PART_CHARACTERS].encode(errors="replace").decode()
            count += max(len(self._engine.tokenizer.encode(part, add_special_tokens=False)) - _TOKENS_PER_CUT, 0)
            stop += len(part)
            if characters > self._most_characters and count * characters // stop > most:
                break
        estimate = count * characters // stop
        if must_fit and estimate > most:
            raise PromptTooLongError(estimate, context, source, is_estimate=True)
        if estimate > most or characters > self._most_characters:
            limits = f"{self._most_characters} characters and {most} tokens"
            message = f"The prompt is too long to tokenize. Send at most {limits}."
            raise ApiError(400, message, source, "context_length_exceeded")


def _texts_in(message: Message) -> Iterator[str]:
    yield text_of(message.get("content")) or ""
    for call in message.get("tool_calls") or ():
        if isinstance(arguments := call["function"].get("arguments"), str):
            yield arguments


@contextmanager
def _calling_the_format(name: str) -> Iterator[None]:
    """Make errors about the answer's format name the field that the request used for it."""
    try:
        yield
    except ApiError as error:
        if error.param != "structured_outputs":
            raise
        raise ApiError(400, str(error).replace("structured_outputs", name), name) from None


@contextmanager
def _blaming(param: str | None) -> Iterator[None]:
    """Turn a QinferError into an API error that names a parameter. Sampling errors begin with the parameter's name."""
    try:
        yield
    except ChatError as error:
        raise ApiError(400, str(error), error.field) from None
    except QinferError as error:
        named = str(error).partition(" ")[0].removesuffix("'s")
        raise ApiError(400, str(error), named if named in SAMPLING_FIELDS else param) from None
