"""Rules, `random` and loaded policies as sources."""

import json
import pickle
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import policyserve
from jobs import toy_rules
from jobs.toy_envs import Panel, Table, Walk
from jobs.toy_jobs import returns, rows_in, walker
from policyserve import InputError, JobError
from policyserve.policy.policy import Policy

RULES = "jobs.toy_rules"


def by_hand(rule, env, seed):
    observation, total, over = env.reset(seed=seed)[0], 0.0, False
    while not over:
        observation, reward, ended, cut, _ = env.step(rule(observation))
        total, over = total + reward, ended or cut
    return total


def test_rules_meet_the_checkpoints_env_and_seeds(command):
    sources = [f"rule={RULES}:lean", "ppo=demo", "--seed", 5, f"{RULES}:Alternate", "dice=random"]
    code, out, _ = command("evaluate", *sources, "--episodes", 9, "--max-steps", 90, "--json")
    summary, env = json.loads(out), gym.make("CartPole-v1")
    assert code == 0
    assert [r["policy"] for r in summary["results"]] == [
        "rule",
        "ppo",
        f"{RULES}:Alternate",
        "dice",
    ]
    assert returns(summary, 0) == [by_hand(toy_rules.lean, env, 5 + i) for i in range(9)]
    assert returns(summary, 2) == [by_hand(toy_rules.Alternate(), env, 5 + i) for i in range(9)]
    assert all(comparison["paired"] for comparison in summary["comparisons"])


def test_each_episode_side_by_side_has_its_own_state():
    sources = [toy_rules.Alternate, toy_rules.Alternate(), lambda observation: 1]
    summary = policyserve.evaluate(sources, env=Walk, episodes=40)
    expected = [by_hand(toy_rules.Alternate(), Walk(), seed) for seed in range(40)]
    assert returns(summary, 0) == returns(summary, 1) == expected
    assert summary["notes"] == []
    assert returns(summary, 2) == [by_hand(toy_rules.press, Walk(), seed) for seed in range(40)]


@pytest.mark.parametrize("source", ["random", lambda _: np.random.randint(2)], ids=["ours", "own"])
@pytest.mark.parametrize("first", [[], [toy_rules.idle]], ids=["first", "second"])
def test_a_random_episode_depends_on_its_seed_alone(source, first):
    many = returns(policyserve.evaluate([*first, source], env=Walk, episodes=24), -1)
    assert returns(policyserve.evaluate(source, env=Walk, episodes=2, seed=20)) == many[20:22]


def test_random_keeps_to_the_mask_and_fits_any_space():
    played = partial(policyserve.evaluate, "random", episodes=20)
    assert set(returns(played(env=toy_rules.Masked))) == {1, 3}
    assert len(set(returns(played(env=Panel)))) == 20
    assert set(played(env=Table)["results"][0]["agent_returns"]) == {"north", "east", "3"}


def test_a_loaded_policy_brings_its_env_until_it_is_pickled():
    policy, options = policyserve.load("demo"), {"episodes": 2, "max_steps": 20}
    summary = policyserve.evaluate({"loaded": policy, "stored": "demo"}, **options)
    assert summary["results"][0]["version"] == summary["results"][1]["version"]
    assert policyserve.evaluate([policy, "random"], **options)["env"] == "CartPole-v1"
    with pytest.raises(InputError, match="--env"):
        policyserve.evaluate(pickle.loads(pickle.dumps(policy)))
    assert returns(policyserve.evaluate(Policy(walker()), env=Walk, **options))


def test_a_rule_is_recorded_at_the_scale_that_rllib_learns_from(tmp_path):
    policyserve.rollout(toy_rules.Highest, env="Pendulum-v1", episodes=1, out=tmp_path)
    rows = rows_in(tmp_path / "steps")
    assert {(*row["actions"], *row["actions_for_env"]) for row in rows} == {(1, 2)}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (f"{RULES}:broken", "ZeroDivisionError: division by zero (toy_rules.py, line"),
        (f"{RULES}:wild", "outside the action space Discrete(2)"),
        (f"{RULES}:absent", "has no attribute 'absent'"),
        ("no_such_module:rule", "No module named"),
        (f"{RULES}:FOUR_NUMBERS", "expected a function or a class"),
        (f"{RULES}:Masked", "needs __call__(observation) or act(observation)"),
    ],
)
def test_a_bad_baseline_is_named_before_any_work(command, tmp_path, source, message):
    code, out, err = command("evaluate", "demo", f"mine={source}", "--out", tmp_path)
    assert (code, out, list(tmp_path.iterdir())) == (2, "", [])
    assert message in err
    assert source in err


@pytest.mark.parametrize("action", [[2.5], [np.nan], 1.0, None, [[1.0]]], ids=str)
def test_a_continuous_action_outside_the_space_is_refused(action):
    with pytest.raises(InputError, match=r"seed 0, at step 0, the baseline mine .*action space"):
        policyserve.evaluate({"mine": lambda _: action}, env="Pendulum-v1")


def test_a_rule_that_fails_late_keeps_the_finished_shards(tmp_path):
    fatal, switch = Walk().reset(seed=20)[0].tolist(), tmp_path / "switch"

    def rule(observation):
        return int(1 / (observation.tolist() != fatal or switch.exists()))

    play = partial(policyserve.evaluate, rule, env=Walk, episodes=24, out=tmp_path / "out")
    with pytest.raises(JobError, match=r"seed 20, at step 0, the baseline .*rule raised"):
        play()
    assert len(rows_in(tmp_path / "out" / "episodes")) == 18
    switch.touch()
    assert len(returns(play())) == 24


@pytest.mark.parametrize("change", ["source", "setting"])
def test_a_changed_rule_never_gets_the_old_scores(tmp_path, monkeypatch, change):
    file = tmp_path / "changing_rule.py"
    file.write_text("LEVEL = 0\n\ndef rule(observation):\n    return LEVEL\n")
    monkeypatch.syspath_prepend(tmp_path)
    play = partial(policyserve.evaluate, "changing_rule:rule", env=Walk, out=tmp_path / "out")
    assert play(episodes=1) == play(episodes=1)
    if change == "source":
        file.write_text(file.read_text().replace("return LEVEL", "return 1 - LEVEL"))
    else:
        sys.modules["changing_rule"].LEVEL = 1
    with pytest.raises(InputError, match="holds a different job"):
        play(episodes=1)
    del sys.modules["changing_rule"]
