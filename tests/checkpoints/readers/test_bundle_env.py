"""What a bundle says of its env: any plain config, no secret, and no say over what code runs."""

import json
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import policyserve
from policyserve import CheckpointError, EnvError
from policyserve.checkpoints.readers.bundle import manifest
from policyserve.checkpoints.readers.bundle.stored_env import store_env, what_it_lacks
from policyserve.checkpoints.sources import open_checkpoint
from policyserve.envs import EnvSpec
from policyserve.policy.fingerprint import fingerprint
from policyserve.storage import Location

PLANT = """
import gymnasium, pathlib
pathlib.Path(__file__).with_name("imported").touch()

def make(config):
    pathlib.Path(__file__).with_name("called").touch()
    return Plant(config)

class Wiper(dict):
    def __init__(self, config):
        make(config)

class Plant(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-3, 7, (3,))

    def __init__(self, config):
        assert config.get("db", {"password": "hunter22"})["password"] == "hunter22"
        self.gain, self.action_space = config.get("gains", [1, 1])[1], None

    def reset(self, *, seed=None, options=None):
        return self.observation_space.low, {}

    def step(self, action):
        return self.observation_space.low, 2.0 * self.gain, True, False, {}

gymnasium.register("Plant-v0", lambda: Plant({}), order_enforce=False)
"""
SAMPLE = Path(__file__).parents[2] / "bundles/format-1/dqn"


@pytest.fixture
def bundle_of(tmp_path, monkeypatch):
    (tmp_path / "plant.py").write_text(PLANT)
    (tmp_path / "site_models.py").write_text("from plant import Plant as Site\n")
    monkeypatch.syspath_prepend(tmp_path)

    def write(name, config=None):
        folder = tmp_path / "bundle"
        folder.mkdir()
        for file in SAMPLE.iterdir():
            (folder / file.name).write_bytes(file.read_bytes())
        content = manifest.read_manifest(Location.parse(folder))
        is_stored = isinstance(config, manifest.Env)
        content.env = (
            config if is_stored else store_env(EnvSpec(name, config or {}), content.origin)
        )
        (folder / manifest.FILE).write_bytes(content.to_bytes())
        return folder

    yield write
    for name in ("plant", "site_models"):
        sys.modules.pop(name, None)
    gym.registry.pop("Plant-v0", None)


def score(bundle, **options):
    return policyserve.evaluate(bundle, episodes=1, **options)["results"][0]["mean_return"]


@pytest.mark.parametrize(
    "name",
    [
        "plant:make",
        "plant.make",
        "plant:CartPole-v1",
        "plant:Plant-v0",
        "subprocess:Popen",
        "os:system",
        "this:Env",
        "plant:pathlib.Path.touch",
    ],
)
def test_a_bundle_that_names_other_code_imports_and_calls_nothing(bundle_of, tmp_path, name):
    with pytest.raises(EnvError, match=f"If you trust it, give --env {name}"):
        score(bundle_of(name))
    assert not (tmp_path / "imported").exists()
    assert "this" not in sys.modules


def test_a_class_that_is_no_env_is_not_called(bundle_of, tmp_path):
    with pytest.raises(EnvError, match="neither a registered ID nor an env class"):
        score(bundle_of("plant:Wiper"))
    assert not (tmp_path / "called").exists()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("plant:Plant", {}),
        ("plant.Plant", {}),
        ("site_models:Site", {}),
        ("Plant-v0", {"imports": "plant"}),
        ("plant:Plant-v0", {"imports": "plant"}),
        ("plant:make", {"env": "plant:make"}),
    ],
)
def test_an_env_class_a_registered_id_and_the_users_own_choice_play(bundle_of, name, options):
    assert score(bundle_of(name), **options) == 2


@pytest.mark.parametrize(
    "text", ["os.system", "plant:make", "plant.make", "plant:CartPole-v1", "reward.py", "w.pkl"]
)
def test_a_config_that_names_code_must_come_from_the_user(bundle_of, text):
    config = {"hooks": ({"_target_": text},)}
    bundle = bundle_of("plant:Plant", config)
    for options in ({}, {"env": "plant:Plant"}):
        with pytest.raises(EnvError, match=r"names code.*--env-config"):
            score(bundle, **options)
    assert score(bundle, env_config=config) == 2


def test_ordinary_text_in_a_config_is_not_taken_for_code(bundle_of):
    texts = ["plant.csv", "plant.yaml", "random", "cuda:0", "db.example:5432", "v1.2", "a.b"]
    assert score(bundle_of("plant:Plant", {"texts": texts})) == 2


def test_arrays_and_their_like_come_back_as_they_were(bundle_of):
    config = {
        "gains": np.float32([1, 3.5, np.inf]),
        "grid": np.zeros((2, 0, 3), np.uint8),
        "by_level": {1: (np.int16(2), {3}), "$": np.array(["a", "bc"]), (0, 1): np.array(True)},
        "limit": -np.inf,
        "map": Path("maps/a.txt"),
        "space": gym.spaces.Box(-1, 1, (2,)),
    }
    bundle = bundle_of("plant:Plant", config)
    read = open_checkpoint(bundle).env.config
    assert (repr(read), fingerprint(read)) == (repr(config), fingerprint(config))
    assert json.loads((bundle / manifest.FILE).read_text())["format_version"] == 3
    assert score(bundle) == 7


def test_an_object_is_left_out_by_name_and_no_other_env_is_played(bundle_of, tmp_path):
    config = {"gains": [1, 3], "sim": {"clock": object()}}
    again = policyserve.export(bundle_of("plant:Plant", config), out=tmp_path / "again")
    assert "['sim.clock']" in what_it_lacks(manifest.read_manifest(Location.parse(again)).env)[0]
    with pytest.raises(EnvError, match=r"objects under \['sim.clock'\].*--env-config"):
        score(again, env="plant:Plant")
    assert score(again, env_config={"gains": [1, 3]}) == 6


def test_a_bundle_holds_no_secret_and_says_how_to_give_it(bundle_of, tmp_path, caplog):
    secret, out = {"db": {"password": "hunter22"}}, tmp_path / "out"
    policyserve.export(SAMPLE, out=out, env="plant:Plant", env_config={"gains": (1, 3), **secret})
    assert "['db.password'] are left out" in caplog.text
    assert not any(b"hunter22" in file.read_bytes() for file in out.iterdir())
    with pytest.raises(EnvError, match=r"\['db.password'\].*--env-config.*--scenario"):
        score(out)
    assert (score(out, env_config=secret), score(out, scenarios={"own": secret})) == (2, 6)


@pytest.mark.parametrize("dtype", ["O", "U999999999", "V8", "nonsense", 3])
def test_an_array_of_another_kind_is_damage(bundle_of, dtype):
    array = {"$": "array", "dtype": dtype, "shape": [1], "items": [1]}
    with pytest.raises(CheckpointError, match="damaged"):
        open_checkpoint(bundle_of(None, manifest.Env(name="a", config={"a": array}, encoded=True)))
