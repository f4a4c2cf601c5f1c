"""Train the demo's CartPole policy: `train_cartpole.py CHECKPOINT BUNDLE [MOST_ITERATIONS]`.

With one iteration it gives examples/cartpole-novice.
"""

import sys
from pathlib import Path

from ray.rllib.algorithms.ppo import PPOConfig

import policyserve


def train(checkpoint: Path, iterations: int = 40) -> None:
    algorithm = (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=0, num_envs_per_env_runner=8)
        .rl_module(model_config={"fcnet_hiddens": [64, 64]})
        .training(lr=5e-4, num_epochs=6, minibatch_size=256, vf_loss_coeff=0.01)
        .debugging(seed=0)
        .build_algo()
    )
    for _ in range(iterations):
        mean_return = algorithm.train()["env_runners"]["episode_return_mean"]
        print(f"mean return {mean_return:.0f}")
        if mean_return > 400:
            break
    algorithm.save_to_path(checkpoint.resolve())
    algorithm.stop()


if __name__ == "__main__":
    checkpoint, bundle = map(Path, sys.argv[1:3])
    train(checkpoint, *map(int, sys.argv[3:]))
    policyserve.export(checkpoint, out=bundle)
