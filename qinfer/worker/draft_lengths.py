"""Chooses how long a step's drafts are: as long as gives the most tokens in a second."""

from collections.abc import Callable, Sequence

from ..planning.drafts import StepCost

# Each step makes the earlier measurements count this much less.
_FADING = 0.98
# The estimate counts as measurements of this much extra cost, and one step may differ from it by this factor.
_TRUST, _MOST_SURPRISE = 1.0, 8.0
# After this many steps with drafts, one without shows what they are to be compared with.
_LONGEST_STREAK = 100


class DraftLengths:
    """Step times correct the estimate of a draft's cost, except in a step that must be repeatable.

    The length of a step changes how 16-bit sums round, and so a clock would make a seed's text differ between runs.
    """

    def __init__(self, cost: StepCost, padded: Callable[[int], int], pass_cost: float) -> None:
        """`pass_cost` is that of making one more token of every draft."""
        self._cost, self._padded, self._pass_cost = cost, padded, pass_cost
        self._unit_s = 0.0  # the time of a cost of 1, in steps without drafts
        self._measured = self._estimated = 0.0  # the extra cost of recent drafts
        self._streak = 0

    def least_chance(self, sequences: int, context: int, is_repeatable: bool) -> float:
        """Return the chance below which no token of a draft is worth its row."""
        per_row = self._cost.per_row(context)
        plain, longer = (self._cost.total(rows, per_row) for rows in (sequences, 2 * sequences))
        return self._correction(is_repeatable) * (longer - plain) / plain

    def choose(self, chances: Sequence[Sequence[float]], most: int, context: int, is_repeatable: bool) -> list[int]:
        """Return each draft's length, given the falling chances of its tokens. Together they have at most `most`."""
        count, per_row, correction = len(chances), self._cost.per_row(context), self._correction(is_repeatable)
        lengths = [0] * count
        if self._streak >= _LONGEST_STREAK and not is_repeatable:
            return lengths
        ranked = sorted(((chance, row) for row, own in enumerate(chances) for chance in own), reverse=True)[:most]
        plain = self._cost.total(self._padded(count), per_row)
        best, best_rate, tokens, depth = lengths.copy(), count / plain, float(count), 0
        for drafted, (chance, row) in enumerate(ranked, 1):
            lengths[row] += 1
            tokens, depth = tokens + chance, max(depth, lengths[row])
            rate = tokens / (plain + correction * (self._with_drafts(count + drafted, depth, per_row) - plain))
            if rate > best_rate:
                best, best_rate = lengths.copy(), rate
        return best

    def measure(self, lengths: Sequence[int], context: int, seconds: float) -> None:
        """Take the time of a decoding step whose drafts had these lengths."""
        per_row = self._cost.per_row(context)
        plain = self._cost.total(self._padded(len(lengths)), per_row)
        # They also fade while there are no drafts, so that a slow spell does not switch drafts off for good.
        self._measured, self._estimated = _FADING * self._measured, _FADING * self._estimated
        if not any(lengths):
            unit_s = self._unit_s or seconds / plain
            self._unit_s, self._streak = 0.75 * unit_s + 0.25 * min(seconds / plain, 2 * unit_s), 0
        elif self._unit_s:
            extra = self._with_drafts(len(lengths) + sum(lengths), max(lengths), per_row) - plain
            self._measured += min(max(seconds / self._unit_s - plain, 0), _MOST_SURPRISE * extra)
            self._estimated += extra
            self._streak += 1
        else:
            self._streak = _LONGEST_STREAK

    def _with_drafts(self, rows: int, depth: int, per_row: float) -> float:
        return self._cost.total(self._padded(rows), per_row) + self._cost.any_draft + depth * self._pass_cost

    def _correction(self, is_repeatable: bool) -> float:
        return 1.0 if is_repeatable else (self._measured + _TRUST) / (self._estimated + _TRUST)
