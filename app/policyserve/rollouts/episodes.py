"""What to play, what comes of it, and the parts that single- and multi-agent play share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from policyserve import nests
from policyserve.errors import ActionError, InputError, JobError, OutsideSpaceError
from policyserve.nests import Nest, row_of
from policyserve.policy.agents.together import act_together
from policyserve.policy.batch import Batch, Outcome
from policyserve.policy.function import ACTION_PROBABILITIES
from policyserve.policy.networks.network import Q_VALUES
from policyserve.policy.queries import check_masks
from policyserve.rollouts.envs import global_rng
from policyserve.rollouts.envs.pool import EnvFault, EnvPool, Place
from policyserve.rollouts.players.lineup import Actor, Lineup, draw_seeds
from policyserve.rollouts.step_log import StepLog

Ending = Literal["terminated", "truncated", "max_steps"]

_FAILURES = (ActionError, OutsideSpaceError)
_COLUMN_OF_INCLUDE = {
    "log_prob": "action_logp",
    ACTION_PROBABILITIES: ACTION_PROBABILITIES,
    Q_VALUES: Q_VALUES,
}


@dataclass(frozen=True, slots=True)
class Episode:
    index: int
    seed: int
    total_reward: float
    length: int
    ending: Ending
    agent_returns: dict[str, float] | None = None


@dataclass(frozen=True, kw_only=True)
class Play:
    """Episode `i` starts from `first_seed + i`. Nothing else decides how it goes."""

    lineup: Lineup
    pool: EnvPool
    indices: range
    first_seed: int
    max_steps: int
    explore: bool
    width: int
    """How many envs are stepped side by side. One alone has the global generators seeded."""
    on_episode: Callable[[Episode], None]
    logs: dict[str, StepLog] | None = None
    """If given, it is filled with the steps of each module."""

    def start(self, env: Any, index: int) -> Any:
        """Reset an env for an episode, and give its first observation."""
        if self.width == 1:
            global_rng.seed(self.first_seed + index)
        return self.pool.reset(env, self.first_seed + index)

    def act(self, actor: Actor, batch: Batch, place: Place) -> Outcome:
        self._prepare(actor, batch, place)
        try:
            return actor(batch)
        except _FAILURES as error:
            raise _failed_at(*place(_culprit(actor, batch)), error) from error

    def act_together(self, acting: list[Any], done: list[Any], place: Place) -> list[Outcome]:
        """One step of one episode, for modules that need all its agents at once."""
        for actor, batch in acting:
            self._prepare(actor, batch, place)
        try:
            return act_together(acting, done)
        except _FAILURES as error:
            raise _failed_at(*place(0), error) from error

    def _prepare(self, actor: Actor, batch: Batch, place: Place) -> None:
        if actor.masked:
            _check_masks(batch, place)
        if actor.random_when_greedy and batch.seeds is None:
            seeds, steps = np.array([place(row) for row in range(batch.size)]).T
            batch.greedy_seeds = draw_seeds(seeds, steps, batch.agents)
        if self.logs is not None:
            batch.include = tuple(name for name in _COLUMN_OF_INCLUDE if name in actor.includes)
            # A user's connector may write into its input, and the log wants it raw.
            batch.observations = nests.map_leaves(np.ndarray.copy, batch.observations)

    def log(self, module: str) -> StepLog:
        assert self.logs is not None
        if module not in self.logs:
            self.logs[module] = StepLog()
        return self.logs[module]


def decision_columns(actor: Actor, outcome: Outcome) -> dict[str, Nest]:
    """What a dataset keeps of the policy's answer."""
    columns = {"actions": outcome.module_actions}
    if getattr(actor, "action_transforms", None) or outcome.own_actions is not None:
        columns["actions_for_env"] = outcome.actions
    return columns | {_COLUMN_OF_INCLUDE[name]: v for name, v in outcome.included.items()}


def actions_for_envs(outcome: Outcome, count: int) -> list[Any]:
    """Copies, since envs change the action that they are given."""
    actions = outcome.actions
    if type(actions) is np.ndarray:
        return actions.tolist() if actions.ndim == 1 else list(actions.copy())
    actions = nests.map_leaves(np.array, actions)
    return [row_of(actions, row) for row in range(count)]


def _check_masks(batch: Batch, place: Place) -> None:
    rows: list[int] = []

    def name(field: str, row: int) -> str:
        rows.append(row)
        return field

    try:
        check_masks(batch.observations, name)
    except InputError as error:
        raise EnvFault.at(*place(rows[0]), f"the env gave a bad {error}") from None


def _failed_at(seed: int, step: int | None, error: Exception) -> JobError:
    return JobError(f"In the episode with seed {seed}, at step {step}: {error}")


def _culprit(actor: Actor, batch: Batch) -> int:
    """The first row that fails by itself."""
    for row in range(batch.size):
        only = slice(row, row + 1)
        parts = (batch.memory, batch.prev_rewards, batch.agents, batch.seeds)
        rest: list[Any] = [None if part is None else part[only] for part in parts]
        try:
            actor(Batch(nests.take(batch.observations, only), 1, *rest))
        except _FAILURES:
            return row
    return 0
