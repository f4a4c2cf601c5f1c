"""The light install, played by hiding what it leaves out. `.ci/lite` makes a real one."""

import re
import signal
import sys
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import policyserve
from deploy.manifests import DEPLOY, ROOT
from policyserve.serving.launcher.modes import free_port
from serving.servers import Command

FULL, LIGHT = (
    tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    for folder in (ROOT, DEPLOY / "lite")
)
COMMANDS = """
from policyserve.cli.main import main

for command in sys.argv[1:]:
    print("status", main(command.split()), file=sys.stderr)
"""


@pytest.fixture(scope="module")
def hiding():
    """Code after which only the light install's packages can be imported."""
    kept, waiting = {"policyserve"}, list(LIGHT["dependencies"])
    while waiting:
        needed = Requirement(waiting.pop())
        name = canonicalize_name(needed.name)
        if name not in kept and (not needed.marker or needed.marker.evaluate({"extra": ""})):
            kept.add(name)
            waiting += metadata.requires(name) or []
    hidden = [
        module
        for module, owners in metadata.packages_distributions().items()
        if not kept & set(map(canonicalize_name, owners)) and not module.startswith("_")
    ]
    assert {"ray", "torch", "pyarrow", "scipy", "onnx"} < set(hidden)
    return f"import sys; sys.modules.update(dict.fromkeys({hidden}))\n"


def test_it_is_the_same_release_with_the_same_bounds():
    for key in ("name", "version", "requires-python", "license", "scripts"):
        assert LIGHT[key] == FULL[key]
    asked = {*LIGHT["dependencies"], *LIGHT["optional-dependencies"]["storage"]}
    assert [it for it in asked - set(FULL["dependencies"]) if "uvloop" not in it] == []


def test_it_plays_the_demo_and_serves_its_own_client(hiding, tmp_path):
    port = free_port()
    command = [sys.executable, "-c", hiding + COMMANDS, f"demo --port {port}"]
    with Command(command, tmp_path, port) as server:
        assert "return 500 of 500" in server.wait_for("Press Ctrl-C")
        with policyserve.Client(server.url) as client:
            assert client.policy("cartpole", stream=True).act([0, 0, 0.1, 0.5]).action == 1
        assert server.http.get("/openapi.json").is_success
        server.stop(signal.SIGTERM)
        assert server.output.endswith("Stopped.\nstatus 0\n")


def test_whatever_needs_more_says_what_to_install(hiding, run_python, example_checkpoint, tmp_path):
    commands = [
        "serve demo",
        f"serve --no-ray s3://bucket/bundle --port {free_port()}",
        "evaluate demo",
        f"rollout demo --out {tmp_path}/data",
        f"export {example_checkpoint} --out {tmp_path}/bundle",
        f"verify {example_checkpoint}",
        f"inspect {example_checkpoint} --load",
    ]
    printed = run_python("-c", hiding + COMMANDS, *commands).stderr
    assert len(re.findall(r"error: .*pip install.*\nstatus 2", printed)) == len(commands), printed
    assert "or pass --no-ray" in printed
