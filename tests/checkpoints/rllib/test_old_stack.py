"""Old-stack policies with no graph of ours act, through RLlib, as its sampler did."""

import functools
import pickle
import shutil
import sys

import numpy as np
import pytest
from ray.rllib.algorithms.dqn import DQNConfig, DQNTorchPolicy
from ray.rllib.algorithms.ppo import PPOConfig, PPOTorchPolicy
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.examples._old_api_stack.policy.random_policy import RandomPolicy
from ray.rllib.policy.policy import PolicySpec
from ray.tune.registry import _global_registry

import policyserve
from parity import old_toys, toys
from parity.episodes import play
from parity.training import algorithm_of
from parity.zoo import cases
from policyserve import CheckpointError, UnsupportedError, nests
from policyserve.cli.main import main

ATTENTION = {
    "use_attention": True,
    "attention_dim": 8,
    "attention_head_dim": 4,
    "attention_position_wise_mlp_dim": 8,
    "attention_memory_inference": 3,
    "attention_memory_training": 3,
}


def old(cls=PPOConfig, env=None, **model):
    return (
        cls()
        .api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
        .environment(old_toys.Watched, env_config=env or {}, disable_env_checking=True)
        .env_runners(num_env_runners=0, rollout_fragment_length=32, explore=False)
        .training(model={"fcnet_hiddens": [8], "max_seq_len": 4, **model}, train_batch_size=128)
        .debugging(seed=1, log_level="ERROR", log_sys_usage=False)
    )


BOX = {"actions": "box"}
CASES = {
    "mask": lambda: old(env={"observations": "masked"}, custom_model="Masks"),
    "unpreprocessed": lambda: old(
        env={"observations": "masked"}, custom_model="Masks"
    ).experimental(_disable_preprocessor_api=True),
    "by_class": lambda: old(env=BOX, custom_model=old_toys.Model),
    "looks_back": lambda: old(env=BOX, custom_model="LooksBack").environment(clip_rewards=0.5),
    "attention": lambda: old(env=BOX, **ATTENTION),
    "attention_past": lambda: old(
        env=BOX, **ATTENTION, attention_use_n_prev_actions=2, attention_use_n_prev_rewards=3
    ),
    "lstm": lambda: old(
        env=BOX,
        use_lstm=True,
        lstm_cell_size=4,
        lstm_use_prev_action=True,
        lstm_use_prev_reward=True,
        custom_model="ray.rllib.models.torch.fcnet.FullyConnectedNetwork",
    ),
    "attention_discrete": lambda: old(**ATTENTION, attention_use_n_prev_actions=2),
    "autoregressive": lambda: old(
        env={"pairs": True}, custom_model="Chained", custom_action_dist="chained"
    ),
    "lists": lambda: old(env={"lists": True, **BOX}, custom_model="SumsUnits"),
    "sample_batch": lambda: old(env=BOX, custom_model="AsksTheBatch"),
    "dqn": lambda: old(DQNConfig, custom_model="Model").training(
        hiddens=[4],
        replay_buffer_config={"type": "MultiAgentReplayBuffer", "no_local_replay_buffer": True},
    ),
    "sac": lambda: old(SACConfig, BOX).training(
        policy_model_config={"custom_model": "Model"},
        replay_buffer_config={"type": "MultiAgentReplayBuffer"},
    ),
}
REFUSED = {
    "clock": lambda: old(custom_model="ReadsTheClock"),
    "counts": lambda: old(custom_model="Counts"),
}


def with_a_random_cox():
    return (
        old()
        .environment(toys.Crew, env_config={"in_turns": True})
        .multi_agent(
            policies={"rower": PolicySpec(), "cox": PolicySpec(RandomPolicy)},
            policy_mapping_fn=lambda agent, episode, worker, **_: agent.replace(
                "stern", "rower"
            ).replace("bow", "rower"),
            policies_to_train=["rower"],
        )
    )


