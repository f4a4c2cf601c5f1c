"""What to play, what comes of it, and the parts that single- and multi-agent play share."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Literal

import numpy as np

from policyserve import envs, nests
from policyserve.envs import global_rng
from policyserve.envs.sampler_rules import SamplerRules
from policyserve.errors import ActionError, InputError, JobError, OutsideSpaceError
from policyserve.nests import Array, Nest, row_of
from policyserve.policy.agents.together import act_together
from policyserve.policy.batch import Batch, PolicyOutput
from policyserve.policy.function import ACTION_PROBABILITIES
from policyserve.policy.networks.network import Q_VALUES
from policyserve.policy.queries import check_masks
from policyserve.rollouts.envs.pool import EnvFault, EnvPool, Place
from policyserve.rollouts.measures import InfoKeys, Measure, Tally
from policyserve.rollouts.players.baselines import BaselineFault
from policyserve.rollouts.players.lineup import Lineup, PolicyActor, draw_seeds
from policyserve.rollouts.step_log import StepLog
from policyserve.rollouts.traces import Trace, Tracer

Ending = Literal["terminated", "truncated", "max_steps"]

_FAILURES = (ActionError, OutsideSpaceError)
_COLUMN_OF_INCLUDE = {
    "log_prob": "action_logp",
    ACTION_PROBABILITIES: ACTION_PROBABILITIES,
    Q_VALUES: Q_VALUES,
}


@dataclass(slots=True)
class EpisodeResult:
    index: int
    seed: int
    total_reward: float
    length: int
    ending: Ending
    agent_returns: dict[str, float] | None = None
    opponent_return: float | None = None
    info: dict[str, float | None] = field(default_factory=dict)
    """By the name of each measure. None where the episode never gave its key."""
    trace: Trace | None = None
    interventions: Counter[int] | None = None
    """How many guarded actions had each value of `PolicyOutput.interventions`."""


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
    on_episode: Callable[[EpisodeResult], None] = lambda _: None
    logs: dict[str, StepLog] | None = None
    """If given, it is filled with the steps of each module."""
    measures: Sequence[Measure] = ()
    info_keys: InfoKeys | None = None
    """If given, it is told of every key that comes by."""
    traced: bool = False
    """Whether the first episode gets a trace."""
    rules: SamplerRules = field(default_factory=SamplerRules)

    def start(self, env: Any, index: int) -> Any:
        """Reset an env for an episode, and give its first observation."""
        if self.width == 1:
            global_rng.seed(self.first_seed + index)
        return self.pool.reset(env, self.first_seed + index)

    def step(
        self, stepping: list[Any], actions: list[Any], seeds: Array, steps: Array
    ) -> list[Any]:
        """The observations, rewards, terminations and truncations."""
        tracer = self._tracer
        if tracer is not None:
            tracer.before_step(actions, seeds)
        columns = self.pool.step(stepping, actions, seeds, steps)
        infos = columns.pop()
        if tracer is not None:
            tracer.after_step(columns[1])
        if self.measures:
            self._tally.add(infos, seeds, steps)
        return columns

    def end(self, episode: EpisodeResult) -> None:
        if self.measures:
            episode.info = self._tally.take(episode.seed)
        if self._tracer is not None and episode.index == self.indices[0]:
            episode.trace = self._tracer.trace()
        episode.interventions = self._interventions.pop(episode.seed, None)
        self.on_episode(episode)

    def act(self, actor: PolicyActor, batch: Batch, place: Place) -> PolicyOutput:
        return self._counted(self.decide(actor, batch, place), batch, place)

    def decide(self, actor: PolicyActor, batch: Batch, place: Place) -> PolicyOutput:
        """As `act`, but the guards' interventions are left for the caller to `count`."""
        self._prepare(actor, batch, place)
        try:
            return actor(batch)
        except _FAILURES as error:
            raise _failed_at(*place(_culprit(actor, batch)), error) from error
        except BaselineFault as fault:
            seed, step = place(fault.row)
            raise InputError(f"In the episode with seed {seed}, at step {step}, {fault}") from fault

    def act_together(self, acting: list[Any], done: list[Any], place: Place) -> list[PolicyOutput]:
        """One step of one episode, for modules that need all its agents at once."""
        for actor, batch in acting:
            self._prepare(actor, batch, place)
        try:
            pairs = zip(act_together(acting, done), acting, strict=True)
            return [self._counted(outcome, batch, place) for outcome, (_, batch) in pairs]
        except _FAILURES as error:
            raise _failed_at(*place(0), error) from error

    def count(
        self, interventions: Array, place: Place, agents: Sequence[str] | None = None
    ) -> None:
        for row, bits in enumerate(interventions.tolist()):
            if agents is None or self.lineup.is_scored(agents[row]):
                self._interventions[place(row)[0]][bits] += 1

    def _counted(self, outcome: PolicyOutput, batch: Batch, place: Place) -> PolicyOutput:
        if outcome.interventions is not None:
            self.count(outcome.interventions, place, batch.agents)
        return outcome

    def _prepare(self, actor: PolicyActor, batch: Batch, place: Place) -> None:
        if actor.masked:
            _check_masks(batch, place)
        if actor.random_when_greedy and batch.seeds is None:
            seeds, steps = np.array([place(row) for row in range(batch.size)]).T
            batch.greedy_seeds = draw_seeds(seeds, steps, batch.agents)
        if self.logs is not None:
            batch.include = _recorded(actor.includes)
            # A user's connector may write into its input, and the log wants it raw.
            if getattr(actor, "input_transforms", True):
                batch.observations = nests.map_leaves(np.ndarray.copy, batch.observations)

    def log(self, module: str) -> StepLog:
        assert self.logs is not None
        if module not in self.logs:
            self.logs[module] = StepLog()
        return self.logs[module]

    @cached_property
    def _scored(self) -> Callable[[Any], bool] | None:
        return self.lineup.is_scored if envs.is_multi_agent(self.pool.envs[0]) else None

    @cached_property
    def _interventions(self) -> dict[int, Counter[int]]:
        return defaultdict(Counter)

    @cached_property
    def _tally(self) -> Tally:
        return Tally(self.measures, self._scored, self.info_keys)

    @cached_property
    def _tracer(self) -> Tracer | None:
        return Tracer(self.first_seed + self.indices[0], self._scored) if self.traced else None


def decision_columns(actor: PolicyActor, outcome: PolicyOutput) -> dict[str, Nest]:
    """What a dataset keeps of the policy's answer."""
    columns = {"actions": outcome.module_actions}
    if getattr(actor, "action_transforms", None) or outcome.own_actions is not None:
        columns["actions_for_env"] = outcome.actions
    for name, values in outcome.included.items():
        columns[_COLUMN_OF_INCLUDE[name]] = values
    return columns


def actions_for_envs(outcome: PolicyOutput, count: int) -> list[Any]:
    """Copies, since envs change the action that they are given."""
    actions = outcome.actions
    if type(actions) is np.ndarray:
        return actions.tolist() if actions.ndim == 1 else list(actions.copy())
    actions = nests.map_leaves(np.array, actions)
    return [row_of(actions, row) for row in range(count)]


@cache
def _recorded(includes: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in _COLUMN_OF_INCLUDE if name in includes)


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


def _culprit(actor: PolicyActor, batch: Batch) -> int:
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
