"""A score belongs to what was asked for, and a job says where it departs from training."""

import threading
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import policyserve
from jobs import toy_envs
from jobs.toy_jobs import returns, run, walker
from parity.training import algorithm_of
from policyserve import InputError
from policyserve.jobs import identity
from policyserve.policy.fingerprint import fingerprint, fingerprint_by_types


@dataclass
class Tariff:
    rate: float


def scaling(factor):
    return lambda value: factor * value


LOOKALIKES = {
    "path": (Path("train.csv"), Path("test.csv")),
    "date": (date(2024, 1, 1), date(2025, 1, 1)),
    "object": (Tariff(1.0), Tariff(2.0)),
    "closure": (scaling(1), scaling(2)),
    "partial": (partial(round, ndigits=1), partial(round, ndigits=2)),
    "generator": (np.random.default_rng(0), np.random.default_rng(1)),
}


@pytest.mark.parametrize(("first", "second"), LOOKALIKES.values(), ids=LOOKALIKES)
def test_jobs_that_differ_only_inside_an_object_are_told_apart(tmp_path, first, second):
    summary = run(tmp_path, config={"data": first}, episodes=1)
    assert run(tmp_path, config={"data": first}, episodes=1) == summary
    with pytest.raises(InputError, match="holds a different job"):
        run(tmp_path, config={"data": second}, episodes=1)


def test_a_config_that_cannot_be_read_is_never_taken_for_another():
    config = {"lock": threading.Lock()}
    assert fingerprint(config, unreadable="a") != fingerprint(config, unreadable="b")


def test_a_job_that_the_first_release_hashed_is_recognised_with_a_note(tmp_path, monkeypatch):
    config, policy = {"data": Path("train.csv")}, walker()
    with monkeypatch.context() as patch:
        patch.setattr(identity, "hash_config", lambda config: [fingerprint_by_types(config)] * 3)
        then = run(tmp_path, config=config, policies=[policy])
    spec = tmp_path / "spec.json"
    spec.write_text(spec.read_text().replace('"notes": []', '"notes": null'))
    renamed = replace(policy, version="f" * 16, earlier_versions=("f" * 16, policy.version))
    now = run(tmp_path, config=config, policies=[renamed])
    assert returns(now) == returns(then)
    assert "policy versions and env_config hash" in now["notes"][0]


def test_fewer_envs_a_worker_than_the_folder_planned_is_refused(tmp_path):
    run(tmp_path)
    with pytest.raises(InputError, match="--envs-per-worker asks for 1"):
        run(tmp_path, envs_per_worker=1)


def test_another_env_than_in_training_gets_a_note():
    own, other = (
        policyserve.evaluate("demo", episodes=1, max_steps=1, env=env)["notes"]
        for env in (None, toy_envs.Walk)
    )
    assert not any("trained" in note for note in own)
    assert "trained on the env CartPole-v1, and plays jobs.toy_envs:Walk" in other[0]


def test_a_device_that_is_not_there_is_refused():
    with pytest.raises(InputError, match="device"):
        policyserve.evaluate("demo", device="cuda:99")


class Arcade(toy_envs.Walk):
    """Three lives of four steps, and a point a step. RLlib's wrapper asks `ale` for the lives."""

    ale = property(lambda self: self)

    def lives(self):
        return 3 - self.t // 4

    def step(self, action):
        return super().step(action)[0], 1.0, self.t == 12, False, {}


def arcade():
    from ray.rllib.env.wrappers.atari_wrappers import EpisodicLifeEnv

    return EpisodicLifeEnv(Arcade())


def test_a_game_is_scored_whole_though_its_wrappers_end_at_each_life(tmp_path):
    summary = run(tmp_path, f"{__name__}:arcade", episodes=3)
    assert returns(summary) == [12] * 3
    assert "whole game" in summary["notes"][0]


class Priced(toy_envs.Walk):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(self.config["prices"].read_text()), *rest


def saved(config, folder, change=lambda algorithm: None):
    quiet = config.env_runners(num_env_runners=0).rl_module(model_config={"fcnet_hiddens": [4]})
    with algorithm_of(quiet.debugging(seed=0, log_level="ERROR", log_sys_usage=False)) as algorithm:
        change(algorithm)
        algorithm.save_checkpoint(str(folder))
    return folder


def two_poles(_config=None):
    from ray.rllib.env.multi_agent_env import make_multi_agent

    return make_multi_agent(lambda _: gym.make("CartPole-v1"))({"num_agents": 2})


def duel():
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.env.multi_agent_env import make_multi_agent

    return (
        PPOConfig()
        .environment(
            make_multi_agent(lambda _: gym.make("CartPole-v1")), env_config={"num_agents": 2}
        )
        .multi_agent(
            policies={"main", "rival"},
            policy_mapping_fn=lambda agent, *_, **__: "rival" if agent else "main",
            policies_to_train=["main"],
        )
    )


@pytest.mark.slow
def test_a_checkpoints_objects_reach_the_env_and_its_evaluation_config_is_noted(tmp_path):
    from ray.rllib.algorithms.ppo import PPOConfig

    (prices := tmp_path / "prices").write_text("2.5")
    config = PPOConfig().environment(Priced, env_config={"prices": prices, "length": 4})
    config.evaluation(evaluation_config={"env_config": {"length": 9}})
    summary = policyserve.evaluate(saved(config, tmp_path / "checkpoint"), episodes=2)
    assert returns(summary) == [10, 10]
    assert "evaluation_config" in summary["notes"][0]
    assert '"length": 9' in summary["notes"][0]


@pytest.mark.slow
def test_self_play_is_scored_with_the_mapping_that_it_ended_with(tmp_path):
    from ray.rllib.core.rl_module.rl_module import RLModuleSpec

    def add_snapshot(algorithm):
        algorithm.add_module(
            "snapshot",
            RLModuleSpec.from_module(algorithm.get_module("main")),
            new_agent_to_module_mapping_fn=lambda agent, *_, **__: "snapshot" if agent else "main",
        )

    checkpoint = saved(duel(), tmp_path / "checkpoint", add_snapshot)
    summary = policyserve.rollout(checkpoint, out=tmp_path / "out", episodes=1, max_steps=3)
    assert {path.name for path in Path(summary["dataset"]).iterdir()} == {"main", "snapshot"}


@pytest.mark.slow
def test_the_learner_never_stands_in_for_an_opponent_that_was_not_saved(tmp_path):
    old_stack = {"enable_rl_module_and_learner": False, "enable_env_runner_and_connector_v2": False}
    config = duel().api_stack(**old_stack).checkpointing(checkpoint_trainable_policies_only=True)
    checkpoint = saved(config, tmp_path)
    with pytest.raises(policyserve.PolicyServeError, match=r"\['rival'\] were not saved"):
        policyserve.evaluate(checkpoint, episodes=1, env=f"{__name__}:two_poles")