@pytest.fixture(scope="module")
def sampled(tmp_path_factory):
    """From a name to its checkpoint, and the steps that RLlib's sampler then played."""

    @functools.cache
    def sample(name):
        folder = tmp_path_factory.mktemp(name)
        with algorithm_of((CASES | REFUSED | {"crew": with_a_random_cox})[name]()) as algorithm:
            algorithm.save_checkpoint(str(folder))
            old_toys.STEPS.clear()
            algorithm.env_runner.sample()
        return folder, list(old_toys.STEPS)

    return sample


def assert_replays(policy, steps):
    assert len(steps) >= 32
    for observation, reward, action in steps:
        if reward is None:
            state = None
        step = policy.act(observation, state=state, prev_reward=reward)
        for ours, theirs in zip(nests.leaves(step.action), nests.leaves(action), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=1e-5)
        state = step.state


@pytest.mark.parametrize(
    "name", cases(CASES, quick=["mask", "looks_back", "attention_past", "autoregressive"])
)
def test_it_acts_as_rllibs_sampler(sampled, name):
    folder, steps = sampled(name)
    assert_replays(pickle.loads(pickle.dumps(policyserve.load(folder))), steps)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mask", "looks_back", "attention_past", "autoregressive", "dqn"])
def test_its_bundle_does_too(sampled, tmp_path, name):
    folder, steps = sampled(name)
    assert_replays(policyserve.load(policyserve.export(folder, out=tmp_path)), steps)


def fail(*_, **__):
    raise AssertionError


@pytest.mark.parametrize(
    ("name", "owner", "parts"),
    [
        ("attention_past", PPOTorchPolicy, ["postprocess_trajectory", "optimizer"]),
        ("looks_back", PPOTorchPolicy, ["loss", "stats_fn"]),
        pytest.param("dqn", DQNTorchPolicy, ["postprocess_trajectory"], marks=pytest.mark.slow),
    ],
)
def test_acting_needs_no_training_code(sampled, monkeypatch, name, owner, parts):
    folder, steps = sampled(name)
    version = policyserve.load(folder).version
    for part in parts:
        monkeypatch.setattr(owner, part, functools.wraps(getattr(owner, part))(lambda *_: fail()))
    assert_replays(policy := policyserve.load(folder), steps)
    # A template builds DQN's class, so its version covers the code that was replaced above.
    assert policy.version == version or owner is DQNTorchPolicy
    assert policyserve.verify(folder, episodes=1).ok


def test_a_model_that_cannot_act_is_refused_at_its_line(sampled, monkeypatch):
    folder, _ = sampled("mask")
    monkeypatch.setattr(old_toys.Masks, "forward", fail)
    with pytest.raises(CheckpointError, match=r"AssertionError, at test_old_stack\.py line \d+"):
        policyserve.load(folder)


@pytest.mark.slow
def test_a_model_that_the_other_python_lacks_is_named(sampled):
    with pytest.raises(CheckpointError, match=r"custom_model, Masks, is not registered.*--import"):
        policyserve.verify(sampled("mask")[0], python=sys.executable)


@pytest.mark.slow
def test_rllib_is_kept_from_the_bytecode_of_another_python(sampled, tmp_path):
    """Its StateBufferConnector is saved with a lambda, which would crash the process."""
    folder = shutil.copytree(sampled("mask")[0], tmp_path / "copy")
    native = (lambda: (None, None, None)).__code__.co_code
    file = folder / "policies/default_policy/policy_state.pkl"
    assert native in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(native, b"\t\x00" + native[2:]))
    assert policyserve.verify(folder, episodes=1).ok


