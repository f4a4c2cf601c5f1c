"""An owner's torch models, for the old API stack."""

import torch
from ray.rllib.models import ModelCatalog
from ray.rllib.models.torch.torch_action_dist import TorchCategorical
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from ray.rllib.policy.view_requirement import ViewRequirement
from torch import nn


class Plain(TorchModelV2, nn.Module):
    width = 4

    def __init__(self, observations, actions, outputs, config, name):
        TorchModelV2.__init__(self, observations, actions, outputs, config, name)
        nn.Module.__init__(self)
        self.num_outputs = outputs or 8  # None under an LSTM
        self.trunk = nn.Sequential(nn.Linear(self.width, 16), nn.LayerNorm(16), nn.GELU())
        self.head, self.critic = nn.Linear(16, self.num_outputs), nn.Linear(16, 1)

    def read(self, batch):
        return batch["obs_flat"].float()

    def forward(self, batch, state, lengths):
        self.features = self.trunk(self.read(batch))
        return self.head(self.features), state

    def value_function(self):
        return self.critic(self.features)[:, 0]


class Flat(Plain):
    width = 12


class Masked(Plain):
    width = 9

    def read(self, batch):
        return torch.cat([batch["obs"]["where"], batch["obs"]["kind"]], 1)

    def forward(self, batch, state, lengths):
        logits, state = super().forward(batch, state, lengths)
        return logits + batch["obs"]["action_mask"].log().clamp(min=-1e30), state


class Branching(Plain):
    def read(self, batch):
        x = batch["obs"].float()
        assert not torch.isnan(x).any()
        if x[:, 0].max() > 40:
            return x * 0
        return x * 2 if x[:, 3].mean() > 0 else -x


class Rooted(Plain):
    """Gives NaN for most of its space, but not for what the env gives."""

    def read(self, batch):
        return batch["obs"] * (-batch["obs"][:, 2:3]).sqrt()


class ThroughNumpy(Plain):
    def read(self, batch):
        return torch.from_numpy(batch["obs"].numpy().clip(-1, 1))


class Counting(Plain):
    calls = 0

    def read(self, batch):
        self.calls += 1
        return batch["obs"] + self.calls % 7


class Looking(Plain):
    """Reads its last frames and rewards through the trajectory view API."""

    width = 14

    def __init__(self, observations, *rest):
        super().__init__(observations, *rest)
        self.view_requirements["frames"] = ViewRequirement("obs", space=observations, shift="-2:0")
        self.view_requirements["paid"] = ViewRequirement("rewards", shift="-2:-1")

    def read(self, batch):
        return torch.cat([batch["frames"].reshape(-1, 12), batch["paid"].reshape(-1, 2)], 1).float()


class Contrary(TorchCategorical):
    def deterministic_sample(self):
        self.last_sample = self.inputs.argmin(1)
        return self.last_sample


for model in (Plain, Flat, Masked, Branching, Rooted, ThroughNumpy, Counting, Looking):
    ModelCatalog.register_custom_model(f"torch_{model.__name__}", model)
ModelCatalog.register_custom_action_dist("contrary", Contrary)
