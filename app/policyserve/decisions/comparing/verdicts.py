"""Whether a candidate passes, and why."""

import math
from typing import Any

from policyserve.decisions.comparing.evidence import FEWEST_EPISODES, Evidence
from policyserve.jobs.report.wording import number
from policyserve.nests import Array


class Comparison:
    """A candidate against the baseline."""

    def __init__(self, candidate: str, baseline: str) -> None:
        self._names = self._baseline, self._candidate = baseline, candidate
        self._by_alias, self._by_id = Evidence(at_random=True), Evidence(at_random=False)

    def add(self, plays: Array, is_candidate: Array) -> None:
        chosen = plays["probability"] > 0
        self._by_alias.add(plays[chosen], is_candidate[chosen])
        self._by_id.add(plays[~chosen], is_candidate[~chosen])

    def verdict(self, confidence: float, max_regression: float) -> dict[str, Any]:
        evidence, line = self._evidence(), -max_regression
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

    def _evidence(self) -> Evidence:
        """Only an alias makes sure that both policies meet the same callers."""
        by_alias, by_id = self._by_alias, self._by_id
        if by_alias.has_enough() or by_alias.candidate.begun > by_id.candidate.begun:
            return by_alias
        return by_id

    def _doubt(self, evidence: Evidence, margin: float | None, width: float, line: float) -> str:
        sides = dict(zip(self._names, evidence.sides, strict=True))
        if not evidence.candidate.begun:
            return (
                f"It has not played at the same time as {self._baseline}, either behind one alias "
                "or with both called by ID. Give each a share of one alias."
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
            f"the {share:.0%} of {name}'s share that is missing from the log"
            for name, side in sides.items()
            if (share := evidence.absent(side))
        ]
        if abs(difference - line) <= margin:
            return f"{holds} Most of its width comes from {' and '.join(losses)}."
        return f"The whole episodes would settle it, but not with {' and '.join(losses)}."
