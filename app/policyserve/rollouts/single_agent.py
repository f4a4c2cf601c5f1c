"""Play single-agent episodes side by side, with one forward pass a step for all of them."""

from typing import Any

import numpy as np

from policyserve import nests
from policyserve.nests import Array, Nest
from policyserve.policy.batch import Batch
from policyserve.rollouts.envs.pool import check_env_order, stack_observations, stack_rewards
from policyserve.rollouts.episodes import (
    Ending,
    EpisodeResult,
    Play,
    actions_for_envs,
    decision_columns,
)
from policyserve.rollouts.players.lineup import draw_seeds


class SingleAgentPlayer:
    """Row `i` of every array belongs to `envs[i]`. A finished env takes the next episode."""

    def __init__(self, play: Play) -> None:
        self._play = play
        self._module = play.lineup.sole_module()
        self._actor = play.lineup.actors[self._module]
        count = min(play.width, len(play.indices))
        self._waiting = iter(play.indices[count:])
        self._envs = play.pool.envs[:count]
        play.lineup.check_fits(self._module, self._envs[0])
        self._indices = np.array(play.indices[:count], np.int64)
        self._seeds = self._indices + play.first_seed
        self._steps = np.zeros(count, np.int64)
        self._steps_to_cap = play.max_steps
        self._none = np.zeros(count, bool)
        self._returns = np.zeros(count)
        self._rewards = np.zeros(count)
        self._memory = self._actor.memory.initial(count) if self._actor.memory else None
        self._observations = self._start(list(range(count)))

    def run(self) -> None:
        while self._envs:
            self._step()

    def _step(self) -> None:
        play, actor = self._play, self._actor
        outcome = play.act(actor, self._batch(), self._place)
        actions = actions_for_envs(outcome, len(self._envs))
        raw, rewards, ended, cut = play.step(self._envs, actions, self._seeds, self._steps)

        observations = stack_observations(actor.observation_space, raw, self._place)
        self._rewards = stack_rewards(rewards, self._place)
        self._steps_to_cap -= 1
        finishing = self._steps_to_cap <= 0 or any(ended) or any(cut)
        terminated = truncated = stopped = self._none
        if finishing:
            terminated, truncated, stopped = self._endings(ended, cut, self._steps)
        if play.logs is not None:
            decided = decision_columns(actor, outcome)
            self._log(slice(None), decided, self._rewards, observations, terminated, stopped)
        self._observations, self._memory = observations, outcome.memory
        self._steps += 1
        self._returns += self._rewards
        if finishing:
            finished = (terminated | stopped).nonzero()[0].tolist()
            for row in finished:
                self._report(row, terminated[row], truncated[row])
            self._replace(finished)
            self._steps_to_cap = play.max_steps - int(self._steps.max(initial=0))

    def _batch(self) -> Batch:
        batch = Batch(self._observations, len(self._envs), self._memory, self._rewards)
        if self._actor.agents:
            batch.agents = self._actor.agents * batch.size
        if self._play.explore:
            batch.seeds = draw_seeds(self._seeds, self._steps)
        return batch

    def _endings(self, ended: Any, cut: Any, steps: Array) -> tuple[Array, Array, Array]:
        """Terminated, truncated by the env, and truncated by the env or for its length."""
        terminated, truncated = _flags(ended), _flags(cut)
        return (
            terminated,
            truncated,
            truncated | ((steps >= self._play.max_steps - 1) & ~terminated),
        )

    def _log(self, rows: Any, decided: dict[str, Nest], *outcome: Nest) -> None:
        rewards, observations, terminated, stopped = outcome
        self._play.log(self._module).append(
            {
                "eps_id": self._indices[rows],
                "t": self._steps[rows],
                "seed": self._seeds[rows],
                "obs": nests.take(self._observations, rows),
                **decided,
                "rewards": rewards,
                "new_obs": observations,
                "terminateds": terminated,
                "truncateds": stopped,
            }
        )

    def _report(self, row: int, terminated: bool, truncated: bool) -> None:
        ending: Ending = "terminated" if terminated else "truncated" if truncated else "max_steps"
        index, seed, length = (int(a[row]) for a in (self._indices, self._seeds, self._steps))
        self._play.end(EpisodeResult(index, seed, float(self._returns[row]), length, ending))

    def _replace(self, finished: list[int]) -> None:
        indices = [index for _, index in zip(finished, self._waiting, strict=False)]
        rows, idle = finished[: len(indices)], finished[len(indices) :]
        if rows:
            self._indices[rows] = indices
            self._seeds = self._indices + self._play.first_seed
            self._begin(rows)
        if idle:
            self._keep(np.delete(np.arange(len(self._envs)), idle))

    def _begin(self, rows: list[int]) -> None:
        """Start the episodes that these rows have been given."""
        self._steps[rows] = self._returns[rows] = self._rewards[rows] = 0
        if self._memory is not None:
            self._memory[rows] = self._actor.memory.initial(len(rows))
        firsts = nests.leaves(self._start(rows))
        for leaf, first in zip(nests.leaves(self._observations), firsts, strict=True):
            leaf[rows] = first

    def _start(self, rows: list[int]) -> Nest:
        starting = [self._envs[row] for row in rows]
        self._play.pool.ask_resets(starting, self._seeds[rows].tolist())
        firsts = list(map(self._play.start, starting, self._indices[rows].tolist()))
        stacked = stack_observations(
            self._actor.observation_space, firsts, lambda i: (int(self._seeds[rows[i]]), None)
        )
        check_env_order(self._actor, firsts[0])
        return stacked

    def _keep(self, rows: Array) -> None:
        self._envs = [self._envs[row] for row in rows]
        self._none = self._none[rows]
        self._indices, self._seeds = self._indices[rows], self._seeds[rows]
        self._steps, self._returns = self._steps[rows], self._returns[rows]
        self._rewards, self._observations = (
            self._rewards[rows],
            nests.take(self._observations, rows),
        )
        if self._memory is not None:
            self._memory = self._memory[rows]

    def _place(self, row: int) -> tuple[int, int]:
        return int(self._seeds[row]), int(self._steps[row])


def _flags(values: tuple[Any, ...]) -> Array:
    return np.fromiter(map(bool, values), bool, len(values))
