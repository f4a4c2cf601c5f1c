"""Estimates from episode returns. Intervals are Student's, at 95%."""

import math
from typing import NamedTuple

import numpy as np
import scipy  # its parts load when used, and `stats` takes as long as a small job does

from policyserve.nests import Array

CONFIDENCE = 0.95

Interval = list[float] | None
"""None where there are too few episodes for one."""


class MeanDifference(NamedTuple):
    mean: float
    interval: Interval
    probability_of_improvement: float
    significant: bool


def mean_interval(values: Array, confidence: float = CONFIDENCE) -> Interval:
    if (count := len(values)) < 2:
        return None
    shifted, tail = values - values[0], (1 - confidence) / 2  # so equal returns give no width
    error = np.sqrt(shifted.var() * (count / (count - 1)) / count)
    ends = scipy.special.stdtrit(count - 1, [tail, 1 - tail]) * error + shifted.mean()
    return [float(end + values[0]) for end in ends]


def interquartile_mean(values: Array) -> float:
    start, stop = len(values) // 4, len(values) - len(values) // 4
    return float(np.partition(values, (start, stop - 1))[start:stop].mean())


def shared_confidence(comparisons: int) -> float:
    """Bonferroni's level for each of several intervals, so that all hold together at 95%."""
    return 1 - (1 - CONFIDENCE) / max(comparisons, 1)


def paired_difference(first: Array, second: Array, confidence: float) -> MeanDifference:
    """Item `i` of both was played from the same seed."""
    gaps = first - second
    interval = mean_interval(gaps, confidence)
    improvement = float((np.sign(gaps).mean() + 1) / 2)
    believable = np.ptp(gaps) > 0 or 2 * 0.5 ** len(gaps) < 1 - confidence
    return MeanDifference(float(gaps.mean()), interval, improvement, _apart(interval, believable))


def unpaired_difference(first: Array, second: Array, confidence: float) -> MeanDifference:
    """Welch's interval, for samples of one size."""
    count, gap, ordered = len(first), float(first.mean() - second.mean()), np.sort(second)
    ranks = np.searchsorted(ordered, first, "left") + np.searchsorted(ordered, first, "right")
    improvement = float(ranks.mean() / (2 * count))
    if count < 2:
        return MeanDifference(gap, None, improvement, False)
    # SciPy warns of lost precision when all returns are equal, unless they are shifted to 0.
    welch = scipy.stats.ttest_ind(first - first[0], second - second[0], equal_var=False)
    shift = first[0] - second[0]
    interval = [float(end + shift) for end in welch.confidence_interval(confidence)]
    varied = np.ptp(first) > 0 or np.ptp(second) > 0
    believable = varied or 2 / math.comb(2 * min(count, 50), min(count, 50)) < 1 - confidence
    return MeanDifference(gap, interval, improvement, _apart(interval, believable))


def _apart(interval: Interval, believable: bool) -> bool:
    """A few episodes that happen to agree give an interval of no width, which proves nothing.

    There `believable` is the exact test's verdict: signs when paired, ranks when not.
    """
    return bool(believable and interval is not None and (interval[0] > 0 or interval[1] < 0))
