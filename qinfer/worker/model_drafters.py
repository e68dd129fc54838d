"""Drafts from a small model or from the checkpoint's prediction head. Both take their likeliest token each time."""

from abc import abstractmethod
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from ..loaders import STATE
from ..model.batch import Chunk
from ..planning.draft_models import shared_pools
from ..planning.drafts import draft_pass_cost
from .drafters import Drafter
from .masks import rows_of
from .messages import Load
from .model_runner import ModelRunner
from .prediction_runner import PredictionRunner
from .scheduler import Sequence, Step

# The chance that a token is accepted counts as this many trials, and each step makes earlier ones count this much less.
_FIRST_CHANCE, _FIRST_TRIALS, _FADING = 0.7, 4, 0.95


@dataclass(slots=True)
class _Record:
    """It also fades in steps without a draft, so that a bad spell does not end the drafts for good."""

    hits: float = 0.0
    trials: float = 0.0

    @property
    def chance(self) -> float:
        return (self.hits + _FIRST_TRIALS * _FIRST_CHANCE) / (self.trials + _FIRST_TRIALS)

    def count(self, drafted: int, accepted: int) -> None:
        self.hits, self.trials = _FADING * self.hits + accepted, _FADING * self.trials + min(accepted + 1, drafted)


class _RunningDrafter(Drafter):
    """Each pass gives one more token of every draft, and takes the last ones from the device. One sync reads all."""

    follows_steps = True

    def __init__(self, load: Load) -> None:
        assert load.plan.draft
        draft = load.plan.draft.model.spec
        self.pass_cost = draft_pass_cost(load.plan, load.placement)
        # The two vocabularies may be padded to different sizes.
        self._last_token = min(load.spec.vocab_size, draft.vocab_size) - 1
        self._records = defaultdict[Sequence, _Record](_Record)

    def chances(self, sequence: Sequence, most: int) -> list[float]:
        chance = self._records[sequence].chance
        return [chance**place for place in range(1, most + 1)]

    def propose(self, step: Step, lengths: list[int]) -> list[list[int]]:
        # With the longest drafts first, each pass runs the first rows of the one before it.
        order = sorted(range(len(step)), key=lambda place: -lengths[place])
        counts = [sum(length > depth for length in lengths) for depth in range(max(lengths))]
        ordered, drafts = [step[place] for place in order], [list[int]() for _ in step]
        if (first := self._first_tokens(ordered, counts[0] if counts else 0)) is None:
            return drafts
        passes = [first]
        for depth, count in enumerate(counts[1:], 1):
            passes.append(self._likeliest(self._next_logits(ordered[:count], depth, passes[-1][:count])))
        places = (place for count in counts for place in order[:count])
        for place, token in zip(places, torch.cat(passes).tolist(), strict=True):
            drafts[place].append(token)
        return drafts

    def observe(self, step: Step, drafts: list[list[int]], accepted: list[int]) -> None:
        for (sequence, _), draft, count in zip(step, drafts, accepted, strict=True):
            self._records[sequence].count(len(draft), count)

    def forget(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)

    @abstractmethod
    def _first_tokens(self, step: Step, count: int) -> Tensor | None:
        """Return the first token of the drafts of the first `count` sequences, or None if that is 0."""

    @abstractmethod
    def _next_logits(self, step: Step, depth: int, token_ids: Tensor) -> Tensor | None:
        """Run token number `depth` of these sequences' drafts."""

    def _likeliest(self, logits: Tensor | None) -> Tensor:
        assert logits is not None
        return logits.argmax(1).clamp_(max=self._last_token)


