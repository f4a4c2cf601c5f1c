"""An offline run saves no connectors, and its module's space is not that of its data."""

from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.connectors.common.flatten_observations import FlattenObservations
from ray.rllib.utils.numpy import flatten_inputs_to_1d_tensor

import policyserve
from parity.training import algorithm_of

PARTS = Dict(where=Box(-1, 1, (2,)), kind=Discrete(3))


def flatten(*spaces):
    return FlattenObservations(*spaces, as_learner_connector=True)


class Own(FlattenObservations):
    pass


def save(folder, space, learner, acting=None):
    """Gives the module. Reading the data is all that would need a cluster."""
    config = (
        BCConfig()
        .environment(observation_space=space, action_space=Discrete(2))
        .offline_data(input_=["unread"], dataset_num_iters_per_learner=1)
        .rl_module(model_config={"fcnet_hiddens": [8]})
        .env_runners(env_to_module_connector=acting)
        .training(learner_connector=learner)
    )
    with (
        mock.patch("ray.rllib.offline.offline_data.OfflineData"),
        algorithm_of(config) as algorithm,
    ):
        algorithm.save_checkpoint(str(folder))
        return algorithm.learner_group._learner.module["default_policy"]


@pytest.mark.parametrize(
    ("space", "acting"),
    [
        (PARTS, None),
        pytest.param(PARTS, lambda *_: FlattenObservations(), marks=pytest.mark.slow),
        pytest.param(Discrete(4), None, marks=pytest.mark.slow),
    ],
)
def test_it_takes_the_observations_of_its_data(tmp_path, space, acting):
    module, policy = save(tmp_path, space, flatten, acting), policyserve.load(tmp_path)
    assert policy.observation_space == space
    assert "Discrete" in str(
        policyserve.inspect(tmp_path)["modules"]["default_policy"]["observation_space"]
    )
    space.seed(0)
    for observation in (space.sample() for _ in range(10)):
        parts = dict(space) if isinstance(space, Dict) else space
        flat = flatten_inputs_to_1d_tensor(observation, parts, batch_axis=False)
        logits = module.forward_inference({"obs": torch.tensor(flat[None])})["action_dist_inputs"]
        ours = policy.act(observation, include=["probabilities"]).probabilities
        np.testing.assert_allclose(ours, logits.softmax(1)[0].detach(), atol=1e-6)


@pytest.mark.slow
def test_any_other_learner_connector_needs_its_match(tmp_path):
    save(tmp_path, PARTS, lambda *spaces: Own(*spaces, as_learner_connector=True))
    with pytest.raises(policyserve.UnsupportedError, match="no env_to_module_connector"):
        policyserve.load(tmp_path)
