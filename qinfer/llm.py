"""The Python interface. Its names and arguments are vLLM's wherever vLLM has one."""

import inspect
import itertools
import logging
import numbers
import os
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, NotRequired, Self, TypedDict

import torch

from .chat.conversation import Chats, Conversation
from .chat.request import ChatRequest, read_tool_choice
from .config.declarations import ALL_OPTIONS
from .config.options import parse_options
from .config.validation import refuse, whole_number
from .config.vllm_flags import LACKING_IN_CALLS, LACKING_IN_LLM, is_off, without_idle
from .engine.detokenizer import Completion, best_of
from .engine.engine import Engine
from .loaders import QinferError, first_line
from .outputs import Logprob, RequestOutput
from .sampling_params import SamplingParams
from .text.tokenizer import Message
from .utils.progress import progress_bar
from .worker.messages import Score
from .workflows.load import prepare_model

_log = logging.getLogger("qinfer")


class TextPrompt(TypedDict):
    prompt: str


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # only copied to the output


Prompt = str | Sequence[int] | Mapping[str, Any]
ParamsForEach = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model, loaded into one worker process for each rank.

    Several threads may call it at once, and their requests are batched together.
    The workers end with `close`, at the end of a `with` block, or when this object or its process does.
    `trust_remote_code` is accepted for vLLM scripts, but a checkpoint's code is never run.
    """

    def __init__(self, model: str | os.PathLike[str], *, trust_remote_code: bool = False, **keywords: Any) -> None:
        keywords = without_idle(keywords, LACKING_IN_LLM)
        if unknown := sorted(keywords.keys() - ALL_OPTIONS.keys()):
            raise QinferError(f"LLM has no option {', '.join(unknown)}. See help(qinfer.LLM) for those that it has.")
        if keywords.get("gpu_memory_utilization") is None:  # that is vLLM's default
            keywords.pop("gpu_memory_utilization", None)
        options = parse_options(model, **keywords)
        self._request_ids = itertools.count()
        with prepare_model(options) as load_plan:
            self._engine = Engine(load_plan)
            self._chats = Chats(self._engine)
            self._finalizer = weakref.finalize(self, self._engine.close)
            try:
                self._engine.start()
            except BaseException:
                self.close()
                raise
        if lacking := ", ".join(self._engine.defaults.lacking):
            _log.warning(f"qinfer lacks generation_config.json's {lacking}, so calls need their own SamplingParams.")

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: ParamsForEach = None,
        *,
        use_tqdm: bool = True,
        **vllm_options: object,
    ) -> list[RequestOutput]:
        """Continue one prompt, or many in one batch. A prompt is text or token ids; no chat template is applied."""
        _check_call_options(vllm_options)
        listed: Any = [prompts] if isinstance(prompts, str | Mapping) else _as_list("prompts", prompts)
        if listed and isinstance(listed[0], numbers.Integral):
            listed = [listed]
        return self._answer([self._encode(prompt) for prompt in listed], sampling_params, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: ParamsForEach = None,
        *,
        use_tqdm: bool = True,
        chat_template: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **vllm_options: object,
    ) -> list[RequestOutput]:
        """Answer one conversation, or many in one batch, through the model's chat template.

        By default the template opens a new answer, unless `continue_final_message` is set. Each answer's `message` has
        its reasoning and its tool calls apart, and can be appended to the conversation.
        """
        _check_call_options(vllm_options)
        listed = _as_list("messages", messages)
        chats = listed if listed and all(isinstance(each, list | tuple) for each in listed) else [listed]
        choice, allowed = read_tool_choice(tool_choice)
        opens_answer = not continue_final_message if add_generation_prompt is None else add_generation_prompt
        options: dict[str, Any] = {"tools": [_as_tool(each) for each in _as_list("tools", tools or ())]}
        options |= {"add_generation_prompt": opens_answer, "continue_final_message": continue_final_message}
        options |= {"tool_choice": choice, "allowed_tools": allowed, "variables": chat_template_kwargs or {}}
        options["parallel_tool_calls"] = not (allowed and "function" in tool_choice)  # naming one asks for one call
        conversations = [self._chats.start(ChatRequest(messages=each, **options), chat_template) for each in chats]
        prompts = [(each.prompt.text(), each.prompt.tokens()) for each in conversations]
        return self._answer(prompts, sampling_params, use_tqdm, conversations)

    def stream(self, prompt: Prompt, sampling_params: SamplingParams | None = None) -> Generator[str, None, None]:
        """Yield the text of `generate` as it comes, in whole characters. Dropping the iterator stops the work."""
        self.get_tokenizer()
        [params] = self._params_for_each(sampling_params, 1)
        if params.candidates != 1:
            refuse("n" if params.n > 1 else "best_of", params.candidates, "1 in a stream")
        return self._pieces(self._engine.prepare(self._encode(prompt)[1], params))

    def logits(self, prompt: Prompt) -> torch.Tensor:
        """Return float32 [tokens, vocabulary] on the CPU, computed through the same cache and kernels."""
        return self._engine.logits(self._encode(prompt)[1])

    def get_tokenizer(self) -> Any:
        """Return the model's transformers tokenizer."""
        return self._engine.tokenizer.inner

    def get_default_sampling_params(self) -> SamplingParams:
        """Return what `generate` uses if it is given none."""
        return self._engine.model_sampling()

    def close(self) -> None:
        """End the workers, which frees their memory. It is safe to call this again."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _encode(self, prompt: Any) -> tuple[str | None, list[int]]:
        text = None
        if isinstance(prompt, Mapping):
            others = (key for key in prompt if key not in ("prompt", "prompt_token_ids"))
            if lacking := [key for key in others if not is_off(prompt[key], ({}, []))]:
                raise QinferError(f"A prompt may have prompt or prompt_token_ids, but not {lacking[0]}. Leave it out.")
            text, ids = prompt.get("prompt"), prompt.get("prompt_token_ids")
            prompt = text if ids is None else ids
        if isinstance(prompt, str):
            return prompt, self._engine.tokenizer.encode(prompt)
        return text, [whole_number("A token id", token) for token in _as_list("A prompt that is not text", prompt)]

    def _params_for_each(self, params: ParamsForEach, count: int) -> list[SamplingParams]:
        params = self._engine.model_sampling() if params is None else params
        listed = list(params) if isinstance(params, Sequence) else [params] * count
        if len(listed) != count or not all(isinstance(each, SamplingParams) for each in listed):
            refuse("sampling_params", params, f"a SamplingParams, or a list of {count} of them")
        return listed

    def _answer(
        self,
        prompts: Sequence[tuple[str | None, list[int]]],
        params: ParamsForEach,
        show_progress: bool,
        conversations: Sequence[Conversation] = (),
    ) -> list[RequestOutput]:
        each_params = self._params_for_each(params, len(prompts))
        preparers = [each.prepare_plain for each in conversations] or [self._engine.prepare] * len(prompts)
        answers = [prepare(ids, own) for prepare, (_, ids), own in zip(preparers, prompts, each_params, strict=True)]
        completions = [completion for own in answers for completion in own]
        with (
            progress_bar("Generating", len(completions), show_progress) as advance,
            closing(self._engine.generate(completions)) as updates,
        ):
            for place, _ in updates:
                advance(completions[place].output.finish_reason is not None)
        for conversation, own in zip(conversations, answers, strict=False):
            for answer in own:
                answer.output.message = conversation.message_of(answer)
        return [
            self._output(text, best_of(own), asked)
            for (text, _), own, asked in zip(prompts, answers, each_params, strict=True)
        ]

    def _output(self, prompt: str | None, answers: Sequence[Completion], params: SamplingParams) -> RequestOutput:
        first = answers[0]
        output = RequestOutput(prompt=prompt, prompt_token_ids=list(first.prompt), outputs=[a.output for a in answers])
        output.request_id, output.num_cached_tokens = str(next(self._request_ids)), first.reused_tokens
        if params.prompt_logprobs is not None:
            output.prompt_logprobs = [None, *map(self._logprobs, first.prompt_scores)]
        for answer in answers if params.logprobs is not None else ():
            answer.output.logprobs = list(map(self._logprobs, answer.scores))
            answer.output.cumulative_logprob = sum(score.logprob for score in answer.scores)
        return output

    def _logprobs(self, score: Score) -> dict[int, Logprob]:
        """Return one position's logprobs: the actual token first, then the most likely ones."""
        tokenizer = self._engine.tokenizer_if_any
        ranked = {score.token: (score.logprob, score.rank)}
        ranked |= {token: (logprob, rank) for rank, (token, logprob) in enumerate(score.top, 1)}
        return {
            token: Logprob(
                logprob=logprob,
                rank=rank,
                decoded_token=tokenizer.bytes_of(token).decode(errors="replace") if tokenizer else None,
            )
            for token, (logprob, rank) in ranked.items()
        }

    def _pieces(self, completions: Sequence[Completion]) -> Generator[str, None, None]:
        with closing(self._engine.generate(completions)) as updates:
            yield from (piece for _, piece in updates if piece)


