"""A module that draws noise when greedy claims no certainty, and its log can be replayed."""

import functools
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
import torch
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

import policyserve
from decisions.toy_logs import Replica
from parity.training import algorithm_of
from parity.zoo import cases

SEEN = np.float32([0.1, -0.2, 0.03, 0.4])


class Trembles(DefaultPPOTorchRLModule):
    def _forward(self, batch, **options):
        logits = super()._forward(batch, **options)["action_dist_inputs"]
        return {"action_dist_inputs": logits + torch.randn_like(logits)}


class Samples(DefaultPPOTorchRLModule):
    def _forward(self, batch, **options):
        logits = super()._forward(batch, **options)["action_dist_inputs"]
        choices = torch.distributions.Categorical(logits=logits)
        actions = choices.sample()
        return {"actions": actions, "action_logp": choices.log_prob(actions)}


def ppo(module):
    spec = RLModuleSpec(module, model_config={"fcnet_hiddens": [8]})
    return PPOConfig().rl_module(rl_module_spec=spec)


CASES = {
    "trembles": lambda: ppo(Trembles),
    "samples": lambda: ppo(Samples),
    "noisy_dqn": lambda: (
        DQNConfig()
        .api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
        .training(noisy=True, sigma0=5.0, hiddens=[8], model={"fcnet_hiddens": [8]})
        .training(
            replay_buffer_config={"type": "MultiAgentReplayBuffer", "no_local_replay_buffer": True}
        )
    ),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name):
        config = CASES[name]().environment("CartPole-v1").env_runners(num_env_runners=0)
        with algorithm_of(config.debugging(seed=1, log_level="ERROR")) as algorithm:
            algorithm.save_checkpoint(str(folder := tmp_path_factory.mktemp(name)))
        return folder

    return save


@pytest.mark.parametrize("name", cases(CASES, quick=["trembles"]))
def test_the_log_has_the_seed_and_no_false_certainty(saved, tmp_path, name):
    policy = policyserve.load(saved(name))
    with closing(Replica(tmp_path, "a", policy._function)) as replica:
        for step in range(20):
            replica.act("named", step, SEEN)
            replica.act(None, None, SEEN)
    logged = pd.read_parquet(tmp_path / "decisions")
    assert set(logged["action"]) == {0, 1}
    assert not logged["explored"].any()
    assert [policy.act(SEEN, seed=int(n)).action for n in logged["seed"]] == list(logged["action"])
    if name == "samples":
        assert np.exp(logged.groupby("action")["log_prob"].mean()).sum() == pytest.approx(1)
    else:
        assert logged["log_prob"].isna().all()
        assert policyserve.log_show(tmp_path, "named")["steps"][0]["log_prob"] is None
    assert policyserve.log_replay(tmp_path, policy)["agreement"] == 1


@pytest.mark.slow
def test_a_dataset_claims_none_either(saved, tmp_path):
    policyserve.rollout(saved("trembles"), out=tmp_path, episodes=2)
    steps = pd.read_parquet(tmp_path / "steps")
    assert steps["action_logp"].isna().all()
    assert np.isnan(np.stack(steps["action_probabilities"])).all()
