"""Other people's software, against a real server with Ray and without."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import policyserve
from policyserve.serving.arguments import PolicyArgs
from policyserve.serving.launcher.config import build_config
from serving.servers import ON_RAY, Server

CLIENTS = Path(__file__).with_name("clients")
KSERVE = os.environ.get("POLICYSERVE_TEST_KSERVE")
ROWS = [[0, 0, 0.1, 0.5], [0, 0, -0.1, -0.5]]
POLICY = "/v1/policies/cartpole"


@pytest.fixture(scope="module")
def proxied_server(tmp_path_factory):
    """On Ray, behind Serve's Python proxy."""
    config = build_config({"cartpole": PolicyArgs(source="demo")})
    flags = {"RAY_SERVE_ENABLE_HA_PROXY": "0", "POLICYSERVE_ALLOWED_ORIGINS": "https://app.example"}
    with Server(config, tmp_path_factory.mktemp("proxied"), flags) as server:
        yield server


@pytest.fixture(
    params=["lone_server", *(pytest.param(it, marks=ON_RAY) for it in ("server", "proxied_server"))]
)
def front(request):
    return request.getfixturevalue(request.param)


def output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("javac"), reason="needs a JDK")
def test_javas_default_client(front):
    lines = output_of("java", CLIENTS / "Caller.java", front.url).splitlines()
    assert [line[:3] for line in lines] == ["200"] * 7 + ["101"], lines
    *acts, infer, described, _, streamed = (json.loads(line[4:] or "null") for line in lines)
    assert [it["action"] for it in (*acts, streamed)] == [1] * 5
    assert (infer["outputs"][0]["data"], described["id"]) == ([1], "cartpole")


@pytest.mark.slow
@pytest.mark.skipif(not KSERVE, reason="needs POLICYSERVE_TEST_KSERVE")
def test_kserves_own_client(front):
    printed = output_of(KSERVE, CLIENTS / "kserve_caller.py", front.url, json.dumps(ROWS))
    got = json.loads(printed.splitlines()[-1])
    own = policyserve.load("demo").act_batch(ROWS, include=["probabilities"])
    assert (got["up"], got["ready"]) == ([True, True], [True, False])
    assert got["json"] == got["binary"] == {"action": [1, 0]}
    assert np.allclose(got["named"]["probabilities"], own.probabilities)


def test_head_is_a_get_without_its_body(front):
    for path in ("/healthz", "/readyz", "/v2/health/live", "/v2/health/ready", POLICY, "/none"):
        head, get = front.http.head(path), front.http.get(path)
        assert (head.status_code, head.content) == (get.status_code, b"")
        assert head.headers["content-type"] == get.headers["content-type"]


def test_a_web_page_gets_in_only_if_it_is_allowed(front):
    http, body = front.http, {"observation": ROWS[0]}
    allowed, foreign = {"Origin": "https://app.example"}, {"Origin": "https://other.example"}
    rebound = {"Origin": "http://other.example", "Host": "other.example"}
    for path in (f"{POLICY}/act", f"{POLICY}/rewards", "/v1/jobs", "/v2/models/cartpole/infer"):
        for headers in (foreign, rebound):
            assert http.post(path, json=body, headers=headers).status_code == 403
        asked = http.options(path, headers=allowed | {"Access-Control-Request-Method": "POST"})
        assert asked.status_code == 204
        for answer in (asked, http.post(path, json=body, headers=allowed)):
            assert answer.headers["access-control-allow-origin"] == "https://app.example"
    for path in (POLICY, "/metrics"):
        assert http.get(path, headers={"Host": "other.example"}).status_code == 403
        answer = http.get(path, headers=allowed)
        assert answer.headers["access-control-allow-origin"] == "https://app.example"

    address = f"ws{front.url[4:]}{POLICY}/stream"
    with pytest.raises(InvalidStatus, match="403"):
        connect(address, origin="https://other.example", proxy=None)
    with connect(address, origin="https://app.example", proxy=None) as stream:
        stream.send(json.dumps(body))
        assert json.loads(stream.recv(30))["action"] == 1
