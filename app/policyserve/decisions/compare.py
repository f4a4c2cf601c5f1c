"""`log compare`: what each policy earned in service, beside a baseline."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from policyserve.decisions.files import Origin
from policyserve.decisions.reading.join import FAULTS, WHOLE, Episodes, joined_parts
from policyserve.decisions.reading.progress import reporting
from policyserve.decisions.reading.reader import LogReader, Since, Uri
from policyserve.decisions.verdicts import FEWEST_EPISODES, Returns, difference_interval
from policyserve.errors import InputError
from policyserve.jobs.report.statistics import shared_confidence

_CHANGED = list(FAULTS).index("changed_policy")


@dataclass
class _Side:
    returns: Returns = field(default_factory=Returns)
    left_out: Counter[str] = field(default_factory=Counter)
    versions: set[str] = field(default_factory=set)

    def add(self, episodes: Episodes, own: Any) -> None:
        whole = own & (episodes.fault == WHOLE)
        unknown = own & ~whole & (episodes.fault != _CHANGED)
        self.returns.add(episodes.total[whole], episodes.length[whole])
        self.returns.add_unknown(episodes.total[unknown], episodes.length[unknown])
        self.left_out.update(episodes.count_faults(own))


def log_compare(
    uri: Uri,
    baseline: str,
    *,
    max_regression: float = 0.0,
    since: Since = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Compare the returns in a decision log. It may be called as often as you like.

    Args:
        baseline: The ID of the policy that the others are held against.
        max_regression: How much less than the baseline a policy may earn, and still pass.
        since: Take the episodes that began after this time, or this long ago.

    Returns:
        `results` has each policy's whole `episodes` and their `mean_return`. `verdicts` has pass,
        fail or inconclusive for each policy but the baseline.
    """
    if not (isinstance(max_regression, int | float) and 0 <= max_regression < math.inf):
        raise InputError(
            f"max_regression: expected a number, 0 or more, received {max_regression!r}."
        )
    sides: dict[str, _Side] = defaultdict(_Side, {baseline: _Side()})
    strangers: set[Origin] = set()
    unnamed = 0
    with reporting(progress) as report:
        log = LogReader(uri, report, since)
        reference = log.newest(baseline, "baseline")
        for episodes in joined_parts(log):
            unnamed += len(episodes.unnamed)
            for number in np.unique(episodes.origin):
                if (origin := episodes.origins[number]).fits(reference):
                    sides[origin.policy].add(episodes, episodes.origin == number)
                    sides[origin.policy].versions.add(origin.version)
                else:
                    strangers.add(origin)
    others = sorted(sides.keys() - {baseline})
    confidence = shared_confidence(len(others))
    return {
        "results": [_result(name, sides[name]) for name in (baseline, *others)],
        "verdicts": [
            {"policy": name, "baseline": baseline}
            | _verdict(sides[name].returns, sides[baseline].returns, confidence, max_regression)
            for name in others
        ],
        "notes": _notes(sides, strangers, unnamed),
        "skipped_files": log.skipped,
    }


def _result(policy: str, side: _Side) -> dict[str, Any]:
    count = side.returns.count
    return {
        "policy": policy,
        "versions": sorted(side.versions),
        "episodes": count,
        "mean_return": side.returns.mean if count else None,
        "std_return": math.sqrt(side.returns.squares / (count - 1)) if count > 1 else None,
        "mean_length": side.returns.steps / count if count else None,
        "left_out": {name: side.left_out[name] for name in FAULTS},
    }


def _verdict(
    candidate: Returns, baseline: Returns, confidence: float, max_regression: float
) -> dict[str, Any]:
    interval = difference_interval(candidate, baseline, confidence)
    low, high = interval or (-math.inf, math.inf)
    verdict = "fail" if high < -max_regression else "inconclusive"
    return {
        "verdict": "pass" if low > -max_regression else verdict,
        "difference": candidate.mean - baseline.mean if candidate.count * baseline.count else None,
        "confidence_interval": interval,
        "confidence": confidence,
        "max_regression": max_regression,
    }


def _notes(sides: dict[str, _Side], strangers: set[Origin], unnamed: int) -> list[str]:
    notes = []
    for name, side in sorted(sides.items()):
        if side.returns.count < FEWEST_EPISODES:
            notes.append(f"A verdict needs at least {FEWEST_EPISODES} whole episodes of {name}.")
        elif side.returns.is_outlasted():
            notes.append(
                f"Many episodes of {name} are longer than any that is whole, so its mean return "
                "favours short ones, and it gets no verdict yet."
            )
        if len(side.versions) > 1:
            notes.append(
                f"{name} served {len(side.versions)} versions, which count as one. --since takes "
                "only later episodes."
            )
    if any(side.returns.unknown for side in sides.values()):
        notes.append("Episodes without a whole return are in no mean, but widen the intervals.")
    if strangers:
        names = ", ".join(sorted(f"{origin.policy} ({origin.version})" for origin in strangers))
        notes.append(f"Left out, for having other spaces than the baseline: {names}.")
    if unnamed:
        notes.append(f"{unnamed:,} decisions lack an episode_id or a step.")
    return notes
