"""Ray 1 kept the config outside the checkpoint, and people copy the checkpoint without it."""

import json
import pickle

import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import policyserve
from checkpoints.recordings import ENV, load_case, logged_config, remove, replay
from policyserve import CheckpointError, InputError
from policyserve.checkpoints.pickles.space_texts import space_from_text
from policyserve.checkpoints.training.config_file import read_training_config

# Each algorithm has defaults of its own, and Ray 1.5 changed how actions are scaled.
CASES = [
    f"{release}/old-{case}"
    for release in ("1.2.0", "1.3.0", "1.13.0")
    for case in ("torch-ppo_filter", "tf-ppo_lstm", "torch-dqn", "tf-dqn", "torch-sac", "torch-td3")
] + ["1.0.1/old-tf-ddpg", "1.1.0/old-tf-ppo_vision_shared", "1.8.0/old-torch-ppo_two_agents"]
PPO = "1.13.0/old-torch-ppo_filter"
PPO_YAML = "normalize_actions: true\nmodel:\n  fcnet_hiddens: [4, 4]\n  fcnet_activation: relu\n"
PPO_FLOW = "{normalize_actions: true, model: {fcnet_hiddens: [4, 4], fcnet_activation: relu}}"


class Settings(dict):
    """As RLlib's deprecated default configs are."""


@pytest.mark.parametrize("gone", [["result.json"], ["result.json", "params.pkl"]])
@pytest.mark.parametrize("name", CASES)
def test_what_the_owner_set_is_enough(recorded, copied, name, gone):
    remove(case := copied(name), *gone)
    # No file then tells PPO from PG, whose critic is untrained, so there may be no value.
    assert "action" in replay(case, fields=["q_values"])
    if "two_agents" not in name:
        assert load_case(case).version == load_case(recorded(name)).version


def test_spaces_are_read_from_params_json(copied):
    case = copied("1.2.0/old-torch-ppo_two_agents")
    before = load_case(case, "first").version
    remove(case, "result.json", "params.pkl")
    assert load_case(case, "first").version == before


def test_the_config_in_tunes_metadata_is_used(recorded, bare):
    case, _ = bare(PPO)
    (file,) = case.rglob("*.tune_metadata")
    last_result = {"config": Settings(logged_config(recorded(PPO)))}
    file.write_bytes(pickle.dumps({"ray_version": "1.13.0", "last_result": last_result}))
    assert "action" in replay(case)


@pytest.mark.parametrize(
    "name", ["1.2.0/old-tf-dqn", "1.3.0/old-torch-ppo", "1.13.0/old-tf-sac", "2.0.1/old-torch-dqn"]
)
def test_tunes_metadata_may_be_missing(recorded, copied, name):
    remove(case := copied(name), "*.tune_metadata")
    assert load_case(case).version == load_case(recorded(name)).version


def test_the_release_is_asked_for_where_actions_depend_on_it(recorded, copied, tmp_path):
    remove(case := copied(name := "1.3.0/old-torch-sac"), "*.tune_metadata")
    with pytest.raises(CheckpointError, match=r"names the Ray release.*--training-config"):
        load_case(case)
    (file := tmp_path / "config.yaml").write_text('ray_version: "1.3"')
    assert load_case(case, training_config=file).version == load_case(recorded(name)).version


@pytest.mark.parametrize("name", [PPO, "1.2.0/old-tf-dqn", "1.3.0/old-torch-td3"])
def test_a_given_config_cures_a_bare_checkpoint(bare, name):
    case, params = bare(name)
    with pytest.raises(CheckpointError, match=r"inspect \S+ .*--training-config FILE --load"):
        load_case(case)
    assert "action" in replay(case, lambda case, _: load_case(case, training_config=params))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (PPO_YAML, "utf-8"),
        (PPO_YAML.replace("\n", "\r\n"), "utf-16"),
        (PPO_YAML.replace("[4, 4]", "!!python/tuple [4, 4]"), "utf-8-sig"),
        (f"training: {PPO_FLOW}", "utf-8"),
        (f"a: {{run: PPO, config: {PPO_FLOW}}}", "ascii"),
    ],
)
def test_yaml_as_people_write_it(recorded, bare, tmp_path, text, encoding):
    case, _ = bare(PPO)
    (file := tmp_path / "config.yml").write_bytes(text.encode(encoding))
    assert load_case(case, training_config=file).version == load_case(recorded(PPO)).version


