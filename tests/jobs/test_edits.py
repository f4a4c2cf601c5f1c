"""An edit to any file of an env, a rule or a policy is seen, and a move of the project is not."""

import importlib
import json
import shutil
import sys
import time
from dataclasses import replace
from functools import partial

import gymnasium as gym
import pyarrow.parquet as pq
import pytest

import policyserve
from jobs.toy_envs import Walk
from jobs.toy_jobs import returns, walker
from policyserve import InputError, StateVersionError
from policyserve.policy.agents.agents import Agents
from policyserve.policy.agents.team import Team
from policyserve.policy.code_files import code_files
from policyserve.policy.policy import Policy
from policyserve.policy.versions import known_versions
from policyserve.rollouts.players.baselines import Baseline

TASK = """
import gymnasium
{top}
def worth(reward):
    {inside}
    return reward * {rate}

def make(config=None):
    env = gymnasium.make("CartPole-v1", max_episode_steps=2)
    return gymnasium.wrappers.TransformReward(env, worth)

def rule(observation):
    return int(worth(1) > 1)
"""
WAYS = {
    "module": ("import shop.prices", "", "shop.prices.RATE"),
    "value": ("from shop.prices import RATE", "", "RATE"),
    "relative": ("from . import prices", "", "prices.RATE"),
    "late": ("", "from .prices import RATE", "RATE"),
    "third file": ("from tariff import *", "", "RATE"),
    "by name": ("from importlib import import_module", "", "import_module('shop.prices').RATE"),
    "computed": ("import importlib", "n = 'prices'", "importlib.import_module(f'shop.{n}').RATE"),
}


