"""Bundles on disk. Those in tests/bundles were written by a release, and must never be remade."""

import inspect
import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import policyserve
from policyserve import CheckpointError, InputError, UnsupportedError, nests
from policyserve.checkpoints.readers.bundle.parts import _PARTS
from policyserve.cli.main import main

ROOT = Path(__file__).parents[3]
STORED = ROOT / "tests" / "bundles" / "format-1"
RECORDED = json.loads((STORED / "recorded.json").read_text())
RELEASED_PARTS = {
    "add_previous": "action_space actions rewards",
    "as_float": "",
    "categorical": "",
    "centre_bytes": "columns",
    "clip": "space",
    "clip_then_unsquash": "space",
    "composite": "space parts sizes",
    "deterministic": "",
    "epsilon_greedy": "epsilon",
    "feed_previous_action": "space",
    "feed_previous_reward": "sign limit",
    "fix_input": "",
    "flatten": "space drop",
    "gaussian": "",
    "multi_categorical": "sizes",
    "normalize": "mean scale clip",
    "normalize_as_float": "mean scale clip",
    "normalize_parts": "parts",
    "per_agent": "by_agent",
    "reorder": "columns",
    "squashed_gaussian": "",
    "stack_frames": "count",
    "tanh_gaussian": "min_log_std",
    "unsquash": "space",
    "unsquash_then_clip": "space",
}


@pytest.fixture
def bundle(tmp_path):
    return shutil.copytree(STORED / "filter", tmp_path / "bundle")


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: case["bundle"])
def test_released_bundles_and_state_tokens_still_work(case):
    policy = policyserve.load(STORED / case["bundle"], module_id=case["module_id"])
    assert policy.version == case["version"]
    for call in case["calls"]:
        action = nests.to_plain(policy.act(call["observation"], **call["arguments"]).action)
        np.testing.assert_allclose(nests.leaves(action), nests.leaves(call["action"]), atol=1e-4)


def test_released_parts_keep_their_names_and_fields():
    """Manifests hold these names, and the stored samples do not use them all."""
    for name, fields in RELEASED_PARTS.items():
        taken = inspect.signature(_PARTS[name]).parameters
        required = {field for field, it in taken.items() if it.default is it.empty}
        assert required <= set(fields.split()) <= set(taken), name


def test_the_demo_is_the_example_checkpoint_under_the_same_version(example_checkpoint):
    versions = {policyserve.load(source).version for source in ("demo", example_checkpoint)}
    assert versions == {"994e5ab4b6746399"}  # a release that changed this would void state tokens


def test_the_demo_balances_the_pole():
    policy, env = policyserve.load("demo"), gymnasium.make("CartPole-v1")
    observation, _ = env.reset(seed=0)
    for _ in range(500):
        observation, _, fell, _, _ = env.step(policy.act(observation).action)
        assert not fell


def test_a_bundle_loads_with_ray_and_torch_unimportable(run_python, bundle):
    script = (
        "import sys; sys.modules.update(ray=None, torch=None); import policyserve;"
        "print(policyserve.load(sys.argv[1]).act([1, 2, 3], include=['value']).action.shape)"
    )
    assert run_python("-c", script, bundle).stdout == "(2,)\n"


@pytest.mark.parametrize(
    "name", ["manifest.json", "default_policy.act.onnx", "default_policy.value.onnx"]
)
@pytest.mark.parametrize("harm", ["missing", "cut", "changed"])
def test_a_damaged_file_is_named(bundle, name, harm):
    data = (bundle / name).read_bytes()
    (bundle / name).write_bytes(data[:-9] if harm == "cut" else data.replace(b"obs", b"obz"))
    if harm == "missing":
        (bundle / name).unlink()
    with pytest.raises(CheckpointError, match=f"{name} is damaged"):
        policyserve.load(bundle)


def test_line_endings_and_a_byte_order_mark_are_no_damage(bundle):
    version, manifest = policyserve.load(bundle).version, bundle / "manifest.json"
    manifest.write_bytes(b"\xef\xbb\xbf" + manifest.read_bytes().replace(b"\n", b"\r\n"))
    assert policyserve.load(bundle).version == version


def test_a_newer_format_asks_for_an_upgrade(bundle):
    manifest = bundle / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format_version": 1', '"format_version": 99'))
    with pytest.raises(UnsupportedError, match=r"format 99.*Upgrade"):
        policyserve.load(bundle)


def test_export_overwrites_nothing_but_can_be_repeated(bundle, tmp_path):
    before = {file.name: file.read_bytes() for file in bundle.iterdir()}
    with pytest.raises(InputError, match="in the way"):
        policyserve.export("demo", out=bundle)
    assert {file.name: file.read_bytes() for file in bundle.iterdir()} == before
    for _ in range(2):
        assert main(["export", "demo", "--out", str(tmp_path / "new")]) == 0


def test_a_gpu_without_the_cuda_provider_is_mentioned(bundle, monkeypatch, caplog):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    assert policyserve.load(bundle).device == "cpu"
    assert "onnxruntime-gpu" in caplog.text


def test_verify_says_that_a_released_bundle_has_no_proof(bundle, capsys):
    assert main(["verify", str(bundle)]) == 2
    assert "has no proof" in capsys.readouterr().err


def test_the_demo_passes_its_proof():
    assert policyserve.verify("demo").actions == 600
