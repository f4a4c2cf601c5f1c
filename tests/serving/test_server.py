"""One running server, as its callers and its operator see it: on Ray Serve, and without it."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import policyserve
from serving.servers import wait_until

ACT = "/v1/policies/cartpole/act"


@pytest.fixture(params=["lone_server", pytest.param("server", marks=pytest.mark.cluster)])
def any_server(request):
    """Not marked slow, so that the quick tests have one real Serve."""
    return request.getfixturevalue(request.param)


def test_the_gateway_lists_and_documents_the_policies(any_server):
    assert any_server.http.get("/healthz").is_success
    assert any_server.http.get("/readyz").is_success
    [policy] = any_server.http.get("/v1/policies").json()["policies"]
    assert policy == any_server.http.get("/v1/policies/cartpole").json()
    assert any_server.http.post(ACT, json=policy["example_request"]).is_success
    assert any(
        path.endswith("/act") for path in any_server.http.get("/openapi.json").json()["paths"]
    )
    unknown = any_server.http.post("/v1/policies/cartpole2/act", json={})
    assert (unknown.status_code, unknown.json()["code"]) == (404, "unknown_policy")


@pytest.mark.parametrize("stream", [False, True])
def test_callers_at_once_each_get_their_own_answer(any_server, stream):
    local = policyserve.load("demo")

    def caller(seed):
        with policyserve.Client(any_server.url, retries=0) as client:
            remote = client.policy("cartpole", stream=stream)
            for observation in np.random.default_rng(seed).normal(size=(30, 4)) / 10:
                options = {"explore": seed % 2 == 0, "seed": seed, "include": ["probabilities"]}
                got, want = remote.act(observation, **options), local.act(observation, **options)
                assert got.action == want.action
                assert np.allclose(got.probabilities, want.probabilities, atol=1e-5)
                with pytest.raises(policyserve.InputError):
                    remote.act(observation[:3])

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(caller, range(12)))


def test_the_inference_protocol_reaches_a_replica_through_the_gateway(any_server):
    observations = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
    tensor = {"name": "observation", "shape": [50, 4], "datatype": "FP32"}
    body = {"inputs": [tensor | {"data": observations.ravel().tolist()}]}
    answer = any_server.http.post("/v2/models/cartpole/infer", json=body).raise_for_status().json()
    assert answer["outputs"][0]["data"] == list(
        policyserve.load("demo").act_batch(observations).actions
    )


def test_metrics_count_every_replica(any_server):
    def counts():
        return [
            any_server.metric(f"policyserve_{name}", policy="cartpole", **labels)
            for name, labels in [
                ("requests_total", {"outcome": "ok"}),
                ("requests_total", {"outcome": "invalid_input"}),
                ("request_seconds_count", {}),
                ("queue_wait_seconds_count", {}),
                ("batch_size_sum", {}),
                ("observations_out_of_range_total", {}),
            ]
        ]

    def steady():
        first = counts()
        time.sleep(1.5 * any_server.on_ray)
        return first == counts() and first

    before = wait_until(steady)
    bodies = [[0, 0, 0, 0]] * 90 + [[1e3, 0, 0, 0]] * 10 + [[0]] * 7
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda it: any_server.http.post(ACT, json={"observation": it}), bodies))
    expected = np.add(before, [100, 7, 107, 100, 100, 10]).tolist()
    wait_until(lambda: counts() == expected, what=expected)
    version = policyserve.load("demo").version
    replicas = any_server.metric("policyserve_policy_replicas", policy="cartpole", version=version)
    assert replicas == (2 if any_server.on_ray else 1)
    assert any_server.metric("policyserve_policy_ready", policy="cartpole") == 1


def test_a_failed_request_is_logged_under_its_id_without_its_observation(any_server):
    answer = any_server.http.post(ACT, json={"observation": [0.123456789, "x"]})
    problem = answer.json()
    assert answer.headers["x-request-id"] == problem["request_id"]
    output = any_server.wait_for(problem["request_id"])
    [line] = [line for line in output.splitlines() if problem["request_id"] in line]
    assert json.loads(line).items() >= {"path": ACT, "code": "invalid_input"}.items()
    assert "0.123456789" not in output
    if any_server.on_ray:
        folder = Path(re.search(r"Logs are in (\S+)\. ", output)[1])
        logs = "".join(path.read_text() for path in folder.glob("*.log"))
        assert problem["request_id"] in logs
        assert "0.123456789" not in logs
