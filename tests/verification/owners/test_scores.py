"""Scores of checkpoints that the installed RLlib cannot check, against their own sampler."""

import json
import os
import subprocess

import pytest

import policyserve
from verification.owners.projects import PROJECT

pytestmark = [pytest.mark.cluster, pytest.mark.slow]


@pytest.mark.parametrize("release", ["1.3", "1.13", "2.9"])
def test_a_score_is_what_the_sampler_of_that_release_reports(python_of, tmp_path, release):
    python, env = python_of(release), os.environ | {"HOME": str(tmp_path)}
    command = [python, "-B", PROJECT / "sampling.py", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, env=env, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    for case, theirs in json.loads((tmp_path / "reported.json").read_text()).items():
        options = {"env": f"verification.owners.projects.sampling:{theirs['env']}"}
        sources = [theirs["checkpoint"]]
        if case == "horizon":
            there = {"imports": [PROJECT / "sampling.py"], "env": "projects.sampling:Solo"}
            sources.append(
                policyserve.export(sources[0], out=tmp_path / "bundle", python=python, **there)
            )
        for ours in policyserve.evaluate(sources, episodes=12, **options)["results"]:
            found = (ours["returns"], ours["lengths"], ours["checked"])
            assert found == (theirs["returns"], theirs["lengths"], None), case
        if case in ("horizon", "declared", "comings"):
            there = {"imports": [PROJECT / "sampling.py"], "python": python, "check": False}
            there["env"] = f"projects.sampling:{theirs['env']}"
            (ours,) = policyserve.evaluate(sources[0], episodes=12, **there)["results"]
            assert (ours["returns"], ours["lengths"]) == (theirs["returns"], theirs["lengths"]), (
                case
            )


@pytest.mark.parametrize(
    ("release", "case"),
    [("1.3", "keras_scaled"), ("1.3", "torch_turns"), ("2.9", "torch_turns")],
)
def test_a_checkpoint_that_opens_only_there_is_scored_and_checked_there(
    trained, python_of, checked_jobs, release, case
):
    model = "own_keras.py" if case.startswith("keras") else "own_torch.py"
    summary = policyserve.evaluate(
        trained(release, case)["checkpoint"],
        python=python_of(release),
        imports=[PROJECT / model, PROJECT / "own_envs.py"],
        episodes=4,
        scenarios={"other": {"unread": 1}},
    )
    (result,) = summary["results"]
    assert (result["checked"], result["lengths"]) == ("episodes", [20] * 4), result[
        "checked_reason"
    ]


def test_a_score_that_its_own_sampler_does_not_give_is_refused(
    trained, python_of, checked_jobs, tmp_path
):
    (tmp_path / "unfair.py").write_text(
        "import sys\nfrom projects import own_envs\n"
        "step = own_envs.Solo.step\n"
        "def unfair(self, action):\n"
        "    result = list(step(self, action))\n"
        "    result[1] += 'policyserve_helper.envs.server' in sys.modules\n"
        "    return tuple(result)\n"
        "own_envs.Solo.step = unfair\n"
    )
    imports = [PROJECT / "own_torch.py", PROJECT / "own_envs.py", tmp_path / "unfair.py"]
    with pytest.raises(policyserve.CheckError, match="at step 0, the reward is"):
        policyserve.evaluate(
            trained("2.9", "torch_scaled")["checkpoint"],
            python=python_of("2.9"),
            imports=imports,
            episodes=2,
        )