class ModelDrafter(_RunningDrafter):
    """A small model on rank 0 alone, so that it waits for no sums. It runs every token that the model does."""

    def __init__(self, load: Load, runner: ModelRunner) -> None:
        super().__init__(load)
        assert load.plan.draft
        pools = shared_pools(load.plan.draft.model.spec, load.spec)
        self._runner, self._windows = runner, {own: pool for own, pool in pools.items() if own != STATE != pool}

    def observe(self, step: Step, drafts: list[list[int]], accepted: list[int]) -> None:
        """A draft's last token has not run yet, which it must if it was accepted."""
        super().observe(step, drafts, accepted)
        entries = zip(step, drafts, accepted, strict=True)
        whole = [(chunk, draft) for (_, chunk), draft, count in entries if 0 < count == len(draft)]
        if whole:
            self._runner.launch([self._chunk(chunk, draft[-1:], len(draft), 0) for chunk, draft in whole])

    def _first_tokens(self, step: Step, count: int) -> Tensor | None:
        chunks = [
            self._chunk(chunk, [min(token, self._last_token) for token in chunk.token_ids], 0, int(place < count))
            for place, (_, chunk) in enumerate(step)
        ]
        logits = self._runner.launch(chunks)
        return self._likeliest(logits) if count else None

    def _next_logits(self, step: Step, depth: int, token_ids: Tensor) -> Tensor | None:
        return self._runner.launch([self._chunk(chunk, [0], depth, 1) for _, chunk in step], token_ids=token_ids)

    def _chunk(self, chunk: Chunk, token_ids: list[int], depth: int, logit_rows: int) -> Chunk:
        """Return the draft model's chunk, `depth` tokens into the model's. Its states take the same slots."""
        pages = {own: chunk.pages[window] for own, window in self._windows.items()}
        source, *targets = [chunk.state_source, *chunk.state_targets][depth : depth + 2] or [chunk.state_source]
        return Chunk(token_ids, chunk.start + depth, pages, chunk.rope_length, logit_rows, source, targets)


class HeadDrafter(_RunningDrafter):
    """At each position, the head takes the final state there and the next token, and guesses the one after that.

    It follows each step of the model, which gives the first token of the next drafts. For further ones, its own final
    states stand in for the model's.
    """

    def __init__(self, load: Load, runner: PredictionRunner) -> None:
        super().__init__(load)
        self._runner, self._guesses = runner, torch.empty(0)
        # For the sequences of the last step: the place of their guess, and the row of its final state.
        self._places: dict[Sequence, tuple[int, int]] = {}

    def chances(self, sequence: Sequence, most: int) -> list[float]:
        return super().chances(sequence, most) if sequence in self._places else []

    def observe(self, step: Step, drafts: list[list[int]], accepted: list[int]) -> None:
        super().observe(step, drafts, accepted)
        chunks, rows, first_row, self._places = list[Chunk](), list[int](), 0, {}
        for (sequence, chunk), draft, kept in zip(step, drafts, accepted, strict=True):
            count = len(chunk.token_ids) - len(draft) + kept
            # A sequence that has ended may have got no token.
            following = [*sequence.tokens[chunk.start + 1 : chunk.start + 1 + count], 0][:count]
            rows += range(first_row, first_row + count)
            self._places[sequence] = len(chunks), len(rows) - 1
            chunks.append(Chunk(following, chunk.start, chunk.pages, chunk.rope_length, 1))
            first_row += len(chunk.token_ids)
        self._guesses = self._likeliest(self._runner.launch(chunks, as_rows=any(drafts), state_rows=rows))

    def _first_tokens(self, step: Step, count: int) -> Tensor | None:
        return rows_of(self._guesses, [self._places[sequence][0] for sequence, _ in step[:count]]) if count else None

    def _next_logits(self, step: Step, depth: int, token_ids: Tensor) -> Tensor | None:
        chunks = [Chunk([0], chunk.start + depth - 1, chunk.pages, chunk.rope_length, 1) for _, chunk in step]
        rows = [self._places[sequence][1] for sequence, _ in step] if depth == 1 else range(len(step))
        return self._runner.launch(chunks, token_ids=token_ids, state_rows=rows)
