"""A hand-written rule, served like any policy."""

import re
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import yaml
from gymnasium.spaces import Discrete

import policyserve
from policyserve import Client, InputError, Policy
from policyserve.cli.main import main
from policyserve.errors import CheckpointError
from policyserve.serving.arguments import PolicyArgs, parse
from policyserve.serving.launcher.config import build_config
from policyserve.serving.pinning import pin
from policyserve.serving.rules import attributes
from serving import served_rules
from serving.servers import ON_RAY, Server, application, wait_until

RULES = served_rules.__name__
LEFT, RIGHT = [0, 0, -0.1, 0], [0, 0, 0.1, 0]


def served(name, beside=None, **args):
    args = {"env": "CartPole-v1"} | args
    pinned = pin(PolicyArgs(source=name if ":" in name else f"{RULES}:{name}", **args), beside)
    return Policy(pinned.load("cpu", "auto"))


def test_a_function_keeps_no_state_and_takes_explore():
    policy = served("lean")
    assert not policy.stateful
    assert policy.act_batch([LEFT, RIGHT], explore=True).actions.tolist() == [0, 1]


def test_any_replica_carries_on_an_instances_episode():
    replicas = served("Smooth"), served("Smooth")
    rng, states = np.random.default_rng(0), None
    instances = [served_rules.Smooth(Discrete(2)) for _ in range(3)]
    for step in range(100):
        seen = rng.normal(size=(3, 4)).astype(np.float32)
        steps = replicas[step % 2].act_batch(seen, states=states)
        assert steps.actions.tolist() == [it.act(seen[i]) for i, it in enumerate(instances)]
        states = steps.states


def test_attributes_come_back_with_their_types():
    value = {
        1: (None, True, 2, 0.1, "a"),
        "b": [{3}, deque([np.float32(1)], 2), np.eye(2, dtype="u1")],
    }
    assert repr(attributes.decode(attributes.encode(value))) == repr(value)


def test_a_rule_takes_guards():
    policy = served("heat", env=None, guards={"max_change": 1, "start": 0})
    assert policy.action_space == served_rules.heat.action_space
    assert policy.act([15], state=None).action == 1
    assert policy.act([15], state=None, prev_action=[6]).action == 7


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("counting", "changes serving.served_rules.CALLS as it plays"),
        ("wild", "outside the action space"),
        ("Hoarding", "adds to self.seen without end"),
        ("Rolling", "changes self.dice as it plays"),
        ("Opaque", "set self.kept to what a state token cannot hold"),
        ("Slotted", "has __slots__"),
        ("missing", "Cannot import"),
    ],
)
def test_what_cannot_be_served_right_is_refused(name, message):
    with pytest.raises(InputError, match=re.escape(message)):
        served(name)


def test_spaces_come_from_the_policies_beside_it_if_they_agree():
    demo, heat = pin(PolicyArgs(source="demo")), pin(PolicyArgs(source=f"{RULES}:heat"))
    assert served("lean", {"demo": demo}, env=None).action_space == Discrete(2)
    with pytest.raises(InputError, match=r"demo, heat have different ones.*--env"):
        served("lean", {"demo": demo, "heat": heat}, env=None)
    with pytest.raises(InputError, match=r"no policy is served beside it.*--env"):
        served("lean", env=None)


def test_bad_spaces_in_a_config_are_named():
    two = {"type": "Discrete", "n": 2, "start": 0}
    with pytest.raises(InputError, match=r"args\.action_space: expected a space"):
        parse(PolicyArgs, {"source": "a:b", "action_space": {"type": "Box"}}, "args")
    with pytest.raises(InputError, match="give both"):
        parse(PolicyArgs, {"source": "a:b", "action_space": two}, "args")
    with pytest.raises(InputError, match="are for a rule"):
        pin(PolicyArgs(source="demo", observation_space=two, action_space=two))


def test_an_edited_rule_is_never_served_under_the_wrong_version(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    file = tmp_path / "edited_rule.py"
    file.write_text("def act(observation):\n    return 0\n")
    with pytest.raises(CheckpointError, match="is pinned to"):
        served("edited_rule:act", version="0" * 16)
    file.write_text("def act(observation):\n    return 1\n")
    with pytest.raises(InputError, match="edited after this server imported it"):
        served("edited_rule:act")


@pytest.mark.parametrize("others", [["v2=demo"], ["--env", "CartPole-v1"]])
def test_a_printed_config_spells_out_the_spaces(capsys, others):
    assert main(["serve", f"rule={RULES}:lean", *others, "--print-config", "--no-ray"]) == 0
    args = application(yaml.safe_load(capsys.readouterr().out), "rule")["args"]
    assert args.keys() == {"source", "observation_space", "action_space"}
    assert Policy(pin(PolicyArgs(**args)).load("cpu", "auto")).act(RIGHT).action == 1


@pytest.mark.parametrize("on_ray", [False, pytest.param(True, marks=ON_RAY)])
def test_a_rule_is_logged_promoted_over_and_rolled_back_to(tmp_path, monkeypatch, on_ray):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    log = tmp_path / "log"
    sources = {"rule": f"{RULES}:Smooth", "v2": "demo"}
    policies = {
        k: PolicyArgs(source=it, log=str(log), log_flush_s=0.05) for k, it in sources.items()
    }
    config = build_config(policies)
    aliases = {"aliases": {"live": "rule"}}
    application(config, "_gateway")["deployments"] = [{"name": "Gateway", "user_config": aliases}]

    def play(name):
        episode = client.policy("live").episode(name, explore=True, tags={"site": "s07"})
        for step, seen in enumerate(np.random.default_rng(0).normal(size=(9, 4))):
            episode.act(seen)
            episode.reward(1, step == 8, False, seen, info={"cost": 2})
        return episode.policy_id

    def whole_episodes():
        try:
            results = policyserve.log_compare(log, "rule", where="site=s07")["results"]
        except InputError:
            return None
        return [it["episodes"] for it in results]

    with Server(config, tmp_path, on_ray=on_ray) as server, Client(server.url) as client:
        follow = ["--config", str(server.path), "--wait", server.url]
        assert play("before") == "rule"
        assert main(["promote", "live", "v2", *follow]) == 0
        assert play("during") == "v2"
        assert main(["rollback", "live", *follow]) == 0
        assert play("after") == "rule"
        assert "s07" not in server.http.get("/metrics").text
        wait_until(lambda: whole_episodes() == [2, 1])
    assert policyserve.log_replay(log, sources["rule"], policy="rule")["agreement"] == 1
