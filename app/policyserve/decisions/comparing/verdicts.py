"""Whether a candidate passes, and why."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from policyserve.decisions.comparing.criteria import Criteria
from policyserve.decisions.comparing.evidence import FEWEST_EPISODES, Evidence
from policyserve.decisions.comparing.measures import Measured
from policyserve.jobs.report.limit_verdicts import Sample, judge_limit, worst_word
from policyserve.jobs.report.results import LimitVerdict
from policyserve.jobs.report.wording import number
from policyserve.nests import Array


class _Record:
    """What some plays of two policies add up to."""

    def __init__(self, limits: int, groups: int = 1) -> None:
        self.returns = Sample(), Sample()
        """The baseline's and the candidate's."""
        self.measures = [Measured() for _ in range(limits)]
        self.by_alias = Evidence(at_random=True, groups=groups)
        self._by_id = Evidence(at_random=False, groups=groups)

    def add(self, plays: Array, is_candidate: Array) -> None:
        chosen, whole = plays["probability"] > 0, plays["whole"]
        self.by_alias.add(plays[chosen], is_candidate[chosen])
        self._by_id.add(plays[~chosen], is_candidate[~chosen])
        for sample, own in zip(self.returns, (~is_candidate, is_candidate), strict=True):
            sample.add(plays["total"][own & whole])
        for place, measured in enumerate(self.measures):
            measured.add(plays["measures"][is_candidate, place], whole[is_candidate])

    def evidence(self) -> Evidence:
        """Only an alias makes sure that both policies meet the same callers."""
        by_alias, by_id = self.by_alias, self._by_id
        if by_alias.has_enough() or by_alias.candidate.begun > by_id.candidate.begun:
            return by_alias
        return by_id


class Comparison:
    """A candidate against the baseline.

    Episodes that are still running widen an interval. So those that began before `ended_by`, and
    have had time to end, are also judged by themselves: an earlier look, which is as valid as any.
    """

    def __init__(
        self,
        candidate: str,
        baseline: str,
        criteria: Criteria,
        groups: Sequence[str | None] = (None,),
        ended_by: int | None = None,
    ) -> None:
        self._names = self._baseline, self._candidate = baseline, candidate
        self._criteria, self._values, self._ended_by = criteria, groups, ended_by
        self._all, self._earlier = (_Record(len(criteria.limits), len(groups)) for _ in range(2))
        self._groups: dict[int, _Record] = {}

    def add(self, plays: Array, is_candidate: Array) -> None:
        self._all.add(plays, is_candidate)
        if self._ended_by is not None:
            earlier = plays["start"] < self._ended_by
            self._earlier.add(plays[earlier], is_candidate[earlier])
        if self._criteria.by and len(plays):
            order = np.argsort(plays["group"], kind="stable")
            groups, firsts = np.unique(plays["group"][order], return_index=True)
            for group, places in zip(groups.tolist(), np.split(order, firsts[1:]), strict=True):
                own = plays[places]
                own["group"] = 0
                record = self._groups.setdefault(group, _Record(len(self._criteria.limits)))
                record.add(own, is_candidate[places])

    def verdict(self, confidence: float) -> dict[str, Any]:
        verdict = self._of_return(self._all, confidence)
        if verdict["verdict"] == "inconclusive":
            earlier = self._of_return(self._earlier, confidence)
            verdict = earlier if _says_more(earlier, verdict, verdict["difference"]) else verdict
        if count := len(self._criteria.limits):
            limits = [self._of_limit(it, 1 - (1 - confidence) / count) for it in range(count)]
            parts = [*limits, verdict]
            word = worst_word(it["verdict"] for it in parts)
            reason = " ".join(it["reason"] for it in parts if it["verdict"] == word)
            verdict |= {"verdict": word, "reason": reason, "limits": limits}
        if self._criteria.by:
            verdict["groups"] = self._rows(1 - (1 - confidence) / max(len(self._groups), 1))
        return verdict

    def _of_return(self, record: _Record, confidence: float) -> dict[str, Any]:
        max_regression = self._criteria.max_regression
        evidence, line = record.evidence(), -max_regression
        margin = evidence.margin(confidence)
        interval = None if margin is None else evidence.interval(margin)
        low, high = interval or (-math.inf, math.inf)
        by = f" by more than {number(max_regression)}" if max_regression else ""
        if low > line:
            verdict = "pass"
            reason = f"It is not behind {self._baseline}{by}."
            reason = f"It earns more than {self._baseline}." if low > 0 else reason
        elif high < line:
            verdict, reason = "fail", f"It earns less than {self._baseline}{by}."
        else:
            verdict, reason = "inconclusive", self._doubt(evidence, margin, high - low, line)
        return {
            "policy": self._candidate,
            "baseline": self._baseline,
            "verdict": verdict,
            "reason": reason,
            "difference": evidence.difference(),
            "confidence_interval": interval,
            "confidence": confidence,
            "max_regression": max_regression,
            "episodes": evidence.candidate.compared,
            "baseline_episodes": evidence.baseline.compared,
            "chosen_by_alias": evidence.at_random,
        }

    def _of_limit(self, place: int, confidence: float) -> LimitVerdict:
        def judge(record: _Record) -> LimitVerdict:
            absent = record.by_alias.absent(record.by_alias.candidate)
            bounds = record.measures[place].interval(confidence, absent)
            return judge_limit(self._criteria.limits[place], record.measures[place].whole, bounds)

        verdict, measured = judge(self._all), self._all.measures[place]
        if verdict["verdict"] != "inconclusive":
            return verdict
        # What running episodes have reported so far may already be too much.
        mean = max(measured.whole.mean, measured.so_far.mean)
        return earlier if _says_more(earlier := judge(self._earlier), verdict, mean) else verdict

    def _rows(self, confidence: float) -> list[dict[str, Any]]:
        rows = []
        for group in sorted(self._groups, key=lambda it: (not it, self._values[it])):
            record = self._groups[group]
            found, (theirs, ours) = self._of_return(record, confidence), record.returns
            row = {
                "tags": {self._criteria.by: self._values[group]},
                "episodes": ours.count,
                "baseline_episodes": theirs.count,
                "mean_return": _mean(ours),
                "baseline_mean_return": _mean(theirs),
                "difference": found["difference"],
                "confidence_interval": found["confidence_interval"],
            }
            if record.measures:
                measured = zip(self._criteria.limits, record.measures, strict=True)
                row["info"] = {limit.measure: _mean(it.whole) for limit, it in measured}
            rows.append(row)
        return rows

    def _doubt(self, evidence: Evidence, margin: float | None, width: float, line: float) -> str:
        sides = dict(zip(self._names, evidence.sides, strict=True))
        if not evidence.candidate.begun:
            place = f" and {self._criteria.by}" if self._criteria.by else ""
            return (
                f"It has not played at the same time{place} as {self._baseline}, either behind one "
                "alias or with both called by ID. Give each a share of one alias."
            )
        for name, side in reversed(sides.items()):
            if side.compared < FEWEST_EPISODES:
                return (
                    f"A verdict needs {FEWEST_EPISODES} whole episodes of {name} from times when "
                    f"both played, and there are {side.compared}."
                )
            if side.is_outlasted():
                return (
                    f"Many episodes of {name} are longer than any that is whole, so its mean "
                    "return favours short ones."
                )
        if margin is None or (difference := evidence.difference()) is None:
            return "Too few episodes began apart: a batch that is sent to one ID counts as one."
        holds = f"The interval still holds {number(line + 0.0)}."
        if abs(difference - line) <= margin and width <= 4 * margin:
            return f"{holds} More episodes will narrow it."
        losses = [
            f"{count:,} of {name} that are not whole"
            for name, side in sides.items()
            if (count := side.unknown.total())
        ] + [
            f"the {share:.0%} of {name}'s share that is missing from the log so far"
            for name, side in sides.items()
            if (share := evidence.absent(side))
        ]
        if abs(difference - line) <= margin:
            return f"{holds} Most of its width comes from {' and '.join(losses)}."
        return f"The whole episodes would settle it, but not with {' and '.join(losses)}."


def _says_more(earlier: Any, now: Any, estimate: float | None) -> bool:
    """An earlier look stands only if it has most episodes, and the later ones agree with it."""
    bounds, wider = earlier["confidence_interval"], now["confidence_interval"]
    if bounds is None or estimate is None or 2 * earlier["episodes"] < now["episodes"]:
        return False
    is_narrower = wider is None or np.ptp(bounds) < np.ptp(wider)
    is_settled = earlier["verdict"] != "inconclusive"
    return bool(bounds[0] <= estimate <= bounds[1] and (is_settled or is_narrower))


def _mean(sample: Sample) -> float | None:
    return sample.mean if sample.count else None
