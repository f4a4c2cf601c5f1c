"""An interval for the difference of two mean returns that holds however often someone looks.

It is a confidence sequence: the means that a normal-mixture t-test, which may be run after every
episode, does not reject.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from policyserve.nests import Array

FEWEST_EPISODES = 10

_MIXTURE = 2.0
"""Any fixed value is valid. At 10, FEWEST_EPISODES a side could settle nothing."""
_MOST_OUTLASTING = 0.05


@dataclass
class Returns:
    """Of every episode that one policy began. It keeps sums, not episodes."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0
    steps: int = 0
    longest: int = 0
    extremes: list[float] = field(default_factory=list)
    unknown: Counter[int] = field(default_factory=Counter)
    """How many episodes have no whole return, by their steps so far."""
    unknown_extremes: list[float] = field(default_factory=list)

    def add(self, returns: Array, lengths: Array) -> None:
        if not len(returns):
            return
        count, gap = self.count + len(returns), float(returns.mean()) - self.mean
        self.squares += len(returns) * (float(returns.var()) + gap**2 * self.count / count)
        self.mean += gap * len(returns) / count
        self.count = count
        self.steps += int(lengths.sum())
        self.longest = max(self.longest, int(lengths.max()))
        self.extremes = _extremes(self.extremes, returns)

    def add_unknown(self, returns_so_far: Array, lengths: Array) -> None:
        if len(lengths):
            self.unknown.update(lengths.tolist())
            self.unknown_extremes = _extremes(self.unknown_extremes, returns_so_far)

    def mean_if_the_unknown_earn(self, value: float) -> float:
        return self.mean + (value - self.mean) * self.unknown.total() / self._begun()

    def is_outlasted(self) -> bool:
        """Whether many are longer than any whole episode, so that none hints at their return."""
        longer = sum(count for length, count in self.unknown.items() if length > self.longest)
        return longer > _MOST_OUTLASTING * self._begun()

    def _begun(self) -> int:
        return self.count + self.unknown.total()


def difference_interval(first: Returns, second: Returns, confidence: float) -> list[float] | None:
    """For `first` less `second`, or None while nothing can be said.

    Short episodes end first, so the finished ones are no fair sample. This covers all that have
    begun: each without a whole return may have any that has been seen.
    """
    sides = first, second
    if any(side.count < FEWEST_EPISODES or side.is_outlasted() for side in sides):
        return None
    size = 1 / (1 / first.count + 1 / second.count)
    critical = _critical_t(size, min(first.count, second.count) - 1, 1 - confidence)
    if critical is None:
        return None
    # A small canary may not have met the rare disaster yet. So its variance is at least that of
    # both sides together, and it is given one more episode at the far end of the range.
    pooled = (first.squares + second.squares) / (first.count + second.count - 2)
    whole = first.extremes + second.extremes
    reach = max(whole) - min(whole) or abs(first.mean) or 1.0
    variance = sum(
        (max(side.squares / (side.count - 1), pooled) + reach**2 / side.count) / side.count
        for side in sides
    )
    margin = critical * math.sqrt(variance)
    seen = whole + first.unknown_extremes + second.unknown_extremes
    low, high = min(seen), max(seen)
    return [
        first.mean_if_the_unknown_earn(low) - second.mean_if_the_unknown_earn(high) - margin,
        first.mean_if_the_unknown_earn(high) - second.mean_if_the_unknown_earn(low) + margin,
    ]


def _critical_t(size: float, freedom: int, risk: float) -> float | None:
    """Solves  sqrt(r) * ((1 + t²/freedom) / (1 + r t²/freedom)) ** ((freedom + 1) / 2) = 1/risk."""
    r = _MIXTURE / (_MIXTURE + size)
    bound = (risk**2 * r) ** (1 / (freedom + 1))
    return math.sqrt(freedom * (1 - bound) / (bound - r)) if bound > r else None


def _extremes(earlier: list[float], values: Array) -> list[float]:
    both = np.concatenate([earlier, values])
    return [float(both.min()), float(both.max())]
