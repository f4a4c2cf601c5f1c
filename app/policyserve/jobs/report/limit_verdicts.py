"""Whether the mean of a measure keeps its limit, in a job or in the decision log.

Student's interval has no width while a rare event has yet to happen, and too little once it has.
So each end is a quantile of the Bayesian bootstrap with one more episode, beyond all that
were seen (Gaffke's bound). A beta distribution with the same mean and variance gives that quantile.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import scipy

from policyserve.jobs.limits import Limit
from policyserve.jobs.report.results import LimitVerdict, Word
from policyserve.jobs.report.wording import interval, number
from policyserve.nests import Array

FEWEST_TO_PASS = 10

_FEWEST = 5
_BEYOND = 3
"""A lone outlier may be followed by one that lies this many times its distance further out."""


@dataclass
class Sample:
    """What is kept of some episodes' values."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0
    lowest: float = math.inf
    highest: float = -math.inf
    counts_events: bool = True
    """All are whole numbers, so the next may differ by 1 although these agree."""

    @classmethod
    def of(cls, values: Array) -> "Sample":
        sample = cls()
        sample.add(values)
        return sample

    def add(self, values: Array) -> None:
        if not len(values):
            return
        count, gap = self.count + len(values), float(values.mean()) - self.mean
        self.squares += len(values) * (float(values.var()) + gap * gap * self.count / count)
        self.lowest = min(self.lowest, float(values.min()))
        self.highest = max(self.highest, float(values.max()))
        # Rounding must not take the mean of equal values past a limit that they lie on.
        self.mean = min(max(self.mean + gap * len(values) / count, self.lowest), self.highest)
        self.count = count
        self.counts_events &= bool(np.all(values == np.round(values)))

    def interval(self, critical: float | None) -> list[float] | None:
        """`critical` is how many standard errors it would reach, were the values normal."""
        if critical is None or self.count < _FEWEST:
            return None
        tail = float(scipy.special.ndtr(-critical))
        low = self.lowest - self._step_beyond(self.lowest)
        low = max(low, 0.0) if self.lowest >= 0 else low
        high = self.highest + self._step_beyond(self.highest)
        return [self._end(self.highest, low, tail), self._end(self.lowest, high, tail)]

    def _step_beyond(self, extreme: float) -> float:
        """The more of the spread one episode makes up, the less is known of the tail."""
        gap = abs(extreme - self.mean)
        share = min(gap * gap / self.squares, 1.0) if self.squares else 0.0
        return max(_BEYOND * gap * share, float(self.counts_events))

    def _end(self, opposite: float, unseen: float, tail: float) -> float:
        if not (span := unseen - opposite):
            return self.mean
        count, seen = self.count, (self.mean - opposite) / span
        mean = (count * seen + 1) / (count + 1)
        squares = self.squares / span / span + (1 - seen) ** 2 * count / (count + 1)
        if not squares or mean >= 1:
            return self.mean
        size = mean * (1 - mean) * (count + 1) * (count + 2) / squares - 1
        return opposite + span * float(scipy.stats.beta.isf(tail, mean * size, (1 - mean) * size))


def judge_limit(limit: Limit, sample: Sample, bounds: list[float] | None) -> LimitVerdict:
    word = _word(limit, sample, bounds)
    found = f"the mean is {number(sample.mean)} ({interval(bounds)})"
    if word != "inconclusive":
        reason = f"It {'keeps' if word == 'pass' else 'breaks'} {limit}: {found}."
    elif bounds is None or sample.count < FEWEST_TO_PASS:
        reason = f"{limit} is unsettled, with too few episodes: {sample.count}."
    elif sample.lowest == sample.highest == limit.bound:
        reason = (
            f"{limit} is unsettled. Every episode gave exactly {limit.bound:g}, but no number of "
            "them can show that all will. Leave some room in the limit."
        )
    else:
        reason = f"{limit} is unsettled: {found}."
    return LimitVerdict(
        limit=str(limit),
        measure=limit.measure,
        verdict=word,
        reason=reason,
        mean=sample.mean if sample.count else None,
        confidence_interval=bounds,
        episodes=sample.count,
    )


def episodes_to_settle(limit: Limit, sample: Sample, critical: float) -> int | None:
    """If further episodes are like these. None if a billion would not do."""
    count = max(sample.count + 1, FEWEST_TO_PASS)
    while sample.count and count < 10**9:
        more = replace(sample, count=count, squares=sample.squares * count / sample.count)
        if _word(limit, more, more.interval(critical)) != "inconclusive":
            return count
        count = math.ceil(count * 1.2)
    return None


def worst_word(words: Iterable[Word]) -> Word:
    """A pass needs every part to pass, so more parts cannot let a bad policy through."""
    return min(words, key=("fail", "inconclusive", "pass").index)


def _word(limit: Limit, sample: Sample, bounds: list[float] | None) -> Word:
    if bounds is None:
        return "inconclusive"
    rooms = [limit.bound - end if limit.at_most else end - limit.bound for end in bounds]
    if max(rooms) < 0:
        return "fail"
    return "pass" if min(rooms) >= 0 and sample.count >= FEWEST_TO_PASS else "inconclusive"
