"""A hand-written config is refused for what it leaves out, and never completed by a guess."""

import copy
import functools
import json
import operator
import re
import shutil
from contextlib import suppress

import pytest
import yaml

import policyserve
from checkpoints.readers.test_recorded import refusal
from checkpoints.recordings import case_names, load_case, logged_config, replay
from policyserve import CheckpointError, PolicyServeError

QUICK = ["1.13.0/old-torch-ppo_filter", "1.3.0/old-tf-dqn", "1.3.0/old-tf-ppo_no_final_linear"]
RAY_1 = [
    pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK))
    for name in case_names()
    if re.match(r"1\.1?3\.|1\.2\..*sac$", name)
    and not (refusal(name) or "two_agents" in name or "tf1" in name)
]
# The weights show that these were set, but not to what. A config without them does not fit.
OF_SHAPES = (
    "num_atoms use_state_preprocessor exploration_config _disable_preprocessor_api "
    "model.post_fcnet_hiddens model.lstm_use_prev_action model.lstm_use_prev_reward"
)


def at(config, key):
    return functools.reduce(operator.getitem, key.split("."), config)


def with_value(config, key, value):
    *parents, last = key.split(".")
    changed = copy.deepcopy(config)
    functools.reduce(lambda part, name: part.setdefault(name, {}), parents, changed)[last] = value
    return changed


def another(key, value):
    if key.endswith("activation"):
        return "relu" if value == "elu" else "elu"
    if key.endswith("conv_filters"):
        return value and [[*value[0][:2], 9], *value[1:]]
    return not value if isinstance(value, bool) else value * 2


def algorithm(case):
    return json.loads((case / "expected.json").read_text())["algorithm"]


def asked_for(error):
    return re.findall(r"^  (\S+) \(RLlib's default", str(error), re.M)


@pytest.fixture
def load_with(tmp_path):
    def load(case, config, name="config.yaml"):
        (file := tmp_path / name).write_text(json.dumps({"lr": 0.1} | config))
        return load_case(case, training_config=file)

    return load


@pytest.mark.parametrize("name", RAY_1)
def test_the_keys_asked_for_are_enough_and_each_matters(recorded, bare, load_with, name):
    (case, params), true = bare(name), logged_config(recorded(name))
    true["policy_model"] = {"conv_activation": "relu"} | true.get("policy_model", {})
    config, asked = {"env_config": true["env_config"], "run": algorithm(case)}, []
    untold = ["model.no_final_linear"] * ("-tf-" in name)
    for key in OF_SHAPES.split() + untold + ["model.fcnet_hiddens"] * ("dqn_vision" in name):
        with suppress(KeyError):
            config = with_value(config, key, at(json.loads(params.read_text()), key))
    for _ in range(2):  # one answer can make another key matter
        try:
            load_with(case, config)
        except CheckpointError as error:
            for key in asked_for(error):
                config, asked = with_value(config, key, at(true, key)), [*asked, key]
    assert "action" in replay(case, lambda *_: load_with(case, config), fields=["q_values"])
    version = load_with(case, config).version
    for key in asked:
        if (other := another(key, at(config, key))) != at(config, key):
            with suppress(PolicyServeError):
                assert load_with(case, with_value(config, key, other)).version != version, key


@pytest.mark.parametrize("name", RAY_1)
def test_no_key_can_be_left_out_unnoticed(recorded, bare, load_with, name):
    (case, params), true = bare(name), logged_config(recorded(name))
    version, set_by_owner = load_case(recorded(name)).version, json.loads(params.read_text())
    for section in (None, "model", "policy_model"):
        for key in set_by_owner.get(section, ()) if section else set_by_owner:
            if key in (at(true, section) if section else true) and key != "env_config":
                config = copy.deepcopy(true)
                del (config[section] if section else config)[key]
                with suppress(CheckpointError):
                    if (policy := load_with(case, config)).version != version:
                        replay(case, lambda *_, policy=policy: policy, fields=[])


@pytest.mark.parametrize("file", ["config.yaml", "params.json"])
def test_the_refusal_names_each_key_with_its_default(bare, load_with, file):
    case, _ = bare(QUICK[0])
    with pytest.raises(CheckpointError, match='default is "tanh"') as no:
        load_with(case, {"model": {"fcnet_hiddens": [4, 4]}}, file)
    assert asked_for(no.value) == ["model.fcnet_activation", "normalize_actions"]


def test_a_given_file_is_not_tunes_for_lying_beside_the_checkpoint(bare):
    case, _ = bare(QUICK[0])
    (file := case / "checkpoint/params.json").write_text('{"framework": "torch"}')
    with pytest.raises(CheckpointError, match=r"model\.fcnet_activation"):
        load_case(case, training_config=file)


def test_weights_that_do_not_fit_point_to_what_was_left_out(bare, load_with):
    with pytest.raises(CheckpointError, match=r"leaves out: .*lstm_use_prev_action"):
        load_with(
            bare("1.13.0/old-tf-ppo_lstm")[0],
            {
                "model": {"fcnet_activation": "tanh"},
                "env_config": {"observation": "vector", "action": "discrete"},
            },
        )


def test_exploring_needs_its_own_key(bare, load_with):
    case, _ = bare(QUICK[0])
    config = {"normalize_actions": True, "model": {"fcnet_activation": "relu"}}
    with pytest.raises(PolicyServeError, match="Add exploration_config"):
        load_with(case, config).act([0, 0, 0], explore=True)
    policy = load_with(case, config | {"exploration_config": {"type": "StochasticSampling"}})
    drawn = [policy.act([0, 0, 0], explore=True, seed=seed).action.tolist() for seed in range(5)]
    assert drawn != drawn[:1] * 5


@pytest.mark.parametrize(
    ("name", "folder"),
    [
        ("2.10.0/new-torch-ppo_box", "learner/module_state"),
        ("2.40.0/new-torch-ppo_box", "learner_group/learner/rl_module"),
    ],
)
def test_a_module_alone_must_be_told_of_its_connectors(recorded, tmp_path, name, folder):
    alone = shutil.copytree(recorded(name) / f"checkpoint/{folder}/default_policy", tmp_path / "m")

    def load(**config):
        (file := tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        return policyserve.load(alone, training_config=file, runtime="torch")

    with pytest.raises(CheckpointError) as no:
        load(normalize_actions=False)
    connectors = dict.fromkeys(["env_to_module_connector", "module_to_env_connector"])
    assert asked_for(no.value) == ["clip_actions", *connectors]
    policy = load(normalize_actions=True, **connectors)
    assert "action" in replay(recorded(name), lambda *_: policy)


@pytest.mark.parametrize("name", ["ppo_lstm", "ppo_lstm_box"])
def test_an_lstm_of_tensorflow_1_has_its_own_gates(recorded, load_with, name):
    case = recorded(f"1.3.0/old-tf1-{name}")
    with pytest.raises(CheckpointError, match=r"(?s)tensorflow_version.*config FILE --load"):
        load_case(case)
    assert "value" in replay(case, lambda *_: load_with(case, {"tensorflow_version": "1.15"}))
    with pytest.raises(AssertionError):
        replay(case, lambda *_: load_with(case, {"tensorflow_version": "2.1"}))
