"""Run a policy on logged decisions, with what the logged policy was given."""

import copy
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from policyserve import nests, spaces
from policyserve.decisions.columns import array_sizes, from_column
from policyserve.decisions.reading.join import JoinedEpisodes
from policyserve.decisions.reading.runs import changes
from policyserve.errors import InputError
from policyserve.nests import Array, Nest
from policyserve.policy.batch import Batch, PolicyOutput
from policyserve.policy.function import PolicyFunction
from policyserve.policy.noise import fresh_seeds
from policyserve.rollouts.players.baselines import BaselineActor, BaselineFault

_BATCH_ROWS, _BATCH_NUMBERS = 2048, 2**21


class Answers(NamedTuple):
    rows: Array
    """Of the table: those that the candidate could act on."""
    actions: Nest
    probabilities: Nest


Candidate = PolicyFunction | BaselineActor


def answer(candidate: Candidate, episodes: JoinedEpisodes, taken: Array) -> Answers | None:
    """`taken` is true at the table's rows that are wanted.

    A sampled decision is sampled again from its seed, so that the logged policy agrees with itself.
    """
    if not taken.any() or "seed" not in episodes.table.column_names:
        return None
    table, usable = episodes.table, taken.copy()
    if candidate.cannot_explore:
        usable &= ~explored(table)
    if candidate.agents:
        usable &= np.asarray(pc.is_in(table["agent_id"], pa.array(candidate.agents)))
    if candidate.memory is None:
        rows = np.concatenate([episodes.decisions, episodes.unnamed])
        rows = rows[usable[rows]]
        return _play(candidate, table.take(rows), rows) if len(rows) else None

    # What the caller said was the last reward, or else what it reported as that.
    rewards = episodes.numbers("prev_reward", np.nan)[episodes.decisions]
    follows = ~changes(episodes.episode) & (episodes.step == np.roll(episodes.step, 1) + 1)
    rewards = np.where(np.isnan(rewards) & follows, np.roll(episodes.earned, 1), rewards)
    rewards[episodes.step == 0] = 0.0
    usable = usable[episodes.decisions]
    if isinstance(candidate, PolicyFunction) and candidate.lookback.rewards:
        usable &= ~np.isnan(rewards)
    bridged, unused = _fallbacks(episodes)
    usable = _unbroken(episodes, usable & (follows | bridged | (episodes.step == 0)))
    if not usable.any():
        return None
    rows = episodes.decisions[usable]
    table = table.take(rows)
    told = _prev_actions(episodes, follows, candidate.action_space)[usable]
    facts = episodes.episode[usable], rewards[usable], told, unused[usable]
    return _play(candidate, table, rows, _Memories(candidate, table, *facts))


def _fallbacks(episodes: JoinedEpisodes) -> tuple[Array, Array]:
    """After a fallback, a caller goes on from the last state that it got.

    Gives the decisions that no unlogged step's state went into, and those whose state was not used.
    """
    seen = episodes.numbers("steps_seen", -1)[episodes.decisions]
    told = np.asarray(episodes.table["prev_action"].is_valid())[episodes.decisions] & (seen >= 0)
    begins, added = changes(episodes.episode), seen - np.roll(seen, 1)
    bridged = told & np.where(begins, seen == 0, (added == 0) | (added == 1))
    return bridged, np.roll(told & ~begins & (added == 0), -1)


def _prev_actions(episodes: JoinedEpisodes, follows: Array, space: spaces.Space) -> Array:
    """For each decision, what the caller said was done before it, or else reported as that."""
    found = np.full(len(follows), None, object)
    reported = np.where(follows & np.roll(episodes.overridden, 1), np.roll(episodes.rewards, 1), -1)
    for name, rows in (("applied_action", reported), ("prev_action", episodes.decisions)):
        if name in episodes.table.column_names:
            column = episodes.table[name]
            places = np.flatnonzero((rows >= 0) & np.asarray(column.is_valid())[rows])
            actions = from_column(column.take(rows[places]), space)
            for row, place in enumerate(places):
                found[place] = nests.take(actions, slice(row, row + 1))
    return found


def _unbroken(episodes: JoinedEpisodes, usable: Array) -> Array:
    """The decisions that are usable, as all before them in their episode are."""
    faults = (~usable).cumsum()
    first = np.searchsorted(episodes.episode, episodes.episode)
    return np.asarray(usable[first] & (faults == faults[first]))


