"""Observations that reach RLlib's network in another order or type than their space declares."""

import functools
import json
import os
import sys
from collections import OrderedDict
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import orjson
import pytest
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from ray.rllib.utils.filter import RunningStat

import policyserve
from parity import misdeclared
from parity.misdeclared import KINDS, STEPS
from parity.training import algorithm_of
from parity.zoo import cases
from policyserve import EnvError, InputError, UnsupportedError
from policyserve.checkpoints.readers.old_stack import part_order, pipeline
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.checkpoints.training import given_types
from policyserve.policy.old_stack_transforms import DropFractions
from policyserve.verification.comparison import compare
from policyserve.verification.owners_run import OwnersRun
from policyserve.verification.references import RecordingOptions

NO_ENV = {"env": "parity.misdeclared:Unavailable"}


def base(env, **env_config):
    return (
        PPOConfig()
        .environment(env, env_config=env_config, disable_env_checking=True)
        .env_runners(num_env_runners=0, rollout_fragment_length=32, explore=False)
        .training(train_batch_size=32, minibatch_size=32)
        .debugging(seed=1, log_level="ERROR", log_sys_usage=False)
    )


def old(kind, filtered=False, env=misdeclared.Alone, other=None, **model):
    return (
        base(env, kind=kind, other=other or kind)
        .api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
        .env_runners(observation_filter="MeanStdFilter" if filtered else "NoFilter")
        .training(model={"fcnet_hiddens": [8], **model})
    )


def new(kind, *connectors, several=True):
    def build(env, spaces, device):
        return [connector(multi_agent=several) for connector in connectors]

    config = (
        base(misdeclared.Two if several else misdeclared.Alone, kind=kind)
        .env_runners(env_to_module_connector=build)
        .rl_module(model_config={"fcnet_hiddens": [8]})
    )
    if several:
        config.multi_agent(policies={"both"}, policy_mapping_fn=lambda *_, **__: "both")
    return config


CASES = {
    "ordered": lambda: old("ordered"),
    "ordered_filtered": lambda: old("ordered", filtered=True),
    "ordered_inside": lambda: old("ordered_inside"),
    "ordered_in_lists": lambda: old("ordered_in_lists", custom_model=misdeclared.ReadsFirstUnit),
    "ordered_unpreprocessed": lambda: old("ordered").experimental(_disable_preprocessor_api=True),
    "ordered_for_one_agent": lambda: old(
        "ordered", env=misdeclared.Two, other="plain_dict"
    ).multi_agent(policies={"left", "right"}, policy_mapping_fn=lambda agent, *_, **__: agent),
    "plain_dict": lambda: old("plain_dict"),
    "unsorted_space": lambda: old("unsorted_space"),
    "unsorted_both": lambda: old("unsorted_both"),
    "start": lambda: old("start"),
    "fractions": lambda: old("fractions"),
    "fractions_in_dict": lambda: old("fractions_in_dict"),
    "fractions_filtered": lambda: old("fractions", filtered=True),
    "fractions_remembered": lambda: old("only_fractions", custom_model=misdeclared.SeesTwoSteps),
    "whole_floats_filtered": lambda: old("whole_floats", filtered=True),
    "integers_filtered": lambda: old("integers", filtered=True),
    "integers_at_reset": lambda: old("integers_at_reset", filtered=True),
    "doubles": lambda: old("doubles", filtered=True),
    "singles": lambda: old("singles", filtered=True),
    "ordinary_doubles": lambda: old("ordinary_doubles", filtered=True),
    "new_doubles": lambda: new("doubles", MeanStdFilter),
    "new_doubles_alone": lambda: new("doubles", MeanStdFilter, several=False),
    "new_fractions": lambda: new("only_fractions"),
    "new_integers": lambda: new("integers", MeanStdFilter, FlattenObservations),
    "new_fractions_in_dict": lambda: new("fractions_in_dict", FlattenObservations),
    "new_ordered": lambda: new("ordered", FlattenObservations),
}
REFUSED = {"changing_order": lambda: old("changing_order")}


@pytest.fixture(scope="module")
def sampled(tmp_path_factory):
    """From a name to its checkpoint, and what RLlib's sampler then played with a frozen filter."""

    @functools.cache
    def sample(name):
        folder, rng = tmp_path_factory.mktemp(name), np.random.default_rng(0)
        with algorithm_of((CASES | REFUSED)[name]()) as algorithm:
            for policy in getattr(algorithm.env_runner, "policy_map", {}).values():
                weights = policy.get_weights().items()  # an untrained head gives nearly 0
                policy.set_weights({k: rng.normal(0, 0.2, v.shape) for k, v in weights})
            algorithm.env_runner.sample()
            with mock.patch.object(RunningStat, "push"):
                algorithm.save_checkpoint(str(folder))
                STEPS.clear()
                algorithm.env_runner.sample()
                algorithm.env_runner.sample()
        # The first episode was begun while the filter still learned.
        start = next(i for i, step in enumerate(STEPS) if i > 8 and step[1] == 0)
        return folder, STEPS[start:]

    return sample


def as_json(observation):
    """With sorted keys, and each number in the fewest digits that its own type needs."""
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_SORT_KEYS
    return json.loads(orjson.dumps(observation, option=options))


