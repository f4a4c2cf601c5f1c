"""Train PPO on the shop, and export it to `policy`. Run it in this folder."""

import tempfile

from inventory import Inventory
from ray.rllib.algorithms.ppo import PPOConfig

import policyserve

config = (
    PPOConfig()
    .environment(Inventory, env_config={"demand": 7, "holding": 0.3})
    .env_runners(num_env_runners=0, num_envs_per_env_runner=16)
    .rl_module(model_config={"fcnet_hiddens": [32]})
    .training(lr=0.01, gamma=0.5, num_epochs=4, minibatch_size=500, vf_clip_param=1000.0)
    .debugging(seed=0)
)
algorithm = config.build_algo()
for _ in range(20):
    algorithm.train()
with tempfile.TemporaryDirectory() as checkpoint:
    algorithm.save_checkpoint(checkpoint)
    policyserve.export(checkpoint, out="policy")
algorithm.stop()
