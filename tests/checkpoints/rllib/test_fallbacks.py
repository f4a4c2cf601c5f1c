"""Where there is no fast path RLlib's own code runs, and agrees with RLlib's EnvRunner."""

import functools

import numpy as np
import pytest
import torch
from ray.rllib.algorithms.dreamerv3 import DreamerV3Config
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.external.env_runner_server_for_external_inference import (
    EnvRunnerServerForExternalInference,
)
from ray.rllib.examples.envs.classes.correlated_actions_env import CorrelatedActionsEnv
from ray.rllib.examples.rl_modules.classes.autoregressive_actions_rlm import (
    AutoregressiveActionsRLM,
)
from ray.rllib.examples.rl_modules.classes.random_rlm import RandomRLModule

import policyserve
from parity import odd_toys, toys, zoo
from parity.episodes import assert_same_actions, play
from parity.training import algorithm_of
from policyserve import InputError, UnsupportedError
from policyserve.checkpoints.sources import open_checkpoint
from policyserve.checkpoints.teams import acting_modules

SPACES = {"observation_space": toys.VECTOR, "action_space": toys.ACTIONS["discrete"]}


class Unconnected(EnvRunnerServerForExternalInference):
    def _client_message_listener(self):
        """It would listen on a port for the env's client."""

    def assert_healthy(self):
        pass


def oars(connectors=None, container=None, **modules):
    specs = {"rower": None, "cox": None} | modules
    specs = {name: RLModuleSpec(module_class=cls, **SPACES) for name, cls in specs.items()}
    own = {"multi_rl_module_class": container} if container else {}
    return (
        zoo.crew(connectors)
        .environment(odd_toys.Oars)
        .multi_agent(policies=set(specs), policies_to_train=["rower"])
        .rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs=specs, **own))
    )


