"""RLlib's own sampler, as a peer of `rollout`. It acts greedily, and writes nothing."""

import pickle
from collections.abc import Callable
from pathlib import Path

import gymnasium
import torch
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module import RLModule
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

_STEPS_AN_ENV = 50
"""In one call. Each call has a cost of its own, which fewer steps would magnify."""


def saved_module(source: Path) -> Path | None:
    """None for what has no RLModule, such as a bundle."""
    for folder in (source / "learner_group/learner/rl_module/default_policy", source):
        if (folder / "module_state.pkl").is_file():
            return folder
    return None


def vector_modes(env: str) -> list[str]:
    """`async` only moves the env's CPU time to other processes, and adds to it."""
    spec = gymnasium.registry.get(env)
    return ["sync", "vector_entry_point"] if spec and spec.vector_entry_point else ["sync"]


def sampler(source: Path, env: str, size: int, mode: str) -> Callable[[], int]:
    """A started EnvRunner of `size` envs. Each call samples, and gives the number of steps."""
    torch.set_num_threads(1)
    module = RLModule.from_checkpoint(saved_module(source))
    config = _config_of(source, module).environment(env, disable_env_checking=True)
    config.env_runners(
        num_envs_per_env_runner=size,
        gym_env_vectorize_mode=mode,
        batch_mode="truncate_episodes",
        episodes_to_numpy=False,
    )
    runner = SingleAgentEnvRunner(config=config)
    runner.module.set_state(module.get_state())
    runner.sample(num_timesteps=size, explore=False)
    return lambda: sum(map(len, runner.sample(num_timesteps=_STEPS_AN_ENV * size, explore=False)))


def _config_of(source: Path, module: RLModule) -> AlgorithmConfig:
    """A bare module is one of `untrained.py`, and so is PPO's."""
    if saved_module(source) == source:
        return PPOConfig().rl_module(model_config=module.model_config)
    saved = pickle.loads((source / "class_and_ctor_args.pkl").read_bytes())
    return AlgorithmConfig.from_state(saved["ctor_args_and_kwargs"][0][0])
