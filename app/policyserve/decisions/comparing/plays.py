"""Read a log's episodes as plays, with each policy's totals."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from policyserve.decisions.comparing.criteria import Criteria
from policyserve.decisions.comparing.timeline import UNKNOWN, Timeline, play_type
from policyserve.decisions.comparing.verdicts import Comparison
from policyserve.decisions.files import LoggedPolicy
from policyserve.decisions.reading.join import FAULTS, WHOLE, JoinedEpisodes, joined_parts
from policyserve.decisions.reading.reader import LogReader
from policyserve.decisions.reading.runs import changes
from policyserve.errors import InputError
from policyserve.jobs.report.limit_verdicts import Sample
from policyserve.nests import Array
from policyserve.rollouts.measures import Measure

MOST_GROUPS = 1000

_BASELINE = 0
_MOST_LISTED = 30
_RUNNING = [list(FAULTS).index(it) for it in ("missing_step", "unfinished", "missing_reward")]
"""How an episode may look while it runs, and its rows are on their way."""

OverAgents = Callable[[np.ufunc, Array], Array]


@dataclass
class PolicyTotals:
    """Of all its episodes, whoever else was playing."""

    number: int
    returns: Sample = field(default_factory=Sample)
    steps: int = 0
    left_out: Counter[int] = field(default_factory=Counter)
    versions: set[str] = field(default_factory=set)
    actions: int = 0
    overridden: int = 0

    def add(self, plays: Array, faults: Array, actions: Array, overridden: Array) -> None:
        self.left_out.update(faults[~plays["whole"]].tolist())
        self.returns.add(plays["total"][plays["whole"]])
        self.steps += int(plays["length"][plays["whole"]].sum())
        self.actions += int(actions.sum())
        self.overridden += int(overridden.sum())

    def result(self) -> dict[str, Any]:
        count = self.returns.count
        return {
            "versions": sorted(self.versions),
            "episodes": count,
            "mean_return": self.returns.mean if count else None,
            "std_return": math.sqrt(self.returns.squares / (count - 1)) if count > 1 else None,
            "mean_length": self.steps / count if count else None,
            "overridden": self.overridden,
            "overridden_share": self.overridden / max(self.actions, 1),
            "left_out": {name: self.left_out[place] for place, name in enumerate(FAULTS)},
        }


class PlayedParts:
    """The agents that one policy played in one episode, as one. A `policy` of -1 is left out."""

    def __init__(self, episodes: JoinedEpisodes, policy: Array) -> None:
        parts = np.lexsort((episodes.start, policy, episodes.id_number))
        self._parts = parts = parts[policy[parts] >= 0]
        self._first = np.flatnonzero(changes(episodes.id_number[parts]) | changes(policy[parts]))
        self.earliest = parts[self._first]
        ranks = np.where(episodes.fault == WHOLE, len(FAULTS), episodes.fault)
        self.faults = self.over(np.minimum, ranks)
        self.whole = self.faults == len(FAULTS)
        self.returns = self.over(np.add, episodes.total) / np.diff(self._first, append=len(parts))

    def over(self, combine: np.ufunc, values: Array) -> Array:
        return np.asarray(combine.reduceat(values[self._parts], self._first))


class Plays:
    """Close it, to free the file that holds them."""

    def __init__(self, baseline: LoggedPolicy, criteria: Criteria) -> None:
        self.policies = {baseline.policy: PolicyTotals(_BASELINE)}
        self.other_spaces: set[LoggedPolicy] = set()
        self.unnamed = 0
        self._baseline, self._criteria, self._measures = baseline, criteria, criteria.measures()
        self._timeline = Timeline(play_type(len(self._measures)))
        self._strata: dict[str | None, int] = {None: 0}
        self._groups: dict[str | None, int] = {None: 0}
        self._measures_seen: set[str] = set()
        self._tags_seen: set[str] = set()
        self._episodes = self._latest = self._longest = 0

    def read(self, log: LogReader) -> None:
        for episodes in joined_parts(log, lambda file: ("split", "probability")):
            self._add(episodes)

    def close(self) -> None:
        self._timeline.close()

    def check_names(self) -> None:
        """An episode may lack a measure or a tag. If all do, its name is probably misspelt."""
        for limit, measure in zip(self._criteria.limits, self._measures, strict=True):
            if measure.key not in self._measures_seen:
                raise InputError(
                    f"--limit {limit}: the measure {measure.key} never appears in a reward's "
                    f"info. {_those(self._measures_seen)} If it marks a rare event, report it as "
                    "0 when nothing happened."
                )
        if (by := self._criteria.by) and by not in self._tags_seen:
            raise InputError(
                f"--by {by}: no episode has that tag. {_those(self._tags_seen)} Callers give them "
                "as `tags` of `act`."
            )

    def compare(
        self, names: Sequence[str], takes: Callable[[str | None], bool] = lambda split: True
    ) -> list[Comparison]:
        """Each against the baseline, in the episodes whose `split` it takes."""
        has_running = any(it.left_out[fault] for it in self.policies.values() for fault in _RUNNING)
        ended_by = self._latest - self._longest if has_running else None
        comparisons = [
            Comparison(name, self._baseline.policy, self._criteria, list(self._groups), ended_by)
            for name in names
        ]
        strata = [number for split, number in self._strata.items() if takes(split)]
        for plays in self._timeline.stretches():
            taken = np.isin(plays["stratum"], strata)
            for name, comparison in zip(names, comparisons, strict=True):
                number = self.policies[name].number if name in self.policies else -1
                pair = plays[taken & np.isin(plays["policy"], (_BASELINE, number))]
                comparison.add(pair, pair["policy"] != _BASELINE)
        return comparisons

    def _add(self, episodes: JoinedEpisodes) -> None:
        """A play for each episode and policy. Its return is the mean over the agents it played."""
        self.unnamed += len(episodes.unnamed)
        numbers = np.full(len(episodes.origins), -1)
        for place in np.unique(episodes.origin):
            numbers[place] = self._number(episodes.origins[place])
        policy, named = numbers[episodes.origin], episodes.id_number
        if not (policy >= 0).any():
            return
        played = PlayedParts(episodes, policy)
        earliest, over_agents, faults = played.earliest, played.over, played.faults
        starts = np.minimum.reduceat(episodes.start, np.flatnonzero(changes(named)))
        plays = np.zeros(len(earliest), self._timeline.type)
        plays["start"] = starts[named[earliest]]
        plays["end"] = over_agents(np.maximum, episodes.end)
        plays["episode"], plays["policy"] = self._episodes + named[earliest], policy[earliest]
        plays["stratum"], plays["probability"] = (it[earliest] for it in self._choices(episodes))
        plays["total"] = played.returns
        plays["length"] = over_agents(np.maximum, episodes.env_length)
        plays["whole"] = played.whole
        if self._criteria.by:
            plays["group"] = self._groups_of(episodes, self._criteria.by, earliest)
        if self._measures:
            self._measures_seen.update(episodes.measure_names())
        for place, measure in enumerate(self._measures):
            plays["measures"][:, place] = _measured(episodes, measure, over_agents)
        self._episodes += len(starts)
        self._latest = max(self._latest, int(plays["end"].max()))
        durations = (plays["end"] - plays["start"])[plays["whole"]]
        self._longest = int(durations.max(initial=self._longest))
        counts = faults, *(over_agents(np.add, it) for it in (episodes.length, episodes.overrides))
        for it in self.policies.values():
            own = plays["policy"] == it.number
            it.add(plays[own], *(column[own] for column in counts))
        self._timeline.add(plays)

    def _number(self, origin: LoggedPolicy) -> int:
        if not origin.plays_like(self._baseline):
            self.other_spaces.add(origin)
            return -1
        policy = self.policies.setdefault(origin.policy, PolicyTotals(len(self.policies)))
        policy.versions.add(origin.version)
        return policy.number

    def _choices(self, episodes: JoinedEpisodes) -> tuple[Array, Array]:
        """Each agent's stratum and probability, from its step 0."""
        strata, chances = np.full(len(episodes.fault), UNKNOWN), np.zeros(len(episodes.fault))
        if len(rows := episodes.first[begun := episodes.first >= 0]):
            splits = episodes.table["split"].take(rows).combine_chunks()
            strata[begun] = numbered(splits, self._strata)
            chances[begun] = episodes.numbers("probability", 0.0)[rows]
        return strata, chances

    def _groups_of(self, episodes: JoinedEpisodes, by: str, chosen: Array) -> Array:
        if by not in self._tags_seen:
            self._tags_seen.update(pc.unique(episodes.tags().keys).to_pylist())
        groups = numbered(episodes.tag(by).take(chosen), self._groups)
        check_groups(by, self._groups)
        return groups


