"""Rewards find their decisions, and an episode is whole or else counted."""

import random
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

from api.toy_policies import linear
from decisions.toy_logs import Replica, replicas, seen
from policyserve import log_compare, log_dataset, log_show
from policyserve.decisions.reading import partition
from policyserve.decisions.reading.join import FAULTS


def events_of(name, length, fault, chance):
    """(policy, method, arguments, options), with retries."""
    rewards = [float(chance.randrange(-5, 9)) for _ in range(length)]
    acts = [("a", "act", (name, t), {"explore": True}) for t in range(length)]
    posts = [
        (chance.choice("ab"), "reward", (name, t, reward), {"end": t == length - 1})
        for t, reward in enumerate(rewards)
    ]
    at = chance.randrange(length - 1)
    if fault == "refused":
        acts[at] = ("a", "refuse", (name, at), {})
    elif fault == "changed_policy":
        acts[-1] = ("b", *acts[-1][1:])
    elif fault == "conflicting":
        posts.append(("a", "reward", (name, chance.choice([at, length]), 99.0), {}))
    elif fault == "missing_step":
        del acts[chance.choice([at, -1])]
    elif fault == "unfinished":
        posts.pop()
    elif fault == "missing_reward":
        del posts[at]
    elif chance.random() < 0.3:  # an action for the final observation, which nobody takes
        acts.append(("a", chance.choice(["act", "refuse"]), (name, length), {}))
    else:  # a retry made it good
        acts.append(("a", "refuse", (name, at), {}))
    events = acts + posts
    return events + chance.sample(events, 2), rewards


@pytest.mark.parametrize(("seed", "part_bytes"), [(0, 2**25), (1, 30_000), (2, 1)])
def test_a_shuffled_log_gives_exactly_its_whole_episodes(tmp_path, monkeypatch, seed, part_bytes):
    monkeypatch.setattr(partition, "PART_BYTES", part_bytes)
    chance, events, whole, faults = random.Random(seed), [], {}, dict.fromkeys(FAULTS, 0)
    for number in range(30):
        fault = [None, *FAULTS, None, None][number % 9]
        more, rewards = events_of(f"e{number}", chance.randint(2, 6), fault, chance)
        events += more
        if fault:
            faults[fault] += 1
        else:
            whole[f"e{number}"] = rewards
    chance.shuffle(events)
    for start in range(4):
        with replicas(tmp_path / "log", a=linear(), b=linear(1)) as (a, b):
            for policy, method, arguments, options in events[start::4]:
                getattr({"a": a, "b": b}[policy], method)(*arguments, **options)

    result = log_compare(tmp_path / "log", "a")["results"][0]
    assert (result["episodes"], result["left_out"]) == (len(whole), faults)
    assert result["mean_return"] == pytest.approx(np.mean([sum(r) for r in whole.values()]))
    assert result["std_return"] == pytest.approx(np.std([sum(r) for r in whole.values()], ddof=1))

    summary = log_dataset(tmp_path / "log", "a", tmp_path / "out")
    assert summary["left_out"] == faults | {"other_spaces": 0}
    names = pd.read_parquet(tmp_path / "out/episodes").set_index("eps_id").episode_id
    assert sorted(names) == sorted(whole)
    for number, steps in pd.read_parquet(summary["dataset"]).groupby("eps_id"):
        name, length = names[number], len(steps)
        assert steps.rewards.tolist() == whole[name]
        assert steps.terminateds.tolist() == [False] * (length - 1) + [True]
        observations = [seen(name, t) for t in range(length + 1)]
        np.testing.assert_array_equal(np.stack(steps.obs), observations[:-1])
        np.testing.assert_array_equal(np.stack(steps.new_obs), observations[1:])


def test_an_id_that_was_used_twice_is_no_retry(tmp_path):
    with replicas(tmp_path / "log", a=linear()) as (a,):
        a.play("once", [1, 1])
        a.play("twice", [1, 1])
        a.play("twice", [1, 1], observation=[9, 9, 9, 9])
    summary = log_dataset(tmp_path / "log", "a", tmp_path / "out")
    assert (summary["episodes"], summary["left_out"]["conflicting"]) == (1, 1)


def test_an_episode_counts_once_with_the_mean_of_a_policys_agents(tmp_path):
    with replicas(tmp_path, a=linear(), b=linear(1)) as (a, b):
        a.play("game", [1, 2], agent_id="left")
        a.play("game", [5], agent_id="right")
        b.play("game", [7, 7, 7], agent_id="keeper")
    results = log_compare(tmp_path, "a")["results"]
    assert [(r["episodes"], r["mean_return"]) for r in results] == [(1, 4), (1, 21)]
    assert len(log_show(tmp_path, "game")["steps"]) == 6


def test_a_new_version_under_the_same_id_is_a_change_of_policy(tmp_path):
    with closing(Replica(tmp_path, "a", linear())) as old:
        old.act("e", 0)
        old.reward("e", 0)
    with closing(Replica(tmp_path, "a", linear(1))) as new:
        new.act("e", 1)
        new.reward("e", 1, end=True)
    assert log_show(tmp_path, "e")["left_out"] == "changed_policy"


def test_since_takes_episodes_by_when_they_began(tmp_path):
    with replicas(tmp_path, a=linear()) as (a,):
        a.play("before", [1])
    with replicas(tmp_path, a=linear()) as (a,):
        a.act("across", 0)
        a.reward("across", 0)
        a.play("after", [3, 4])
        a.act("across", 1)
        a.reward("across", 1, end=True)
    since = log_show(tmp_path, "after")["steps"][0]["time"]
    [result] = log_compare(tmp_path, "a", since=since)["results"]
    assert (result["episodes"], result["mean_return"]) == (1, 7)
    assert not any(result["left_out"].values())
    assert log_compare(tmp_path, "a", since="1h")["results"][0]["episodes"] == 3


def test_no_part_is_much_over_its_limit(tmp_path, monkeypatch):
    import pyarrow as pa

    monkeypatch.setattr(partition, "PART_BYTES", 200_000)
    ids = pa.array([f"episode-{n}" if n % 10 else None for n in range(10_000)])
    wide = pa.table({"episode_id": ids, "load": pa.array([b"x" * 400] * 10_000)})
    parts = list(partition.parts([wide] * 5))
    assert sum(map(len, parts)) == 50_000
    assert max(part.nbytes for part in parts) <= 200_000
    assert sum(len(part["episode_id"].drop_null().unique()) for part in parts) == 9_000
