"""`show`, `dataset` and `replay`, as a user runs them."""

import dataclasses

import msgpack
import msgpack_numpy
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box

from api.toy_policies import echo, linear
from decisions.toy_logs import command, replicas, seen
from policyserve import InputError, Policy, load, log_dataset, log_replay
from policyserve.decisions import dataset
from policyserve.process import progress

HOSTILE = "../../x' OR 1=1 --\n\x1b[2J\0"


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    folder = tmp_path_factory.mktemp("log")
    with replicas(folder, a=linear(), memory=linear(1, recurrent=True)) as (a, memory):
        a.play(HOSTILE, [1, 2, 3], explore=True)
        a.play("greedy", [1] * 30)
        a.act("gap", 0)
        a.reward("gap", 1, 5.0)
        a.act(None, None)
        for name in ("first", "second"):
            memory.play(name, [1] * 20, explore=name == "first")
        memory.act("no start", 4, state=None)
    return folder


def test_show_treats_an_id_as_text(log, capsys):
    shown, _ = command(capsys, "show", log, "--episode", HOSTILE, "--json")
    assert [(s["step"], s["reward"], s["policy"]) for s in shown["steps"]] == [
        (t, t + 1, "a") for t in range(3)
    ]
    assert (shown["return"], shown["left_out"]) == (6, None)
    text, _ = command(capsys, "show", log, "--episode", HOSTILE)
    assert repr(HOSTILE) in text
    assert "terminated" in text


def test_show_leaves_what_is_missing_empty(log, capsys):
    shown, _ = command(capsys, "show", log, "--episode", "gap", "--json")
    assert [(s["policy"], s["reward"]) for s in shown["steps"]] == [("a", None), (None, 5)]
    assert "with a missing step" in command(capsys, "show", log, "--episode", "gap")[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("show LOG --episode none", "no step of an episode"),
        ("show LOG/decisions --episode gap", "holds no decision log"),
        ("show LOG --episode gap --since lately", "since: expected"),
        ("compare LOG --baseline ../a", "one of ['a', 'memory']"),
        ("compare LOG --baseline a --max-regression nan", "max_regression: expected"),
        ("dataset LOG --policy b --out LOG/out", "one of ['a', 'memory']"),
        ("replay LOG demo --tolerance -1", "tolerance: expected"),
    ],
)
def test_mistakes_are_named(log, capsys, arguments, message):
    arguments = [part.replace("LOG", str(log)) for part in arguments.split()]
    assert message in command(capsys, *arguments, status=2)[1]


def test_a_dataset_is_never_overwritten_or_left_half_made(log, tmp_path, capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(dataset._Writer, "finish", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            log_dataset(log, "a", tmp_path)
    assert not list(tmp_path.iterdir())
    arguments = "dataset", log, "--policy", "a", "--out", tmp_path
    text, _ = command(capsys, *arguments)
    assert "2 episodes of a, 33 steps\nleft out: 1 with a missing step\nleft out: 1 dec" in text
    assert "choose another --out" in command(capsys, *arguments, status=2)[1]
    assert len(pd.read_parquet(tmp_path / "steps")) == 33


def test_a_log_without_rewards_makes_no_dataset(tmp_path):
    with replicas(tmp_path, a=linear()) as (a,):
        a.act(None, None)
    with pytest.raises(InputError, match=r"no whole episode.* 1 decisions that lack"):
        log_dataset(tmp_path, "a", tmp_path / "out")


def test_a_dataset_of_episodes(log, tmp_path):
    items = pd.read_parquet(log_dataset(log, "a", tmp_path, format="episodes")["dataset"]).item
    states = [msgpack.unpackb(item, object_hook=msgpack_numpy.decode) for item in items]
    assert states[0]["rewards"]["data"] == [1, 2, 3]
    np.testing.assert_array_equal(states[0]["observations"]["data"][3], seen(HOSTILE, 3))


def test_a_policy_agrees_with_its_own_log(log):
    plain = log_replay(log, Policy(linear()), policy="a")
    assert (plain["agreement"], plain["decisions"], plain["differences"]) == (1, 35, [])
    memory = log_replay(log, Policy(linear(1, recurrent=True)), policy="memory")
    assert (memory["agreement"], memory["decisions"], memory["passed_over"]) == (1, 40, 1)


def test_replay_says_where_a_candidate_differs_most(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(progress, "LOG_PERIOD_S", 0)
    with replicas(tmp_path, a=linear()) as (a,):
        done = [step.action for step in a.play("e", [1] * 50)]
    candidate = load("demo").act_batch([seen("e", t) for t in range(50)], include=["probabilities"])
    gaps = candidate.probabilities.max(axis=1) - candidate.probabilities[range(50), done]
    found, shown = command(capsys, "replay", tmp_path, "demo", "--json")
    assert 0 < found["agreement"] == np.mean(candidate.actions == done) < 1
    assert found["differences"][0]["difference"] == pytest.approx(gaps.max())
    assert gaps[found["differences"][0]["step"]] == gaps.max()
    assert found["episodes"] == [{"episode_id": "e", "decisions": 50, "differing": sum(gaps > 0)}]
    assert "2/2 files read\n100/100 rows joined" in shown
    assert "differs most in" in command(capsys, "replay", tmp_path, "demo")[0]


def test_replay_takes_a_rule_and_gives_each_episode_its_own(tmp_path):
    class Alternate:
        last = 1

        def __call__(self, observation):
            self.last = 1 - self.last
            return self.last

    with replicas(tmp_path, a=linear()) as (a,):
        done = np.array([[step.action for step in a.play(name, [1] * 9)] for name in "ef"])
    leans = np.array([[seen(name, t)[2] > 0 for t in range(9)] for name in "ef"])
    assert log_replay(tmp_path, lambda o: int(o[2] > 0))["agreement"] == np.mean(done == leans)
    assert log_replay(tmp_path, Alternate)["agreement"] == np.mean(done == np.arange(9) % 2)
    with pytest.raises(InputError, match=r"episode '[ef]', at step 0, .* outside the action space"):
        log_replay(tmp_path, lambda _: 7)
    with pytest.raises(InputError, match="by chance"):
        log_replay(tmp_path, "random")

    with replicas(tmp_path, b=echo(Box(-9, 9, (4,)))) as (b,):
        b.act("g", 0, [0, 1, 0, 0])
    with pytest.raises(InputError, match=r"policy: .* \['a', 'b'\]"):
        log_replay(tmp_path, Alternate)
    assert log_replay(tmp_path, lambda o: o, policy="b")["agreement"] == 1


def test_continuous_actions_agree_within_a_tolerance(tmp_path):
    function = echo(Box(-9, 9, (4,)))
    with replicas(tmp_path, a=function) as (a,):
        for step, size in enumerate([0, 1, 2, 4]):
            a.act("e", step, [0, size, 0, 0])
    candidate = dataclasses.replace(function, network=type(function.network)())
    candidate.network.run = lambda inputs, *_: {"actions": inputs["obs"] * 1.1}
    found = log_replay(tmp_path, Policy(candidate), tolerance=0.15)
    assert found["agreement"] == 0.5
    assert [d["difference"] for d in found["differences"]] == pytest.approx([0.4, 0.2])
    with pytest.raises(InputError, match="expected a policy with the spaces of a"):
        log_replay(tmp_path, "demo")
