"""Policies with random weights. They need no training, and each seed acts differently."""

from pathlib import Path
from typing import Any

from policyserve.serving.arguments import PolicyArgs


def untrained_policy(
    folder: Path, seed: int, module_class: type | None = None, env: Any = None, **model_config: Any
) -> PolicyArgs:
    """For the spaces of `env`, or else of CartPole."""
    import gymnasium
    import torch
    from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
    from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

    torch.manual_seed(seed)
    env = env or gymnasium.make("CartPole-v1")
    module = (module_class or DefaultPPOTorchRLModule)(
        observation_space=env.observation_space,
        action_space=env.action_space,
        model_config=DefaultModelConfig(**model_config),
        catalog_class=PPOCatalog,
    )
    module.save_to_path(str(folder))
    return PolicyArgs(source=str(folder), assume_default_connectors=True)


def untrained_agents(folder: Path) -> PolicyArgs:
    """Three agents with RLlib's default network. Two share a module, and one has its own."""
    import torch
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
    from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole

    torch.manual_seed(0)
    config = PPOConfig().environment(MultiAgentCartPole, env_config={"num_agents": 3})
    config.multi_agent(
        policies={"shared", "own"},
        policy_mapping_fn=lambda agent, *_, **__: "shared" if agent < 2 else "own",
    )
    runner = MultiAgentEnvRunner(config=config)  # an Algorithm would start Ray
    # With its critics, as a learner saves it.
    runner.module = config.get_multi_rl_module_spec(spaces=runner.get_spaces()).build()
    runner.save_to_path(str(folder))
    return PolicyArgs(source=str(folder))
