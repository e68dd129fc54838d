"""Builds responses that have OpenAI's `choices`, whole or streamed. A whole response is built like a single chunk.

Long lists in them are iterators, which `json_text.pieces_of` writes. A reply keeps no part of the request's body.
"""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator, Sequence

from ..engine.detokenizer import Completion, best_of
from ..text.tokenizer import Tokenizer
from .errors import ApiError
from .logprobs import CompletionLogprobs
from .protocol import CompletionBody, Generating
from .replies import Json, Reply, Update

_LONGEST_REQUEST_ID = 256


class ChoicesReply(Reply):
    last_words = "data: [DONE]\n\n"

    def __init__(
        self, body: Generating, completions: Sequence[Completion], model: str, id_prefix: str, kind: str
    ) -> None:
        super().__init__(completions, body.stream)
        self._options, self._returns_ids, self._n = body.stream_options, body.return_token_ids, body.n
        is_usable = isinstance(body.request_id, str) and 0 < len(body.request_id) <= _LONGEST_REQUEST_ID
        self._head: Json = {
            "id": f"{id_prefix}-{body.request_id if is_usable else uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        self._tokens_sent = [0] * len(completions)

    def whole(self) -> Json:
        size, answers = self.completions[0].params.candidates, self.completions
        chosen = (each for first in range(0, len(answers), size) for each in best_of(answers[first : first + size]))
        choices = (self._choice(each, Update.of(place, each.output.text, each)) for place, each in enumerate(chosen))
        usage = self._usage(sum(len(each.output.token_ids) for each in answers))
        return self._head | {"choices": choices, "usage": usage}

    def events(self, update: Update) -> list[Json]:
        """A token whose text is not final yet waits for a later chunk."""
        if not (update.text or update.is_last or self._returns_ids):
            return []
        return [self._chunk_of(self._choice(self.completions[update.place], update))]

    def closing_events(self, error: ApiError | None) -> Iterator[Json]:
        if error:
            yield error.in_openais_shape()
        elif self._options.include_usage:
            yield self._head | {"choices": [], "usage": self._usage(sum(self._tokens_sent))}

    @abstractmethod
    def _content(self, completion: Completion, update: Update, tokens: slice) -> Json:
        """Return a choice's text, and the logprobs of these tokens."""

    def _choice(self, completion: Completion, update: Update) -> Json:
        output, tokens = completion.output, slice(self._tokens_sent[update.place], update.tokens)
        self._tokens_sent[update.place] = update.tokens
        choice = {
            "index": update.place,
            "finish_reason": output.finish_reason if update.is_last else None,
            "stop_reason": output.stop_reason if update.is_last else None,
            **self._content(completion, update, tokens),
        }
        return choice | {"token_ids": output.token_ids[tokens]} if self._returns_ids else choice

    def _chunk_of(self, choice: Json) -> Json:
        chunk = self._head | {"choices": [choice]}
        if self._options.include_usage:
            chunk["usage"] = self._usage(sum(self._tokens_sent)) if self._options.continuous_usage_stats else None
        return chunk

    def _usage(self, completion_tokens: int) -> Json:
        firsts = self.completions[:: self.completions[0].params.candidates]
        prompt_tokens = sum(len(each.prompt) for each in firsts)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(each.reused_tokens for each in firsts)},
        }


class CompletionReply(ChoicesReply):
    def __init__(
        self,
        body: CompletionBody,
        completions: Sequence[Completion],
        model: str,
        tokenizer: Tokenizer | None,
        echoed: Sequence[str | None],
    ) -> None:
        """`echoed` is empty, or has each prompt's text. None there stands for its tokens, decoded."""
        super().__init__(body, completions, model, "cmpl", "text_completion")
        self._tokenizer, self._echoed = tokenizer, echoed
        scored = () if body.logprobs is None else completions
        self._logprobs = [CompletionLogprobs(tokenizer, each.params.skip_special_tokens) for each in scored]

    def _content(self, completion: Completion, update: Update, tokens: slice) -> Json:
        logprobs, scores = self._logprobs[update.place] if self._logprobs else None, completion.scores[tokens]
        ids = {"prompt_token_ids": completion.prompt} if self._returns_ids and not tokens.start else {}
        if tokens.start or not self._echoed:
            return {"text": update.text, "logprobs": logprobs and logprobs.of_answer(scores), **ids}
        if (prompt := self._echoed[update.place // self._n]) is None:
            prompt = self._tokenizer.decode(completion.prompt, skip_special_tokens=False) if self._tokenizer else ""
        lists = logprobs and logprobs.with_prompt(prompt, completion.prompt, completion.prompt_scores, scores)
        return {"text": prompt + update.text, "logprobs": lists, **ids}
