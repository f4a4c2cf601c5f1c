"""End episodes where the sampler of Ray 2.2 and earlier did, though the env would go on."""

from collections.abc import Mapping
from typing import Any

from policyserve import envs
from policyserve.envs.sampler_rules import SamplerRules

_ALL = "__all__"


def with_horizon(env: Any, rules: SamplerRules) -> Any:
    raw = env.env if isinstance(env, envs.OldGymAdapter) else env
    own = getattr(getattr(raw, "spec", None), "max_episode_steps", None)
    if rules.horizon and own and rules.horizon > own:
        raw._max_episode_steps = rules.horizon  # as RLlib lifted a TimeLimit, if it was outermost
    if rules.horizon:
        return Horizon(env, rules.horizon, rules)
    if own and rules.spec_is_horizon and not envs.has_time_limit(env):
        return Horizon(env, own, rules)
    return env


class Horizon(envs.Delegate):
    def __init__(self, env: Any, steps: int, rules: SamplerRules) -> None:
        super().__init__(env)
        self.horizon, self._rules = steps, rules
        self._left = steps
        self._held: dict[Any, Any] = {}
        self._going_on: tuple[Any, Any] | None = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        going_on, self._going_on, self._left = self._going_on, None, self.horizon
        if going_on is not None:
            return going_on
        self._held = {}
        return self.env.reset(seed=seed)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._left -= 1
        by_agent = isinstance(terminated, Mapping)
        ended = terminated.get(_ALL) or truncated.get(_ALL) if by_agent else terminated or truncated
        if by_agent and self._rules.holds_rewards:
            reward = self._release(reward, None if ended else observation)
        if self._left == 0 and not ended:
            truncated = {**truncated, _ALL: True} if by_agent else True
            if self._rules.soft_horizon:
                self._going_on = observation, info
        return observation, reward, terminated, truncated, info

    def _release(self, rewards: Mapping[Any, Any], observed: Any) -> dict[Any, Any]:
        for agent, reward in rewards.items():
            self._held[agent] = self._held.get(agent, 0.0) + reward
        due = [agent for agent in self._held if observed is None or agent in observed]
        return {agent: self._held.pop(agent) for agent in due}
