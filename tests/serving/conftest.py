import json
import runpy
import shutil
from pathlib import Path

import pytest

from policyserve.checkpoints.readers.bundle.manifest import _checksum
from policyserve.checkpoints.sources import locate
from policyserve.serving.arguments import PolicyArgs
from policyserve.serving.launcher.config import build_config
from serving.servers import ON_RAY, Server, application

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def untrained(tmp_path_factory):
    """Saves a CartPole policy with random weights, and gives the PolicyArgs that serve it."""
    save = runpy.run_path(str(ROOT / "loadtests" / "untrained.py"))["untrained_policy"]

    def make(seed, **options):
        return save(tmp_path_factory.mktemp("policy"), seed, fcnet_hiddens=[16], **options)

    return make


@pytest.fixture(scope="session")
def relabelled(tmp_path_factory):
    """The demo's bundle under another version, which takes no time to make or to load."""

    def make(version):
        folder = tmp_path_factory.mktemp("bundle")
        shutil.copytree(locate("demo").path, folder, dirs_exist_ok=True)
        manifest = json.loads((folder / "manifest.json").read_text())
        del manifest["sha256"]
        manifest["modules"]["default_policy"]["version"] = version
        manifest["sha256"] = _checksum(manifest)
        (folder / "manifest.json").write_text(json.dumps(manifest))
        return PolicyArgs(source=str(folder))

    return make


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """On Ray: two replicas of the demo policy as `cartpole`. A test may add applications."""
    config = build_config({"cartpole": PolicyArgs(source="demo")})
    application(config, "cartpole")["deployments"][0]["num_replicas"] = 2
    flags = {
        "PYTHONPATH": str(ROOT / "tests"),  # for the envs of jobs
        "RAY_OVERRIDE_RESOURCES": '{"GPU": 1}',  # logical: placement needs no device
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "2",
        "POLICYSERVE_ALLOWED_ORIGINS": "https://app.example",
    }
    with Server(config, tmp_path_factory.mktemp("server"), flags) as server:
        yield server


@pytest.fixture(scope="session")
def lone_server(tmp_path_factory):
    """With --no-ray: the demo policy as `cartpole`."""
    config = build_config({"cartpole": PolicyArgs(source="demo")})
    flags = {"POLICYSERVE_ALLOWED_ORIGINS": "https://app.example"}
    with Server(config, tmp_path_factory.mktemp("lone"), flags, on_ray=False) as server:
        yield server


@pytest.fixture(params=["lone_server", pytest.param("server", marks=ON_RAY)])
def any_server(request):
    return request.getfixturevalue(request.param)
