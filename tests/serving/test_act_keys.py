"""Keys that may only act and report rewards, on every route and protocol of a real server."""

import re

import httpx
import numpy as np
import pytest
import tritonclient.http as triton

import policyserve
from policyserve.api.keys import KeyCheck
from policyserve.errors import PolicyServeError
from policyserve.serving.arguments import JobsArgs, PolicyArgs
from policyserve.serving.exposure import check_exposure
from policyserve.serving.launcher.config import build_config
from serving.servers import ON_RAY, Server, application

OBSERVATION = [0, 0, 0.1, 0.5]
REFUSAL = (
    "Authorization: expected a key from POLICYSERVE_API_KEYS, received one that may only act and "
    "report rewards."
)


@pytest.fixture(
    scope="module", params=[False, pytest.param(True, marks=ON_RAY)], ids=["lone", "ray"]
)
def keyed(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keyed")
    config = build_config(
        {"cartpole": PolicyArgs(source="demo", log=str(folder / "log"))},
        jobs=JobsArgs(storage=str(folder / "jobs")) if request.param else None,
    )
    aliases = {"name": "Gateway", "user_config": {"aliases": {"live": "cartpole"}}}
    application(config, "_gateway")["deployments"] = [aliases]
    env = {"POLICYSERVE_API_KEYS": "full", "POLICYSERVE_ACT_KEYS": "robot, other-robot"}
    with Server(config, folder, env, on_ray=request.param) as server:
        yield server


def call(server, method, path, key, **options):
    return server.http.request(method, path, headers={"Authorization": f"Bearer {key}"}, **options)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["cartpole", "live"])
def test_it_acts_and_reports_rewards(keyed, name, stream):
    with policyserve.Client(keyed.url, api_key="robot") as client:
        policy = client.policy(name, stream=stream)
        assert policy.act(OBSERVATION, episode_id="one", step=0).action == 1
        assert list(policy.act_batch([OBSERVATION] * 2).actions) == [1, 1]
    reward = {"episode_id": "one", "step": 0, "reward": 1}
    path = f"/v1/policies/{name}/rewards"
    assert call(keyed, "POST", path, "robot", json=reward, follow_redirects=True).status_code == 202


def test_it_acts_through_the_inference_protocol_and_past_the_fast_lane(keyed):
    tensor = triton.InferInput("observation", [1, 4], "FP32")
    tensor.set_data_from_numpy(np.float32([OBSERVATION]))
    with triton.InferenceServerClient(keyed.url.removeprefix("http://")) as client:
        answer = client.infer("live", [tensor], headers={"Authorization": "Bearer other-robot"})
    assert answer.as_numpy("action").ravel().tolist() == [1]
    chunks = iter([b'{"observation": ', b"[0, 0, 0.1, 0.5]}"])
    answer = call(keyed, "POST", "/v1/policies/cartpole/act", "robot", content=chunks)
    assert answer.json()["action"] == 1


def test_jobs_and_metrics_need_a_full_key(keyed):
    refused = set()
    for template, operations in keyed.http.get("/openapi.json").json()["paths"].items():
        for method in operations:
            path = re.sub(r"{\w+}", "cartpole", template)
            assert call(keyed, method, path, "full").status_code not in (401, 403)
            answer = call(keyed, method, path, "robot")
            assert answer.status_code != 401
            if answer.status_code == 403:
                assert (answer.json()["code"], answer.json()["detail"]) == ("forbidden", REFUSAL)
                refused.add((method, template))
    assert refused == {
        ("get", "/metrics"),
        ("get", "/v1/jobs"),
        ("post", "/v1/jobs"),
        ("get", "/v1/jobs/{job_id}"),
        ("post", "/v1/jobs/{job_id}/cancel"),
        ("get", "/v1/jobs/{job_id}/report"),
    }
    with (
        policyserve.Client(keyed.url, api_key="robot") as client,
        pytest.raises(policyserve.UnauthorizedError, match="may only act"),
    ):
        client.jobs.submit("cartpole")


@pytest.mark.parametrize("path", ["/v1/policies/../jobs", "/v2/%2e%2e/metrics", "/v2/..%2Fv1/jobs"])
def test_a_path_that_only_starts_as_an_allowed_one_leads_nowhere(keyed, path):
    request = httpx.Request(
        "GET",
        keyed.url,
        headers={"Authorization": "Bearer robot"},
        extensions={"target": path.encode()},
    )
    assert keyed.http.send(request).status_code in (403, 404)


def test_act_keys_alone_close_a_server(monkeypatch):
    monkeypatch.delenv("POLICYSERVE_API_KEYS", raising=False)
    monkeypatch.setenv("POLICYSERVE_ACT_KEYS", "robot")
    check_exposure("0.0.0.0")
    for header, path, status in (
        (None, "/v1/policies", 401),
        (b"Bearer robot", "/v1/jobs", 403),
        (b"Bearer robot", "/v1/policies-to-come", 403),
    ):
        with pytest.raises(PolicyServeError) as caught:
            KeyCheck()(header, path)
        assert caught.value.http_status == status
