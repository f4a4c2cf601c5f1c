"""Envs and spaces of the old Gym, behind Gymnasium's API."""

from typing import Any

import gymnasium
from gymnasium import spaces

from policyserve.spaces import adopted
from policyserve.verification.helper.envs.insides import reset_old_gym, step_old_gym


class OldGymAdapter(gymnasium.Env[Any, Any]):
    """Gives an env with `seed()`, a bare `reset()` and a four-value `step` Gymnasium's API."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space = as_gymnasium(getattr(env, "observation_space", None))
        self.action_space = as_gymnasium(getattr(env, "action_space", None))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return reset_old_gym(self.env, seed), {}

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        return step_old_gym(self.env, action)

    def render(self) -> Any:
        return self.env.render(mode="rgb_array")

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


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
