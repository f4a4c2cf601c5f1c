import runpy
from pathlib import Path

import pytest

from policyserve.serving.arguments import PolicyArgs
from policyserve.serving.launcher.config import build_config
from serving.servers import Server, application

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def untrained(tmp_path_factory):
    """Saves a CartPole policy with random weights, and gives the PolicyArgs that serve it."""
    save = runpy.run_path(str(ROOT / "loadtests" / "untrained.py"))["untrained_policy"]

    def make(seed, **options):
        return save(tmp_path_factory.mktemp("policy"), seed, fcnet_hiddens=[16], **options)

    return make


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Two replicas of the demo policy as `cartpole`. A test may add applications of its own."""
    config = build_config({"cartpole": PolicyArgs(source="demo")})
    application(config, "cartpole")["deployments"][0]["num_replicas"] = 2
    flags = {
        "RAY_OVERRIDE_RESOURCES": '{"GPU": 1}',  # logical: placement needs no device
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "2",
    }
    with Server(config, tmp_path_factory.mktemp("server"), flags) as server:
        yield server