class _Memories:
    """Of each episode, for the rows in turn."""

    def __init__(
        self,
        candidate: Candidate,
        table: pa.Table,
        episode: Array,
        rewards: Array,
        prev_actions: Array,
        unused: Array,
    ) -> None:
        assert candidate.memory is not None
        self._layout, self._rewards = candidate.memory, rewards
        self._prev_actions, self._unused = prev_actions, unused
        self._episode = np.unique(episode, return_inverse=True)[1]
        self._records = self._layout.initial(int(self._episode.max()) + 1)
        self._done = from_column(table["module_action"], candidate.action_space)
        self._given = from_column(table["action"], candidate.action_space)

    def recall(self, rows: Array, batch: Batch) -> None:
        batch.memory, batch.prev_rewards = self._records[self._episode[rows]], self._rewards[rows]
        if isinstance(self._layout, BaselineActor):
            # A rule changes its memory in place, so a copy plays the step that is then forgotten.
            for place in np.flatnonzero(self._unused[rows]):
                batch.memory[place] = _copy_of(batch.memory[place])
        if any(it is not None for it in self._prev_actions[rows]):
            batch.prev_actions = list(self._prev_actions[rows])

    def keep(self, rows: Array, outcome: PolicyOutput) -> None:
        """The next observation followed from what was done, and not from the candidate's choice."""
        assert outcome.memory is not None
        if not isinstance(self._layout, BaselineActor):
            self._layout.replace_last_actions(outcome.memory, nests.take(self._done, rows))
            self._layout.keep_given(outcome.memory, nests.take(self._given, rows))
        used = ~self._unused[rows]
        self._records[self._episode[rows[used]]] = outcome.memory[used]


def _copy_of(rule: Any) -> Any:
    """It shares the attributes that cannot be copied, such as a lock, as a served rule does."""
    copies: dict[int, Any] = {}
    for value in getattr(getattr(rule, "__self__", rule), "__dict__", {}).values():
        try:
            copy.deepcopy(value)
        except Exception:
            copies[id(value)] = value
    try:
        return copy.deepcopy(rule, copies)
    except TypeError:  # all episodes share such a rule, so it has no state
        return rule


def explored(table: pa.Table) -> Array:
    """In format 1, only a decision that explored had a seed."""
    return np.asarray(pc.coalesce(table["explored"], table["seed"].is_valid()))


def _play(
    candidate: Candidate, table: pa.Table, rows: Array, memories: _Memories | None = None
) -> Answers:
    """With a memory, every episode's step 0 comes first, then every step 1, and so on."""
    space = candidate.observation_space
    structure, logged = spaces.structure(space), table["observation"].combine_chunks()
    most_rows = min(_BATCH_ROWS, 1 + _BATCH_NUMBERS // max(1, sum(array_sizes(space))))
    sampled, seeds = explored(table), np.asarray(table["seed"].fill_null(0))
    seeds = np.where(table["seed"].is_valid(), seeds, fresh_seeds(len(seeds)))
    agents = np.asarray(table["agent_id"]) if candidate.agents else None
    include = ("probabilities",) if "probabilities" in candidate.includes else ()
    turns = sampled + (2 * np.asarray(table["step"]) if memories else 0)
    order = np.argsort(turns, kind="stable")
    actions, probabilities = [], []
    for turn in np.split(order, np.flatnonzero(np.diff(turns[order])) + 1):
        for start in range(0, len(turn), most_rows):
            at = turn[start : start + most_rows]
            observations = nests.map_leaves(
                lambda part, leaf: leaf.astype(part.dtype),
                structure,
                from_column(logged.take(at), space),
            )
            batch = Batch(observations, len(at), include=include)
            if sampled[at[0]]:
                batch.seeds = seeds[at]
            elif candidate.random_when_greedy:
                batch.greedy_seeds = seeds[at]
            batch.agents = None if agents is None else agents[at].tolist()
            if memories:
                memories.recall(at, batch)
            try:
                outcome = candidate(batch)
            except BaselineFault as fault:
                row = table.slice(at[fault.row], 1).to_pylist()[0]
                raise InputError(
                    f"In the episode {row['episode_id']!r}, at step {row['step']}, {fault}"
                ) from fault
            if memories:
                memories.keep(at, outcome)
            actions.append(outcome.actions)
            probabilities.append(outcome.included.get("probabilities"))
    chances = nests.concatenate(probabilities) if include else None
    return Answers(rows[order], nests.concatenate(actions), chances)
