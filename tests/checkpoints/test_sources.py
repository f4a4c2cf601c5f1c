"""Sources in every form, and damaged ones."""

import pickle
import shutil

import numpy as np
import pytest
import torch
from ray import tune

import policyserve
from parity.episodes import assert_same_actions, play
from parity.training import algorithm_of
from parity.zoo import STOCK, cases
from policyserve import CheckpointError

MODULES = "learner_group/learner/rl_module"
MODULE = f"{MODULES}/default_policy"
NEEDED = [
    "class_and_ctor_args.pkl",
    f"{MODULES}/class_and_ctor_args.pkl",
    f"{MODULE}/class_and_ctor_args.pkl",
    f"{MODULE}/module_state.pkl",
    "env_runner/env_to_module_connector/class_and_ctor_args.pkl",
    "env_runner/env_to_module_connector/MeanStdFilter/state.pkl",
    "env_runner/module_to_env_connector/class_and_ctor_args.pkl",
]


def test_every_form_of_source_finds_the_connectors(zoo, loaded, monkeypatch):
    monkeypatch.chdir(zoo.folder)
    checkpoint = tune.Checkpoint.from_directory(zoo / "filter")
    result = tune.Result(metrics={}, checkpoint=checkpoint, error=None, path="")
    forms = ["filter", f"filter/{MODULE}", f"filter/{MODULES}", "filter/rllib_checkpoint.json"]
    for source in [*forms, (zoo / "filter").as_uri(), checkpoint, result]:
        assert policyserve.load(source, runtime="torch").version == loaded("filter").version


def test_a_modules_folder_picks_that_module(zoo, loaded):
    picked = policyserve.load(zoo / "crew" / MODULES / "rower")
    assert picked.version == loaded("crew", module_id="rower").version


def test_connectors_at_the_root_are_found(copy_of, loaded):
    folder = copy_of("filter")  # as create_local_env_runner=False lays it out
    for pipeline in ("env_to_module_connector", "module_to_env_connector"):
        (folder / "env_runner" / pipeline).rename(folder / pipeline)
    shutil.rmtree(folder / "env_runner")
    assert policyserve.load(folder).version == loaded("filter").version


def test_a_module_alone_needs_the_callers_word(zoo, loaded, tmp_path):
    alone = shutil.copytree(zoo / "sac" / MODULE, tmp_path / "module")
    with pytest.raises(CheckpointError, match=r"without its connectors.*assume_default_connectors"):
        policyserve.load(alone)
    assumed = policyserve.load(alone, assume_default_connectors=True)
    assert_same_actions(play(assumed), play(loaded("sac")))


@pytest.mark.parametrize("name", cases(["ppo", "lstm", "dqn", "sac", "crew"], quick=["ppo"]))
def test_a_module_or_an_env_runner_that_was_saved_without_its_critic_acts(name, tmp_path):
    module_id = "rower" if name == "crew" else "default_policy"
    with algorithm_of(STOCK[name]()) as algorithm:
        algorithm.train()
        algorithm.save_checkpoint(str(tmp_path / "whole"))
        algorithm.env_runner.save_to_path(tmp_path / "runner")
        algorithm.get_module(module_id).save_to_path(tmp_path / "module")
    whole = play(policyserve.load(tmp_path / "whole", module_id=module_id))
    assert_same_actions(play(policyserve.load(tmp_path / "runner", module_id=module_id)), whole)
    if name != "crew":  # which has a filter
        alone = policyserve.load(tmp_path / "module", assume_default_connectors=True)
        assert_same_actions(play(alone), whole)


def test_dqn_alone_cannot_explore(zoo, tmp_path):
    alone = shutil.copytree(zoo / "dqn" / MODULE, tmp_path / "module")
    policy = policyserve.load(alone, assume_default_connectors=True)
    with pytest.raises(policyserve.UnsupportedError, match="epsilon"):
        policy.act([1, 2, 3], explore=True)


@pytest.mark.parametrize("harm", ["missing", "empty", "cut"])
@pytest.mark.parametrize("part", NEEDED)
def test_a_damaged_part_is_named(copy_of, part, harm):
    folder = copy_of("filter")
    data = (folder / part).read_bytes()
    (folder / part).write_bytes(data[: len(data) // 2] if harm == "cut" else b"")
    if harm == "missing":
        (folder / part).unlink()
    with pytest.raises(CheckpointError, match=f"{part}.*[Cc]opy"):
        policyserve.load(folder)


@pytest.mark.parametrize(
    "part",
    ["learner_group", MODULE, "env_runner", "env_runner/env_to_module_connector/MeanStdFilter"],
)
@pytest.mark.parametrize("assume", [False, True])
def test_a_lost_folder_is_never_skipped(copy_of, part, assume):
    folder = copy_of("filter")
    shutil.rmtree(folder / part)
    with pytest.raises(CheckpointError, match=r"Copy the whole"):
        policyserve.load(folder, assume_default_connectors=assume)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.pop("pi.net.mlp.0.bias"), "1 missing: pi.net.mlp.0.bias"),
        (lambda w: w.update(extra=np.zeros(1)), "1 unused: extra"),
        (lambda w: w.update({"pi.net.mlp.0.bias": np.zeros(9)}), "another shape"),
        (lambda w: w["pi.net.mlp.0.bias"].fill(np.nan), "not a number"),
        (lambda w: w.clear(), "missing"),
    ],
)
def test_weights_that_do_not_fit_are_named(copy_of, change, message):
    file = copy_of("ppo") / MODULE / "module_state.pkl"
    weights = pickle.loads(file.read_bytes())
    change(weights)
    file.write_bytes(pickle.dumps(weights))
    with pytest.raises(CheckpointError, match=f"module_state.pkl do not fit.*{message}"):
        policyserve.load(file.parent)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "cls"), [("branches", "Branches"), ("pixels", "ToFloats")])
def test_an_unimportable_class_is_named_with_the_remedy(zoo, run_python, tmp_path, name, cls):
    done = run_python("-m", "policyserve", "verify", zoo / name, pythonpath=tmp_path, cwd=tmp_path)
    assert done.returncode == 2
    assert f"parity.toys.{cls}" in done.stderr
    assert "PYTHONPATH" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
@pytest.mark.parametrize("runtime", ["auto", "onnx"])
def test_asking_for_cuda_without_it_fails_clearly(zoo, runtime):
    with pytest.raises(policyserve.InputError, match="device: cuda was asked for"):
        policyserve.load(zoo / "ppo", device="cuda", runtime=runtime)
