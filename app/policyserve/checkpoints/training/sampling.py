"""Read from a saved config how RLlib sampled: the sampler's rules, and the owner's callbacks."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from policyserve.checkpoints.pickles.inert import Inert, PickledClass, is_name, name_of
from policyserve.checkpoints.training.releases import Release, release_of
from policyserve.envs.sampler_rules import SamplerRules

_RAY_1 = (1, 13)
"""Only Ray 1 could leave its release out of a checkpoint."""


def rules_of_release(
    format: str, ray_version: str | None, config: Mapping[str, Any] | None = None
) -> SamplerRules:
    """Without a config, those of a run that kept the defaults and had no remote workers."""
    if format != "old API stack":
        return new_stack_rules(config or {})
    return old_stack_rules(config or {}, release_of(ray_version) if ray_version else _RAY_1)


def new_stack_rules(config: Mapping[str, Any]) -> SamplerRules:
    return SamplerRules(
        workers=_count(config, "num_env_runners", "num_rollout_workers", "num_workers") or 0,
        task_set_by="the config's env_task_fn" if _is_code(config.get("env_task_fn")) else None,
    )


def old_stack_rules(config: Mapping[str, Any], release: Release) -> SamplerRules:
    has_horizon = release < (2, 3)
    connectors = config.get("enable_connectors")
    horizon = _count(config, "horizon") if has_horizon else None
    return replace(
        new_stack_rules(config),
        envs_per_worker=_count(config, "num_envs_per_env_runner", "num_envs_per_worker") or 1,
        old_stack=True,
        counts_every_reward=not connectors if isinstance(connectors, bool) else has_horizon,
        horizon=horizon,
        soft_horizon=has_horizon and config.get("soft_horizon") is True,
        spec_is_horizon=has_horizon,
        holds_rewards=has_horizon and release >= (1, 4),
    )


def has_callbacks(config: Mapping[str, Any]) -> bool:
    """Whether the config names any but RLlib's empty class."""
    for key, value in config.items():
        if key in ("callbacks", "callbacks_class") or str(key).startswith("callbacks_on_"):
            for each in value if isinstance(value, list | tuple) else [value]:
                if _is_code(each) and not _is_empty_class(each):
                    return True
    return False


def _count(config: Mapping[str, Any], *names: str) -> int | None:
    """Under the newest of its names that is set. RLlib leaves -1 under those that it retired."""
    values = (config.get(name) for name in names)
    found = (v for v in values if isinstance(v, int | float) and 0 <= v < float("inf"))
    return int(next(found, 0)) or None


def _is_code(value: Any) -> bool:
    """A config that was saved as JSON holds only the text of a function."""
    return is_name(value) or isinstance(value, Inert) or (isinstance(value, str) and bool(value))


def _is_empty_class(value: Any) -> bool:
    name = value if isinstance(value, str) else name_of(value)
    is_own = is_name(value) and issubclass(value, PickledClass)
    empty = "DefaultCallbacks" in name or "RLlibCallback" in name
    return empty and "ray.rllib." in name and not is_own