@pytest.mark.parametrize("exports", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_masked_dqn_explores_the_actions_that_rllib_does(tmp_path, exports):
    config = old(DQNConfig, {"observations": "masked"}, custom_model=old_toys.MasksQValues)
    config.training(
        hiddens=[],
        dueling=False,
        replay_buffer_config={"type": "MultiAgentReplayBuffer", "no_local_replay_buffer": True},
    )
    seen = {"action_mask": np.float32([1, 0, 1, 1]), "observations": np.float32([1, 2, 3])}
    with algorithm_of(config) as algorithm:
        (source := tmp_path / "checkpoint").mkdir()
        algorithm.save_checkpoint(str(source))
        theirs = {int(algorithm.compute_single_action(seen, explore=True)) for _ in range(100)}
    for n in range(exports):
        source = policyserve.export(source, out=tmp_path / f"bundle{n}")
    policy = policyserve.load(source)
    ours = {policy.act(seen, explore=True, seed=n).action for n in range(100)}
    assert ours == theirs == {0, 2, 3}
    with pytest.raises(policyserve.InputError, match="masked policy cannot be limited"):
        policyserve.load(source, guards={"high": 2})


@pytest.mark.slow
def test_a_mapping_of_another_python_is_named(sampled, tmp_path):
    folder = shutil.copytree(sampled("crew")[0], tmp_path / "copy")
    native = with_a_random_cox().policy_mapping_fn.__code__.co_code
    of_3_14 = b"\x80\x00" + bytes(len(native) - 2)
    for file in folder.rglob("*.pkl"):
        file.write_bytes(file.read_bytes().replace(native, of_3_14))
    with pytest.raises(CheckpointError, match=r"of test_old_stack\.py .* Python, 3\.14, which"):
        policyserve.verify(folder, episodes=1)


def test_exploring_follows_the_seed_and_the_distribution(sampled):
    policy = policyserve.load(sampled("autoregressive")[0])
    first, again, other = (
        [step.action for step in play(policy, 20, seed, explore=True)] for seed in (0, 0, 1)
    )
    assert first == again != other
    assert len(set(first)) == 4


@pytest.mark.parametrize(
    ("name", "message"), [("clock", "reads t from RLlib's sampler"), ("counts", "another output")]
)
def test_what_would_act_differently_is_refused(sampled, name, message):
    with pytest.raises(UnsupportedError, match=message):
        policyserve.load(sampled(name)[0])


def test_the_saved_mapping_seats_a_random_opponent(sampled):
    folder, _ = sampled("crew")
    modules = policyserve.inspect(folder)["modules"]
    assert (modules["rower"]["path"], modules["cox"]["path"]) == ("fast", "rllib")
    assert modules["cox"]["rllib_runs"] == ["the policy class RandomPolicy"]
    crew, seen = policyserve.load_agents(folder), np.ones(3)
    steps = [crew.act_agents({"bow": seen, "cox": seen}, state=None, seed=n) for n in range(30)]
    assert {step.actions["cox"] for step in steps} == {0, 1, 2, 3}
    rower = policyserve.load(folder, module_id="rower")
    assert {step.actions["bow"] for step in steps} == {rower.act(seen).action}


def test_a_model_that_is_not_registered_names_the_cure(sampled, monkeypatch, capsys):
    folder, _ = sampled("mask")
    monkeypatch.setattr(_global_registry, "contains", lambda *_: False)
    assert main(["inspect", str(folder)]) == 0
    assert "RLlib runs the custom model Masks" in capsys.readouterr().out
    assert main(["inspect", str(folder), "--load"]) != 0
    said = capsys.readouterr().err
    assert "Masks, is not registered" in said
    assert f"policyserve inspect {folder} --import MODULE --load" in said


@pytest.mark.slow
def test_an_atari_game_gets_the_wrappers_of_training(tmp_path):
    config = old(dim=42).environment("ale_py:ALE/Pong-v5")
    config.env_config = {}
    with algorithm_of(config) as algorithm:
        algorithm.save_checkpoint(str(tmp_path))
    for env in (None, "parity.sampled_toys:wrapped_pong"):
        assert policyserve.verify(tmp_path, episodes=1, max_steps=5, env=env).actions == 5
    assert policyserve.evaluate(tmp_path, episodes=1, max_steps=5)["results"][0]["lengths"] == [5]
