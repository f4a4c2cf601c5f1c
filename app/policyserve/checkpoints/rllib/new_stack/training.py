"""What a checkpoint tells of the run that made it."""

from dataclasses import dataclass
from typing import Any

from policyserve.checkpoints.pickles.inert import (
    Inert,
    PickledClass,
    attributes,
    damaged,
    is_name,
    name_of,
    short_name,
)
from policyserve.checkpoints.rllib.new_stack.files import read_constructor, read_state, state_file
from policyserve.checkpoints.rllib.new_stack.layout import CONSTRUCTOR_FILE, Layout
from policyserve.checkpoints.rllib.new_stack.saved_modules import holds_code
from policyserve.checkpoints.rllib.releases import ray_version
from policyserve.envs import EnvSpec
from policyserve.storage import Location

_STEPS = "num_env_steps_sampled_lifetime"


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
        env, saved = self.config.get("env"), self.config.get("env_config")
        config = saved.items if isinstance(saved, Inert) else saved  # an EnvContext
        if isinstance(env, type) and is_name(env) and not issubclass(env, PickledClass):
            env = name_of(env)
        if not isinstance(env, str) or holds_code(config):
            # An env made with part of its config would be another env.
            return EnvSpec(None, {} if holds_code(config) else config or {})
        return EnvSpec(env, config or {})


def read_training(layout: Layout) -> Training:
    if layout.root is None:
        return Training(None, ray_version(layout.modules / "metadata.json"), {})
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
