"""docs/live-loop.md, run as it is written."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from documents import DOCS, blocks
from policyserve import log_compare, log_show
from policyserve.serving.launcher.modes import free_port
from serving.servers import Command

PAGE = "live-loop.md"


@pytest.mark.slow
@pytest.mark.cluster
def test_from_a_canary_to_a_retrained_policy(tmp_path):
    port = free_port()
    env = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    (tmp_path / "examples").symlink_to(DOCS.parent / "examples")
    for name, code in zip(("plant.py", "retrain.py"), blocks(PAGE, "python")[:2], strict=True):
        (tmp_path / name).write_text(code.replace(":8000", f":{port}"))

    def run(script):
        done = subprocess.run(
            ["bash", "-ec", script.replace(":8000", f":{port}")],
            cwd=tmp_path,
            env=os.environ | env,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    configure, serve, *while_serving, make_dataset, retrain, _ = blocks(PAGE, "sh")
    run(configure)
    with Command([*shlex.split(serve), "--port", port], tmp_path, port, env) as server:
        server.wait_for("Press Ctrl-C")
        printed = "".join(map(run, while_serving))
    assert "The candidate agrees with" in printed

    log = tmp_path / "decisions"
    for day, policy in (("monday", "v1"), ("wednesday", "v2"), ("thursday", "v1")):
        played = {log_show(log, f"{day}-{number}")["steps"][0]["policy"] for number in range(5)}
        assert played == {policy}
    compared = log_compare(log, "v1")
    assert sum(result["episodes"] for result in compared["results"]) == 10 + 100 + 5 + 5
    assert [verdict["verdict"] for verdict in compared["verdicts"]] == ["pass"]

    run(make_dataset)
    scored = run(retrain.rstrip() + " --json")
    [result] = json.loads(scored.splitlines()[-1])["results"]
    assert result["mean_return"] > 150  # acting at random earns about 22


@pytest.mark.slow
@pytest.mark.cluster
def test_a_policy_cloned_from_dicts_plays_their_env(tmp_path):
    for name, code in zip(
        ("parts.py", "retrain_parts.py"), blocks(PAGE, "python")[2:], strict=True
    ):
        (tmp_path / name).write_text(code)
    done = subprocess.run(
        ["bash", "-ec", blocks(PAGE, "sh")[-1].rstrip() + " --json"],
        cwd=tmp_path,
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    [result] = json.loads(done.stdout.splitlines()[-1])["results"]
    assert result["mean_return"] > 150
