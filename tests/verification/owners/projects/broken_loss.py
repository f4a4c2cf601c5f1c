"""Importing this breaks PPO's loss and postprocessing, and leaves acting as it was."""

from ray.rllib.evaluation import postprocessing
from ray.rllib.models.modelv2 import ModelV2


def fail(*_, **__):
    raise AssertionError


postprocessing.compute_advantages = ModelV2.custom_loss = fail
