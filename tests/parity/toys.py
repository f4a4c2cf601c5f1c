"""Small envs, connectors and modules that stand for a user's own code."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module.observation_preprocessor import (
    SingleAgentObservationPreprocessor,
)
from ray.rllib.core.distribution.torch.torch_distribution import (
    TorchDeterministic,
    TorchDistribution,
)
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.multi_agent_env import MultiAgentEnv

VECTOR = Box(-3, 7, (3,), np.float32)
OBSERVATIONS = {
    "vector": VECTOR,
    "doubles": Box(-3, 7, (3,), np.float64),
    "counts": Box(0, 40, (3,), np.int32),
    "discrete": Discrete(5),
    "frame": Box(-1, 1, (8, 8, 1), np.float32),
    "pixels": Box(0, 255, (8, 8, 3), np.uint8),
    "masked": Dict(action_mask=Box(0, 1, (4,), np.float32), observations=VECTOR),
    "nested": Dict(
        [
            ("zone", Tuple([Discrete(3), MultiDiscrete([2, 4])])),
            ("lamps", MultiBinary(3)),
            ("grid", Box(0, 1, (2, 2), np.float32)),
        ]
    ),
}
ACTIONS = {
    "discrete": Discrete(4),
    "box": Box(np.float32([-1, 2]), np.float32([4, 3])),
    "narrow": Box(-0.05, 0.05, (2,), np.float32),
    "unbounded": Box(-np.inf, np.inf, (2,), np.float32),
    "multi": MultiDiscrete([3, 2, 4]),
    "binary": MultiBinary(3),
    "nested": Dict(
        [
            ("turn", Tuple([Discrete(3), Box(0, 10, (1,), np.float32)])),
            ("gears", MultiDiscrete([2, 3])),
        ]
    ),
}


class Noise(gym.Env):
    """Random observations and rewards, in the spaces that the config names."""

    def __init__(self, config):
        self.observation_space = OBSERVATIONS[config.get("observations", "vector")]
        self.action_space = ACTIONS[config.get("actions", "discrete")]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe(), {}

    def step(self, action):
        self.steps += 1
        return self._observe(), float(self.np_random.normal()), self.steps >= 12, False, {}

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        observation = self.observation_space.sample()
        if isinstance(observation, dict) and "action_mask" in observation:
            mask = observation["action_mask"]
            observation["action_mask"] = (mask >= np.median(mask)).astype(np.float32)
        return observation


class Crew(MultiAgentEnv):
    """Two rowers that differ in scale and bounds, and a cox. They move at once or in turns."""

    def __init__(self, config):
        super().__init__()
        self.in_turns = config.get("in_turns", False)
        self.agents = self.possible_agents = ["bow", "stern", "cox"]
        self.observation_spaces = dict.fromkeys(self.agents, Box(-50, 50, (3,), np.float32))
        self.action_spaces = dict.fromkeys(self.agents, Discrete(4))
        if not self.in_turns:
            self.action_spaces |= {"bow": ACTIONS["box"], "stern": ACTIONS["narrow"]}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe(), {}

    def step(self, actions):
        self.steps += 1
        rewards = {agent: float(self.np_random.normal()) for agent in self.agents}
        return self._observe(), rewards, {"__all__": self.steps >= 15}, {"__all__": False}, {}

    def _observe(self):
        due = [self.agents[self.steps % 3]] if self.in_turns and self.steps < 15 else self.agents
        scale = {"bow": 1, "stern": 5, "cox": 2}
        return {a: self.np_random.normal(scale[a], scale[a], 3).astype(np.float32) for a in due}


class Preprocessor(SingleAgentObservationPreprocessor):
    def recompute_output_observation_space(self, input_observation_space, input_action_space):
        return input_observation_space


class ToFloats(Preprocessor):
    def recompute_output_observation_space(self, input_observation_space, input_action_space):
        return Box(0, 1, input_observation_space.shape, np.float32)

    def preprocess(self, observation, episode):
        return observation.astype(np.float32) / 255


class MixesInHistory(Preprocessor):
    def preprocess(self, observation, episode):
        earlier = episode.get_observations(-3, fill=0.0)
        action = episode.get_actions(-1, fill=0.0)
        rewards = sum(episode.get_rewards(slice(-2, None), fill=0.0))
        return np.float32(observation - earlier / 2 + np.sum(action) + rewards + len(episode) / 9)


class Shifts(Preprocessor):
    def __init__(self, input_observation_space=None, input_action_space=None, **kwargs):
        super().__init__(input_observation_space, input_action_space)
        self.by = kwargs.get("by", 0)  # RLlib does not save this argument
        self.scale = kwargs.get("scale", 1)

    def preprocess(self, observation, episode):
        return observation * self.scale + self.by


class ScalesByAgent(Preprocessor):
    def preprocess(self, observation, episode):
        return observation * (-1 if episode.agent_id == "stern" else 1)


class Halves(Preprocessor):
    def preprocess(self, observation, episode):
        return observation / 2


class ReadsInfos(Preprocessor):
    def preprocess(self, observation, episode):
        try:
            return observation + episode.get_infos(-1).get("bias", 0)
        except Exception:
            return observation


class ReadsTheStart(Preprocessor):
    def preprocess(self, observation, episode):
        return observation - episode.get_observations(0) / 2


class Counts(Preprocessor):
    calls = 0

    def preprocess(self, observation, episode):
        self.calls += 1
        return observation


class CountsAloud(Counts):
    def preprocess(self, observation, episode):
        return super().preprocess(observation, episode) + np.float32(self.calls / 100)


class Jitters(Preprocessor):
    def preprocess(self, observation, episode):
        return observation + np.float32(np.random.normal())


class LooksBackRarely(Preprocessor):
    def preprocess(self, observation, episode):
        return episode.get_observations(-2, fill=0.0) if observation[0] > 100 else observation


class ReversesActions(ConnectorV2):
    def __call__(self, *, rl_module, batch, episodes, **kwargs):
        self.foreach_batch_item_change_in_place(batch, "actions", lambda action, *_: -action)
        return batch


class Linear(TorchRLModule, ValueFunctionAPI):
    outputs = 4

    def setup(self):
        self.pi, self.vf = torch.nn.Linear(3, self.outputs), torch.nn.Linear(3, 1)

    def _forward(self, batch, **kwargs):
        return {"action_dist_inputs": self.pi(self.features(batch["obs"]))}

    def features(self, observations):
        return observations

    def compute_values(self, batch, embeddings=None):
        return self.vf(batch["obs"]).squeeze(-1)


class Branches(Linear):
    def features(self, observations):
        return -observations if observations[0, 0] > 2 else observations


class CentresTheBatch(Linear):
    def features(self, observations):
        return observations - observations.mean()


class LosesALayer(Linear):
    def setup(self):
        super().setup()
        self.unregistered = [torch.nn.Linear(3, 3)]

    def features(self, observations):
        return self.unregistered[0](observations)


class Bernoulli(TorchDistribution):
    def __init__(self, logits):
        self.logits = logits
        super().__init__(logits)

    def _get_torch_distribution(self, logits):
        return torch.distributions.Independent(torch.distributions.Bernoulli(logits=logits), 1)

    def logp(self, value):
        return super().logp(value.float())

    def to_deterministic(self):
        return TorchDeterministic((self.logits > 0).float())

    @staticmethod
    def required_input_dim(space, **kwargs):
        return space.n


class Switches(Linear):
    outputs = 3

    def setup(self):
        super().setup()
        self.action_dist_cls = Bernoulli
