"""Each test fails if a release of RLlib moves something private that we rely on."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.distribution.torch import torch_distribution as distributions
from ray.rllib.core.models.configs import FreeLogStdMLPHeadConfig
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.models import ModelCatalog

from policyserve import CheckpointError
from policyserve.checkpoints.rllib import rllib_private


def test_a_frozen_filter_learns_nothing():
    def seen(freeze):
        space = Box(-9, 9, (2,))
        connector = MeanStdFilter()
        connector.input_observation_space = connector.input_action_space = space
        if freeze:
            rllib_private.freeze_filter(connector)
        episode = SingleAgentEpisode(observations=[np.ones(2, np.float32)])
        connector(rl_module=None, batch={}, episodes=[episode])
        return connector.get_state()[None]["running_stats"][0]["num_pushes"]

    assert (seen(freeze=False), seen(freeze=True)) == (1, 0)


def test_a_nested_distribution_gives_its_parts_in_order():
    parts = {name: distributions.TorchCategorical(torch.zeros(1, 2)) for name in "ba"}
    nested = distributions.TorchMultiDistribution(parts)
    assert rllib_private.parts_of(nested) == [parts["a"], parts["b"]]


def test_the_free_log_std_head_computes_the_same_for_an_open_batch_size():
    config = FreeLogStdMLPHeadConfig(input_dims=[3], hidden_layer_dims=[], output_layer_dim=4)
    head, rows = config.build("torch"), torch.rand(5, 3)
    before = head(rows)
    with rllib_private.batch_size_left_open(head):
        program = torch.export.export(head, (rows,), dynamic_shapes=[{0: torch.export.Dim("n")}])
    assert torch.equal(program.module()(rows[:3]), head(rows[:3]))
    assert torch.equal(head(rows), before)


def test_the_catalogs_registrations_are_found():
    config = {"model": {"custom_model": "found_here"}}
    with pytest.raises(CheckpointError, match="found_here, is not registered"):
        rllib_private.registered(config)
    ModelCatalog.register_custom_model("found_here", torch.nn.Linear)
    assert list(rllib_private.registered(config).values()) == [torch.nn.Linear]