CASES = {
    "random_opponent": lambda: oars(cox=RandomRLModule),
    "idle_critic": lambda: oars(critic=odd_toys.Critic),
    "one_forward_pass": lambda: oars(container=odd_toys.Huddle, rower=toys.Linear, cox=toys.Linear),
    "reads_other_agents": lambda: oars(odd_toys.LooksAtTheCox).environment(odd_toys.LosesTheCox),
    "simplex": lambda: zoo.ppo(module=odd_toys.Divides).environment(odd_toys.Shares),
    "sequence": lambda: oars(odd_toys.Pools).environment(odd_toys.Crowd),
    "repeated": lambda: oars(odd_toys.Pools).environment(
        odd_toys.Crowd, env_config={"repeated": True}
    ),
    "picky": lambda: zoo.ppo(module=odd_toys.TakesLogarithms).environment(odd_toys.Positive),
    "in_turns": lambda: zoo.crew(None, in_turns=True),
    "autoregressive": lambda: zoo.ppo(module=AutoregressiveActionsRLM).environment(
        CorrelatedActionsEnv
    ),
    "dreamer": lambda: DreamerV3Config().environment("CartPole-v1").training(model_size="nano"),
}
SLOW = {"dreamer", "repeated", "autoregressive"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        with algorithm_of(CASES[name]().debugging(seed=1, log_sys_usage=False)) as algorithm:
            algorithm.save_checkpoint(str(folder))
        return folder

    return save


@pytest.mark.parametrize("name", zoo.cases(CASES, quick=CASES.keys() - SLOW))
def test_it_agrees_with_rllib_and_repeats_by_the_seed(saved, name):
    result = policyserve.verify(saved(name), episodes=1, max_steps=12)
    assert result and result.actions
    first, again = (
        policyserve.evaluate(saved(name), episodes=1, max_steps=12)["results"][0]["returns"]
        for _ in range(2)
    )
    assert first == again


@pytest.mark.parametrize("name", ["one_forward_pass", "reads_other_agents"])
def test_modules_that_need_each_other_act_only_together(saved, name):
    with pytest.raises(InputError, match="act_agents"):
        policyserve.load(saved(name), module_id="rower")
    crew = policyserve.load_agents(saved(name))
    seen = np.random.default_rng(0).normal(0, 20, (30, 3))
    steps = [crew.act_agents({"bow": [0, 0, 0], "stern": [1, 1, 1], "cox": cox}) for cox in seen]
    assert len({step.actions["bow"] for step in steps}) > 1


def test_a_module_that_never_acts_is_not_built(saved):
    assert repr(policyserve.load_agents(saved("idle_critic"))).endswith("modules cox, rower>")
    assert acting_modules(open_checkpoint(saved("idle_critic"))) == ["cox", "rower"]
    with pytest.raises(UnsupportedError, match="Critic never acts"):
        policyserve.load(saved("idle_critic"), module_id="critic")


def test_inspect_names_what_rllib_runs(saved):
    modules = policyserve.inspect(saved("random_opponent"))["modules"]
    assert (modules["rower"]["path"], modules["cox"]["path"]) == ("fast", "rllib")
    assert modules["cox"]["rllib_runs"] == ["the module RandomRLModule"]
    module = policyserve.inspect(saved("sequence"))["modules"]["rower"]
    assert module["rllib_runs"] == ["the connector Pools"]


def test_a_bundle_leaves_a_random_opponent_out_and_never_plays_for_it(saved, tmp_path, caplog):
    crew = policyserve.load_agents(policyserve.export(saved("random_opponent"), out=tmp_path))
    assert "cox has no weights, and is left out" in caplog.text
    assert crew.act_agents({"bow": [1, 2, 3]}).actions["bow"] in range(4)
    with pytest.raises(InputError, match="received the key 'cox'"):
        crew.act_agents({"cox": [1, 2, 3]})


@pytest.mark.slow
def test_a_module_that_measures_its_batch_is_exported(tmp_path):
    odd_toys.CountsItsRows(**SPACES).save_to_path(tmp_path)
    graph, own = (
        policyserve.load(tmp_path, assume_default_connectors=True, runtime=runtime)
        for runtime in ("onnx", "torch")
    )
    assert_same_actions(play(graph, 30), play(own, 30))


@pytest.mark.slow
def test_an_autoregressive_module_is_exported(saved, tmp_path):
    bundle = policyserve.export(saved("autoregressive"), out=tmp_path)
    assert policyserve.verify(bundle).reference.startswith("RLlib")


def test_a_module_need_not_take_all_of_rllibs_arguments(tmp_path):
    module = odd_toys.TakesFewArguments(**SPACES)
    module.save_to_path(tmp_path)
    policy = policyserve.load(tmp_path, assume_default_connectors=True)
    assert policy.act([1, 2, 3]).action == module.pi(torch.tensor([1.0, 2, 3])).argmax()


def test_inspect_describes_a_space_that_it_does_not_know(tmp_path):
    toys.Linear(**SPACES | {"observation_space": odd_toys.Graph()}).save_to_path(tmp_path)
    [module] = policyserve.inspect(tmp_path, assume_default_connectors=True)["modules"].values()
    assert module["observation_space"] == {"type": "parity.odd_toys.Graph"}
    assert module["action_space"]["n"] == 4
    assert "odd_toys.Graph spaces are not supported" in module["refused"]


def test_an_external_envs_module_acts_with_no_connectors(tmp_path):
    config = (
        zoo.ppo()
        .environment(None, observation_space=toys.VECTOR, action_space=toys.ACTIONS["narrow"])
        .env_runners(env_runner_cls=Unconnected)
    )
    with algorithm_of(config) as algorithm:
        algorithm.save_checkpoint(str(tmp_path))
        outputs = algorithm.get_module().forward_inference({"obs": torch.tensor([[1.0, 2, 3]])})
    action = policyserve.load(tmp_path).act([1, 2, 3]).action
    np.testing.assert_allclose(action, outputs["action_dist_inputs"][0, :2], atol=1e-5)


@pytest.mark.slow
def test_a_bare_pettingzoo_env_plays_as_the_wrapped_one(tmp_path):
    config = zoo.ppo(connectors=lambda: FlattenObservations(multi_agent=True)).multi_agent(
        policies={"both"}, policy_mapping_fn=lambda *_, **__: "both"
    )
    with algorithm_of(config.environment(odd_toys.WrappedGame)) as algorithm:
        algorithm.save_checkpoint(str(tmp_path))
    wrapped, bare = (
        policyserve.evaluate(tmp_path, episodes=2, env=env)["results"][0]["agent_returns"]
        for env in (None, odd_toys.game)
    )
    assert wrapped == bare and len(bare) == 2