def check_groups(by: str, numbers: dict[str | None, int]) -> None:
    if len(numbers) > MOST_GROUPS + 1:
        raise InputError(
            f"--by {by}: that tag has more than {MOST_GROUPS:,} values. Choose one that many "
            "episodes share, or take fewer with --where."
        )


def numbered(texts: pa.Array, numbers: dict[str | None, int]) -> Array:
    """It adds those that `numbers` lacks."""
    coded = texts.dictionary_encode(null_encoding="encode")
    known = [numbers.setdefault(it, len(numbers)) for it in coded.dictionary.to_pylist()]
    return np.asarray(pa.array(known).take(coded.indices))


def _measured(episodes: JoinedEpisodes, measure: Measure, over_agents: OverAgents) -> Array:
    """Of each play, as a job would reduce it. NaN if it has no value."""
    if measure.reduction == "sum":
        return over_agents(np.add, np.nan_to_num(episodes.measure_total(measure.key)))
    (values, episode), count = episodes.measure(measure.key), len(episodes.fault)
    if measure.reduction == "max":
        np.fmax.at(most := np.full(count, np.nan), episode, values)
        return over_agents(np.fmax, most)
    if measure.reduction == "last":
        values, episode = values[last := np.roll(changes(episode), -1)], episode[last]
    totals, counts = (over_agents(np.add, np.bincount(episode, it, count)) for it in (values, None))
    return np.asarray(totals / np.where(counts, counts, np.nan))


def _those(names: set[str]) -> str:
    return f"Those that appear are {sorted(names)[:_MOST_LISTED]}." if names else "None does."
