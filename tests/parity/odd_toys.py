"""Envs, modules and connectors for which there is no fast path."""

import numpy as np
import torch
from gymnasium.spaces import Dict, Sequence, Space
from ray.rllib.connectors.env_to_module.observation_preprocessor import (
    MultiAgentObservationPreprocessor,
)
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule
from ray.rllib.env.wrappers.pettingzoo_env import PettingZooEnv
from ray.rllib.utils.spaces.repeated import Repeated
from ray.rllib.utils.spaces.simplex import Simplex

from parity import toys


class Shares(toys.Noise):
    def __init__(self, config):
        super().__init__(config)
        self.action_space = Simplex((3,))


class Oars(toys.Crew):
    """All move at once, with the same spaces."""

    def __init__(self, config):
        super().__init__({"in_turns": True})
        self.in_turns = False


class LosesTheCox(Oars):
    def step(self, actions):
        observations, rewards, ended, cut, infos = super().step(actions)
        if self.steps > 5:
            del observations["cox"], rewards["cox"]
        return (
            observations,
            rewards,
            ended | {"cox": True} if self.steps == 5 else ended,
            cut,
            infos,
        )


class Crowd(Oars):
    """Each agent sees from one to four vectors."""

    def __init__(self, config):
        super().__init__(config)
        self.kind = list if config.get("repeated") else tuple
        space = Repeated(toys.VECTOR, 4) if self.kind is list else Sequence(toys.VECTOR)
        self.observation_spaces = dict.fromkeys(self.agents, space)

    def _observe(self):
        rng = self.np_random
        return {a: self.kind(rng.random((rng.integers(1, 5), 3), np.float32)) for a in self.agents}


class Pools(MultiAgentObservationPreprocessor):
    def recompute_output_observation_space(self, input_observation_space, input_action_space):
        return Dict(dict.fromkeys(input_observation_space.spaces, toys.VECTOR))

    def preprocess(self, observations, episode):
        return {agent: np.mean(own, axis=0) for agent, own in observations.items()}


class Divides(toys.Linear):
    outputs = 3

    def _forward(self, batch, **kwargs):
        return {"actions": self.pi(batch["obs"]).softmax(1)}


class CountsItsRows(toys.Linear):
    def features(self, observations):
        return observations if len(observations) else None


class LooksAtTheCox(MultiAgentObservationPreprocessor):
    def preprocess(self, observations, episode):
        return {agent: own - 9 * observations.get("cox", 0) for agent, own in observations.items()}


class Critic(toys.Linear):
    def _forward(self, batch, **kwargs):
        return {}


class Huddle(MultiRLModule):
    """Each module sees the mean of every agent's observation."""

    def _forward(self, batch, **kwargs):
        mean = torch.cat([own["obs"] for own in batch.values()]).mean(0)
        return {
            name: self[name]._forward({"obs": own["obs"] - mean}) for name, own in batch.items()
        }

    _forward_inference = _forward_exploration = _forward


class TakesLogarithms(toys.Linear):
    """It fails on most of its space, and on nothing that its env shows."""

    def features(self, observations):
        assert (observations >= 0).all()
        return observations.log1p()


class Positive(toys.Noise):
    def _observe(self):
        return np.abs(super()._observe())


class TakesFewArguments(toys.Linear):
    def __init__(self, observation_space, action_space, inference_only=False, model_config=None):
        super().__init__(observation_space=observation_space, action_space=action_space)


class Graph(Space):
    """A space that derives from none of Gymnasium's kinds."""


def game(config):
    from pettingzoo.classic import rps_v2

    return rps_v2.env(max_cycles=4)


class WrappedGame(PettingZooEnv):
    def __init__(self, config):
        super().__init__(game(config))
