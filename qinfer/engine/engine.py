"""One loaded model, as `LLM` and the commands use it: token ids in, text and logits out."""

import asyncio
import itertools
import logging
import random
from collections.abc import AsyncGenerator, Generator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..executor.client import EngineClient, Submission
from ..executor.torchrun import Rendezvous
from ..loaders import ModelSpec, QinferError
from ..planning.drafts import longest_draft, overlaps_steps, verified_rows
from ..planning.load_plan import LoadPlan
from ..sampling_params import SamplingParams
from ..text.tokenizer import Tokenizer
from ..utils.progress import progress_bar
from ..worker.link_faults import WITHOUT_P2P, LinkError, final_error, may_retry_without_p2p, retry_notice
from ..worker.messages import DeadEnd, Limits, Load, Loaded, Logits, Ready, Result, Sampling, Token
from ..worker.penalties import RuledParams
from .detokenizer import Completion
from .model_settings import ModelSettings, needs_tokenizer

_log = logging.getLogger("qinfer")

OVERFLOWED = "The model's logits overflowed. Use --dtype float32, or bfloat16 on a card newer than a T4."
_FOR_MORE_CONTEXT = "Ask for more with --max-model-len to learn what it would take."
_TOKENS_IN_A_ROW = 8


@dataclass(frozen=True, slots=True)
class RankMemory:
    """One rank's memory use, measured on the real tensors."""

    weight_bytes: int
    kv_bytes: int
    offloaded_bytes: int


