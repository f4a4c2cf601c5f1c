"""Whether a candidate's mean return is within a margin of the baseline's, and it keeps limits."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from policyserve.jobs.limits import Limit
from policyserve.jobs.report import statistics
from policyserve.jobs.report.limit_verdicts import (
    Sample,
    episodes_to_settle,
    judge_limit,
    worst_word,
)
from policyserve.jobs.report.results import LimitVerdict, Result, Verdict, Word
from policyserve.jobs.settings import Gate
from policyserve.jobs.spec import JobSpec
from policyserve.nests import Array
from policyserve.rollouts.measures import measure_named

_FEWEST_ALIKE = 6
"""Fewer episodes that all agree could do so by chance, by the sign test."""
_SCORES_OF_A_GAME = 3
_SPREADS_TO_SETTLE = 1.96 + 0.84
"""Standard errors between a difference and the margin, to settle it four times in five."""


class Judgement(NamedTuple):
    word: Word
    difference: float
    interval: statistics.Interval
    episodes_needed: int | None


def verdicts_of(
    spec: JobSpec, gate: Gate, group: Sequence[tuple[Result, Mapping[str, Array]]]
) -> list[Verdict]:
    """`group` has each policy's result and measures, under the same conditions.

    Each is at 95% by itself: since all must pass, more of them cannot let a bad one through.
    """
    baseline = next((result for result, _ in group if result["policy"] == gate.baseline), None)
    verdicts = []
    for result, measured in (it for it in group if it[0] is not baseline):
        found = baseline and judge(
            np.array(result["returns"]),
            np.array(baseline["returns"]),
            gate.max_regression,
            paired=spec.repeatable,
            same=result["version"] == baseline["version"],
        )
        limits = []
        for limit in gate.limits:
            measure = measure_named(limit.measure, spec.measures)
            assert measure  # the settings add a measure for each limit
            limits.append(judge_values(limit, measured[measure.name]))
        parts = [(it["verdict"], needed) for it, needed in limits]
        parts += [(found.word, found.episodes_needed)] if found else []
        word = worst_word(word for word, _ in parts)
        needs = [needed or 0 for its, needed in parts if its == word == "inconclusive"]
        verdict = Verdict(
            policy=result["policy"],
            baseline=gate.baseline,
            scenario=result.get("scenario"),
            verdict=word,
            difference=found.difference if found else None,
            confidence_interval=found.interval if found else None,
            max_regression=gate.max_regression,
            paired=spec.repeatable,
            episodes_needed=max(needs) if needs and all(needs) else None,
        )
        if "opponent" in result:
            verdict["opponent"] = result["opponent"]
        if limits:
            verdict["limits"] = [it for it, _ in limits]
        verdicts.append(verdict)
    return verdicts


def judge_values(limit: Limit, values: Array) -> tuple[LimitVerdict, int | None]:
    """With about how many episodes would settle it. NaN stands for an episode without a value."""
    sample = Sample.of(values[~np.isnan(values)])
    freedom = max(sample.count - 1, 4)
    critical = float(scipy.special.stdtrit(freedom, (1 + statistics.CONFIDENCE) / 2))
    verdict = judge_limit(limit, sample, sample.interval(critical))
    needed = verdict["verdict"] == "inconclusive" and episodes_to_settle(limit, sample, critical)
    return verdict, _round_up(needed * len(values) / sample.count) if needed else None


def judge(
    candidate: Array, baseline: Array, margin: float, *, paired: bool, same: bool = False
) -> Judgement:
    """`same` says that the two are one policy, which can hold no surprise for itself."""
    count, difference = len(candidate), float((candidate - baseline).mean())
    if count < 2:
        return Judgement("inconclusive", difference, None, _round_up(_FEWEST_ALIKE))
    if paired:
        low, high = _paired_interval(candidate, baseline, same)
        spread = float((candidate - baseline).std(ddof=1))
    else:
        low, high = _unpaired_interval(candidate, baseline)
        spread = math.hypot(candidate.std(ddof=1), baseline.std(ddof=1))
    rounding = 1e-12 * float(np.abs([candidate, baseline]).max())
    if spread > rounding or count >= _FEWEST_ALIKE or (same and paired):
        if low >= -margin - rounding:
            return Judgement("pass", difference, [low, high], None)
        if high < -margin - rounding:
            return Judgement("fail", difference, [low, high], None)
    room = difference + margin
    needed = None
    if high - low <= rounding:
        needed = _round_up(_FEWEST_ALIKE)
    elif abs(room) > rounding:
        reach = difference - low if room > 0 else high - difference
        by_spread = (_SPREADS_TO_SETTLE * spread / room) ** 2
        needed = _round_up(max(by_spread, 1.5 * count * reach / abs(room), _FEWEST_ALIKE))
    return Judgement("inconclusive", difference, [low, high], needed)


def _paired_interval(candidate: Array, baseline: Array, same: bool) -> tuple[float, float]:
    """Student's, with each end as if the most extreme episode on its side had come once more.

    Student's alone passes too often where losses are large and rare: a sample that holds few of
    them has both a high mean and a small spread.
    """
    gaps = candidate - baseline
    worst, best = gaps.min(), gaps.max()
    scores = np.unique([candidate, baseline])
    if len(scores) <= _SCORES_OF_A_GAME and (np.ptp(candidate) or np.ptp(baseline)) and not same:
        worst, best = -np.ptp(scores), np.ptp(scores)  # any seed may turn a win into a loss
    samples = gaps, np.append(gaps, worst), np.append(gaps, best)
    return _covering([statistics.mean_interval(sample) for sample in samples])


def _unpaired_interval(candidate: Array, baseline: Array) -> tuple[float, float]:
    pairs = [
        (candidate, baseline),
        (np.append(candidate, candidate.min()), np.append(baseline, baseline.max())),
        (np.append(candidate, candidate.max()), np.append(baseline, baseline.min())),
    ]
    level = statistics.CONFIDENCE
    return _covering([statistics.unpaired_difference(*pair, level).interval for pair in pairs])


def _covering(intervals: list[statistics.Interval]) -> tuple[float, float]:
    ends = [end for interval in intervals for end in interval or ()]
    return min(ends), max(ends)


def _round_up(episodes: float) -> int:
    """To two significant digits, and to tens, since it is a rough guess."""
    unit = 10 ** max(len(str(int(episodes))) - 2, 1)
    return int(math.ceil(episodes / unit) * unit)
