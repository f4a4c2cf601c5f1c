"""Join decisions with their rewards, and tell which episodes are whole."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from policyserve import nests
from policyserve.decisions.columns import digests, from_column
from policyserve.decisions.files import (
    INFO,
    NO_AGENTS,
    OUTCOME,
    REWARDS,
    TAGS,
    LogFile,
    LoggedPolicy,
)
from policyserve.decisions.reading import teams
from policyserve.decisions.reading.partition import parts
from policyserve.decisions.reading.reader import LogReader
from policyserve.decisions.reading.runs import changes, places_in_runs
from policyserve.decisions.reading.where import TagFilter, look_up
from policyserve.nests import Array

FAULTS = {
    "refused": "with a step that the policy refused or failed",
    "changed_policy": "that changed policy part way",
    "conflicting": "with a step that was reported in two ways",
    "missing_step": "with a missing step",
    "unfinished": "without an end",
    "missing_reward": "with a missing reward",
}
"""Why an episode is left out. It is counted under the first that holds."""
WHOLE = -1

_DIGEST = "action_digest"
"""Of a decision's `action` or a reward's `applied_action`. It has one type whatever the space."""
_OF_ONE_KIND = OUTCOME | {"refusal": pa.string(), "tags": TAGS, "info": INFO, _DIGEST: pa.uint64()}
_OF_ONE_KIND |= {"module_id": pa.string()}
JOIN_COLUMNS = ["time", "episode_id", "step", "agent_id", *_OF_ONE_KIND]

_OF_A_TEAM = ("refused", "changed_policy", "missing_step")
"""These faults of an env step are those of every agent in the episode."""
_NEVER = np.iinfo(np.int64).max


class Events:
    """Every kind of row in one kind of table. A decision has no `reward` and no `refusal`."""

    def __init__(self) -> None:
        self.origins: list[LoggedPolicy] = []
        """A row's `origin` is a place in this list."""

    def table(self, origin: LoggedPolicy, rows: pa.Table) -> pa.Table:
        if origin not in self.origins:
            self.origins.append(origin)
        elif origin.unsquashes_to is not None:  # an earlier file of this version may not say
            self.origins[self.origins.index(origin)] = origin
        for name, of_type in _OF_ONE_KIND.items():
            if name not in rows.column_names:
                rows = rows.append_column(name, pa.nulls(len(rows), of_type))
        number = pa.scalar(self.origins.index(origin), pa.int32())
        return rows.append_column("origin", pa.repeat(number, len(rows)))


def joined_parts(
    log: LogReader,
    more_columns: Callable[[LogFile], Sequence[str]] = lambda file: (),
    reduce: Callable[[LogFile, pa.Table], pa.Table] = lambda file, rows: rows,
) -> Iterator["JoinedEpisodes"]:
    """Every episode that the log's `since` and `where` take is in exactly one of these.

    `reduce` gives what to keep of each file's rows.
    """
    events, total, done, matched = Events(), 0, 0, False

    def read(file: LogFile) -> tuple[LoggedPolicy, pa.Table]:
        wanted = [*JOIN_COLUMNS, *more_columns(file)]
        action = "applied_action" if file.kind == REWARDS else "action"
        rows = log.recent(file.read([*wanted, action]))
        if action in rows.column_names:
            rows = rows.append_column(_DIGEST, digests(rows[action], file.origin.action_space))
        rows = rows.select([it for it in rows.column_names if it in wanted])
        return file.origin, reduce(file, rows)

    def tables() -> Iterator[pa.Table]:
        nonlocal total
        for origin, rows in log.each(read):
            total += len(rows)
            yield events.table(origin, rows)

    for part in parts(tables()):
        episodes = JoinedEpisodes(part, events.origins, log.since is not None, log.where)
        matched |= not episodes.is_empty
        yield episodes
        done += len(part)
        log.report("rows joined", done, total)
    if log.where and not matched:
        raise log.nothing_matches()


