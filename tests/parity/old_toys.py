"""A user's own code for the old API stack. Importing this registers it."""

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from ray.rllib.algorithms.dqn.dqn_torch_model import DQNTorchModel
from ray.rllib.examples._old_api_stack.models import autoregressive_action_dist as chained
from ray.rllib.examples._old_api_stack.models import autoregressive_action_model
from ray.rllib.models import ModelCatalog
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from ray.rllib.policy.view_requirement import ViewRequirement
from ray.rllib.utils.spaces.repeated import Repeated
from ray.rllib.utils.torch_utils import FLOAT_MIN

from parity import toys

STEPS = []
"""What the envs below showed, were paid and were given: RLlib's sampler as the env saw it."""


class Watched(toys.Noise):
    def __init__(self, config):
        super().__init__(config)
        if config.get("lists"):
            self.observation_space = Dict(units=Repeated(Box(-1, 1, (2,), np.float32), 3))
        if config.get("pairs"):
            self.action_space = Tuple([Discrete(2), Discrete(2)])

    def reset(self, **options):
        self.shown, self.paid = super().reset(**options)[0], None
        return self.shown, {}

    def step(self, action):
        STEPS.append((self.shown, self.paid, action))
        self.shown, self.paid, *rest = super().step(action)
        return self.shown, self.paid, *rest

    def _observe(self):
        if "units" not in getattr(self.observation_space, "spaces", ()):
            return super()._observe()
        count = self.np_random.integers(1, 4)
        return {"units": list(self.np_random.uniform(-1, 1, (count, 2)).astype(np.float32))}


class Model(TorchModelV2, torch.nn.Module):
    width = 3

    def __init__(self, *arguments, **options):
        TorchModelV2.__init__(self, *arguments)
        torch.nn.Module.__init__(self)
        self.pi = torch.nn.Linear(self.width, self.num_outputs)
        self.vf = torch.nn.Linear(self.width, 1)

    def forward(self, input_dict, state, seq_lens):
        self.seen = self.features(input_dict)
        return self.pi(self.seen), state

    def features(self, input_dict):
        return input_dict["obs"].sin()

    def value_function(self):
        return self.vf(self.seen).squeeze(1)


class Masks(Model):
    def forward(self, input_dict, state, seq_lens):
        logits, _ = super().forward(input_dict, state, seq_lens)
        return logits - 1e9 * (1 - input_dict["obs"]["action_mask"]), state

    def features(self, input_dict):
        return input_dict["obs"]["observations"]


class MasksQValues(DQNTorchModel):
    """One allowed action has the Q-value 0, which only the new stack takes for a mask."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.q = torch.nn.Linear(3, self.action_space.n)

    def forward(self, input_dict, state, seq_lens):
        parts = input_dict["obs"]
        values = self.q(parts["observations"]) * (torch.arange(self.action_space.n) > 0)
        return values + parts["action_mask"].log().clamp(min=FLOAT_MIN), state


class LooksBack(Model):
    width = 9 + 4 + 2

    def __init__(self, observations, actions, *arguments, **options):
        super().__init__(observations, actions, *arguments)
        self.view_requirements |= {
            "frames": ViewRequirement("obs", shift="-2:0", space=observations),
            "moves": ViewRequirement("actions", shift="-2:-1", space=actions),
            "pay": ViewRequirement("rewards", shift="-2:-1"),
        }

    def features(self, input_dict):
        return torch.cat([input_dict[k].flatten(1) for k in ("frames", "moves", "pay")], 1).float()


class SumsUnits(Model):
    width = 2

    def features(self, input_dict):
        return input_dict["obs"]["units"].values.sum(1)


class AsksTheBatch(Model):
    """It takes RLlib's own SampleBatch, and no plain dict."""

    def features(self, input_dict):
        return input_dict["obs"] * (2 if input_dict.is_training else 1)


class ReadsTheClock(Model):
    def features(self, input_dict):
        return input_dict["obs"] + input_dict["t"][:, None]


class Counts(Model):
    calls = 0

    def features(self, input_dict):
        self.calls += 1
        return input_dict["obs"] + self.calls


for model in (Model, Masks, LooksBack, SumsUnits, AsksTheBatch, ReadsTheClock, Counts):
    ModelCatalog.register_custom_model(model.__name__, model)
ModelCatalog.register_custom_model(
    "Chained", autoregressive_action_model.TorchAutoregressiveActionModel
)
ModelCatalog.register_custom_action_dist("chained", chained.TorchBinaryAutoregressiveDistribution)