def assert_replays(source, steps, send=lambda observation: observation, **options):
    assert len(steps) >= 32
    several = steps[0][0] is not None
    player = (policyserve.load_agents if several else policyserve.load)(source, **options)
    for agent, t, observation, action in steps:
        if several:
            ours = player.act_agents({agent: send(observation)}, state=None).actions[agent]
        else:
            state = None if t == 0 else state  # noqa: F821
            step = player.act(send(observation), state=state)
            ours, state = step.action, step.state
        np.testing.assert_allclose(ours, action, atol=2e-5)


@pytest.mark.parametrize("name", cases(CASES, quick=["ordered", "fractions", "doubles"]))
def test_every_caller_gets_the_action_of_rllibs_sampler(sampled, name):
    assert_replays(*sampled(name))
    assert_replays(*sampled(name), send=as_json)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["ordered_inside", "start", "fractions_filtered", "doubles", "new_doubles"]
)
def test_a_bundle_needs_no_env_for_it(sampled, tmp_path, name):
    folder, steps = sampled(name)
    assert_replays(policyserve.export(folder, out=tmp_path), steps, as_json, **NO_ENV)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ordered", "fractions", "integers_filtered", "doubles"])
def test_evaluation_gives_the_return_of_those_actions(sampled, name):
    folder, _ = sampled(name)
    policy, env = policyserve.load(folder), misdeclared.Alone(CASES[name]().env_config)
    observation, total = env.reset(seed=5)[0], 0
    for _ in range(8):
        observation, reward, *_ = env.step(policy.act(observation).action)
        total += reward
    summary = policyserve.evaluate(folder, episodes=1, seed=5)
    assert summary["results"][0]["mean_return"] == pytest.approx(total)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plain_dict", "singles", "ordinary_doubles"])
def test_an_env_that_changes_no_action_leaves_the_version_and_the_space(sampled, name):
    folder, steps = sampled(name)
    with_env, without = policyserve.load(folder), policyserve.load(folder, **NO_ENV)
    assert with_env.version == without.version
    assert with_env.observation_space == KINDS[name][0]
    assert_replays(folder, steps, as_json, **NO_ENV)


def test_without_the_env_the_statistics_show_doubles(sampled):
    assert_replays(*sampled("doubles"), send=as_json, **NO_ENV)


def test_without_the_env_an_ordered_dict_in_another_order_is_refused(sampled, caplog):
    folder, steps = sampled("ordered")
    policy, observation = policyserve.load(folder, **NO_ENV), steps[0][2]
    assert "--env" in caplog.text
    with pytest.raises(InputError, match=r"\['a', 'b'\], received an OrderedDict of \['b', 'a'\]"):
        policy.act(observation)
    with pytest.raises(InputError, match=r"observations\[1\].*env="):
        policy.act_batch([OrderedDict(sorted(observation.items())), observation])


@pytest.mark.slow
def test_a_bundle_made_without_the_env_refuses_it_too(sampled, tmp_path):
    bundle = policyserve.export(sampled("ordered")[0], out=tmp_path, **NO_ENV)
    with pytest.raises(EnvError, match=r"received an OrderedDict.*export the checkpoint"):
        policyserve.evaluate(bundle, env="parity.misdeclared:Alone", episodes=1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ordered", "start", "fractions", "doubles"])
def test_a_graph_that_another_python_hands_over_acts_alike(sampled, monkeypatch, name):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    wanted = RecordingOptions(seeds=[0, 1], max_steps=8, module_id=None)
    visit = OwnersRun(sys.executable, sampled(name)[0], SourceOptions(), wanted)
    result = compare(visit.recording, {"default_policy": visit.read_traced().build()})
    assert (result.ok, result.actions) == (True, 16)


@pytest.mark.slow
def test_an_order_that_changes_is_refused(sampled):
    with pytest.raises(UnsupportedError, match=r"now as \['a', 'b'\] and now as \['b', 'a'\]"):
        policyserve.load(sampled("changing_order")[0])


@pytest.mark.slow
def test_the_env_is_made_only_where_it_could_change_an_action(sampled):
    folders = [sampled(name)[0] for name in ("start", "new_doubles_alone", "ordered")]
    misdeclared.MADE.clear()
    policyserve.inspect(folders[-1])
    for folder in folders:
        policyserve.load(folder)
    assert misdeclared.MADE == ["ordered"]


@pytest.mark.slow
@pytest.mark.usefixtures("checked_jobs")
@pytest.mark.parametrize("name", ["ordered", "fractions", "doubles", "new_doubles"])
def test_read_as_declared_they_do_not_pass_a_jobs_check(sampled, monkeypatch, name):
    folder, _ = sampled(name)
    assert policyserve.evaluate(folder, episodes=4)["results"][0]["checked"] == "episodes"
    monkeypatch.setattr(part_order, "sources", lambda *_: None)
    monkeypatch.setattr(given_types, "_rounding", lambda _: 0.0)
    if name == "fractions":
        raw, dropping = pipeline._for_raw_box, [DropFractions("int32")]
        monkeypatch.setattr(
            pipeline, "_for_raw_box", lambda *given: replace(raw(*given), input_transforms=dropping)
        )
    with pytest.raises(policyserve.CheckError, match=r"at step .*, the action"):
        policyserve.evaluate(folder, episodes=4)