class Engine:
    """A model on its workers, which begin to load at once. Prompts can be checked meanwhile; then call `start`."""

    def __init__(self, load_plan: LoadPlan, rendezvous: Rendezvous | None = None) -> None:
        self._budget, self._under_torchrun = load_plan.budget, rendezvous is not None
        self.spec, self.placement = load_plan.model.spec, load_plan.budget.placement
        self.context = load_plan.budget.context
        self._settings = ModelSettings(load_plan.model.folder, self.spec, self._budget.options)
        self.defaults = self._settings.defaults
        self._seeds = random.Random(load_plan.budget.options.seed)
        self.ranks: list[RankMemory] = []

        self.client = EngineClient(self.placement, rendezvous, hang_timeout=self._budget.options.hang_timeout)
        try:
            self.client.tell_each(Load.for_each(self.placement, load_plan.budget.plans))
            self.tokenizer_if_any = Tokenizer.of(load_plan.model.tokenizer_folder)
        except BaseException:
            self.close()
            raise

    def start(self, lengths: Sequence[int] | None = None) -> None:
        """Wait for the weights, and allocate the cache: for sequences of these lengths, or as much as is allowed."""
        self.placement.announce()
        budget = self._budget
        loaded = self._await_weights()
        if any(each.has_unpinned_experts for each in loaded):
            _log.warning("The system will not pin the experts in RAM, so long prompts will be slower.")
        size = budget.size_cache([each.free_bytes for each in loaded], lengths)
        self.context = size.context
        if self.context < self.spec.max_context and not budget.options.max_model_len:
            _log.warning(f"The context is {self.context} tokens, the longest that fits. {_FOR_MORE_CONTEXT}")
        self._settings.warn_of_max_length(self.context)
        sequences = min(len(lengths), budget.options.max_num_seqs) if lengths else budget.options.max_num_seqs
        # Steps that cannot happen need no warm-up.
        step_tokens = min(budget.step_tokens, sum(lengths)) if lengths else budget.step_tokens
        context = min(max(lengths), self.context) if lengths else self.context
        longest, overlaps = longest_draft(budget.options), overlaps_steps(self.placement, budget.plans)
        rows = verified_rows(sequences, step_tokens, longest)
        limits = Limits(size.pages, step_tokens, sequences, context, rows, overlaps, longest)
        self.client.tell_each([limits] * len(loaded))
        ready = self.client.replies(Ready)
        self.ranks = [
            RankMemory(a.weight_bytes, b.kv_bytes, a.offloaded_bytes) for a, b in zip(loaded, ready, strict=True)
        ]

    def close(self) -> None:
        self.client.close()
        self._settings.grammars.close()

    @property
    def tokenizer(self) -> Tokenizer:
        if self.tokenizer_if_any is None:
            raise QinferError(
                f"{self._budget.options.model} has no tokenizer, and text needs one. "
                "Copy its tokenizer.json there, name one with --tokenizer, or give token ids."
            )
        return self.tokenizer_if_any

    def model_sampling(self, **overrides: Any) -> SamplingParams:
        """Return the sampling defaults from the model's generation_config.json, with `overrides` applied."""
        return self._settings.default_params(overrides)

    def check_prompt(self, prompt: Sequence[int], answer_tokens: int = 1) -> None:
        if not prompt:
            raise QinferError("The prompt is empty. Give it at least one token.")
        if len(prompt) + answer_tokens > self.context:
            for_more = "Raise --max-model-len for more." if self._budget.options.max_model_len else _FOR_MORE_CONTEXT
            way_out = "Shorten it." + (f" {for_more}" if self.context < self.spec.max_context else "")
            holds = f"{self.context}" + (", the answer included" if answer_tokens else "")
            raise QinferError(f"The prompt has {len(prompt)} tokens, but the context holds {holds}. {way_out}")
        check_token_ids(prompt, self.spec)

    def prepare(self, prompt: Sequence[int], params: SamplingParams) -> list[Completion]:
        """Check a request, and return an empty completion for each answer to generate."""
        return self.prepare_all([prompt], params)

    def prepare_all(
        self, prompts: Sequence[Sequence[int]], params: SamplingParams, only_score: bool = False
    ) -> list[Completion]:
        """Do that for several prompts, which share one copy of the settings. With `only_score`, they get no tokens."""
        for prompt in prompts:
            self.check_prompt(prompt, answer_tokens=0 if only_score else 1)
        tokenizer = self.tokenizer if needs_tokenizer(params) else self.tokenizer_if_any
        params = self._settings.with_rules(params, tokenizer)
        tokenizer, room = (
            tokenizer if params.detokenize else None,
            0 if only_score else params.max_tokens or self.context,
        )
        return [
            Completion(index, prompt, params, tokenizer, min(len(prompt) + room, self.context))
            for prompt in map(list, prompts)
            for index in range(params.candidates)
        ]

    def generate(self, completions: Sequence[Completion]) -> Generator[tuple[int, str], None, None]:
        """Fill in the completions. For each token, yield its completion's index and the new text, often empty."""
        with self.client.submit(self._jobs(completions)) as submission:
            while submission.unfinished:
                if update := _fill_in(completions, submission, *submission.next_result()):
                    yield update

    async def generate_async(self, completions: Sequence[Completion]) -> AsyncGenerator[tuple[int, str], None]:
        with self.client.submit(self._jobs(completions), awaited=True) as submission:
            count = itertools.count(1)
            while submission.unfinished:
                if update := _fill_in(completions, submission, *await submission.await_result()):
                    yield update
                # Awaiting a result that is already there lets no other task run.
                if not next(count) % _TOKENS_IN_A_ROW:
                    await asyncio.sleep(0)

    def logits(self, prompt: Sequence[int]) -> torch.Tensor:
        self.check_prompt(prompt, answer_tokens=0)
        logits, filled = torch.empty(len(prompt), self.spec.vocab_size, dtype=torch.float32, device="cpu"), 0
        for rows in self.stream_logits(prompt):
            logits[filled : filled + len(rows)] = rows
            filled += len(rows)
        return logits

    def stream_logits(self, prompt: Sequence[int]) -> Generator[torch.Tensor, None, None]:
        """Yield the prompt's float32 logits, [positions, vocabulary], one step at a time."""
        self.check_prompt(prompt, answer_tokens=0)
        missing = len(prompt)
        with self.client.submit([(list(prompt), None)]) as submission:
            while missing:
                _, result = submission.next_result()
                assert isinstance(result, Logits)
                missing -= len(result.rows)
                yield torch.from_numpy(result.rows)

    def _await_weights(self, retried: bool = False) -> list[Loaded]:
        try:
            with progress_bar("Loading", sum(plan.loaded_bytes for plan in self._budget.plans)) as advance:
                return self.client.replies(Loaded, advance)
        except LinkError as error:
            if retried or self._under_torchrun or not may_retry_without_p2p(self.placement):
                raise final_error(error, self.placement, self._under_torchrun, retried) from None
            _log.warning(retry_notice(error))
        # Retry in new processes: NCCL reads the setting only once, and a hung kernel ends only with its process.
        self.client.close()
        self.client = EngineClient(self.placement, None, WITHOUT_P2P, self._budget.options.hang_timeout)
        self.client.tell_each(Load.for_each(self.placement, self._budget.plans))
        return self._await_weights(retried=True)

    def _jobs(self, completions: Sequence[Completion]) -> list[tuple[Sequence[int], Sampling]]:
        if vocabulary := self._settings.grammars.vocabulary:
            self.client.share_vocabulary(vocabulary)
        return list(map(self._job, completions))

    def _job(self, completion: Completion) -> tuple[Sequence[int], Sampling]:
        params = completion.params
        assert isinstance(params, RuledParams)
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        is_repeatable = not params.temperature or (params.seed, self._budget.options.seed) != (None, None)
        return completion.prompt, Sampling(
            params, f"{seed}/{completion.output.index}", params.end_tokens, completion.max_length, is_repeatable
        )


def _fill_in(
    completions: Sequence[Completion], submission: Submission, place: int, result: Result
) -> tuple[int, str] | None:
    completion = completions[place]
    if completion.output.finish_reason:
        return None  # the workers ran on past a stop string
    if not isinstance(result, Token):
        raise QinferError(result.message if isinstance(result, DeadEnd) else OVERFLOWED)
    piece = completion.add(result)
    if completion.output.finish_reason:
        submission.finish(place)
    return place, piece


def check_token_ids(token_ids: Sequence[int], spec: ModelSpec) -> None:
    if outside := [token for token in token_ids if not 0 <= token < spec.vocab_size]:
        raise QinferError(
            f"Token id {outside[0]} is outside the model's vocabulary of {spec.vocab_size}. "
            "Use the tokenizer that belongs to the model."
        )
