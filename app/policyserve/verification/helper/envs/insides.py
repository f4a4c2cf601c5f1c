"""What an env of any Gym is made of, and with. policyserve's own process uses this too."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any

MEAN = re.compile(r"mean|avg|average|(^|_)(mu|m)$", re.I)
SPREAD = re.compile(r"var|std|sigma|sq|(^|_)(m2|s)$", re.I)
COUNT = re.compile(r"count|num|seen|samples|steps|(^|_)n$", re.I)
GAME_OVER_FLAGS = ("was_real_terminated", "was_real_done")  # RLlib's, and Stable-Baselines3's

_WRAPPED = ("env", "par_env", "aec_env", "venv")
_DEPTH = 2


def merged_config(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Dicts inside are merged too, as RLlib merges them."""
    merged = dict(base)
    for key, value in overrides.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merged_config(base[key], value) if both else value
    return merged


def layers(env: Any) -> Iterator[Any]:
    """The env and each one that it wraps, outermost first."""
    seen = set()
    while hasattr(env, "step") and id(env) not in seen:
        seen.add(id(env))
        yield env
        fields = getattr(env, "__dict__", {})
        env = next((fields[name] for name in _WRAPPED if name in fields), None)


def has_time_limit(env: Any) -> bool:
    return any(type(layer).__name__ == "TimeLimit" for layer in layers(env))


def statistics_of(env: Any) -> dict[tuple[str, ...], dict[str, Any]]:
    """The numbers that are named like statistics, by layer and the attributes that lead there."""
    found: dict[tuple[str, ...], dict[str, Any]] = {}
    for layer in layers(env) if "numpy" in sys.modules else ():
        found.update(_objects((type(layer).__name__,), layer))
    return found


def _objects(path: tuple[str, ...], value: Any) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    import numpy as np

    fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    fields = {str(name): each for name, each in list(fields.items())[:200]}
    named = (name for name in fields if any(kind.search(name) for kind in (MEAN, SPREAD, COUNT)))
    yield (
        path,
        {n: np.array(fields[n]) for n in named if isinstance(fields[n], (Number, np.ndarray))},
    )
    for name, each in fields.items() if len(path) <= _DEPTH else ():
        if not (hasattr(each, "step") or callable(each) or isinstance(each, type(np))):
            yield from _objects((*path, name), each)


def follows_old_gym(env: Any) -> bool:
    """Gym 0.22 to 0.25 took a seed, but gave the info only under `return_info`."""
    parameters = _reset_parameters(env)
    return "seed" not in parameters or "return_info" in parameters


def reset_old_gym(env: Any, seed: int | None) -> Any:
    if "seed" in _reset_parameters(env):
        return env.reset(seed=seed)
    if seed is not None and callable(getattr(env, "seed", None)):
        env.seed(seed)
    return env.reset()


def step_old_gym(env: Any, action: Any) -> tuple[Any, Any, Any, Any, Any]:
    observation, reward, done, info = env.step(action)
    if isinstance(done, dict):
        return observation, reward, done, {"__all__": False}, info
    timed_out = bool(done and info and info.get("TimeLimit.truncated"))
    return observation, reward, bool(done) and not timed_out, timed_out, info


def _reset_parameters(env: Any) -> Any:
    """Wrappers pass `**kwargs` on, so then the innermost env's are the ones that count."""
    for layer in (env, getattr(env, "unwrapped", env)):
        parameters = inspect.signature(layer.reset).parameters
        if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            return parameters
    return {"seed"}
