"""Side by side or not, every episode is the one that a plain loop would play."""

import json
import random
import tempfile
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box
from hypothesis import given, settings
from hypothesis import strategies as st

from jobs import toy_envs
from jobs.toy_jobs import (
    data_of,
    dialler,
    play_by_hand,
    return_by_hand,
    returns,
    rows_in,
    run,
    walker,
)
from policyserve import EnvError, JobError
from policyserve.envs import EnvSpec
from policyserve.jobs import planning
from policyserve.jobs.spec import plan_shards
from policyserve.rollouts.players.lineup import Lineup


def spec_in(out):
    return json.loads((out / "spec.json").read_text())


@settings(max_examples=15)
@given(st.integers(1, 70), st.integers(0, 2**40), st.integers(1, 7))
def test_rows_are_those_of_a_plain_loop(episodes, seed, width):
    expected = [
        {"eps_id": i, **row}
        for i in range(episodes)
        for row in play_by_hand(walker(), toy_envs.Walk(), seed + i)
    ]
    with tempfile.TemporaryDirectory() as out:
        run(out, episodes=episodes, seed=seed, envs_per_worker=width, record="columns")
        found = rows_in(f"{out}/steps")
    assert [{name: row[name] for name in expected[0]} for row in found] == expected


@given(st.integers(1, 10**7), st.integers(1, 64))
def test_shards_cover_every_episode_once(episodes, width):
    shards = plan_shards(episodes, width)
    assert len(shards) <= 256
    assert all(start < stop for start, stop in shards)
    assert [start for start, _ in shards] + [episodes] == [0] + [stop for _, stop in shards]


def test_a_sampled_episode_depends_on_its_seed_alone(tmp_path):
    sampled = returns(run(tmp_path / "all", explore=True))
    assert sampled != returns(run(tmp_path / "greedy"))
    assert sampled[7:12] == returns(run(tmp_path / "some", explore=True, seed=7, episodes=5))


def test_sampled_actions_follow_their_recorded_probabilities(tmp_path):
    run(tmp_path, explore=True, episodes=400, record="columns")
    rows = rows_in(tmp_path / "steps")
    chance, taken = (
        np.array([row[c] for row in rows]) for c in ("action_probabilities", "actions")
    )
    logp = [row["action_logp"] for row in rows]
    np.testing.assert_allclose(np.exp(logp), chance[np.arange(len(rows)), taken], rtol=1e-5)
    for likely in (chance[:, 1] > 0.5, chance[:, 1] <= 0.5):
        assert taken[likely].mean() == pytest.approx(chance[likely, 1].mean(), abs=0.03)


@pytest.mark.parametrize(
    "env",
    [
        "NumpyGlobal",
        "PythonGlobal",
        "SeedsTheGlobal",
        "SeldomGlobal",
        "SharesState",
        "SharesRareGoal",
    ],
)
def test_envs_that_would_disturb_each_other_still_give_true_episodes(tmp_path, env):
    summary = run(tmp_path, env)
    expected = []
    for seed in range(24):
        random.seed(seed)
        np.random.seed(seed)
        expected.append(return_by_hand(walker(), getattr(toy_envs, env)(), seed))
    assert returns(summary) == expected
    assert summary["repeatable"]
    assert (spec_in(tmp_path)["side_by_side"] == 1) == (env != "SeldomGlobal")


def test_a_layout_drawn_at_construction_is_the_same_for_every_episode(tmp_path):
    np.random.seed(0)
    env = toy_envs.RandomLayout()
    expected = [return_by_hand(walker(), env, seed) for seed in range(24)]
    assert returns(run(tmp_path, "RandomLayout")) == expected


def test_the_callers_random_streams_are_left_alone(tmp_path):
    def draws(between):
        random.seed(5)
        np.random.seed(5)
        between()
        return random.random(), np.random.random()

    assert draws(lambda: run(tmp_path, "NumpyGlobal")) == draws(lambda: None)


@pytest.mark.parametrize("env", ["Unseedable", "OwnSequence"])
def test_an_env_that_never_repeats_is_reported_and_compared_unpaired(tmp_path, env):
    summary = run(tmp_path, env, policies=[walker(0), walker(1)])
    assert not summary["repeatable"]
    assert "not repeatable" in summary["notes"][0]
    assert not summary["comparisons"][0]["paired"]
    assert len(set(returns(summary))) == 24


@pytest.mark.parametrize("factory", ["singleton", "wrapped_singleton"])
def test_a_shared_instance_is_refused_before_any_work(tmp_path, factory):
    with pytest.raises(EnvError, match="same env object twice"):
        run(tmp_path, factory)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("env", ["OnlyOne", "OldGym"])
