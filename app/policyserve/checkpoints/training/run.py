"""What a checkpoint tells of the run that made it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from policyserve.checkpoints.pickles.inert import (
    Inert,
    PickledClass,
    attributes,
    holds_code,
    is_name,
    name_of,
    short_name,
)
from policyserve.checkpoints.pickles.repickling import repickle
from policyserve.checkpoints.training.sampling import new_stack_rules
from policyserve.envs import EnvSpec, merged_config
from policyserve.errors import CheckpointError, EnvError
from policyserve.policy.fingerprint import fingerprint

_ACTING_KEYS = (
    "policy_mapping_fn",
    "multiagent",
    "horizon",
    "normalize_actions",
    "clip_actions",
    "observation_filter",
    "exploration_config",
    "env_to_module_connector",
    "_env_to_module_connector",
    "module_to_env_connector",
    "_module_to_env_connector",
)


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """Where the run's `evaluation_config` departs from training, in what bears on a score."""

    env: str | None = None
    env_config: Mapping[str, Any] | None = None
    explore: bool = False
    others: tuple[str, ...] = ()


@dataclass(frozen=True)
class Training:
    config: dict[str, Any]
    """The AlgorithmConfig's attributes, inert; empty for a module without its checkpoint."""
    algorithm: str | None = None
    ray_version: str | None = None

    @property
    def offline(self) -> bool:
        return self.config.get("input_", "sampler") not in ("sampler", None)

    @property
    def env(self) -> EnvSpec:
        saved = self.config.get("env_config")
        rebuild = partial(_rebuild_env_config, saved) if holds_code(saved) else None
        if short_name(saved) == "EnvContext" and not holds_code(saved.items):  # type: ignore[union-attr]
            rebuild = None
        env = self.config.get("env")
        whole = is_name(env) and issubclass(env, PickledClass)  # type: ignore[arg-type]
        saved_class = partial(_rebuild_env_class, env) if whole else None
        rules = new_stack_rules(self.config)
        return EnvSpec(
            _env_name(env),
            _entries(saved),
            rebuild,
            saved_class,
            takes_dict=is_name(env),
            rules=rules,
        )

    @property
    def evaluation(self) -> Evaluation:
        """`evaluation_config` holds a few overrides, or a whole config."""
        own = attributes(self.config.get("evaluation_config"))
        changed = {
            key: value
            for key, value in own.items()
            if key in (*_ACTING_KEYS, "env", "env_config") and _differ(value, self.config.get(key))
        }
        trained = self.env.config
        merged = merged_config(trained, _entries(changed.get("env_config")))
        env = changed.get("env")
        return Evaluation(
            env=env and (_env_name(env) or short_name(env)),
            env_config=merged if _differ(merged, trained) else None,
            explore=own.get("explore") is True,
            others=tuple(key.lstrip("_") for key in _ACTING_KEYS if key in changed),
        )


def _env_name(env: Any) -> str | None:
    if is_name(env):
        return name_of(env)
    return env if isinstance(env, str) else None


def _entries(config: Any) -> dict[str, Any]:
    return (config.items if isinstance(config, Inert) else config) or {}


def _differ(first: Any, second: Any) -> bool:
    return first is not second and fingerprint(first) != fingerprint(second)


def _rebuild_env_config(saved: Any) -> dict[str, Any]:
    """An env made with part of its config would be another env, so it is all or nothing."""
    from policyserve.checkpoints.rllib.unpickling import unpickle

    keys = [key for key, value in _entries(saved).items() if holds_code(value)]
    what = f"The checkpoint's env_config{f', with objects under {keys},' if keys else ''}"
    try:
        source = saved.items if short_name(saved) == "EnvContext" else saved
        return dict(unpickle(repickle(source, what), whole=True))
    except (CheckpointError, TypeError) as error:
        raise EnvError(f"{error} Or give the whole config with --env-config.") from error


def _rebuild_env_class(saved: Any) -> Any:
    from policyserve.checkpoints.rllib.unpickling import unpickle

    try:
        return unpickle(repickle(saved, f"The checkpoint's env, {name_of(saved)},"), whole=True)
    except CheckpointError as error:
        raise EnvError(f"{error} Or name the env with --env.") from error