class JoinedEpisodes:
    """With several agents, each agent's part of an episode is one of these episodes.

    Attributes:
        unnamed: The table's rows of the decisions that lack an `episode_id` or a `step`.
        decisions: Its rows of the others, by episode and step. Of a retried step, the last.
        rewards: For each of those, the row of its reward, or -1.
        episode, step: For each of those, its episode's number, and the agent's own count of steps.
        env_step: For each of those, the `step` that was logged. Only `act_agents` makes it differ.
        earned: For each of those, the sum of the rewards until the agent's next action, or NaN.
        origin, fault, length, total: For each episode, the policy that began it, a place in
            FAULTS or WHOLE, its steps so far, and the sum of its rewards so far.
        by_team, env_length: For each episode, whether `act_agents` played it, and the env's steps.
        closing: For each episode, the row of the reward that ended it, or -1.
        start, end: For each episode, the times of its first and last rows, in microseconds.
        first: For each episode, the row of step 0 at the policy that began it, or -1.
        opening: For each episode, the first row of its earliest step, of any kind.
        id_number: For each episode, a count from 0 that the agents of one `episode_id` share.
        overridden: For each of `decisions`, whether another action was applied in its place.
        overrides: For each episode, how many steps were, including those with no decision.

    An episode's tags are those of its first step that has any. The table also holds the rows of
    episodes that `from_their_start` and `where` pass over, which no attribute points to.
    """

    opening: Array
    fault: Array

    def __init__(
        self,
        table: pa.Table,
        origins: list[LoggedPolicy],
        from_their_start: bool = False,
        where: TagFilter | None = None,
    ):
        self.table, self.origins = table, origins
        steps = self.numbers("step", -1)
        is_reward, is_refusal = (np.asarray(table[it].is_valid()) for it in ("reward", "refusal"))
        kind = 1 + is_reward.astype(np.int8) - is_refusal
        named = np.asarray(table["episode_id"].is_valid()) & (steps >= 0)
        self.unnamed = np.flatnonzero(~named & ~is_reward)

        ids = _codes(table["episode_id"])
        episodes = ids * (len(table) + 1) + _codes(table["agent_id"])
        shared = teams.team_rows(table, ids, episodes, kind == 1, named)
        if from_their_start:
            named &= np.isin(episodes, episodes[named & ~is_reward & (steps == 0)])
        team_of = np.full(ids.max(initial=0) + 1, -1)
        if len(shared):
            together = table.select([*JOIN_COLUMNS, "origin"]).take(shared)
            together = teams.as_one_agent(together, origins)
            team = JoinedEpisodes(together, origins, from_their_start)
            team_of[ids[shared[team.opening]]] = np.arange(len(team.opening))
            acts = np.isin(episodes[shared], episodes[shared[kind[shared] == 1]])
            named[shared] = (team_of[ids[shared]] >= 0) & acts
        rows = np.flatnonzero(named)
        times = np.asarray(table["time"].cast(pa.int64()))
        rows = rows[np.lexsort((times[rows], kind[rows], steps[rows], episodes[rows]))]
        self._tag_rows = _tag_rows(table, rows, episodes[rows])
        if len(shared):
            self._tag_rows[shared] = shared[team._tag_rows]
        if where:
            accepted = where.accepts(table["tags"])[self._tag_rows]
            rows, self.unnamed = rows[accepted[rows]], self.unnamed[accepted[self.unnamed]]
        # From here on, arrays follow `rows`: a step's refusals, its decisions, then its rewards.
        steps, times = steps[rows], times[rows]
        is_refusal, is_decision, is_reward = (kind[rows] == it for it in range(3))
        begins = changes(episodes[rows])
        new_step = begins | changes(steps)
        repeats = ~(new_step | changes(kind[rows]))
        last_of_its_kind = ~np.roll(repeats, -1)
        episode, slot = begins.cumsum() - 1, new_step.cumsum() - 1
        starts = np.flatnonzero(begins)

        def over_episodes(combine: np.ufunc, values: Array) -> Array:
            return np.asarray(combine.reduceat(values, starts))

        self.start, self.end = (over_episodes(it, times) for it in (np.minimum, np.maximum))
        self.id_number = changes(ids[rows][starts]).cumsum() - 1
        flagged = (self.numbers("terminated", False) | self.numbers("truncated", False))[rows]
        end = over_episodes(np.minimum, np.where(flagged, steps, _NEVER))
        ended, within = end != _NEVER, steps <= end[episode]
        self.env_length = np.where(ended, end, over_episodes(np.maximum, steps)) + 1
        self.by_team = np.isin(rows[starts], shared)

        decided, rewarded = last_of_its_kind & is_decision, last_of_its_kind & is_reward
        reward_rows = np.full(len(rows), -1)
        reward_rows[slot[rewarded]] = rows[rewarded]
        reward_rows[slot[flagged]] = rows[flagged]  # which has the final observation
        self.decisions, self.rewards = rows[decided], reward_rows[slot[decided]]
        self.episode, self.env_step = episode[decided], steps[decided]
        self.step = self.env_step
        self.opening, self.closing = rows[starts], np.full(len(starts), -1)
        self.closing[episode[flagged & within]] = rows[flagged & within]
        self._rewarded = reward_rows[slot[rewarded]], episode[rewarded]

        answered = np.full(len(rows), -1)
        answered[slot[decided]] = rows[decided]
        digest, reports = self.numbers(_DIGEST, 0), reward_rows[slot]
        overridden = (reports >= 0) & np.asarray(table[_DIGEST].is_valid())[reports]
        is_answered = answered[slot] >= 0
        overridden &= ~is_answered | (digest[answered[slot]] != digest[reports])
        self.overridden = overridden[decided]
        self.overrides = over_episodes(np.add, overridden & new_step)
        turns = over_episodes(np.add, new_step & within & (is_answered | overridden))
        self.length = np.where(self.by_team, turns, self.env_length)

        values, origin = self.numbers("reward", 0.0)[rows], self.numbers("origin", 0)[rows]
        self.total = over_episodes(np.add, np.where(rewarded, values, 0.0))
        self.earned = np.where(self.rewards < 0, np.nan, self.numbers("reward", 0.0)[self.rewards])
        first = starts.copy()
        first[self.episode[::-1]] = np.flatnonzero(decided)[::-1]  # a reward may reach any policy
        # A policy that refuses an episode has lost it, even if another then plays it.
        policy = np.array([it.policy for it in origins])
        passed_on = is_refusal[starts] & (times[starts] == self.start)
        passed_on &= policy[origin[starts]] != policy[origin[first]]
        first[passed_on] = starts[passed_on]
        self.origin = origin[first]
        self.first = np.where((steps[first] == 0) & ~is_reward[first], rows[first], -1)
        unanswered = is_refusal & within & ~np.isin(slot, slot[decided])
        # Of a team whose decisions were all lost, only the steps in which nobody acted are left.
        unanswered &= np.asarray(pc.not_equal(table["refusal"], NO_AGENTS).fill_null(True))[rows]
        disagrees = is_reward & (~within | (repeats & changes(values)))
        disagrees[repeats & is_decision] = self._observations_differ(rows, repeats & is_decision)
        faults = {
            "refused": passed_on | over_episodes(np.logical_or, unanswered),
            "changed_policy": over_episodes(
                np.logical_or, is_decision & (origin != self.origin[episode])
            ),
            "conflicting": over_episodes(np.logical_or, disagrees) | (self.length == 0),
            "missing_step": over_episodes(np.add, decided & within) != self.length,
            "unfinished": ~ended,
            "missing_reward": over_episodes(np.add, rewarded & is_answered) != self.length,
        }
        if len(shared):
            own, its = self.by_team, team_of[ids[self.opening[self.by_team]]]
            for name in _OF_A_TEAM:
                faults[name][own] |= team.fault[its] == list(FAULTS).index(name)
            # A step's rewards come together, and a waiting agent may have had one among them.
            faults["missing_reward"][own] |= team._lacks_rewards(its, steps[first][own], end[own])
            self._begin_with(team, its, shared)
            lost = np.zeros(len(table), np.int64)
            lost[shared] = teams.steps_lost_before(together, ids[shared])
            counted = places_in_runs(self.episode) + lost[self.decisions]
            self.step = np.where(own[self.episode], counted, self.env_step)
            # What an agent earns while it waits for its turn belongs to its last action.
            last = decided.cumsum() - 1
            waits = rewarded & ~is_answered & own[episode] & (last >= 0)
            waits &= self.episode[last] == episode if len(self.episode) else False
            np.add.at(self.earned, last[waits], values[waits])
        self.fault = np.select([faults[name] for name in FAULTS], range(len(FAULTS)), WHOLE)

    @property
    def is_empty(self) -> bool:
        return not (len(self.fault) or len(self.unnamed))

    def numbers(self, column: str, null: Any) -> Array:
        return np.asarray(self.table[column].fill_null(null))

    def tags(self, rows: Array | None = None) -> pa.Array:
        """Of each episode, or else of the episodes of those rows. An unnamed row has its own."""
        chosen = self._tag_rows[self.opening if rows is None else rows]
        return self.table["tags"].take(chosen).combine_chunks()

    def tag(self, name: str, rows: Array | None = None) -> pa.Array:
        """As `tags`, but one tag's value, or null."""
        return look_up(self.tags(rows), name)

    def measure_names(self) -> list[str]:
        infos = self.table["info"].take(self._rewarded[0]).combine_chunks()
        return sorted(pc.unique(infos.keys).to_pylist())

    def measure(self, name: str) -> tuple[Array, Array]:
        """What the rewards that have it say, by episode and step, and the episode of each."""
        rows, episode = self._rewarded
        values = np.asarray(look_up(self.table["info"], name).fill_null(np.nan))[rows]
        return values[given := ~np.isnan(values)], episode[given]

    def measure_total(self, name: str) -> Array:
        """For each episode, the sum over the rewards that have it, or NaN if none has."""
        (values, episode), count = self.measure(name), len(self.fault)
        totals = np.bincount(episode, values, count)
        return np.where(np.bincount(episode, minlength=count) > 0, totals, np.nan)

    def of(self, accept: Callable[[LoggedPolicy], bool]) -> Array:
        """For each episode, whether the policy that began it is accepted."""
        return np.array([accept(origin) for origin in self.origins], bool)[self.origin]

    def count_faults(self, among: Array) -> dict[str, int]:
        return {name: int((self.fault[among] == i).sum()) for i, name in enumerate(FAULTS)}

    def _begin_with(self, team: "JoinedEpisodes", its: Array, shared: Array) -> None:
        """An agent's part began when its team's episode did. `shared` are that table's rows."""
        own = self.by_team
        self.start[own], self.env_length[own] = team.start[its], team.length[its]
        self.first[own] = np.where(team.first[its] < 0, -1, shared[team.first[its]])
        stayed = teams.whole_policies(self.origins)[self.origin[own]] == team.origin[its]
        self.origin[own] = np.where(stayed, self.origin[own], team.origin[its])

    def _lacks_rewards(self, episodes: Array, first: Array, last: Array) -> Array:
        """Whether any step from `first` to `last` has none. It takes no step to be missing."""
        so_far = np.append(0, (self.rewards < 0).cumsum())
        spans = np.stack([first, np.minimum(last, self.length[episodes] - 1) + 1])
        before, after = so_far.take(np.searchsorted(self.episode, episodes) + spans, mode="clip")
        return np.asarray(after > before)

    def _observations_differ(self, rows: Array, retried: Array) -> Array:
        """A retry repeats its observation. If that was read, an ID that was used again shows."""
        places = np.flatnonzero(retried)
        differ = np.zeros(len(places), bool)
        pairs = rows[places], rows[places - 1]
        for name in (it for it in self.table.column_names if it.partition(":")[0] == "observation"):
            column = self.table[name]  # Layouts gives each space its own
            present = np.asarray(column.is_valid())
            if (both := present[pairs[0]] & present[pairs[1]]).any():
                space = self.origins[self.numbers("origin", 0)[pairs[0][both][0]]].observation_space
                found = (nests.leaves(from_column(column.take(it[both]), space)) for it in pairs)
                for first, second in zip(*found, strict=True):
                    differ[both] |= (first != second).reshape(len(first), -1).any(axis=1)
        return differ


def describe_faults(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {FAULTS[name]}" for name, count in counts.items() if count)


def _tag_rows(table: pa.Table, rows: Array, episodes: Array) -> Array:
    """For each row of the table, the one with its tags. `rows` are the named ones, in order."""
    found = np.arange(len(table))
    tagged = np.asarray(table["tags"].is_valid())[rows]
    if tagged.any():
        begins = changes(episodes)
        episode, firsts = begins.cumsum() - 1, rows[begins]
        earliest = changes(episode[tagged])
        firsts[episode[tagged][earliest]] = rows[tagged][earliest]
        found[rows] = firsts[episode]
    return found


def _codes(column: pa.ChunkedArray) -> Array:
    """Equal for equal texts, and 0 for null."""
    indices = column.combine_chunks().dictionary_encode().indices
    return np.asarray(indices.fill_null(-1), np.int64) + 1