def test_awkward_envs_play_like_the_plain_one(tmp_path, env):
    for name in (env, "Walk"):
        run(tmp_path / name, name, record="columns")
    assert rows_in(tmp_path / env / "steps") == rows_in(tmp_path / "Walk" / "steps")


def test_only_a_reset_that_takes_no_seed_is_blamed_on_old_gym(tmp_path):
    with pytest.raises(EnvError, match=r"takes no seed.*OldWrapper.*GymV21CompatibilityV0"):
        run(tmp_path / "old", "behind_an_old_wrapper")
    with pytest.raises(JobError, match="TypeError") as raised:
        run(tmp_path / "mistyped", "Mistyped")
    assert "Gym" not in str(raised.value)


def test_a_half_ported_env_is_told_which_wrapper_to_use(tmp_path):
    with pytest.raises(EnvError, match=r"tuple of length 4.*GymV21CompatibilityV0"):
        run(tmp_path, "HalfPorted")


def test_a_factory_gets_the_config_and_its_wrappers_count(tmp_path):
    plain = run(tmp_path / "plain", "Walk", {"length": 1})
    doubled = run(tmp_path / "doubled", "doubled_rewards", {"length": 1})
    assert plain["results"][0]["lengths"] == [1] * 24
    assert returns(doubled) == [2 * value for value in returns(plain)]


def test_max_steps_cuts_episodes_and_marks_them(tmp_path):
    result = run(tmp_path, config={"length": 6}, max_steps=5, record="columns")["results"][0]
    assert (result["lengths"], result["truncated_share"]) == ([5] * 24, 1)
    flags = [(row["terminateds"], row["truncateds"]) for row in rows_in(tmp_path / "steps")]
    assert flags == ([(False, False)] * 4 + [(False, True)]) * 24
    assert {row["ending"] for row in rows_in(tmp_path / "episodes")} == {"max_steps"}


def test_an_episode_that_ends_at_the_cap_is_not_called_cut(tmp_path):
    assert run(tmp_path, config={"length": 6}, max_steps=6)["results"][0]["truncated_share"] == 0


def test_the_default_cap_is_reported_and_yields_to_the_envs_own_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "DEFAULT_MAX_STEPS", 20)
    endless = run(tmp_path / "endless", config={"length": 10**9}, episodes=2)
    assert endless["results"][0]["lengths"] == [20, 20]
    assert "default cap of 20 steps" in endless["notes"][0]
    entry = gym.envs.registration.EnvSpec("Long-v0", toy_envs.Walk, max_episode_steps=30)
    monkeypatch.setitem(gym.registry, "Long-v0", entry)
    limited = run(tmp_path / "limited", "Long-v0", {"config": {"length": 10**9}}, episodes=2)
    assert (limited["max_steps"], limited["results"][0]["capped_episodes"]) == (30, 0)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("Pendulum-v1", r"observation space is Box\(3,\).*trained on Box\(4,\)"),
        ("my-registered-env", r"tune\.register_env.*--env"),
        ("nowhere:Env", "Cannot import nowhere"),
        ("Pole", r"KeyError: 'length'.*--env-config"),
        ("os:getcwd", "no reset and step"),
    ],
)
def test_a_wrong_env_is_refused_before_any_work(tmp_path, env, message):
    with pytest.raises(EnvError, match=message):
        run(tmp_path, env)
    assert not list(tmp_path.iterdir())


def test_every_policy_is_checked_against_the_env(tmp_path):
    with pytest.raises(EnvError, match="observation space"):
        run(tmp_path, policies=[walker(), dialler()])


def test_a_gymnasium_class_takes_its_config_as_keywords():
    env = EnvSpec("gymnasium.envs.classic_control:PendulumEnv", {"g": 1.5}).make()
    assert env.g == 1.5


@pytest.mark.parametrize("env", ["CartPole-v1", "jobs.toy_envs:tiring_pole"])
def test_a_shard_does_not_depend_on_those_played_before_it(tmp_path, env):
    """Gymnasium's own envs are kept from shard to shard, unless a wrapper might remember."""
    options = {"record": "columns", "envs_per_worker": 1}
    run(tmp_path, env, **options)
    whole = data_of(tmp_path)
    (tmp_path / "episodes" / "00007.parquet").unlink()
    run(tmp_path, env, **options)
    assert data_of(tmp_path) == whole


def test_wider_action_bounds_than_in_training_are_pointed_out(caplog):
    def pendulum(bound):
        return SimpleNamespace(action_space=Box(-bound, bound, (1,)))

    lineup = Lineup.alone("default_policy", pendulum(2))
    lineup.warn_of_unused_actions(pendulum(2))
    assert not caplog.messages
    lineup.warn_of_unused_actions(pendulum(5))
    assert "keeps to its trained" in caplog.text
