"""`log compare`: what each policy earned in service, beside a baseline."""

import math
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from policyserve.decisions.comparing.timeline import PLAY, UNKNOWN, Timeline
from policyserve.decisions.comparing.verdicts import Comparison
from policyserve.decisions.files import LoggedPolicy
from policyserve.decisions.reading.join import FAULTS, WHOLE, JoinedEpisodes, changes, joined_parts
from policyserve.decisions.reading.reader import LogReader, Since, Uri
from policyserve.decisions.reading.where import Where
from policyserve.errors import InputError
from policyserve.jobs.report.statistics import shared_confidence
from policyserve.nests import Array
from policyserve.process.progress import reporting

_BASELINE = 0


def log_compare(
    uri: Uri,
    baseline: str,
    *,
    max_regression: float = 0.0,
    since: Since = None,
    where: Where = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Compare the returns in a decision log. It may be called as often as you like.

    Args:
        baseline: The ID of the policy that the others are held against.
        max_regression: How much less than the baseline a policy may earn, and still pass.
        since: Take the episodes that began after this time, or this long ago.

    Returns:
        `results` has each policy's whole `episodes` and their `mean_return`. `verdicts` has pass,
        fail or inconclusive for each policy but the baseline, with its `reason`. A verdict rests
        only on the times when both played.
    """
    if not (isinstance(max_regression, int | float) and 0 <= max_regression < math.inf):
        raise InputError(
            f"max_regression: expected a number, 0 or more, received {max_regression!r}."
        )
    with reporting(progress) as report, closing(Timeline()) as timeline:
        log = LogReader(uri, report, since, where)
        totals = _Totals(log.newest(baseline, "baseline"))
        for episodes in joined_parts(log, lambda file: ("split", "probability")):
            timeline.add(totals.add(episodes))
        others = {
            name: Comparison(name, baseline) for name in sorted(totals.policies.keys() - {baseline})
        }
        for plays in timeline.stretches():
            for name, other in others.items():
                pair = plays[np.isin(plays["policy"], (_BASELINE, totals.policies[name].number))]
                other.add(pair, pair["policy"] != _BASELINE)
    confidence = shared_confidence(len(others))
    verdicts = [other.verdict(confidence, max_regression) for other in others.values()]
    return {
        "results": [{"policy": it} | totals.policies[it].result() for it in (baseline, *others)],
        "verdicts": verdicts,
        "notes": totals.notes()
        + [
            f"The log names no alias that chose {it['policy']}, so its verdict assumes that it "
            f"and {baseline} had the same kind of callers."
            for it in verdicts
            if it["episodes"] and not it["chosen_by_alias"]
        ],
        "skipped_files": log.skipped,
    }


@dataclass
class _PolicyTotals:
    """Of all its episodes, whoever else was playing."""

    number: int
    count: int = 0
    mean: float = 0.0
    squares: float = 0.0
    steps: int = 0
    left_out: Counter[int] = field(default_factory=Counter)
    versions: set[str] = field(default_factory=set)

    def add(self, plays: Array, faults: Array) -> None:
        self.left_out.update(faults[~plays["whole"]].tolist())
        if len(returns := plays["total"][plays["whole"]]):
            count, gap = self.count + len(returns), float(returns.mean()) - self.mean
            self.squares += len(returns) * (float(returns.var()) + gap**2 * self.count / count)
            self.mean += gap * len(returns) / count
            self.count = count
            self.steps += int(plays["length"][plays["whole"]].sum())

    def result(self) -> dict[str, Any]:
        return {
            "versions": sorted(self.versions),
            "episodes": self.count,
            "mean_return": self.mean if self.count else None,
            "std_return": math.sqrt(self.squares / (self.count - 1)) if self.count > 1 else None,
            "mean_length": self.steps / self.count if self.count else None,
            "left_out": {name: self.left_out[place] for place, name in enumerate(FAULTS)},
        }


class _Totals:
    def __init__(self, baseline: LoggedPolicy) -> None:
        self.policies = {baseline.policy: _PolicyTotals(_BASELINE)}
        self._baseline = baseline
        self._strata: dict[str | None, int] = {None: 0}
        self._other_spaces: set[LoggedPolicy] = set()
        self._unnamed = self._episodes = 0

    def add(self, episodes: JoinedEpisodes) -> Array:
        """Gives a play for each episode and policy: the mean over the agents that it played."""
        self._unnamed += len(episodes.unnamed)
        numbers = np.full(len(episodes.origins), -1)
        for place in np.unique(episodes.origin):
            numbers[place] = self._number(episodes.origins[place])
        policy, named = numbers[episodes.origin], episodes.id_number
        parts = np.lexsort((episodes.start, policy, named))
        if not len(parts := parts[policy[parts] >= 0]):
            return np.empty(0, PLAY)
        first = np.flatnonzero(changes(named[parts]) | changes(policy[parts]))
        earliest = parts[first]

        def over_agents(combine: np.ufunc, values: Array) -> Array:
            return np.asarray(combine.reduceat(values[parts], first))

        ranks = np.where(episodes.fault == WHOLE, len(FAULTS), episodes.fault)
        faults = over_agents(np.minimum, ranks)
        starts = np.minimum.reduceat(episodes.start, np.flatnonzero(changes(named)))
        plays = np.empty(len(first), PLAY)
        plays["start"], plays["end"] = (
            starts[named[earliest]],
            over_agents(np.maximum, episodes.end),
        )
        plays["episode"], plays["policy"] = self._episodes + named[earliest], policy[earliest]
        plays["stratum"], plays["probability"] = (it[earliest] for it in self._choices(episodes))
        plays["total"] = over_agents(np.add, episodes.total) / np.diff(first, append=len(parts))
        plays["length"] = over_agents(np.maximum, episodes.length)
        plays["whole"] = faults == len(FAULTS)
        self._episodes += len(starts)
        for it in self.policies.values():
            own = plays["policy"] == it.number
            it.add(plays[own], faults[own])
        return plays

    def notes(self) -> list[str]:
        notes = [
            f"{name} served {len(it.versions)} versions, which count as one. --since takes only "
            "later episodes."
            for name, it in sorted(self.policies.items())
            if len(it.versions) > 1
        ]
        if any(it.left_out for it in self.policies.values()):
            notes.append("Episodes that are left out are in no mean, but widen the intervals.")
        if self._other_spaces:
            names = ", ".join(sorted(f"{it.policy} ({it.version})" for it in self._other_spaces))
            notes.append(f"Left out, for having other spaces than the baseline: {names}.")
        if self._unnamed:
            notes.append(f"{self._unnamed:,} decisions lack an episode_id or a step.")
        return notes

    def _number(self, origin: LoggedPolicy) -> int:
        if not origin.fits(self._baseline):
            self._other_spaces.add(origin)
            return -1
        policy = self.policies.setdefault(origin.policy, _PolicyTotals(len(self.policies)))
        policy.versions.add(origin.version)
        return policy.number

    def _choices(self, episodes: JoinedEpisodes) -> tuple[Array, Array]:
        """Each agent's stratum and probability, from its step 0."""
        strata, chances = np.full(len(episodes.fault), UNKNOWN), np.zeros(len(episodes.fault))
        if len(rows := episodes.first[begun := episodes.first >= 0]):
            splits = episodes.table["split"].take(rows).combine_chunks()
            splits = splits.dictionary_encode(null_encoding="encode")
            texts = splits.dictionary.to_pylist()
            known = pa.array([self._strata.setdefault(it, len(self._strata)) for it in texts])
            strata[begun] = known.take(splits.indices)
            chances[begun] = episodes.numbers("probability", 0.0)[rows]
        return strata, chances
