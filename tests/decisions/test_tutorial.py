"""docs/live-loop.md, run as it is written."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from documents import blocks
from policyserve import log_compare
from policyserve.serving.launcher.modes import free_port
from serving.servers import Command

PAGE = "live-loop.md"


@pytest.mark.slow
@pytest.mark.cluster
def test_from_a_canary_to_a_retrained_policy(tmp_path):
    port = free_port()
    env = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for name, code in zip(
        ("mine.py", "plant.py", "retrain.py"), blocks(PAGE, "python"), strict=True
    ):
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
        print(done.stderr, done.stdout)
        return done.stdout

    configure, serve, plant, promote, report, rollback, make_dataset, retrain = blocks(PAGE, "sh")
    run(configure)
    with Command([*shlex.split(serve), "--port", port], tmp_path, port, env) as server:
        server.wait_for("Press Ctrl-C")
        with Command(shlex.split(plant), tmp_path, port, env) as callers:
            assert "Done: production goes to v2" in run(f"{promote.rstrip()} --timeout 120")
            assert "production to rule (100%)" in run(rollback)
            assert callers.process.poll() is None
    run(report)
    assert "south" in (tmp_path / "report.html").read_text()
    [verdict] = log_compare(tmp_path / "decisions", "rule", by="site")["verdicts"]
    assert (verdict["verdict"], len(verdict["groups"])) == ("pass", 3)

    run(make_dataset)
    scored = run(retrain.rstrip() + " --json")
    [result] = json.loads(scored.splitlines()[-1])["results"]
    assert result["mean_return"] > 150  # acting at random earns about 22


@pytest.mark.slow
@pytest.mark.cluster
def test_a_policy_cloned_from_dicts_plays_their_env(tmp_path):
    for name, text in (("parts.py", "def steer"), ("retrain_parts.py", "import parts")):
        (tmp_path / name).write_text(*blocks("datasets.md", "python", text))
    done = subprocess.run(
        ["bash", "-ec", blocks("datasets.md", "sh", "parts:make")[0].rstrip() + " --json"],
        cwd=tmp_path,
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    [result] = json.loads(done.stdout.splitlines()[-1])["results"]
    assert result["mean_return"] > 150
