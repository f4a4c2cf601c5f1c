"""Every kind of checkpoint acts as RLlib's own EnvRunner does."""

import numpy as np
import pytest
import torch
from ray.rllib.core.rl_module.rl_module import RLModule
from scipy import stats

import policyserve
from parity.episodes import observations
from parity.zoo import OFFLINE, STOCK, USER_CODE, cases
from policyserve.cli.main import main
from policyserve.policy import transforms

QUICK = ["filter", "nested", "masked", "frames", "lstm", "dqn", "sac", "crew"]
MODULE = "learner_group/learner/rl_module/default_policy"


@pytest.mark.parametrize("name", cases([*STOCK, *OFFLINE], quick=QUICK))
def test_rllibs_own_networks_agree_in_onnx(zoo, name):
    result = policyserve.verify(zoo / name)
    assert result.disagreement is None
    assert result.actions >= 36
    assert set(result.runtimes.values()) == {"onnx"}


@pytest.mark.parametrize(
    "name", cases(["nested", "lstm", "masked", "dqn", "sac", "crew_in_turns"], ["lstm"])
)
def test_they_agree_in_torch(zoo, name):
    result = policyserve.verify(zoo / name, runtime="torch")
    assert result.disagreement is None
    assert set(result.runtimes.values()) == {"torch"}


@pytest.mark.parametrize(
    "name", cases(USER_CODE, quick=["history", "action_connector", "switches"])
)
def test_the_users_own_code_agrees(zoo, name):
    result = policyserve.verify(zoo / name)
    assert result.disagreement is None
    assert result.actions >= 36


@pytest.mark.slow
def test_a_connector_that_draws_follows_the_seed_and_is_not_called_wrong(zoo, loaded):
    first, again, other = (loaded("jitters").act([1, 2, 3], seed=n).action for n in (0, 0, 1))
    assert first.tolist() == again.tolist() != other.tolist()
    with pytest.raises(policyserve.UnsupportedError, match="cannot be compared"):
        policyserve.verify(zoo / "jitters")


def test_verify_shows_the_first_wrong_action(zoo, monkeypatch, capsys):
    assert main(["verify", str(zoo / "filter")]) == 0
    assert "All 36 actions" in capsys.readouterr().out
    monkeypatch.setattr(transforms.Normalize, "convert", lambda self, values: values)
    assert main(["verify", str(zoo / "filter")]) == 1
    assert "differs at seed 0, step 0" in capsys.readouterr().out


def test_verify_names_a_wrong_env(zoo):
    with pytest.raises(policyserve.PolicyServeError, match="--env"):
        policyserve.verify(zoo / "ppo", env="CartPole-v1", env_config={})


def rllib_outputs(folder, observation, count, **options):
    module = RLModule.from_checkpoint(str(folder / MODULE))
    batch = {"obs": torch.from_numpy(np.repeat(observation[None], count, axis=0))}
    torch.manual_seed(0)
    with torch.no_grad():
        return module, module.forward_exploration(dict(batch), **options), batch


@pytest.mark.parametrize("name", ["ppo", "unscaled", "sac", "sac_discrete"])
def test_exploring_draws_from_rllibs_distribution(zoo, loaded, name):
    policy, count = loaded(name), 4000
    (observation,) = observations(policy, 1)
    steps = policy.act_batch(
        [observation] * count, explore=True, seeds=range(count), include=["log_prob"]
    )
    module, outputs, _ = rllib_outputs(zoo / name, observation, count)
    distribution = module.get_exploration_action_dist_cls().from_logits(
        outputs["action_dist_inputs"]
    )
    actions = steps.actions
    if name == "sac":
        space = policy.action_space
        actions = (actions - space.low) / (space.high - space.low) * 2 - 1
    theirs = distribution.sample().numpy().reshape(count, -1)
    for ours, reference in zip(actions.reshape(count, -1).T, theirs.T, strict=True):
        assert stats.ks_2samp(ours, reference).pvalue > 1e-3
    gaps = np.abs(steps.log_prob - distribution.logp(torch.from_numpy(actions)).numpy())
    assert np.quantile(gaps, 0.9) < 1e-3  # undoing tanh is coarse near the bounds


def test_dqn_explores_at_the_epsilon_of_its_timestep(zoo, loaded):
    policy, count = loaded("dqn"), 8000
    (observation,) = observations(policy, 1)
    greedy = policy.act(observation, include=["q_values", "probabilities", "log_prob"])
    steps = policy.act_batch(
        [observation] * count, explore=True, seeds=range(count), include=["log_prob"]
    )
    module, outputs, batch = rllib_outputs(zoo / "dqn", observation, count, t=48)
    chance = 0.5 + 0.5 / 4  # epsilon falls from 1 to 0 over 96 steps, and 48 were sampled
    for actions in (steps.actions, outputs["actions"].numpy()):
        assert np.mean(actions == greedy.action) == pytest.approx(chance, abs=0.02)
    expected = np.where(steps.actions == greedy.action, chance, 0.125)
    np.testing.assert_allclose(np.exp(steps.log_prob), expected, rtol=1e-5)
    q_values = module.compute_q_values(batch)["qf_preds"][0].detach()
    np.testing.assert_allclose(greedy.q_values, q_values, atol=1e-5)
    np.testing.assert_allclose(greedy.probabilities, q_values.softmax(0), atol=1e-5)
    assert greedy.log_prob == 0


@pytest.mark.parametrize("runtime", ["onnx", "torch"])
def test_value_and_probabilities_are_rllibs(zoo, loaded, runtime):
    policy = loaded("ppo", runtime=runtime)
    (observation,) = observations(policy, 1)
    step = policy.act(observation, include=["value", "probabilities"])
    module, outputs, batch = rllib_outputs(zoo / "ppo", observation, 1)
    assert step.value == pytest.approx(module.compute_values(batch).item(), abs=1e-5)
    np.testing.assert_allclose(
        step.probabilities, outputs["action_dist_inputs"][0].softmax(0), atol=1e-5
    )


def test_an_old_stack_dict_is_drawn_whole_when_there_is_no_env(recorded):
    result = policyserve.verify(recorded("2.61.0/old-torch-ppo_nested") / "checkpoint")
    assert (result.ok, result.actions) == (True, 180)
