"""Play single-agent episodes in simulators, where none waits for a slower one.

No number depends on timing. Each simulator has its own row and its own episodes, and every forward
pass is over all the rows, because rounding varies with the size of a batch.
"""

from typing import Any

import numpy as np

from policyserve import nests
from policyserve.nests import Array
from policyserve.policy.batch import PolicyOutput
from policyserve.rollouts.envs.pool import stack_observations, stack_rewards
from policyserve.rollouts.episodes import Play, actions_for_envs, decision_columns
from policyserve.rollouts.single_agent import SingleAgentPlayer


class ReadyFirstPlayer(SingleAgentPlayer):
    """The policy must be a pure function: a row that waits is decided again, the same way."""

    def __init__(self, play: Play) -> None:
        super().__init__(play)
        self._resetting: set[int] = set()

    def run(self) -> None:
        play, pool, count = self._play, self._play.pool, len(self._envs)
        ready = list(range(count))
        while ready or pool.asked:
            if ready:
                batch = self._batch()
                if self._actor.input_transforms:  # type: ignore[attr-defined]
                    batch.observations = nests.map_leaves(np.ndarray.copy, batch.observations)
                outcome = play.decide(self._actor, batch, self._place)
                actions = actions_for_envs(outcome, count)
                for row in ready:
                    pool.ask(row, self._envs[row].ask_step, actions[row])
            answered = pool.answered()
            ready = [row for row in answered if row in self._resetting]
            stepped = [row for row in answered if row not in self._resetting]
            if ready:
                self._resetting.difference_update(ready)
                self._begin(ready)
            if stepped:
                ready += self._advance(np.array(stepped), outcome, [actions[i] for i in stepped])

    def _advance(self, rows: Array, outcome: PolicyOutput, actions: list[Any]) -> list[int]:
        """Take in a step of each of these rows, and give those that go on."""
        play, seeds, steps = self._play, self._seeds[rows], self._steps[rows]
        stepping = [self._envs[row] for row in rows.tolist()]
        raw, rewards, ended, cut = play.step(stepping, actions, seeds, steps)

        def place(row: int) -> tuple[int, int]:
            return int(seeds[row]), int(steps[row])

        observations = stack_observations(self._actor.observation_space, raw, place)
        earned = stack_rewards(rewards, place)
        terminated, truncated, stopped = self._endings(ended, cut, steps)
        if outcome.interventions is not None:
            play.count(outcome.interventions[rows], place)
        if play.logs is not None:
            decided = nests.take(decision_columns(self._actor, outcome), rows)
            self._log(rows, decided, earned, observations, terminated, stopped)
        self._steps[rows] += 1
        self._returns[rows] += earned
        going = ~(terminated | stopped)
        if not nests.all_true(going):
            for index in np.flatnonzero(~going).tolist():
                self._report(int(rows[index]), terminated[index], truncated[index])
                self._ask_next(int(rows[index]))
            # A last observation may be one that the policy refuses, as with an empty mask.
            rows, observations, earned = nests.take([rows, observations, earned], going)
        self._rewards[rows] = earned
        for leaf, new in zip(*map(nests.leaves, (self._observations, observations)), strict=True):
            leaf[rows] = new
        if self._memory is not None and outcome.memory is not None:
            self._memory[rows] = outcome.memory[rows]
        going_on: list[int] = rows.tolist()
        return going_on

    def _ask_next(self, row: int) -> None:
        if (index := int(self._indices[row]) + len(self._envs)) in self._play.indices:
            self._indices[row], self._seeds[row] = index, self._play.first_seed + index
            self._resetting.add(row)
            self._play.pool.ask(row, self._envs[row].ask_reset, int(self._seeds[row]))
