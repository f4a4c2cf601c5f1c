"""An env wrapper that plays the planned episodes, and records what passes through it."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tree

from ..failures import EnvFailure, explain
from ..progress import tick
from . import generators
from .making import gym_module
from .spaces import draw

DEFAULT_MODULE = "default_policy"
_DRAWN_STEPS = 60
_MOST_BYTES = 128 << 20


@dataclass
class EpisodePlan:
    seed: int
    drawn: dict[Any, Any] | None = None
    """Each agent's observation space, if observations are drawn and the env is left alone."""
    module_id: str | None = None
    """Acts for every agent, whatever the checkpoint's mapping says."""


class EnvRecorder:
    """RLlib's connectors overwrite what its episodes hold, so steps are recorded at the env."""

    def __init__(
        self,
        *,
        multi_agent: bool,
        sums_rewards: bool,
        max_steps: int,
        most_actions: float,
        module_for: Callable[[Any], str | None],
        call_env: Callable[[Callable[[], Any]], Any],
    ) -> None:
        self.max_steps = max_steps
        self.actions, self._most_actions, self._bytes = 0, most_actions, 0
        self._module_for, self._call_env = module_for, call_env
        self.episodes: list[dict[str, Any]] = []
        self.plan: EpisodePlan | None = None
        self.env_failure: EnvFailure | None = None
        self.random_modules: set[str] = set()
        self._multi_agent, self._sums_rewards = multi_agent, sums_rewards
        self._old_gym = gym_module().__name__ == "gym"
        self._plans: Iterator[EpisodePlan] = iter(())
        self._modules: dict[Any, str] = {}
        self._steps: list[dict[str, Any]] = []
        self._transitions: list[dict[str, Any]] = []
        self._time = 0
        self._playing = EpisodePlan(0)

    def wrap(self, env: Any) -> None:
        """In place, since RLlib already holds the env and checks its class."""
        self._env, self._env_reset, self._env_step = env, env.reset, env.step
        vars(env).update(reset=self._reset, step=self._step)

    def mapping(self, saved: Callable[..., Any]) -> Callable[..., Any]:
        def module_for(agent: Any, *arguments: Any, **keywords: Any) -> Any:
            forced = (self.plan and self.plan.module_id) or self._module_for(agent)
            self._modules[agent] = forced or saved(agent, *arguments, **keywords)
            return self._modules[agent]

        return module_for

    def begin(self, plans: Iterator[EpisodePlan]) -> None:
        self._plans = plans
        self.skip()

    def skip(self) -> None:
        self.plan, self._steps, self._time = next(self._plans, None), [], 0

    @property
    def step_seed(self) -> int:
        """For a module that samples even when it is greedy."""
        return ((self.plan.seed if self.plan else 0) * 100_003 + self._time) % 2**63

    @property
    def acted(self) -> set[str]:
        return {step["module_id"] for episode in self.episodes for step in episode["steps"]}

    @property
    def is_full(self) -> bool:
        bounded = self._most_actions < float("inf")
        return self.actions >= self._most_actions or (bounded and self._bytes >= _MOST_BYTES)

    def finish(self, *, cut: bool = False) -> None:
        if self.plan is not None and self._time:
            episode = {"seed": self.plan.seed, "drawn": self.plan.drawn is not None, "cut": cut}
            self.episodes.append(
                {**episode, "steps": self._steps, "transitions": self._transitions}
            )
            self.skip()

    def _reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """The old stack begins an episode ahead of time, even after the last plan."""
        self.finish()
        self._playing = self.plan or self._playing
        self._rewards: dict[Any, float] = {}
        self._ended: set[Any] = set()
        self._leaving: list[Any] = []
        seed, drawn = self._playing.seed, self._playing.drawn
        generators.seed(seed)
        self._generators = generators.state()
        self._rng = np.random.RandomState(seed % 2**32)
        if drawn is None:
            result = self._in_env(self._seeded_reset, seed, options)
        else:
            observations = self._in_env_form(self._draw(drawn))
            result = observations if self._old_gym else (observations, {})
        self._observations = self._copy_by_agent(result if self._old_gym else result[0])
        self._transitions = [{"observations": dict(self._observations)}]
        return result

    def _seeded_reset(self, seed: int, options: Any) -> Any:
        if not self._old_gym:
            return self._env_reset(seed=seed, options=options)
        if "seed" in inspect.signature(self._env_reset).parameters:
            return self._env_reset(seed=seed)
        getattr(self._env, "seed", lambda _: None)(seed)
        return self._env_reset()

    def _step(self, actions: Any) -> Any:
        tick()
        given = self._copy_by_agent(actions)
        self.actions += max(len(given), 1)
        for agent, action in given.items():
            module_id = self._modules[agent] if self._multi_agent else DEFAULT_MODULE
            self._steps.append(
                {
                    "step": self._time,
                    "agent": agent if isinstance(agent, (str, int, type(None))) else str(agent),
                    "module_id": module_id,
                    "observation": self._observations[agent],
                    "prev_reward": self._rewards.get(agent, 0.0),
                    "action": action,
                    "seed": self.step_seed if module_id in self.random_modules else None,
                    "leaving": self._leaving,
                }
            )
            self._rewards[agent] = 0.0
        drawn, limit = self._playing.drawn, self.max_steps
        if drawn is None:
            observations, rewards, *endings, infos = self._in_env(self._env_step, actions)
        else:
            limit = min(limit, _DRAWN_STEPS)
            observations, infos = self._in_env_form(self._draw(drawn)), {}
            rewards = self._in_env_form({agent: float(self._rng.normal()) for agent in drawn})
            going_on = {"__all__": False} if self._multi_agent else False
            endings = [copy.copy(going_on) for _ in range(1 if self._old_gym else 2)]
        seen, earned = self._copy_by_agent(observations), self._copy_by_agent(rewards)
        self._observations.update(seen)
        self._bytes += sum(getattr(leaf, "nbytes", 0) for leaf in tree.flatten(list(seen.values())))
        self._transitions.append(
            {
                "actions": given,
                "observations": seen,
                "rewards": earned,
                "endings": [self._copy_by_agent(flags) for flags in endings],
            }
        )
        self._note_rewards(earned)
        self._time += 1
        if self._multi_agent:
            self._ended.update(agent for flags in endings for agent in flags if flags[agent])
            self._leaving = [
                [str(agent), self._observations[agent]]
                for agent in observations
                if agent in self._ended and agent in self._rewards
            ]
        ended = any(flag.get("__all__") if self._multi_agent else flag for flag in endings)
        cut = not ended and (self._time >= limit or self.is_full)
        if cut and self._multi_agent:
            # RLlib wants a last observation for each agent that is cut off, also between its turns.
            waiting = {a: o for a, o in self._observations.items() if a not in self._ended}
            observations = {**copy.deepcopy(waiting), **observations}
            rewards = {**dict.fromkeys(waiting, 0.0), **rewards}
        if cut:
            endings[-1] = {**endings[-1], "__all__": True} if self._multi_agent else True
        if ended or cut:
            self.finish(cut=cut)
        return (observations, rewards, *endings, infos)

    def _note_rewards(self, rewards: dict[Any, Any]) -> None:
        """From Ray 1.4, RLlib adds up what an agent earns while it waits for its turn."""
        for agent, so_far in self._rewards.items():
            kept = so_far if self._sums_rewards else 0.0
            self._rewards[agent] = kept + float(np.sum(rewards.get(agent) or 0.0))

    def _in_env(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """The env draws from global generators of its own, whatever RLlib draws in between."""
        others = generators.swap(self._generators)
        try:
            return self._call_env(lambda: method(*arguments))
        except Exception as error:  # kept, since RLlib may swallow it or raise another
            self.env_failure = EnvFailure(explain(error))
            raise
        finally:
            self._generators = generators.swap(others)

    def _draw(self, spaces: dict[Any, Any]) -> dict[Any, Any]:
        return {agent: draw(space, self._rng) for agent, space in spaces.items()}

    def _copy_by_agent(self, value: Any) -> dict[Any, Any]:
        return copy.deepcopy(dict(value) if self._multi_agent else {None: value})

    def _in_env_form(self, by_agent: dict[Any, Any]) -> Any:
        return by_agent if self._multi_agent else next(iter(by_agent.values()))
