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
