"""Make the env of a checkpoint, or one that has only its spaces."""

from __future__ import annotations

import importlib.util
import inspect
import sys
from collections.abc import Callable
from typing import Any

from ..failures import EnvFailure, explain
from . import generators

_GYMS = ["gymnasium", "gym"]


def gym_module() -> Any:
    """Gym or Gymnasium, whichever this RLlib is written for."""
    from ray.rllib.env import multi_agent_env

    return multi_agent_env.gym


def make_env(
    env: Any, config: Any, by_name: Callable[[str, Any], Any] | None, sub_env: dict[str, int]
) -> Any:
    from ray.rllib.env.env_context import EnvContext

    context = EnvContext(dict(config or {}), worker_index=0)
    vars(context).update({"num_workers": 0, **sub_env})
    return make_with(env, context, by_name)


def make_with(env: Any, context: Any, by_name: Callable[[str, Any], Any] | None) -> Any:
    """`by_name` replaces our own way with names that Tune's registry lacks."""
    if env is None:
        raise EnvFailure("the checkpoint names no env")
    tune: Any = sys.modules.get("ray.tune.registry")
    generators.seed(0)
    try:
        if not isinstance(env, str):
            made = env(context)
        elif tune and tune._global_registry.contains(tune.ENV_CREATOR, env):
            made = tune._global_registry.get(tune.ENV_CREATOR, env)(context)
        else:
            made = (by_name or _by_name)(env, context)
    except Exception as error:
        raise EnvFailure(explain(error)) from error
    if not (hasattr(made, "reset") and hasattr(made, "step")):
        raise EnvFailure(f"a {type(made).__name__} has no reset and step")
    if hasattr(made, "possible_agents") and callable(getattr(made, "action_space", None)):
        in_turns = hasattr(made, "agent_iter")
        if not (in_turns or importlib.util.find_spec("ray")):
            return made  # it plays the same bare
        from ray.rllib.env.wrappers import pettingzoo_env

        return getattr(pettingzoo_env, f"{'' if in_turns else 'Parallel'}PettingZooEnv")(made)
    return made


def spaces_only_env(spaces: dict[Any, tuple[Any, Any]], multi_agent: bool) -> Any:
    """The recorder draws its observations."""
    from ray.rllib.env.multi_agent_env import MultiAgentEnv

    gym = gym_module()
    env = type("DrawnObservations", (MultiAgentEnv if multi_agent else gym.Env,), {})()
    for side, name in enumerate(("observation_space", "action_space")):
        by_agent = {agent: pair[side] for agent, pair in spaces.items()}
        setattr(env, name, gym.spaces.Dict(by_agent) if multi_agent else by_agent.popitem()[1])
        setattr(env, f"{name}s", by_agent)
    if multi_agent:
        env.agents, env.possible_agents, env._agent_ids = list(spaces), list(spaces), set(spaces)
    return env


def _by_name(name: str, context: Any) -> Any:
    module, _, attribute = name.rpartition(":" if ":" in name else ".")
    if module and "/" not in module:
        target: Any = importlib.import_module(module)
        for part in attribute.split("."):
            target = getattr(target, part, None)
        if callable(target):
            return _call(target, context)
        name = attribute
    if "ray.rllib" in sys.modules:
        return gym_module().make(name, **context)
    imported = [each for each in _GYMS if each in sys.modules]
    found = imported or [each for each in _GYMS if importlib.util.find_spec(each)] or _GYMS
    return importlib.import_module(found[0]).make(name, **context)


def _call(factory: Callable[..., Any], context: Any) -> Any:
    """RLlib passes the config as one dict; a class written for Gym takes keywords, or nothing."""
    parameters = inspect.signature(factory).parameters
    first = next(iter(parameters.values()), None)
    if first is None or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD):
        return factory(**context)
    wants_dict = first.default is first.empty or any(
        word in first.name
        for word in ("conf", "cfg", "ctx", "context", "params", "settings", "options")
    )
    return factory(context) if wants_dict and first.name not in context else factory(**context)
