"""What each policy did and earned: in all, over time, and for each value of a tag."""

import heapq
from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa

from policyserve.decisions.comparing.plays import MOST_GROUPS, PlayedParts, check_groups, numbered
from policyserve.decisions.reading.join import JoinedEpisodes
from policyserve.decisions.report.buckets import DAY, Buckets, Cells, width_for
from policyserve.decisions.report.times import iso
from policyserve.nests import Array

MOST_MEASURES = 16

Row = dict[str, Any]

_COUNTS = ("decisions", "guarded", "overridden", "episodes", "left_out", "return")
"""The columns that are summed. One for each measure follows."""
_DECISIONS, _GUARDED, _OVERRIDDEN, _EPISODES, _LEFT_OUT, _RETURN = range(len(_COUNTS))
_COLUMNS = len(_COUNTS) + MOST_MEASURES
_MOST_WORST, _MOST_TIMES = 10, 62
_FIRST_EPISODES = 20


class Activity:
    """A return and a measure are those of `log compare`: of whole episodes, over their agents."""

    def __init__(self, by: str | None) -> None:
        self.measures: list[str] = []
        self.has_more_measures = False
        self.first, self.last = np.iinfo(np.int64).max, 0
        self.worst: list[Row] = []
        self._by = by
        self._policies: dict[str | None, int] = {}
        self._values: dict[str | None, int] = {None: 0}
        self._buckets = Buckets()
        self._totals: dict[tuple[int, int], Array] = defaultdict(lambda: np.zeros(_COLUMNS))
        """By policy and value of the tag."""

    def add(self, episodes: JoinedEpisodes) -> None:
        policy = numbered(pa.array([it.policy for it in episodes.origins]), self._policies)
        self._add_decisions(episodes, policy)
        if len(episodes.fault):
            self._add_episodes(episodes, policy[episodes.origin])

    def results(self) -> list[Row]:
        """In the order in which the policies came. Of two that came together, the busier first."""
        groups = self._by_policy()
        everyone = sum(it.sums[:, _DECISIONS].sum() for _, it in groups)
        return [self._row(number, it.sums.sum(axis=0), everyone) for number, it in groups]

    def incumbent(self) -> str | None:
        """The oldest policy that still acted when the newest came, or else the one before it."""
        groups = [(n, it) for n, it in self._by_policy() if it.sums[:, _DECISIONS].any()]
        if not groups:
            return None
        *older, (newest, its) = groups
        met = [n for n, it in older if it.time[-1] + self._buckets.width >= its.time[0]]
        return list(self._policies)[met[0] if met else older[-1][0] if older else newest]

    def by_tag(self) -> list[Row]:
        values, everyone = list(self._values), np.zeros(len(self._values))
        for (_, value), sums in self._totals.items():
            everyone[value] += sums[_DECISIONS]
        return [
            {"tags": {self._by: values[value]}}
            | self._row(policy, self._totals[policy, value], everyone[value])
            for policy, value in sorted(self._totals, key=lambda it: (not it[1], values[it[1]]))
        ]

    def over_time(self) -> tuple[int, list[Row]]:
        """A bucket's width, and a row for each policy in each. Episodes count as they begin."""
        assert self._buckets.cells
        span = self.last - self.first
        # A bucket of part of a day would show the daily cycle, and hide the trend.
        width = width_for(span, _MOST_TIMES, max(self._buckets.width, DAY * (span > 4 * DAY)))
        cells = self._buckets.cells.merged(width)
        starts, places = np.unique(cells.time // width * width, return_inverse=True)
        everyone = np.bincount(places, cells.sums[:, _DECISIONS])
        return width, [
            {"time": iso(starts[places[row]])}
            | self._row(cells.group[row], cells.sums[row], everyone[places[row]])
            for row in np.argsort(places, kind="stable")
        ]

    def _by_policy(self) -> list[tuple[int, Cells]]:
        """Ordered by who had first played a few episodes, since who played the very first is luck.

        Totals would not do: a canary that was promoted soon outplays the policy that it replaced.
        """
        groups = list(self._buckets.cells.by_group()) if self._buckets.cells else []
        played = {number: _played(cells) for number, cells in groups}
        few = min([_FIRST_EPISODES, *(it[-1] for it in played.values())])

        def arrival(number: int, cells: Cells) -> tuple[int, float]:
            place = np.searchsorted(played[number], few)
            return cells.time[place] // self._buckets.width, -played[number][place]

        return sorted(groups, key=lambda it: arrival(*it))

    def _add_decisions(self, episodes: JoinedEpisodes, policy: Array) -> None:
        unnamed = episodes.unnamed[
            np.asarray(episodes.table["refusal"].is_null())[episodes.unnamed]
        ]
        if not len(rows := np.concatenate([episodes.decisions, unnamed])):
            return
        sums = np.zeros((len(rows), _OVERRIDDEN + 1))
        sums[:, _DECISIONS] = 1
        sums[:, _GUARDED] = np.asarray(episodes.table["intervention"].is_valid())[rows]
        sums[: len(episodes.decisions), _OVERRIDDEN] = episodes.overridden
        times = np.asarray(episodes.table["time"]).view(np.int64)[rows]
        self._keep(episodes, rows, policy[episodes.numbers("origin", 0)[rows]], times, sums)

    def _add_episodes(self, episodes: JoinedEpisodes, policy: Array) -> None:
        for name in episodes.measure_names():
            if name not in self.measures:
                self.has_more_measures |= len(self.measures) == MOST_MEASURES
                self.measures = [*self.measures, name][:MOST_MEASURES]
        agents = PlayedParts(episodes, policy)
        whole, returns = agents.whole, agents.returns
        sums = np.zeros((len(whole), _COLUMNS))
        sums[:, _EPISODES], sums[:, _LEFT_OUT], sums[:, _RETURN] = whole, ~whole, whole * returns
        for column, name in enumerate(self.measures, len(_COUNTS)):
            sums[:, column] = whole * agents.over(
                np.add, np.nan_to_num(episodes.measure_total(name))
            )
        # A fallback overrides a step that has no decision.
        lost = episodes.overrides - np.bincount(episodes.episode, episodes.overridden, len(policy))
        sums[:, _OVERRIDDEN] = sums[:, _DECISIONS] = agents.over(np.add, lost)
        starts, rows = episodes.start[agents.earliest], episodes.opening[agents.earliest]
        self._keep(episodes, rows, policy[agents.earliest], starts, sums)
        places = np.flatnonzero(whole)
        places = places[np.argsort(returns[places], kind="stable")[:_MOST_WORST]]
        names, tags = list(self._policies), episodes.tags(rows[places]).to_pylist()
        for place, pairs in zip(places, tags, strict=True):
            self.worst.append(
                {
                    "episode_id": episodes.table["episode_id"][rows[place]].as_py(),
                    "time": iso(starts[place]),
                    "policy": names[policy[agents.earliest[place]]],
                    "tags": dict(pairs or ()),
                    "return": float(returns[place]),
                    "info": dict(
                        zip(self.measures, sums[place, len(_COUNTS) :].tolist(), strict=False)
                    ),
                }
            )
        self.worst = heapq.nsmallest(_MOST_WORST, self.worst, lambda it: (it["return"], it["time"]))

    def _keep(
        self, episodes: JoinedEpisodes, rows: Array, policy: Array, times: Array, sums: Array
    ) -> None:
        self.first, self.last = min(self.first, int(times.min())), max(self.last, int(times.max()))
        few = Cells(policy, times, sums, sums[:, :0], sums[:, :0]).merged(self._buckets.width)
        padded = np.pad(few.sums, ((0, 0), (0, _COLUMNS - sums.shape[1])))
        self._buckets.add(few.group, few.time, padded)
        if not self._by:
            return
        values = numbered(episodes.tag(self._by, rows), self._values)
        check_groups(self._by, self._values)
        pairs, places = np.unique(policy * (MOST_GROUPS + 1) + values, return_inverse=True)
        totals = np.column_stack([np.bincount(places, column) for column in sums.T])
        for pair, row in zip(pairs.tolist(), totals, strict=True):
            self._totals[divmod(pair, MOST_GROUPS + 1)][: len(row)] += row

    def _row(self, policy: int, sums: Array, everyone: float) -> Row:
        decisions, episodes = int(sums[_DECISIONS]), int(sums[_EPISODES])
        mean, *means = (float(it) / episodes if episodes else None for it in sums[_RETURN:])
        return {
            "policy": list(self._policies)[policy],
            "decisions": decisions,
            "share": decisions / max(float(everyone), 1),
            "episodes": episodes,
            "left_out": int(sums[_LEFT_OUT]),
            "mean_return": mean,
            "info": dict(sorted(zip(self.measures, means, strict=False))),
            "guarded_share": float(sums[_GUARDED]) / max(decisions, 1),
            "overridden_share": float(sums[_OVERRIDDEN]) / max(decisions, 1),
        }


def _played(cells: Cells) -> Array:
    """How many episodes had begun by each bucket's end. If none is named, decisions count."""
    begun = cells.sums[:, _EPISODES] + cells.sums[:, _LEFT_OUT]
    return np.cumsum(begun if begun.any() else cells.sums[:, _DECISIONS])