class Project:
    def __init__(self, folder, monkeypatch):
        self.folder, self._patch = folder, monkeypatch
        monkeypatch.syspath_prepend(folder)

    def write(self, name, text):
        (file := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        time.sleep(0.02)  # a file's times come from a coarse clock
        file.write_text(text)
        self.forget()

    def shop(self, way="module"):
        top, inside, rate = WAYS.get(way, way)
        self.write("shop/task.py", TASK.format(top=top, inside=inside, rate=rate))
        self.write("shop/prices.py", "RATE = 1\n")
        self.write("tariff.py", "from shop.prices import RATE\n")

    def move(self, name):
        self.folder = shutil.copytree(self.folder, self.folder.parent / name / "project")
        self._patch.syspath_prepend(self.folder)
        self.forget()

    def forget(self):
        """As a new process would."""
        for name in [it for it in sys.modules if it.partition(".")[0] in ("shop", "tariff")]:
            del sys.modules[name]
        importlib.invalidate_caches()


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    made = Project(tmp_path / "project", monkeypatch)
    made.write("shop/__init__.py", "")
    yield made
    made.forget()
    gym.registry.pop("Shop-v0", None)


@pytest.fixture
def play(tmp_path):
    def evaluate(source="random", env="shop.task:make", **options):
        out = tmp_path / "out"
        return returns(policyserve.evaluate(source, env=env, episodes=1, out=out, **options))

    return evaluate


@pytest.mark.parametrize("way", WAYS)
def test_an_edit_to_a_file_that_an_env_or_a_rule_imports_is_seen(project, play, way):
    project.shop(way)
    version = Baseline.of("shop.task:rule").version
    assert play() == play() == [2]
    assert Baseline.of("shop.task:rule").version == version  # now that all of it is imported
    project.write("shop/prices.py", "RATE = 100\n")
    with pytest.raises(InputError, match=r"the source of shop\.task:make has changed"):
        play()
    assert Baseline.of("shop.task:rule").version != version


@pytest.mark.parametrize("env", ["Shop-v0", "shop.task.make"])
def test_an_edit_is_seen_behind_any_kind_of_name(project, play, env):
    project.shop()
    gym.register("Shop-v0", "shop.task:make")
    play(env=env)
    project.write("shop/prices.py", "RATE = 100\n")
    with pytest.raises(InputError, match="has changed"):
        play(env=env)


def test_a_move_a_comment_and_an_unrelated_file_change_nothing(project, play):
    project.shop()
    files, first = code_files(["shop.task"]), play("shop.task:rule")
    assert set(files) == {"shop", "shop.task", "shop.prices"}
    project.write("shop/prices.py", '"""Prices."""\r\nRATE = (1)  # a step\r\n')
    project.write("shop/plots.py", "WIDTH = 3\n")
    for place in ("elsewhere", "site-packages"):
        project.move(place)
        assert code_files(["shop.task"]) == files
        assert play("shop.task:rule") == first


@pytest.mark.parametrize("named_by", ["code", "config"])
def test_an_edit_to_a_data_file_is_seen_if_it_changes_an_episode(project, play, named_by):
    if named_by == "code":
        data = "pathlib.Path(__file__).parent / 'data' / ('rate' + '.txt')"
        project.shop(("import pathlib", "", f"int(({data}).read_text())"))
    else:
        project.shop(
            ("import pathlib, os", "", "int(pathlib.Path(os.environ['RATE']).read_text())")
        )
        project._patch.setenv("RATE", file := str(project.folder / "shop/data/rate.txt"))
        play = partial(play, env_config={"rates": [file]})
    project.write("shop/data/rate.txt", "1")
    play()
    project.write("shop/data/rate.txt", "1\n")
    assert play() == [2]
    project.write("shop/data/rate.txt", "100")
    with pytest.raises(InputError, match=r"rate\.txt or another of its files has changed"):
        play()


def test_a_job_that_knew_one_file_is_recognised_until_another_changes_it(project, play, tmp_path):
    project.shop()
    first, rule = play("shop.task:rule"), Baseline.of("shop.task:rule")
    spec, shard = tmp_path / "out/spec.json", tmp_path / "out/episodes/00000.parquet"
    spec.write_text(spec.read_text().replace(rule.version, rule.earlier_versions[0]))
    facts = (table := pq.read_table(shard)).schema.metadata
    facts[b"policyserve.env_code"] = facts[b"policyserve.env_code"].partition(b"/")[0]
    pq.write_table(table.replace_schema_metadata(facts), shard)
    project.move("elsewhere")
    assert play("shop.task:rule") == first
    project.write("shop/prices.py", "RATE = 100\n")
    with pytest.raises(InputError, match="has changed"):
        play("shop.task:rule")


def test_a_token_and_a_job_of_the_previous_version_are_recognised(tmp_path):
    then = walker()
    now = replace(then, version="f" * 16, earlier_versions=(then.version,) * 2)
    observation = Walk().reset(seed=0)[0]
    for guards in ({}, {"strict": True}):
        old, new = Policy(then.guarded(guards)), Policy(now.guarded(guards))
        state = old.act(observation * 0, state=None).state
        state = new.act(observation * 0, state=state, prev_reward=0).state
        with pytest.raises(StateVersionError):
            old.act(observation * 0, state=state, prev_reward=0)
    play = partial(policyserve.evaluate, env=Walk, episodes=1, out=tmp_path)
    assert returns(play(Policy(then))) == returns(play(Policy(now)))
    assert (
        json.loads((tmp_path / "spec.json").read_text())["policies"][0]["version"] == then.version
    )


def test_a_teams_token_of_the_previous_version_is_recognised():
    def team(**versions):
        functions, fixed = {"a": walker(), "b": walker(1)}, {"left": "a", "right": "b"}
        return Agents(
            Team(functions=functions, agent_ids=(), fixed=fixed, mapping=None, **versions)
        )

    seen = {"left": [0.0] * 4, "right": [0.0] * 4}
    state = team(version="a" * 16).act_agents(seen, state=None).state
    act = {"state": state, "prev_rewards": dict.fromkeys(seen, 0.0)}
    now = team(version="b" * 16, earlier_versions=("a" * 16,) * 2)
    assert now.act_agents(seen, **act).state.startswith(f"1.{'b' * 16}.")
    with pytest.raises(StateVersionError):
        team(version="b" * 16).act_agents(seen, **act)


MODULE = """
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from shop import prices

class Scaled(DefaultPPOTorchRLModule):
    def _forward(self, batch, **kwargs):
        return super()._forward({**batch, "obs": batch["obs"] * prices.RATE}, **kwargs)

if __name__ == "__main__":
    print(1)
"""


@pytest.mark.slow
def test_a_policys_version_covers_the_files_that_its_classes_import(project, tmp_path):
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.core.rl_module.rl_module import RLModuleSpec

    from jobs.test_identity import saved

    project.shop()
    project.write("shop/model.py", MODULE)
    spec = RLModuleSpec(importlib.import_module("shop.model").Scaled)
    config = PPOConfig().environment("CartPole-v1").rl_module(rl_module_spec=spec)
    checkpoint = saved(config, tmp_path / "checkpoint")
    first = policyserve.load(checkpoint)._function
    project.write("shop/model.py", MODULE.replace("print(1)", "print(2)  # more"))
    project.write("shop/task.py", "")
    project.move("site-packages")
    assert policyserve.load(checkpoint).version == first.version
    project.write("shop/prices.py", "RATE = -1\n")
    edited = policyserve.load(checkpoint)._function
    assert first.version not in known_versions(edited)
    assert edited.earlier_versions == first.earlier_versions
