"""What an env is, seen through its wrappers: its agents, its spaces and its limits."""

import inspect
from itertools import takewhile
from typing import Any

import gymnasium
from gymnasium import spaces

from policyserve.envs.old_gym import OldGymAdapter, as_gymnasium
from policyserve.verification.helper.envs.insides import layers

_FORGETFUL_FAMILIES = ("gymnasium.envs.classic_control.", "gymnasium.envs.mujoco.")


class Delegate:
    """A layer of ours around any kind of env, which the functions below see through."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["env"], name)


def takes_seed(env: Any) -> bool:
    """Whether each layer's `reset` does. Below an adapter, none needs to."""
    for layer in takewhile(lambda it: not isinstance(it, OldGymAdapter), layers(env)):
        try:
            inspect.signature(layer.reset).bind_partial(seed=0)
        except TypeError:
            return False
    return True


def innermost(env: Any) -> Any:
    env = _undelegated(env)
    env = env.env if isinstance(env, OldGymAdapter) else env
    return getattr(env, "unwrapped", env)


def forgets_at_reset(env: Any) -> bool:
    """Known only of some of Gymnasium's own envs. Any other may count episodes, or learn."""
    while type(env) in (gymnasium.wrappers.TimeLimit, gymnasium.wrappers.OrderEnforcing):
        env = env.env
    return type(env).__module__.startswith(_FORGETFUL_FAMILIES)


def is_multi_agent(env: Any) -> bool:
    env = _undelegated(env)
    core = innermost(env)
    if core is not env and isinstance(env, gymnasium.Wrapper) and _own_spaces(env, core):
        return False  # a wrapper that plays the other agents itself
    names = [kind.__name__ for kind in type(core).__mro__]
    return "MultiAgentEnv" in names or hasattr(core, "possible_agents")


def agents_of(env: Any) -> list[str] | None:
    """Empty for a single-agent env; None where a multi-agent one does not list them."""
    if not is_multi_agent(env):
        return []
    return [str(agent) for agent in getattr(innermost(env), "possible_agents", None) or ()] or None


def declared_agents(env: Any) -> list[Any]:
    """The IDs that an env gives before it is played. Only `possible_agents` must have them all."""
    core = innermost(env)
    for name in ("possible_agents", "observation_spaces", "_agent_ids", "agents"):
        if is_multi_agent(env) and (found := getattr(core, name, None)):
            return sorted(found, key=str) if isinstance(found, set) else list(found)
    return []


def spaces_of(env: Any, agent: Any = None) -> tuple[Any, Any]:
    """The observation and action spaces, or one agent's. None where the env declares none."""

    def find(kind: str) -> Any:
        if agent is None:
            return getattr(env, f"{kind}_space", None)
        core = innermost(env)
        if by_agent := getattr(core, f"{kind}_spaces", None):
            return by_agent.get(agent)
        shared = as_gymnasium(getattr(core, f"{kind}_space", None))
        if isinstance(shared, spaces.Dict) and agent in shared.spaces:
            return shared[agent]
        return shared

    return as_gymnasium(find("observation")), as_gymnasium(find("action"))


def _undelegated(env: Any) -> Any:
    while isinstance(env, Delegate):
        env = env.env
    return env


def _own_spaces(wrapper: Any, core: Any) -> bool:
    space = wrapper.action_space
    return isinstance(space, spaces.Space) and space is not getattr(core, "action_space", None)
