"""What a checkpoint tells of the run that made it."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from policyserve.checkpoints.base import Evaluation
from policyserve.checkpoints.pickles.inert import (
    Inert,
    PickledClass,
    attributes,
    damaged,
    is_name,
    name_of,
    short_name,
)
from policyserve.checkpoints.pickles.repickling import repickle
from policyserve.checkpoints.readers.new_stack.files import read_constructor, read_state, state_file
from policyserve.checkpoints.readers.new_stack.layout import CONSTRUCTOR_FILE, Layout
from policyserve.checkpoints.readers.new_stack.saved_modules import holds_code
from policyserve.checkpoints.rllib.releases import ray_version
from policyserve.checkpoints.rllib.sampling import new_stack_rules
from policyserve.checkpoints.training_config import read_training_config
from policyserve.envs import EnvSpec, merged_config
from policyserve.errors import CheckpointError, EnvError
from policyserve.policy.fingerprint import fingerprint
from policyserve.storage import Location

_STEPS = "num_env_steps_sampled_lifetime"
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


@dataclass(frozen=True)
class Training:
    algorithm: str | None
    ray_version: str | None
    config: dict[str, Any]
    """The AlgorithmConfig's attributes, inert; empty for a module without its checkpoint."""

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


def read_training(layout: Layout, training_config: str | None = None) -> Training:
    if layout.root is None:
        given = read_training_config(training_config) if training_config else {}
        return Training(given.get("run"), ray_version(layout.modules / "metadata.json"), given)
    saved = read_constructor(layout.root)
    config = attributes(saved.args[0] if saved.args else saved.kwargs.get("config"))
    if not config:
        raise damaged(layout.root / CONSTRUCTOR_FILE, "it does not hold a config")
    version = ray_version(layout.root / "rllib_checkpoint.json")
    return Training(short_name(saved.cls), version, config)


def read_timestep(root: Location) -> int | None:
    """How many env steps were sampled, which sets DQN's epsilon."""
    counts = []
    if (file := state_file(root / "env_runner")).is_file():
        counts.append(read_state(file).get(_STEPS))
    if not any(counts) and (file := state_file(root, "algorithm_state")).is_file():
        metrics = attributes(read_state(file).get("metrics_logger")).get("stats")
        stat = attributes(metrics).get(f"env_runners--{_STEPS}")
        counts.append(attributes(stat).get("lifetime_sum"))
    return max((int(count) for count in counts if isinstance(count, int | float)), default=None)
