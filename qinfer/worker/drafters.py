"""What proposes the tokens of a draft. The model checks each one, so a poor draft costs only time."""

from abc import ABC, abstractmethod

from .lookup import Lookup
from .scheduler import Sequence, Step


class Drafter(ABC):
    pass_cost = 0.0  # of one more token for every sequence, in steps of the model
    follows_steps = False  # it keeps a cache, and so must know the tokens of every step

    @abstractmethod
    def chances(self, sequence: Sequence, most: int) -> list[float]:
        """Return, for each of up to `most` next tokens, the chance that a draft is right up to there."""

    @abstractmethod
    def propose(self, step: Step, lengths: list[int]) -> list[list[int]]:
        """Return drafts of these lengths, for which the chunks have room. Every step comes here before it runs."""

    def observe(self, step: Step, drafts: list[list[int]], accepted: list[int]) -> None:  # noqa: B027
        """Learn from a step that has run. Its sequences have their new tokens, and still hold their drafts' room."""

    @abstractmethod
    def forget(self, sequence: Sequence) -> None: ...


class LookupDrafter(Drafter):
    def __init__(self) -> None:
        self._lookups: dict[Sequence, Lookup] = {}

    def chances(self, sequence: Sequence, most: int) -> list[float]:
        if sequence not in self._lookups:
            self._lookups[sequence] = Lookup()
        return self._lookups[sequence].guess(sequence.tokens, most)

    def propose(self, step: Step, lengths: list[int]) -> list[list[int]]:
        return [
            self._lookups[sequence].draft(sequence.tokens, length) if length else []
            for (sequence, _), length in zip(step, lengths, strict=True)
        ]

    def forget(self, sequence: Sequence) -> None:
        self._lookups.pop(sequence, None)
