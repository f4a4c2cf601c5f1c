"""`python image_policy.py FOLDER` saves an untrained PPO with the default CNN for Atari frames."""

import os
import sys

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}

from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module.observation_preprocessor import (
    SingleAgentObservationPreprocessor,
)


class Frames(gymnasium.Env):
    observation_space = Box(0, 255, (84, 84, 4), np.uint8)
    action_space = Discrete(6)

    def __init__(self, config=None):
        pass

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, True, False, {}


class ScalePixels(SingleAgentObservationPreprocessor):
    """RLlib's CNN takes only floats, so every uint8 policy has a connector like this."""

    def recompute_output_observation_space(self, input_observation_space, input_action_space):
        return Box(0, 1, input_observation_space.shape, np.float32)

    def preprocess(self, observation, episode):
        return observation.astype(np.float32) / 255


if __name__ == "__main__":
    config = PPOConfig().environment(Frames).debugging(seed=0)
    config.env_runners(num_env_runners=0, env_to_module_connector=lambda *_, **__: ScalePixels())
    config.build_algo().save_to_path(sys.argv[1])
