"""Jobs on bundles, Tune folders and checkpoints of older releases."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import policyserve
from fixtures import recording_envs
from jobs.toy_envs import Stroll
from jobs.toy_jobs import return_by_hand, returns, rows_in
from policyserve.cli.main import main

DQN_BUNDLE = Path(__file__).parents[1] / "bundles" / "format-1" / "dqn"


def two_agents(config):
    return recording_envs.two_agent_class()(config)


def test_a_bundle_is_recorded_with_its_q_values(tmp_path):
    summary = policyserve.rollout(DQN_BUNDLE, env=Stroll, out=tmp_path, episodes=9)
    policy = policyserve.load(DQN_BUNDLE)
    assert returns(summary) == [return_by_hand(policy, Stroll(), seed) for seed in range(9)]
    rows = rows_in(tmp_path / "steps")
    assert [np.argmax(row["q_values"]) for row in rows] == [row["actions"] for row in rows]


def test_top_plays_the_best_checkpoints_of_an_experiment_beside_a_baseline(
    example_checkpoint, tmp_path, capfd
):
    for trial, scores in {"a": [1, 9], "b_lr=0.1": [7, 3]}.items():
        names = [f"checkpoint_{i:06}" for i in range(len(scores))]
        for name in names:
            shutil.copytree(example_checkpoint, tmp_path / trial / name)
        reports = [
            json.dumps({"episode_reward_mean": score, "checkpoint_dir_name": name})
            for name, score in zip(names, scores, strict=True)
        ]
        (tmp_path / trial / "result.json").write_text("\n".join(reports))
    options = ["--top", "2", "--episodes", "2", "--max-steps", "5", "--json"]
    assert main(["evaluate", str(tmp_path), "demo", *options]) == 0
    summary = json.loads(capfd.readouterr().out)
    names = [result["policy"] for result in summary["results"]]
    assert names == ["a/checkpoint_000001", "b_lr=0.1/checkpoint_000000", "demo"]
    assert [comparison["paired"] for comparison in summary["comparisons"]] == [True] * 3
    named = policyserve.evaluate({"tuned": tmp_path}, top=2, episodes=1, max_steps=1)["results"]
    assert [result["policy"] for result in named] == [f"tuned:{name}" for name in names[:2]]


def test_an_old_checkpoint_is_recorded_as_it_acts(recorded, tmp_path):
    case = recorded("2.9.3/old-torch-ppo")
    policyserve.rollout(case / "checkpoint", env=recording_envs.Recorder, out=tmp_path, episodes=2)
    policy, rows = policyserve.load(case / "checkpoint"), rows_in(tmp_path / "steps")
    assert len(rows) == 2 * recording_envs.EPISODE_LENGTH
    for row in rows:
        action = row.get("actions_for_env", row["actions"])
        np.testing.assert_allclose(action, policy.act(row["obs"]).action, atol=1e-5)


def test_agents_stand_in_for_a_lambda_of_an_old_checkpoint(recorded):
    source = recorded("2.9.3/old-torch-ppo_two_agents") / "checkpoint"
    with pytest.raises(policyserve.EnvError, match="'first', played by 'second'"):
        policyserve.evaluate(source, env=two_agents, agents={"first": "second", "second": "first"})
    agents = {"first": "first", "second": "second"}
    (result,) = policyserve.evaluate(source, env=two_agents, agents=agents, episodes=2)["results"]
    assert result["lengths"] == [recording_envs.EPISODE_LENGTH] * 2
    assert result["agent_returns"].keys() == agents.keys()
    (by_lambda,) = policyserve.evaluate(source, env=two_agents, episodes=2)["results"]
    assert by_lambda["agent_returns"] == result["agent_returns"]
