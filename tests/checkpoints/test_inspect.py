"""What `inspect` and `verify` say of an older checkpoint."""

import json
import shutil

import pytest

import policyserve
from checkpoints.recordings import ENV
from policyserve.cli.main import main


def test_inspect_shows_the_spaces_the_network_and_the_transforms(recorded, capsys):
    assert main(["inspect", str(recorded("2.9.3/old-tf-ppo_filter") / "checkpoint")]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "format old API stack, written by Ray 2.9.3 algorithm PPO" in text
    assert "env recording_envs:Recorder with {" in text
    assert "network fully connected [4, 4] (tf)" in text
    assert text.index("transforms 1. normalize") < text.index("2. unsquash")


def test_inspect_shows_a_refusal_instead_of_failing(recorded, capsys):
    source = str(recorded("2.9.3/old-tf2-dqn_noisy") / "checkpoint")
    assert main(["inspect", source, "--json"]) == 0
    assert "noisy" in json.loads(capsys.readouterr().out)["modules"]["default_policy"]["refused"]
    assert main(["inspect", source, "--load"]) == 2
    assert "noisy" in capsys.readouterr().err


def test_inspect_with_load_adds_the_runtime(recorded, capsys):
    source = str(recorded("2.9.3/old-torch-ppo_lstm") / "checkpoint")
    assert main(["inspect", source, "--load", "--json"]) == 0
    module = json.loads(capsys.readouterr().out)["modules"]["default_policy"]
    assert (module["runtime"], module["stateful"]) == ("onnx", True)


def test_inspecting_and_old_stack_acting_need_no_framework(
    recorded, example_checkpoint, run_python
):
    script = """
import sys
sys.modules.update(ray=None, torch=None, tensorflow=None)
import policyserve
print(*(policyserve.inspect(source)["ray_version"] for source in sys.argv[1:]))
print(policyserve.load(sys.argv[1]).act([0, 0, 0]).action.shape)
"""
    names = "2.9.3/old-tf2-sac", "2.10.0/new-torch-ppo", "2.40.0/new-torch-ppo_filter"
    sources = [recorded(name) / "checkpoint" for name in names]
    done = run_python("-c", script, *sources, example_checkpoint)
    assert done.stdout == "2.9.3 2.10.0 2.40.0 2.61.0\n(2,)\n", done.stderr


@pytest.mark.parametrize(
    "name", ["2.9.3/old-tf-ppo", "2.10.0/new-torch-ppo", "2.40.0/new-torch-ppo"]
)
def test_verify_says_that_it_has_no_reference(recorded, capsys, name):
    assert main(["verify", str(recorded(name) / "checkpoint"), "--env", ENV]) == 2
    command = f"policyserve verify {recorded(name) / 'checkpoint'} --env {ENV} --python PATH"
    assert command in capsys.readouterr().err


def test_a_lost_policy_does_not_hide_the_others(copied):
    folder = copied("2.9.3/old-torch-ppo_two_agents") / "checkpoint"
    shutil.rmtree(folder / "policies/first")
    modules = policyserve.inspect(folder)["modules"]
    assert "policy_state.pkl is missing" in modules["first"]["refused"]
    assert modules["second"]["path"] == "fast"
