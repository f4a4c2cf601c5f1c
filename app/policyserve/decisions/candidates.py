"""Run a policy on logged decisions, with what the logged policy was given."""

import logging
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from policyserve import nests, spaces
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.checkpoints.sources import open_checkpoint
from policyserve.decisions.columns import array_sizes, from_column
from policyserve.decisions.files import LoggedPolicy
from policyserve.decisions.reading.join import JoinedEpisodes
from policyserve.errors import InputError
from policyserve.nests import Array, Nest
from policyserve.policy.batch import Batch, PolicyOutput
from policyserve.policy.function import PolicyFunction
from policyserve.policy.noise import fresh_seeds
from policyserve.policy.policy import Policy
from policyserve.rollouts.players.baselines import Baseline, BaselineActor, BaselineFault

logger = logging.getLogger("policyserve")

_BATCH_ROWS, _BATCH_NUMBERS = 2048, 2**21


class Answers(NamedTuple):
    rows: Array
    """Of the table: those that the candidate could act on."""
    actions: Nest
    probabilities: Nest


Candidate = PolicyFunction | BaselineActor


def open_rule(source: Any, logged: LoggedPolicy) -> BaselineActor:
    """A rule has no spaces of its own, so it takes those of the logged policy."""
    rule = Baseline.of(source)
    if rule.target is None:
        raise InputError("source: random agrees by chance alone. Give a policy or a rule.")
    return BaselineActor(rule, rule.source, logged.observation_space, logged.action_space)


def open_candidate(source: Any, module_id: str | None, options: SourceOptions) -> PolicyFunction:
    if isinstance(source, Policy):
        return source._function
    function = open_checkpoint(source, options).build(module_id, device="auto", runtime="auto")
    for note in function.notes:
        logger.warning(note)
    return function


def answer(candidate: Candidate, episodes: JoinedEpisodes, taken: Array) -> Answers | None:
    """`taken` is true at the table's rows that are wanted.

    A sampled decision is sampled again from its seed, so that the logged policy agrees with itself.
    """
    if not taken.any() or "seed" not in episodes.table.column_names:
        return None
    table, usable = episodes.table, taken.copy()
    if candidate.cannot_explore:
        usable &= ~_explored(table)
    if candidate.agents:
        usable &= np.asarray(pc.is_in(table["agent_id"], pa.array(candidate.agents)))
    if candidate.memory is None:
        rows = np.concatenate([episodes.decisions, episodes.unnamed])
        rows = rows[usable[rows]]
        return _play(candidate, table.take(rows), rows) if len(rows) else None

    # What the caller said was the last reward, or else what it reported as that.
    reported = np.where(
        episodes.rewards < 0, np.nan, episodes.numbers("reward", 0)[episodes.rewards]
    )
    rewards = episodes.numbers("prev_reward", np.nan)[episodes.decisions]
    rewards = np.where(np.isnan(rewards), np.roll(reported, 1), rewards)
    rewards[episodes.step == 0] = 0.0
    usable = usable[episodes.decisions]
    if isinstance(candidate, PolicyFunction) and candidate.lookback.rewards:
        usable &= ~np.isnan(rewards)
    usable = _unbroken(episodes, usable)
    if not usable.any():
        return None
    rows = episodes.decisions[usable]
    table = table.take(rows)
    memories = _Memories(candidate, table, episodes.episode[usable], rewards[usable])
    return _play(candidate, table, rows, memories)


def _unbroken(episodes: JoinedEpisodes, usable: Array) -> Array:
    """The decisions whose episode is there, and usable, from step 0 up to them."""
    before = usable.cumsum() - usable
    first = np.searchsorted(episodes.episode, episodes.episode)
    return np.asarray(usable & (before - before[first] == episodes.step))


class _Memories:
    """Of each episode, for the rows in turn."""

    def __init__(
        self, candidate: Candidate, table: pa.Table, episode: Array, rewards: Array
    ) -> None:
        assert candidate.memory is not None
        self._layout, self._rewards = candidate.memory, rewards
        self._episode = np.unique(episode, return_inverse=True)[1]
        self._records = self._layout.initial(int(self._episode.max()) + 1)
        self._done = from_column(table["module_action"], candidate.action_space)
        self._given = from_column(table["action"], candidate.action_space)

    def recall(self, rows: Array, batch: Batch) -> None:
        batch.memory, batch.prev_rewards = self._records[self._episode[rows]], self._rewards[rows]

    def keep(self, rows: Array, outcome: PolicyOutput) -> None:
        """The next observation followed from what was done, and not from the candidate's choice."""
        assert outcome.memory is not None
        if not isinstance(self._layout, BaselineActor):
            self._layout.replace_last_actions(outcome.memory, nests.take(self._done, rows))
            self._layout.keep_given(outcome.memory, nests.take(self._given, rows))
        self._records[self._episode[rows]] = outcome.memory


def _explored(table: pa.Table) -> Array:
    """In format 1, only a decision that explored had a seed."""
    return np.asarray(pc.coalesce(table["explored"], table["seed"].is_valid()))


def _play(
    candidate: Candidate, table: pa.Table, rows: Array, memories: _Memories | None = None
) -> Answers:
    """With a memory, every episode's step 0 comes first, then every step 1, and so on."""
    space = candidate.observation_space
    structure, logged = spaces.structure(space), table["observation"].combine_chunks()
    most_rows = min(_BATCH_ROWS, 1 + _BATCH_NUMBERS // max(1, sum(array_sizes(space))))
    sampled, seeds = _explored(table), np.asarray(table["seed"].fill_null(0))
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
