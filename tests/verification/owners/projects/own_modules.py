"""An owner's RLModules, for the new API stack. Only their own environment can import them."""

import numpy as np
import torch
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import nn


class Plain(TorchRLModule, ValueFunctionAPI):
    def setup(self):
        self.trunk = nn.Sequential(nn.Linear(self.observation_space.shape[0], 8), nn.SiLU())
        self.head, self.critic = nn.Linear(8, self.model_config["outputs"]), nn.Linear(8, 1)

    def _forward(self, batch, **_):
        return {"action_dist_inputs": self.head(self.trunk(batch["obs"]))}

    def compute_values(self, batch, embeddings=None):
        return self.critic(self.trunk(batch["obs"]))[..., 0]


class Gru(Plain):
    def setup(self):
        super().setup()
        self.gru = nn.GRU(8, 8, batch_first=True)

    def get_initial_state(self):
        return {"h": np.full(8, 0.5, np.float32)}

    def _forward(self, batch, **_):
        features, h = self.gru(self.trunk(batch["obs"]), batch["state_in"]["h"].unsqueeze(0))
        return {"action_dist_inputs": self.head(features), "state_out": {"h": h.squeeze(0)}}


class Choosing(Plain):
    def _forward_inference(self, batch, **_):
        return {"actions": torch.argmin(self._forward(batch)["action_dist_inputs"], -1)}