def test_the_config_may_give_the_spaces(recorded, bare, tmp_path):
    case, _ = bare(name := "1.3.0/old-torch-ppo")
    remove(case, "*.tune_metadata")
    known = load_case(recorded(name))
    text = f"observation_space: Box(-inf, inf, (3,), float32)\naction_space: {known.action_space}\n"
    (file := tmp_path / "config.yaml").write_text(text + "model: {fcnet_activation: tanh}")
    assert "action" in replay(
        case, lambda *_: policyserve.load(case / "checkpoint", training_config=file), fields=[]
    )


def test_the_checkpoints_own_env_gives_the_spaces_but_only_when_loading(copied):
    case = copied("1.3.0/old-torch-ppo")
    config = logged_config(case) | {"env": ENV}
    remove(case, "params.*")
    (case / "checkpoint/result.json").write_text(json.dumps({"config": config}))
    described = policyserve.inspect(case / "checkpoint")["modules"]["default_policy"]
    assert "would tell them with --load" in described["refused"]
    assert "action" in replay(case, lambda *_: policyserve.load(case / "checkpoint"))


def test_a_checkpoints_own_config_wins_with_a_warning(recorded, tmp_path, caplog):
    (file := tmp_path / "config.yaml").write_text(PPO_YAML)
    case = recorded("2.9.3/old-torch-ppo")
    assert load_case(case, training_config=file).version == load_case(case).version
    assert "holds its config, so" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.yaml", "normalise_actions: false\nenv: x", "Did you mean normalize_actions"),
        ("c.yaml", "normalize_actions: 'false'", "should be true or false, but it is 'false'"),
        ("c.yaml", "fcnet_activation: relu\nenv: x", "fcnet_activation belongs under `model`"),
        ("c.yaml", "model: {fcnet_hiddens: {grid_search: [[4], [8]]}}", "should be a list"),
        ("c.yaml", "ray_version: 1.10", "text in quotes"),
        ("c.yaml", "env: a\nenv: b", "line 2.*is repeated"),
        ("c.yaml", "name: my project\nversion: 2", "holds no RLlib config"),
        ("c.yaml", "", "holds no RLlib config"),
        ("c.json", "{'env': 1}", "not valid JSON"),
        ("c.pkl", "env: x", "damaged"),
        ("absent.yaml", None, "is not a file"),
    ],
)
def test_a_faulty_config_is_explained(tmp_path, name, text, message):
    if text is not None:
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_training_config(str(tmp_path / name))


_LEAVES = st.one_of(
    st.integers(1, 9).map(spaces.Discrete),
    st.integers(1, 9).map(spaces.MultiBinary),
    st.lists(st.integers(1, 99), min_size=1, max_size=3).map(spaces.MultiDiscrete),
    st.lists(st.integers(1, 3), min_size=1, max_size=3).map(lambda s: spaces.Box(-2, 1e999, s)),
)


@given(
    st.recursive(
        _LEAVES,
        lambda parts: (
            st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple)
            | st.dictionaries(st.sampled_from(["a", "b_2"]), parts, min_size=1).map(spaces.Dict)
        ),
        max_leaves=5,
    )
)
def test_a_printed_space_is_read_back(space):
    assert space_from_text(repr(space), exact_bounds=False) == space


def test_bounds_that_gym_may_have_shortened_are_not_taken_for_actions():
    assert space_from_text("Box(-1.0, 2.0, (2,), float32)", exact_bounds=True) is None
    whole = space_from_text("Box([-1. -2.], [ 1. inf], (2,), float32)", exact_bounds=True)
    assert (whole.low.tolist(), whole.high.tolist()) == ([-1, -2], [1, float("inf")])
