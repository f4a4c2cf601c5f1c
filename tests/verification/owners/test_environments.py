"""Checkpoints with their owner's code, trained and exported in real environments."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import policyserve
from exporting.linear_policies import Runner
from verification.owners.projects import PROJECT

pytestmark = [pytest.mark.cluster, pytest.mark.slow]

CASES = {
    "here": "torch_lstm torch_branching module_gru",
    "1.3": "torch_scaled torch_lstm torch_turns keras_scaled keras_eager keras_gru",
    "1.13": "torch_scaled torch_nested torch_lstm torch_attention torch_sharing keras_scaled "
    "keras_eager keras_gru",
    "2.9": "torch_scaled torch_nested torch_masked torch_lstm torch_attention torch_looking "
    "torch_branching torch_rooted torch_contrary torch_turns torch_dqn keras_scaled keras_eager "
    "keras_picture keras_masked keras_gru keras_lstm keras_attention keras_dqn",
    "2.44": "module_scaled module_nested module_gru module_choosing torch_scaled torch_lstm "
    "torch_turns",
}
CODE = {"torch": "own_torch.py", "keras": "own_keras.py", "module": "own_modules.py"}


@pytest.fixture
def export(trained, python_of, tmp_path):
    def run(release, case, *, env=True):
        imports = [PROJECT / CODE[case.partition("_")[0]], *[PROJECT / "own_envs.py"] * env]
        source, python = trained(release, case)["checkpoint"], python_of(release)
        return policyserve.export(source, out=tmp_path / "bundle", python=python, imports=imports)

    return run


@pytest.mark.parametrize(
    ("release", "case"), [(r, case) for r, cases in CASES.items() for case in cases.split()]
)
def test_the_bundle_acts_as_the_owners_rllib_does(trained, export, release, case):
    bundle = export(release, case)
    proof = policyserve.verify(bundle)
    assert proof.ok
    assert proof.actions >= 60
    assert proof.reference.startswith(f"RLlib {release}".removesuffix("here"))
    # These come from the policy as it was in training, and never passed through the helper.
    if steps := trained(release, case).get("steps"):
        policy = policyserve.load(bundle)
        for observation, action in steps:
            np.testing.assert_allclose(policy.act(observation).action, action, atol=1e-4)
    for module_id in policyserve.inspect(bundle)["modules"]:
        out = f"{bundle}.{module_id}.onnx"
        policyserve.export(bundle, out=out, format="onnx", module_id=module_id, opset=15)
        assert policyserve.verify(out).reference == proof.reference


@pytest.mark.parametrize(
    ("release", "case"),
    [
        ("1.13", "keras_scaled"),
        ("2.9", "torch_turns"),
        ("2.9", "torch_masked"),
        ("2.9", "torch_nested"),
        ("2.44", "module_gru"),
    ],
)
def test_without_the_env_observations_are_drawn(export, release, case):
    proof = policyserve.verify(export(release, case, env=False))
    assert proof.ok
    assert "drawn from the space" in proof.notes[0]


@pytest.mark.parametrize(
    ("case", "cause"),
    [("torch_numpy", r"out of torch at own_torch\.py line \d+"), ("torch_counting", "memory")],
)
def test_a_model_that_no_graph_can_hold_is_refused(export, tmp_path, case, cause):
    with pytest.raises(policyserve.CheckpointError, match=cause):
        export("2.9", case)
    assert not (tmp_path / "bundle").exists()


@pytest.mark.parametrize(
    ("release", "case"),
    [(r, case) for r in ("1.13", "2.9") for case in ("torch_lstm", "keras_scaled", "keras_eager")],
)
def test_acting_needs_no_training_code(trained, export, python_of, tmp_path, release, case):
    imports = [PROJECT / CODE[case.partition("_")[0]], PROJECT / "own_envs.py"]
    bundle = policyserve.export(
        trained(release, case)["checkpoint"],
        out=tmp_path / "without",
        python=python_of(release),
        imports=[*imports, PROJECT / "broken_loss.py"],
    )
    assert policyserve.load(bundle).version == policyserve.load(export(release, case)).version


def test_the_owners_rllib_takes_no_default_for_a_key_left_out(trained, python_of, tmp_path):
    saved = Path(trained("1.13", "torch_stock")["checkpoint"]).parent
    holds_config = shutil.ignore_patterns("*.tune_metadata")
    bare = shutil.copytree(saved, tmp_path / "copied" / saved.name, ignore=holds_config)

    def export(name, source, **training):
        (file := tmp_path / "config.json").write_text(json.dumps({"training": training}))
        return policyserve.export(
            source,
            out=tmp_path / name,
            python=python_of("1.13"),
            imports=[PROJECT / "own_envs.py"],
            training_config=file,
        )

    config = {"env": "solo", "env_config": {"kind": "scaled"}}
    with pytest.raises(policyserve.CheckpointError, match=r"model\.fcnet_activation"):
        export("refused", bare, **config, normalize_actions=True)
    assert not (tmp_path / "refused").exists()
    given = export(
        "given", bare, **config, normalize_actions=True, model={"fcnet_activation": "tanh"}
    )
    assert policyserve.verify(given).reference.startswith("RLlib 1.13")
    assert policyserve.load(given).version == policyserve.load(saved).version


def test_a_branch_that_the_reference_never_took_gives_no_action(export):
    policy = policyserve.load(export("2.9", "torch_branching"))
    with pytest.raises(policyserve.ActionError):
        policy.act([45, 0, 0, 0])


def test_one_file_comes_straight_from_the_owners_python(trained, python_of, tmp_path):
    file = policyserve.export(
        trained("2.9", "torch_branching")["checkpoint"],
        out=tmp_path / "policy.onnx",
        format="onnx",
        python=python_of("2.9"),
        imports=[PROJECT / "own_torch.py", PROJECT / "own_envs.py"],
    )
    assert policyserve.verify(file).reference.startswith("RLlib 2.9")
    action = Runner(file)(np.array([[45, 0, 0, 0]]))["action"]  # a branch that was never taken
    assert np.all(np.isnan(action) | (action == -(2**31)))


def test_nothing_is_written_in_the_environment_or_the_home(
    trained, export, python_of, tmp_path, monkeypatch
):
    def files():
        folders = (python_of("2.9").parents[1], PROJECT, home)
        return {file: file.lstat().st_mtime_ns for f in folders for file in f.rglob("*")}

    trained("2.9", "keras_scaled")
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    before = files()
    export("2.9", "keras_scaled")
    assert files() == before
