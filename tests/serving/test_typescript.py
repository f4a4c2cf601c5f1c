"""Clients that @hey-api/openapi-ts generates, checked by tsc and run against a real server."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest

import policyserve
from api.toy_policies import serving
from api.typed_policies import typed_site
from policyserve.serving.arguments import PolicyArgs
from policyserve.serving.launcher.config import build_config
from serving.servers import ON_RAY, Server, application

EXAMPLE = Path(__file__).parents[2] / "examples/typescript"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (EXAMPLE / "node_modules").is_dir(), reason="needs `npm install` in examples/typescript"
    ),
]


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    for name in ("package.json", "tsconfig.json"):
        shutil.copy(EXAMPLE / name, folder)
    (folder / "node_modules").symlink_to(EXAMPLE / "node_modules")
    return folder


def run(project, *command, status=0, **env):
    env = os.environ | {"npm_config_update_notifier": "false"} | env
    done = subprocess.run(command, cwd=project, env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("on_ray", [False, pytest.param(True, marks=ON_RAY)], ids=["lone", "ray"])
def test_the_example_plays_an_episode_through_an_alias(project, tmp_path, on_ray):
    log = str(tmp_path / "log")
    config = build_config({"v1": PolicyArgs(source="demo", log=log)})
    aliases = {"name": "Gateway", "user_config": {"aliases": {"cartpole": "v1"}}}
    application(config, "_gateway")["deployments"] = [aliases]
    keys = {"POLICYSERVE_API_KEYS": "full", "POLICYSERVE_ACT_KEYS": "robot"}
    with Server(config, tmp_path, keys, on_ray=on_ray) as server:
        for name in ("v1", "cartpole"):
            path = f"/v1/policies/{name}/openapi.json"
            assert server.http.get(path).status_code == 401
            answer = server.http.get(path, headers={"Authorization": "Bearer robot"})
            assert f"/v1/policies/{name}/act" in answer.json()["paths"]
            assert answer.json()["servers"] == [{"url": "/"}]
        (project / "openapi.json").write_text(answer.text)
        shutil.copy(EXAMPLE / "play.ts", project)
        run(project, "npm", "run", "build")
        printed = run(project, "node", "dist/play.js", server.url, POLICYSERVE_API_KEY="robot")
    assert printed == "The pole stayed up for 500 steps.\n"
    policyserve.log_dataset(log, "v1", tmp_path / "data")
    counts = json.loads((tmp_path / "data/dataset.json").read_text())
    assert (counts["episodes"], counts["steps"]) == (1, 500)

    if not on_ray:
        source = project / "play.ts"
        source.write_text(source.read_text().replace("[0, 0, 0.02, 0]", "[0, 0, 0.02]"))
        assert "target requires 4" in run(project, "node_modules/.bin/tsc", status=1)


def test_right_calls_compile_and_run_and_wrong_ones_do_not_compile(project):
    shutil.copy(Path(__file__).with_name("typed_calls.ts"), project)
    with serving(typed_site()) as url:
        for name in ("every", "needy", "crew"):
            answer = httpx.get(f"{url}/v1/policies/{name}/openapi.json", trust_env=False)
            (project / f"{name}.json").write_text(answer.text)
            generate = "node_modules/.bin/openapi-ts", "--no-log-file"
            run(project, *generate, "--input", f"./{name}.json", "--output", name)
        run(project, "node_modules/.bin/tsc")
        run(project, "node", "dist/typed_calls.js", url)
