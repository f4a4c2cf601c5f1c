"""What cannot be matched is refused, with what it is and the way forward."""

import json
import pickle
import shutil

import numpy as np
import pytest

import policyserve
from checkpoints.recordings import ENV, load_case, replay
from policyserve import CheckpointError, UnsupportedError
from policyserve.checkpoints.pickles.inert import attributes, parse_inert
from policyserve.checkpoints.source_options import SourceOptions
from policyserve.checkpoints.sources import open_checkpoint

POLICY = "checkpoint/policies/default_policy"
BIAS = "_logits._model.0.bias"


@pytest.fixture
def changed(copied):
    """A real policy, saved again with the parts of its state that acting reads."""

    def change(edit, name="2.9.3/old-torch-ppo"):
        file = copied(name) / POLICY / "policy_state.pkl"
        saved = parse_inert(file.read_bytes(), name)
        config = attributes(saved["policy_spec"]["config"])
        plain = {key: value for key, value in config.items() if is_plain(value)}
        state = {key: saved[key] for key in ("weights", "connector_configs")}
        state["policy_spec"] = saved["policy_spec"] | {"config": plain}
        for _, side in state["connector_configs"].values():
            side[:] = [(name, params if is_plain(params) else None) for name, params in side]
        edit(state, plain)
        file.write_bytes(pickle.dumps(state))
        return file.parents[3]

    return change


def is_plain(value):
    try:
        pickle.dumps(value)
    except pickle.PicklingError:
        return False
    return True


def test_a_policy_that_was_saved_again_still_matches(changed):
    assert "action" in replay(changed(lambda *_: None))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"custom_model": "my_net"}, "my_net, is not registered.*--import"),
        ({"custom_action_dist": "my_dist"}, "my_dist, is not registered.*--import"),
        ({"custom_preprocessor": "mine"}, "custom preprocessor mine"),
        ({"use_attention": True}, "do not fit the attention net"),
        ({"use_layer_norm": True}, "option use_layer_norm=True may change its actions"),
        ({"fcnet_activation": "gelu"}, r"Unknown activation \(gelu\)"),
        ({"fcnet_hiddens": [4]}, "weights that its config does not explain: _hidden_layers.1"),
        ({"fcnet_hiddens": [4, 5]}, r"has the shape \(4, 4\).*call for \(5, 4\)"),
    ],
)
def test_model_options(changed, options, message):
    with pytest.raises(CheckpointError, match=message):
        load_case(changed(lambda _, config: config["model"].update(options)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"framework": "jax"}, "trained with jax"),
        ({"exploration_config": {"type": "ParameterNoise"}}, "explores with ParameterNoise"),
        ({"observation_fn": "f"}, "observation_fn.*env wrapper"),
        ({"observation_filter": "Mine"}, "observation_filter of its own"),
    ],
)
def test_algorithm_options(changed, options, message):
    with pytest.raises(UnsupportedError, match=message):
        load_case(changed(lambda _, config: config.update(options)))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda s: s["weights"].pop(BIAS), f"no weight {BIAS}"),
        (lambda s: s["weights"].update(gate=np.ones(1)), "does not explain: gate"),
        (lambda s: s["weights"][BIAS].fill(np.nan), "training diverged"),
        (lambda s: s["policy_spec"].update(policy_class="R2D2TorchPolicy"), "trained with R2D2"),
        (lambda s: s["policy_spec"].update(policy_class="Mine"), "the policy class Mine"),
        (lambda s: s["connector_configs"]["agent"][1].append(("Mine", {})), "connector Mine"),
    ],
)
def test_weights_classes_and_connectors(changed, edit, message):
    with pytest.raises(CheckpointError, match=message):
        load_case(changed(lambda state, _: edit(state)))


def test_a_filter_is_never_left_out(changed):
    with pytest.raises(CheckpointError, match="MeanStdFilter, whose statistics"):
        load_case(changed(lambda _, config: config.update(observation_filter="MeanStdFilter")))


def test_a_lost_policy_is_named(copied):
    case = copied("2.9.3/old-torch-ppo_two_agents")
    shutil.rmtree(case / "checkpoint/policies/second")
    with pytest.raises(CheckpointError, match=r"second/policy_state\.pkl is missing"):
        load_case(case, "second")


def test_the_mapping_of_an_early_module_is_not_run(recorded):
    source = recorded("2.10.0/new-torch-ppo_two_agents") / "checkpoint"
    checkpoint = open_checkpoint(source, SourceOptions())
    with pytest.raises(CheckpointError, match=r"\['first', 'second'\] with --agent AGENT=MODULE"):
        checkpoint.agents.mapping()


def test_ray_1_needs_the_env_that_it_trained_on(recorded):
    source = recorded("1.3.0/old-tf-ppo") / "checkpoint"
    with pytest.raises(UnsupportedError, match=r"(?s)stores no spaces.*--env"):
        policyserve.load(source)
    other = {"observation": "single", "action": "discrete"}
    with pytest.raises(UnsupportedError, match="If you gave an env, check it"):
        policyserve.load(source, env=ENV, env_config=other)


def test_ray_1_needs_its_config(recorded, tmp_path):
    case = recorded("1.3.0/old-tf-ppo")
    alone = shutil.copytree(case / "checkpoint/checkpoint_000000", tmp_path / "alone")
    env_config = json.loads((case / "expected.json").read_text())["env_config"]
    with pytest.raises(CheckpointError, match=r"result\.json and params\.pkl"):
        policyserve.load(alone, env=ENV, env_config=env_config)
    for file in ("result.json", "params.pkl"):
        shutil.copy(case / "checkpoint" / file, alone)
    assert policyserve.load(alone, env=ENV).version == load_case(case).version