def _signature_with_options() -> inspect.Signature:
    """Return the signature of `LLM.__init__` with every declared option listed, for `help` and notebooks."""
    signature = inspect.signature(LLM.__init__)
    self, model, trust_remote_code, keywords = signature.parameters.values()
    options = [
        inspect.Parameter(each.name, inspect.Parameter.KEYWORD_ONLY, default=each.default, annotation=each.type)
        for each in ALL_OPTIONS.values()
    ]
    ignored = keywords.replace(name="vllm_options", annotation=object)
    return signature.replace(parameters=[self, model, *options, trust_remote_code, ignored])


LLM.__init__.__signature__ = _signature_with_options()  # type: ignore[attr-defined]


def _check_call_options(keywords: Mapping[str, object]) -> None:
    if unknown := without_idle(keywords, LACKING_IN_CALLS):
        raise TypeError(f"got an unexpected keyword argument {next(iter(unknown))!r}")


def _as_tool(tool: object) -> Mapping[str, Any]:
    if callable(tool):
        from transformers.utils import get_json_schema

        try:
            tool = get_json_schema(tool)
        # It raises exceptions of its own for a missing docstring or type hint.
        except Exception as error:
            raise QinferError(f"A function cannot be a tool ({first_line(error)}). Give its JSON schema.") from None
    if not (isinstance(tool, Mapping) and isinstance(tool.get("function", tool), Mapping)):
        refuse("A tool", tool, 'a function, or a dict such as {"type": "function", "function": {"name": "f"}}')
    return tool


def _as_list(name: str, value: Any) -> list[Any]:
    items = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(items, Iterable) or isinstance(items, str | bytes | Mapping):
        refuse(name, value, "a list")
    return list(items)
