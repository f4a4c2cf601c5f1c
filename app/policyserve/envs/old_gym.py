"""Envs and spaces of the old Gym, behind Gymnasium's API."""

import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium import spaces

from policyserve.spaces import adopted


class OldGymAdapter(gymnasium.Env[Any, Any]):
    """Gives an env with `seed()`, a bare `reset()` and a four-value `step` Gymnasium's API."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space = as_gymnasium(getattr(env, "observation_space", None))
        self.action_space = as_gymnasium(getattr(env, "action_space", None))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if "seed" in _reset_parameters(self.env):
            return self.env.reset(seed=seed), {}
        if seed is not None and callable(getattr(self.env, "seed", None)):
            self.env.seed(seed)
        return self.env.reset(), {}

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        observation, reward, done, info = self.env.step(action)
        if isinstance(done, dict):
            return observation, reward, done, {"__all__": False}, info
        timed_out = bool(done and info and info.get("TimeLimit.truncated"))
        return observation, reward, bool(done) and not timed_out, timed_out, info

    def render(self) -> Any:
        return self.env.render(mode="rgb_array")

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


def follows_old_gym(env: Any) -> bool:
    """Gym 0.22 to 0.25 took a seed, but gave the info only under `return_info`."""
    parameters = _reset_parameters(env)
    return "seed" not in parameters or "return_info" in parameters


def as_gymnasium(space: Any) -> Any:
    """Gym's spaces have the names and attributes of Gymnasium's."""
    if isinstance(space, spaces.Space):
        return adopted(space)
    match type(space).__name__:
        case "Box":
            return spaces.Box(space.low, space.high, space.shape, space.dtype)
        case "Discrete":
            return spaces.Discrete(space.n, start=getattr(space, "start", 0))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(space.nvec)
        case "MultiBinary":
            return spaces.MultiBinary(space.n)
        case "Dict":
            return spaces.Dict([(key, as_gymnasium(part)) for key, part in space.spaces.items()])
        case "Tuple":
            return spaces.Tuple([as_gymnasium(part) for part in space.spaces])
    return None


def _reset_parameters(env: Any) -> Mapping[str, inspect.Parameter]:
    """Wrappers pass `**kwargs` on, so then the innermost env's are the ones that count."""
    for layer in (env, getattr(env, "unwrapped", env)):
        parameters = inspect.signature(layer.reset).parameters
        if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            return parameters
    return {"seed": inspect.Parameter("seed", inspect.Parameter.KEYWORD_ONLY)}
