"""Feed RLlib's actions to our episode loop, which must then meet the episodes that RLlib met.

The env gets RLlib's very actions and not ours, whose last digit would derail a chaotic one.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from policyserve import envs
from policyserve.checkpoints.recordings import PlayedEpisode, Recording
from policyserve.envs import EnvMaker, lives
from policyserve.policy.agents.mapping import possible_modules
from policyserve.rollouts.envs.pool import EnvFault, EnvPool
from policyserve.rollouts.envs.sub_envs import make_as_sampled
from policyserve.rollouts.episodes import EpisodeResult, Play
from policyserve.rollouts.players.lineup import Lineup
from policyserve.rollouts.playing import make_alike, play_episodes
from policyserve.verification.comparison import (
    ACTIONS_A_TIE,
    TOLERANCE,
    Difference,
    action_difference,
)
from policyserve.verification.helper.progress import tick

_ENDINGS = ("terminated", "truncated")


class _Differs(Exception):
    def __init__(self, difference: Difference) -> None:
        self.difference = difference


def replay(
    recording: Recording,
    lineup: Lineup,
    maker: EnvMaker,
    max_steps: int,
    exact: bool,
) -> tuple[Difference | None, bool]:
    """The first difference, and whether the env repeats itself. `exact` compares actions too."""
    pool = _ReplayPool(lambda: make_as_sampled(replace(maker, whole_games=False)), exact)

    def play(episode: PlayedEpisode) -> Difference | None:
        try:
            pool.expect(episode)
            play_episodes(
                Play(
                    lineup=_seated(lineup, episode),
                    pool=pool,
                    indices=range(1),
                    first_seed=episode.seed,
                    max_steps=min(max_steps, len(episode.transitions) - episode.cut),
                    explore=False,
                    width=1,
                    on_episode=pool.check_end,
                    rules=maker.spec.rules,
                )
            )
        except _Differs as found:
            return found.difference
        except EnvFault as fault:
            return pool.difference("step", None, str(fault), "no failure")
        return None

    try:
        make_alike(pool, 1)
        if lives.has_lives(pool.envs[0]):  # its next reset would only begin the next life
            return play(recording.episodes[0]), True
        for episode in recording.episodes:
            if difference := play(episode):
                return difference, play(episode) == difference
        return None, play(recording.episodes[0]) is None
    finally:
        pool.close()


def _seated(lineup: Lineup, episode: PlayedEpisode) -> Lineup:
    """A mapping that varies goes by an episode's random ID, so RLlib's choice is taken."""
    modules = {step.agent: step.module_id for step in episode.steps if step.agent is not None}
    for agent, module in modules.items():
        if lineup.mapping is None or str(agent) in lineup.assigned:
            continue
        ours = possible_modules(agent, lineup.mapping)
        if len(ours) == 1 and module not in ours:
            raise _Differs(Difference.of("module", episode.seed, 0, agent, ours.pop(), module))
    return replace(lineup, assigned={**lineup.assigned, **{str(a): m for a, m in modules.items()}})


class _ReplayPool(EnvPool):
    def __init__(self, make: Callable[[], Any], exact: bool) -> None:
        super().__init__(make)
        self._exact = exact

    def expect(self, episode: PlayedEpisode) -> None:
        self._episode, self._time = episode, 0
        # Rounding varies with the batch, and may decide a tie otherwise here than it did alone.
        self._ties_left = len(episode.steps) // ACTIONS_A_TIE

    def difference(self, what: Any, agent: Any, ours: Any, rllib: Any) -> Difference:
        return Difference.of(what, self._episode.seed, self._time, agent, ours, rllib)

    def reset(self, env: Any, seed: int) -> Any:
        self._multi_agent = envs.is_multi_agent(env)
        observation = super().reset(env, seed)
        self._compare("observation", observation, self._episode.transitions[0].observations)
        return observation

    def step(self, stepping: Any, actions: Any, seeds: Any, steps: Any) -> list[Any]:
        tick()
        if self._time + 1 == len(self._episode.transitions):
            raise _Differs(self.difference("length", None, "goes on", "has ended"))
        theirs = self._episode.transitions[self._time + 1]
        self._compare_actions(self._by_agent(actions[0]), theirs.actions)
        given = copy.deepcopy(theirs.actions if self._multi_agent else theirs.actions[None])
        columns = super().step(stepping, [given], seeds, steps)
        observations, rewards, *endings = (column[0] for column in columns[:4])
        self._compare("reward", rewards, theirs.rewards)
        if len(theirs.endings) == len(_ENDINGS):  # the old Gym has one, which the length covers
            for name, ours, flags in zip(_ENDINGS, endings, theirs.endings, strict=True):
                self._compare(name, ours, flags)
        self._time += 1
        self._compare("observation", observations, theirs.observations)
        return columns

    def check_end(self, ours: EpisodeResult) -> None:
        theirs = self._episode
        if ours.length + 1 < len(theirs.transitions):
            raise _Differs(self.difference("length", None, "has ended", "goes on"))
        # One agent's return is the sum of rewards that have just been compared.
        reported = theirs.reported_return if self._multi_agent and not theirs.cut else None
        if reported is None:
            return
        rewards = [reward for each in theirs.transitions for reward in each.rewards.values()]
        rounding = TOLERANCE * sum(float(np.abs(reward or 0).sum()) for reward in rewards)
        if abs(ours.total_reward - reported) > rounding:
            raise _Differs(self.difference("return", None, ours.total_reward, reported))

    def _compare_actions(self, ours: Mapping[Any, Any], theirs: Mapping[Any, Any]) -> None:
        if ours.keys() != theirs.keys():
            raise _Differs(
                self.difference("turn", None, sorted(ours, key=str), sorted(theirs, key=str))
            )
        for agent, action in ours.items():
            if self._exact and action_difference(action, theirs[agent]) > TOLERANCE:
                self._ties_left -= 1
                if self._ties_left < 0:
                    raise _Differs(self.difference("action", agent, action, theirs[agent]))

    def _compare(self, what: str, value: Any, theirs: Mapping[Any, Any]) -> None:
        ours = self._by_agent(value)
        for agent in {**theirs, **ours}:
            if not _same(ours.get(agent), theirs.get(agent)):
                raise _Differs(self.difference(what, agent, ours.get(agent), theirs.get(agent)))

    def _by_agent(self, value: Any) -> Mapping[Any, Any]:
        return value if self._multi_agent and isinstance(value, Mapping) else {None: value}


def _same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, Mapping) and isinstance(theirs, Mapping):
        return ours.keys() == theirs.keys() and all(_same(ours[k], theirs[k]) for k in ours)
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(_same, ours, theirs))
    return bool(np.array_equal(ours, theirs))
